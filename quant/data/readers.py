"""Read the user's files: text, JSON, JSON Lines, CSV, tables, saved datasets and token ids."""

import glob
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant.data import released, tables
from quant.data.corpus import Corpus, Documents
from quant.data.decoding import DECOMPRESSORS, MAX_BYTES, guess_encoding, read_text
from quant.data.layouts import csv_rows, json_rows
from quant.data.rows import to_documents
from quant.errors import Refusal, first_line
from quant.utils.console import Fallbacks, size
from quant.utils.files import cache_folder, digest, file_digest, remembered_digest

Rows = Callable[[], Iterable[Any]]

_ROW_READERS = dict.fromkeys((".json", ".jsonl", ".ndjson"), json_rows)
_ROW_READERS |= dict.fromkeys((".csv", ".tsv"), csv_rows)
_OFFICE_FILES = (".xls", ".xlsx", ".ods", ".doc", ".docx", ".pdf")
_BINARY_FILES = (".zip", ".zst", ".npz", ".pt", ".pkl")


def existing_file(name: str) -> Path:
    """The path of a saved dataset, or of a file that is there and is small enough to read."""
    path = Path(name).expanduser()
    if tables.is_saved_dataset(path):
        return path
    if path.is_dir():
        raise Refusal(f"{name} is a folder, but no saved dataset. Name a file, or use dataset=hub.")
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
    has_windows = array.ndim == 2 and array.shape[0] >= 1 and array.shape[1] >= 2
    if not (has_windows and np.issubdtype(array.dtype, np.integer)):
        raise Refusal(f"{path} holds {array.dtype} of shape {list(array.shape)}. {remedy}")
    return torch.from_numpy(np.array(array, dtype=np.int64, order="C"))


def file_corpus(
    path: Path, column: str | None, encoding: str | None, fallbacks: Fallbacks, key: str = "dataset"
) -> Corpus:
    """A file's documents, by its extension. A file of any other kind is one document of text.

    `key` is the group of settings that `column` and `encoding` are from, for the notes.
    """
    plain = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
    kind, name = plain.suffix.lower(), str(path)
    if kind in _OFFICE_FILES + _BINARY_FILES:
        raise Refusal(f"{kind} files are not read. Export {path} as text, CSV, JSON or Parquet.")
    if path.is_dir() or kind in tables.SUFFIXES:
        if encoding:
            fallbacks.add(key, f"{key}.encoding does not apply to {path}, which is not text.")
        files = _first_shards(path, fallbacks) if path.is_dir() else [path]
        hashes = list(map(remembered_digest, files))
        parts = (hashes, column) if path.is_dir() else (hashes[0], kind, column, encoding)
        table = partial(tables.table_rows, files)
        return _of_rows(name, digest(*parts), table, table, column, fallbacks)

    content = digest(remembered_digest(path), kind, column, encoding)
    today = in_release = encoding or guess_encoding(path)
    if is_legacy := not (encoding or today.startswith("utf")):
        in_release = released.LEGACY_ENCODING
        fallbacks.add(
            "encoding",
            f"{path} is not Unicode, and was read as {today}. That is a guess: if it is wrong, "
            f"set {key}.encoding, or save the file as UTF-8.",
        )
    if read_rows := _ROW_READERS.get(kind):

        def rows(encoding: str) -> Iterator[Any]:
            return read_rows(read_text(path, encoding), path, column)

        now, then = partial(rows, today), partial(rows, in_release)
        return _of_rows(name, content, now, then, column, fallbacks)
    if column:
        fallbacks.add(key, f"{key}.column does not apply to {path}, which is read as one text.")
    earlier = Corpus(name, content, cache(partial(_one_text, path, in_release)))
    documents = cache(partial(_one_text, path, today))
    return Corpus(name, content, documents, released=lambda: earlier) if is_legacy else earlier


def rows_corpus(name: str, rows: Sequence[Any], column: str | None, fallbacks: Fallbacks) -> Corpus:
    """The documents in rows that have been read already, as from the Hub."""

    def as_released() -> Corpus:
        earlier = released.to_documents(rows, column)
        return Corpus(name, digest(list(earlier)), lambda: earlier)

    content = digest(json.dumps(rows, default=lambda _: None), column)  # images have no JSON
    documents = cache(partial(to_documents, rows, column, name, fallbacks))
    return Corpus(name, content, documents, released=as_released)


def _of_rows(
    name: str, content: str, rows: Rows, old_rows: Rows, column: str | None, fallbacks: Fallbacks
) -> Corpus:
    """`old_rows` are the rows as the first release read them."""
    now = cache(lambda: to_documents(rows(), column, name, fallbacks))
    then = cache(lambda: released.to_documents(old_rows(), column))
    return Corpus(name, content, now, released=lambda: Corpus(name, content, then))


def _one_text(path: Path, encoding: str) -> Documents:
    documents = Documents()
    documents.add_text(_stripped(read_text(path, encoding)))
    if not documents:
        raise Refusal(f"{path} holds no text. Name a file or dataset that does.")
    return documents


def _stripped(chunks: Iterable[str]) -> Iterator[str]:
    """The text without the spaces at its ends."""
    has_begun, spaces = False, ""
    for chunk in chunks:
        text = spaces + chunk if has_begun else chunk.lstrip()
        kept = text.rstrip()
        has_begun, spaces = has_begun or bool(kept), text[len(kept) :]
        yield kept


def _first_shards(folder: Path, fallbacks: Fallbacks) -> list[Path]:
    """As many of a saved dataset's files as the limit on one file's size allows."""
    shards = tables.saved_shards(folder)
    totals = accumulate(shard.stat().st_size for shard in shards)
    count = max(sum(total <= MAX_BYTES for total in totals), 1)
    if count < len(shards):
        note = f"Only the first {count} of {len(shards)} files of {folder} are read."
        fallbacks.add("dataset", note)
    return shards[:count]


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
