"""Find the rows in the text of a JSON, JSON Lines or CSV file, however they are laid out."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from quant.data.chats import is_chat
from quant.data.decoding import lines
from quant.data.json_stream import json_values
from quant.data.rows import text_columns
from quant.data.spool import Spool
from quant.errors import Refusal

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20  # rows that may stand above a table's header
_HEADER_REACH = 2**16  # characters in which the header is looked for


def json_rows(chunks: Iterable[str], path: Path, column: str | None) -> Iterator[Any]:
    """The rows in any sequence of JSON values, so that JSON and JSON Lines may swap names."""
    values = json_values(chunks, path)
    first = list(islice(values, 2))
    if len(first) == 1 and isinstance(first[0], dict):
        yield from _unwrapped(first[0], column)
        return
    for value in chain(first, values):
        yield from value if _is_list(value) and not is_chat(value) else [value]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | Spool)


def _is_numbered(value: Any) -> bool:
    """Whether it is keyed by the numbers of rows, as pandas writes a column or a table."""
    return isinstance(value, dict) and bool(value) and all(key.isdecimal() for key in value)


def _is_split(whole: dict[str, Any]) -> bool:
    """Whether it is a table as pandas writes it with orient="split"."""
    has_parts = _is_list(whole.get("columns")) and _is_list(whole.get("data"))
    return has_parts and all(isinstance(row, list) for row in whole["data"])


def _unwrapped(whole: dict[str, Any], column: str | None) -> Iterable[Any]:
    """The rows in a file's only object; or the object, if it is a row itself."""
    named = text_columns(whole, column)
    if _is_numbered(whole) and len(whole) > 1 and not named:  # {"0": {...}, "1": {...}}
        return whole.values()
    if not named and _is_split(whole):
        return (dict(zip(map(str, whole["columns"]), row, strict=False)) for row in whole["data"])
    whole = {key: list(v.values()) if _is_numbered(v) else v for key, v in whole.items()}
    lists = [key for key in named or whole if _is_list(whole[key])]
    if not lists or any(is_chat(whole[key]) for key in lists):  # {"messages": [...]}
        return [whole]
    rows = whole[lists[0]]
    if named:  # {"text": [...], "id": [...]}
        columns = {key: v for key, v in whole.items() if _is_list(v) and len(v) == len(rows)}
        if not columns.keys() >= {*named}:
            return [whole]
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    if len(whole) == 1 and not column:  # {"data": [...]}
        return rows
    if len(lists) == 1 and all(isinstance(row, dict | list) for row in rows):
        return rows  # {"version": 1, "data": [{...}]}
    return [whole]


def csv_rows(chunks: Iterable[str], path: Path, column: str | None) -> Iterator[dict[str, str]]:
    """The rows below the header, by column. A header that is repeated is left out.

    `pandas.read_csv` is not used, since it shifts or drops the cells of a row that is too long.
    """
    csv.field_size_limit(2**31 - 1)
    chunks, head = iter(chunks), ""
    for chunk in chunks:
        head += chunk
        if len(head) >= _HEADER_REACH:
            break
    title_rows, separator = _find_header(head, path, column)
    text = lines(chain([head], chunks))
    above = csv.reader(text, delimiter=separator)
    header = next(islice(above, title_rows, None))
    if len(header) == 1:  # a lone column's commas are text, even where they are not quoted
        separator = "\0"
    rows = csv.reader(text, delimiter=separator, strict=True)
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
            f"Cannot read line {above.line_num + rows.line_num} of {path}: {reason}. Put text that "
            "holds separators or quotes in double quotes, and double the quotes inside."
        ) from None


def _find_header(text: str, path: Path, column: str | None) -> tuple[int, str]:
    """The number of rows above the header, and the separator.

    The earliest header wins, and then the separator that splits it into the most columns.
    """
    headers = {each: _header(text[:_HEADER_REACH], each, column) for each in _SEPARATORS}
    candidates = [(found[0], -len(found[1]), each) for each, found in headers.items() if found]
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
