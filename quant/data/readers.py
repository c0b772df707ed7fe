"""The user's own files: text, JSON, JSON Lines, CSV, Parquet and token ids."""

import glob
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quant.console import Fallbacks, size
from quant.data.corpus import Corpus, Document, to_documents
from quant.data.decoding import DECOMPRESSORS, MAX_BYTES, read_text
from quant.data.layouts import csv_rows, json_rows
from quant.errors import Refusal, first_line
from quant.files import cache_folder, digest, file_digest

_ROW_READERS = {
    ".json": json_rows,
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".csv": csv_rows,
    ".tsv": csv_rows,
}
_OFFICE_FILES = (".xls", ".xlsx", ".ods", ".doc", ".docx", ".pdf")
_BINARY_FILES = (".zip", ".zst", ".npz", ".pt", ".pkl")


def existing_file(name: str) -> Path:
    """The path of a file that is there, and is small enough to read."""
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
    has_windows = array.ndim == 2 and array.shape[0] >= 1 and array.shape[1] >= 2
    if not (has_windows and np.issubdtype(array.dtype, np.integer)):
        raise Refusal(f"{path} holds {array.dtype} of shape {list(array.shape)}. {remedy}")
    return torch.from_numpy(np.array(array, dtype=np.int64, order="C"))


def file_corpus(
    path: Path, column: str | None, encoding: str | None, fallbacks: Fallbacks
) -> Corpus:
    """A file's documents, by its extension. A file of any other kind is one document of text."""
    plain = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
    kind = plain.suffix.lower()
    if kind in _OFFICE_FILES + _BINARY_FILES:
        raise Refusal(f"{kind} files are not read. Export {path} as text, CSV, JSON or Parquet.")

    @cache
    def documents() -> list[Document]:
        if kind == ".parquet":
            return to_documents(read_table(path), column, str(path))
        text = read_text(path, encoding, fallbacks)
        if read_rows := _ROW_READERS.get(kind):
            return to_documents(read_rows(text, path, column), column, str(path))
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
