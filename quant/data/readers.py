"""The user's own files: text, JSON, JSON Lines, CSV, Parquet and token ids."""

import csv
import glob
import io
import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant.console import Fallbacks, size
from quant.data.corpus import Corpus, Document, is_chat, text_columns, to_documents
from quant.data.decoding import DECOMPRESSORS, MAX_BYTES, read_text
from quant.errors import Refusal, first_line
from quant.files import cache_folder, digest, file_digest

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_UNREADABLE = (
    ".xls",
    ".xlsx",
    ".ods",
    ".doc",
    ".docx",
    ".pdf",
    ".zip",
    ".zst",
    ".npz",
    ".pt",
    ".pkl",
)
_TITLE_ROWS = 20  # rows that may stand above a table's header
_NOT_SPACE = re.compile(r"\S")


def existing_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        raise Refusal(f"{name} is a folder. Name one file in it, or use dataset=hub.")
    if not path.is_file():
        raise Refusal(f"There is no file {name}. Check the path; a Hub dataset needs dataset=hub.")
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"{name} is over {size(MAX_BYTES)}. A few MiB of it are enough.")
    return path


def holds_token_ids(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_token_ids(path: Path) -> Tensor:
    """int64 [windows, length], exactly as stored."""
    remedy = "Save integer token ids of shape [windows, length] with numpy.save."
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot read {path}: {first_line(error)}. {remedy}") from error
    if array.dtype.kind not in "iu" or array.ndim != 2 or not len(array) or array.shape[1] < 2:
        raise Refusal(f"{path} holds {array.dtype} of shape {list(array.shape)}. {remedy}")
    return torch.from_numpy(np.array(array, dtype=np.int64, order="C"))


def file_corpus(
    path: Path, column: str | None, encoding: str | None, fallbacks: Fallbacks
) -> Corpus:
    """A file's documents, by its extension. A file of any other kind is one document of text."""
    plain = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
    kind = plain.suffix.lower()
    if kind in _UNREADABLE:
        raise Refusal(f"{kind} files are not read. Export {path} as text, CSV, JSON or Parquet.")

    @cache
    def documents() -> list[Document]:
        if kind == ".parquet":
            return to_documents(read_table(path), column, str(path))
        text = read_text(path, encoding, fallbacks)
        if kind in _JSON:
            return to_documents(_json_rows(text, path, column), column, str(path))
        if kind in _TABLES:
            return to_documents(_csv_rows(text, path, column), column, str(path))
        return to_documents([text], None, str(path))

    return Corpus(str(path), digest(file_digest(path), kind, column, encoding), documents)


def read_table(path: Path) -> Any:
    """A Parquet or JSON Lines file as a `datasets.Dataset`, which is mapped from the disk."""
    from datasets import Dataset
    from datasets.exceptions import DatasetGenerationError

    read = Dataset.from_parquet if path.suffix.lower() == ".parquet" else Dataset.from_json
    folder = cache_folder() / "tables" / file_digest(path)
    try:
        return read(glob.escape(str(path.absolute())), cache_dir=str(folder))
    except (DatasetGenerationError, OSError, ValueError, EOFError) as error:
        cause = first_line(error.__cause__ or error)
        raise Refusal(f"Cannot read {path}: {cause}. Copy or export it again.") from error


def _json_rows(text: str, path: Path, column: str | None) -> Iterator[Any]:
    """The rows in any sequence of JSON values, so that JSON and JSON Lines may swap names."""
    decoder, position = json.JSONDecoder(strict=False), 0
    while start := _NOT_SPACE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            reason = "it nests too deeply" if isinstance(error, RecursionError) else error
            raise Refusal(f"{path} is not valid JSON: {reason}. Mend it there.") from None
        alone = (
            not text[: start.start()].strip() if not _NOT_SPACE.search(text, position) else False
        )
        if alone and isinstance(value, dict):
            value = _unwrapped(value, column)
        yield from value if isinstance(value, list) and not is_chat(value) else [value]


def _unwrapped(value: dict[str, Any], column: str | None) -> Any:
    """The rows in a file's only object, such as {"data": [...]} or {"text": [...]}; else itself."""
    named = text_columns(value, column)
    lists = [key for key in named or value if isinstance(value[key], list)]
    if len(lists) != 1 or len(named) > 1 or is_chat(rows := value[lists[0]]):
        return value
    if named or (len(value) == 1 and not column):
        return [{lists[0]: row} for row in rows] if named else rows
    return rows if all(isinstance(row, dict | list) for row in rows) else value


def _csv_rows(text: str, path: Path, column: str | None) -> Iterator[dict[str, str]]:
    csv.field_size_limit(2**31 - 1)
    header_row, delimiter = _find_header(text, path, column)
    lines = io.StringIO(text)
    header = next(islice(csv.reader(lines, delimiter=delimiter), header_row, None))
    skipped = text.count("\n", 0, lines.tell())
    # A lone column has no separators, so its commas are text even where they are not quoted.
    rows = csv.reader(lines, delimiter=delimiter if len(header) > 1 else "\0", strict=True)
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"it has {len(row)} fields, and the header has {len(header)}")
            if row != header:
                yield dict(zip(header, row + [""] * len(header), strict=False))
    except csv.Error as error:
        reason = "a quoted text goes on after its quote" if "\0" in str(error) else error
        raise Refusal(
            f"Cannot read line {skipped + rows.line_num} of {path}: {reason}. Put text that holds "
            "separators or quotes in double quotes, and double the quotes inside."
        ) from None


def _find_header(text: str, path: Path, column: str | None) -> tuple[int, str]:
    """The first row that names a text column, and the separator that splits it the most."""
    found = []
    for delimiter in ",;\t|":
        rows = csv.reader(io.StringIO(text[: 2**16]), delimiter=delimiter)
        above = 0  # a title has fewer cells than a header: rows as full as it make it data
        for number, row in enumerate(islice(rows, _TITLE_ROWS + 1)):
            cells = sum(bool(cell.strip()) for cell in row)
            if text_columns(row, column) and (cells > above or len(row) == above == 1):
                found.append((number, -len(row), delimiter))
                break
            above = max(above, cells)
    if not found:
        first = text.strip().partition("\n")[0][:100]
        raise Refusal(
            f"{path} has no header with a column named {column or 'text'}; it begins {first!r}. "
            "Add a header, or name the column, as in dataset.column=NAME."
        )
    number, _, delimiter = min(found)
    return number, delimiter
