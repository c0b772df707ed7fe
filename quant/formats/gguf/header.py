"""What a GGUF model says before its weights: its metadata, and where each tensor lies."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quant.errors import Refusal, first_line
from quant.formats.gguf.container import FLOATS, package
from quant.model import Stored
from quant.model.kinds import WrongKind

MAGIC = b"GGUF"
_DAMAGE = (ValueError, LookupError, ArithmeticError, struct.error)
_ARRAY = struct.Struct("<IQ")  # the type of its values, and their number
_LENGTH = struct.Struct("<Q")  # of a string


@dataclass(frozen=True)
class Entry:
    """A tensor in a file."""

    kind: str  # llama.cpp's name for its type, in lower case
    shape: tuple[int, ...]  # of its values
    stored: Stored  # floats as they are, and blocks as uint8 [..., bytes of a row]

    @property
    def is_quantized(self) -> bool:
        return self.kind not in FLOATS


@dataclass(frozen=True)
class Header:
    files: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, Entry]

    @property
    def bits_per_weight(self) -> float:
        """Over all tensors, as llama.cpp reports it."""
        entries = self.tensors.values()
        count = sum(math.prod(entry.shape) for entry in entries)
        return 8 * sum(entry.stored.nbytes for entry in entries) / count


def read_header(files: Sequence[Path], with_vocabulary: bool = False) -> Header:
    """Of one file, or of the parts of a split one. Lists of strings are None unless asked for."""
    metadata: dict[str, Any] = {}
    tensors: dict[str, Entry] = {}
    for file in files:
        _check_start(file)
        try:
            keys, own = _read(file, with_vocabulary)
        except _DAMAGE as error:
            if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
                raise WrongKind(
                    f"{file} has tensors of type number {unknown[1]}, which the gguf package "
                    "cannot decode. Name a file of another type."
                ) from error
            raise Refusal(
                f"{file} is damaged or cut short ({first_line(error)}). Download or copy it again."
            ) from error
        metadata, tensors = keys | metadata, tensors | own
    return Header(list(files), metadata, tensors)


def _check_start(file: Path) -> None:
    try:
        with file.open("rb") as handle:
            start = handle.read(32)
    except OSError as error:
        reason = error.strerror or first_line(error)
        raise Refusal(f"Cannot read {file}: {reason}. Download or copy it again.") from error
    if start.startswith(b"version https://git-lfs"):
        raise Refusal(f"{file} is a Git LFS pointer. Run `git lfs pull`.")
    if not MAGIC.startswith(start[:4]):  # a shorter file is refused as cut short
        raise Refusal(f"{file} does not start as a GGUF file does. Download or copy it again.")
    if start[4:8] in (b"\0\0\0\2", b"\0\0\0\3"):  # the version
        raise WrongKind(
            f"{file} is big-endian, as for IBM Z. Name the usual file, or convert a copy with "
            "`gguf-convert-endian FILE little`."
        )
    if start[4:8] == b"\1\0\0\0":
        raise WrongKind(f"{file} has GGUF's version 1, which llama.cpp has dropped too.")


def _read(file: Path, with_strings: bool) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Through the package's reader, but for arrays: it takes many seconds for a vocabulary."""
    gguf, arrays = package(), []

    class Reader(gguf.GGUFReader):  # type: ignore[name-defined]
        def _get_field_parts(self, start: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, raw_type)
            data = memoryview(self.data)
            kind, count = _ARRAY.unpack_from(data, start)
            first = start + _ARRAY.size
            if kind == gguf.GGUFValueType.STRING:
                values, end = _strings(data, first, count, with_strings)
            else:
                numbers = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, first)
                values, end = numbers.tolist(), first + numbers.nbytes
            arrays.append(values)
            return end - start, [self.data[start:end]], [], []

    reader, in_turn = Reader(file), iter(arrays)
    keys = {k: f.contents() if f.types else next(in_turn) for k, f in reader.fields.items()}
    return keys, {tensor.name: _entry(file, tensor) for tensor in reader.tensors}


def _strings(data: memoryview, start: int, count: int, keep: bool) -> tuple[list[str] | None, int]:
    """The strings, each of which follows its length, and where they end."""
    texts, end = [], start
    for _ in range(count):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        if keep:
            texts.append(str(data[start:end], "utf-8", "replace"))
    return texts if keep else None, end


def _entry(file: Path, tensor: Any) -> Entry:
    kind = tensor.tensor_type.name.lower()
    shape = tuple(map(int, tensor.shape[::-1]))  # the file lists the last side first
    sides = shape if kind in FLOATS else (*shape[:-1], tensor.n_bytes // math.prod(shape[:-1]))
    return Entry(
        kind, shape, Stored(file, sides, FLOATS.get(kind, torch.uint8), tensor.data_offset)
    )
