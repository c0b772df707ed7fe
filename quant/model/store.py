"""`TensorStore`, and its implementation for safetensors and `.bin` shards."""

import json
import math
import pickle
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quant.errors import Refusal, first_line, some
from quant.model.kinds import WrongKind
from quant.model.weight_files import INDEX, main_weight_file
from quant.utils.files import file_stamp, read_json

_UNREADABLE = (OSError, SafetensorError, RuntimeError, EOFError, ValueError, KeyError, IndexError)
_BAD_HEADER = (*_UNREADABLE, TypeError, AttributeError)
_MAX_HEADER_BYTES = 10**8  # safetensors' own limit
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Stored:
    """A tensor on disk."""

    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0  # of its first byte, in a file that `read_raw` can read it from

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorStore(Protocol):
    """Named tensors that are read on demand. A store may wrap another and transform its tensors."""

    files: list[Path]  # the files behind it, whose hashes identify the weights
    stored: dict[str, Stored]  # what `read` will return, without the values

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The named tensors, on the CPU. The caller may change them."""


def read_raw(stored: Stored) -> Tensor:
    """safetensors' own reading holds the GIL, and so would stall the thread that feeds a GPU."""
    tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    with stored.file.open("rb") as handle:
        handle.seek(stored.offset)
        if handle.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != stored.nbytes:
            raise Refusal(f"{stored.file} is cut short. Copy the model again.")
    return tensor


def _weight_map(index: Path) -> dict[str, str]:
    """The name of each tensor's shard."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise Refusal(f"{index} has no weight_map from tensors to files. Download it again.")
    if outside := [name for name in files.values() if Path(name).name != name]:
        raise Refusal(f"{index} names {outside[0]}, but shards must lie in the model's folder.")
    return files


def shard_names(index: Path) -> list[str]:
    return sorted(set(_weight_map(index).values()))


def _state_dict(file: Path) -> dict[str, Tensor]:
    """A `.bin` shard's tensors, memory-mapped. Touched pages stay resident until all are freed."""
    state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    if not isinstance(state, dict):
        raise ValueError("it does not hold a state dict")
    for key in ("state_dict", "model"):  # trainers save it beside their own state
        if isinstance(state.get(key), dict):
            state = state[key]
            break
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    if not tensors:
        raise ValueError("it holds no tensors")
    return tensors


def _headers(file: Path) -> dict[str, Stored]:
    if file.suffix != ".safetensors":
        return {key: Stored(file, tuple(t.shape), t.dtype) for key, t in _state_dict(file).items()}
    with safe_open(file, "pt") as shard:
        mapped = {key: shard.get_tensor(key) for key in shard.offset_keys()}
    # The library has checked that the tensors fill the file up to its end, with no gaps.
    offset = file.stat().st_size - sum(tensor.nbytes for tensor in mapped.values())
    headers = {}
    for key, tensor in mapped.items():
        headers[key] = Stored(file, tuple(tensor.shape), tensor.dtype, offset)
        offset += tensor.nbytes
    return headers


def _inspect(file: Path) -> dict[str, Stored] | str:
    """What a shard holds, or what is wrong with it."""
    if not file.is_file():
        return "is missing"
    try:
        with file.open("rb") as handle:
            if handle.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return "is a Git LFS pointer (run `git lfs pull`)"
        return _headers(file)
    except pickle.UnpicklingError as error:
        if "Unsupported global" in str(error):
            raise WrongKind(
                f"{file} holds objects other than tensors, which are never unpickled. If you trust "
                "it, load it yourself, and save the model with `save_pretrained`."
            ) from error
        return "is damaged, or holds objects other than tensors, which are never unpickled"
    except _UNREADABLE as error:
        lost = _cut_off(file)
        reason = f"it ends before {some(lost, 3)}" if lost else first_line(error)
        return f"is damaged or cut short ({reason})"


def _cut_off(file: Path) -> list[str]:
    """The tensors that a truncated safetensors file has lost, in order, if its header is whole.

    safetensors opens no such file. The header is JSON, after 8 bytes that give its length.
    """
    try:
        with file.open("rb") as handle:
            length = int.from_bytes(handle.read(8), "little")
            header = json.loads(handle.read(min(length, _MAX_HEADER_BYTES)))
            data_bytes = file.stat().st_size - handle.tell()
        header.pop("__metadata__", None)
        ends = {name: entry["data_offsets"][1] for name, entry in header.items()}
        lost = [name for name, end in ends.items() if end > data_bytes]
    except _BAD_HEADER:
        return []
    return sorted(lost, key=lambda name: ends[name])


class Shards:
    """The `TensorStore` of a folder's shards, or of one file. All headers are checked at once."""

    def __init__(self, path: Path) -> None:
        main = path
        if path.is_dir():
            main /= main_weight_file(path, [file.name for file in path.iterdir()], path)
        is_index = main.name.endswith(INDEX)
        promised = _weight_map(main) if is_index else {}
        self.files = [path / name for name in shard_names(main)] if is_index else [main]
        self.stored: dict[str, Stored] = {}
        self._stamps = {file: file_stamp(file) for file in self.files}
        problems = []
        for file in self.files:
            found = _inspect(file)
            if isinstance(found, str):
                problems.append(f"{file.name} {found}")
                continue
            self.stored |= found
            expected = [name for name, shard in promised.items() if shard == file.name]
            if lost := [name for name in expected if name not in found]:
                problems.append(f"{file.name} lacks {some(lost)}")
        if problems:
            raise Refusal(f"In {path}, {'; '.join(problems)}. Download or copy the model again.")

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Copies of the named tensors: no shard stays mapped. A shard may not change meanwhile."""
        wanted = {name: self.stored[name] for name in names}
        tensors: dict[str, Tensor] = {}
        for file in sorted({stored.file for stored in wanted.values()}):
            try:
                tensors |= _copies(file, {k: v for k, v in wanted.items() if v.file == file})
            finally:
                if file_stamp(file) != self._stamps[file]:
                    raise Refusal(
                        f"{file} has changed while it was in use. Restore it, and run again."
                    )
        return tensors


def _copies(file: Path, wanted: dict[str, Stored]) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return {name: read_raw(stored) for name, stored in wanted.items()}
    mapped = _state_dict(file)
    return {name: mapped[name].detach().clone() for name in wanted}
