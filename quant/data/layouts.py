"""The rows in the text of a JSON, JSON Lines or CSV file, however they are laid out."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from quant.data.corpus import is_chat, text_columns
from quant.errors import Refusal

_NOT_SPACE = re.compile(r"\S")
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20  # rows that may stand above a table's header
_HEADER_REACH = 2**16  # characters in which the header is looked for


def json_rows(text: str, path: Path, column: str | None) -> Iterator[Any]:
    """The rows in any sequence of JSON values, so that JSON and JSON Lines may swap names."""
    values = list(_json_values(text, path))
    if len(values) == 1 and isinstance(values[0], dict):
        values = [_unwrapped(values[0], column)]
    for value in values:
        if isinstance(value, list) and not is_chat(value):
            yield from value
        else:
            yield value


def _json_values(text: str, path: Path) -> Iterator[Any]:
    decoder = json.JSONDecoder(strict=False)  # a text may hold raw tabs and line ends
    position = 0
    while start := _NOT_SPACE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            reason = "it nests too deeply" if isinstance(error, RecursionError) else error
            raise Refusal(f"{path} is not valid JSON: {reason}. Mend it there.") from None
        yield value


def _unwrapped(whole: dict[str, Any], column: str | None) -> Any:
    """The list of rows in a file's only object; or the object, if it is a row itself."""
    named = text_columns(whole, column)
    lists = [key for key in named or whole if isinstance(whole[key], list)]
    if len(lists) != 1 or len(named) > 1:
        return whole
    [key] = lists
    rows = whole[key]
    if is_chat(rows):  # {"messages": [...]}
        return whole
    if named:  # {"text": [...], "id": [...]}
        return [{key: row} for row in rows]
    if len(whole) == 1 and not column:  # {"data": [...]}
        return rows
    if all(isinstance(row, dict | list) for row in rows):  # {"version": 1, "data": [{...}]}
        return rows
    return whole


def csv_rows(text: str, path: Path, column: str | None) -> Iterator[dict[str, str]]:
    """The rows below the header, by column. A header that is repeated is left out."""
    csv.field_size_limit(2**31 - 1)
    title_rows, separator = _find_header(text, path, column)
    lines = io.StringIO(text)
    header = next(islice(csv.reader(lines, delimiter=separator), title_rows, None))
    lines_above = text.count("\n", 0, lines.tell())
    if len(header) == 1:  # a lone column's commas are text, even where they are not quoted
        separator = "\0"
    rows = csv.reader(lines, delimiter=separator, strict=True)
    padding = [""] * len(header)
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"it has {len(row)} fields, and the header has {len(header)}")
            if row != header:
                yield dict(zip(header, row + padding, strict=False))
    except csv.Error as error:
        reason = "a quoted text goes on after its quote" if "\0" in str(error) else error
        raise Refusal(
            f"Cannot read line {lines_above + rows.line_num} of {path}: {reason}. Put text that "
            "holds separators or quotes in double quotes, and double the quotes inside."
        ) from None


def _find_header(text: str, path: Path, column: str | None) -> tuple[int, str]:
    """The number of rows above the header, and the separator.

    The earliest header wins, and then the separator that splits it into the most columns.
    """
    candidates = []
    for separator in _SEPARATORS:
        if found := _header(text[:_HEADER_REACH], separator, column):
            number, header = found
            candidates.append((number, -len(header), separator))
    if not candidates:
        first = text.strip().partition("\n")[0][:100]
        raise Refusal(
            f"{path} has no header with a column named {column or 'text'}; it begins {first!r}. "
            "Add a header, or name the column, as in dataset.column=NAME."
        )
    number, _, separator = min(candidates)
    return number, separator


def _header(text: str, separator: str, column: str | None) -> tuple[int, list[str]] | None:
    """The number and the cells of the first row that names a text column, below titles only.

    A title fills fewer cells than the header. Below a row that is as full, a word such as
    "article" is a value and not a column's name.
    """
    rows = csv.reader(io.StringIO(text), delimiter=separator)
    fullest_above = 0
    for number, row in enumerate(islice(rows, _TITLE_ROWS + 1)):
        filled = sum(bool(cell.strip()) for cell in row)
        is_lone_column = len(row) == 1 and fullest_above == 1
        if text_columns(row, column) and (filled > fullest_above or is_lone_column):
            return number, row
        fullest_above = max(fullest_above, filled)
    return None
