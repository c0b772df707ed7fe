"""The tensors in a folder's safetensors or `.bin` shards: checked at once, read on demand."""

import json
import pickle
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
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
    nbytes: int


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


def _mapped(file: Path) -> dict[str, Tensor]:
    """A shard's tensors, mapped and not read. Touched pages stay resident until all are dropped."""
    if file.suffix == ".safetensors":
        return load_file(file)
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


def _inspect(file: Path) -> dict[str, Stored] | str:
    """What a shard holds, or what is wrong with it."""
    if not file.is_file():
        return "is missing"
    try:
        with file.open("rb") as handle:
            if handle.read(len(_LFS_POINTER)) == _LFS_POINTER:
                return "is a Git LFS pointer (run `git lfs pull`)"
        return {
            name: Stored(file, tuple(tensor.shape), tensor.dtype, tensor.nbytes)
            for name, tensor in _mapped(file).items()
        }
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


def _header(handle: IO[bytes]) -> dict[str, Any]:
    """Read a safetensors file up to its data. The header is JSON, after 8 bytes of its length."""
    header_bytes = int.from_bytes(handle.read(8), "little")
    return json.loads(handle.read(min(header_bytes, _MAX_HEADER_BYTES)))


def _cut_off(file: Path) -> list[str]:
    """The tensors that a truncated safetensors file has lost, in order, if its header is whole.

    safetensors itself opens no such file.
    """
    try:
        with file.open("rb") as handle:
            header = _header(handle)
            data_bytes = file.stat().st_size - handle.tell()
        header.pop("__metadata__", None)
        ends = {name: entry["data_offsets"][1] for name, entry in header.items()}
        lost = [name for name, end in ends.items() if end > data_bytes]
    except _BAD_HEADER:
        return []
    return sorted(lost, key=lambda name: ends[name])


class Shards:
    """A folder's `files` of weights. `stored` describes every tensor, under its name on disk."""

    def __init__(self, folder: Path) -> None:
        self.files, promised = self._find(folder)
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
            raise Refusal(f"In {folder}, {'; '.join(problems)}. Download or copy the model again.")

    @staticmethod
    def _find(folder: Path) -> tuple[list[Path], dict[str, str]]:
        """The shards, and the name of the one that the index promises each tensor in."""
        main = folder / main_weight_file(folder, [path.name for path in folder.iterdir()], folder)
        if not main.name.endswith(INDEX):
            return [main], {}
        return [folder / name for name in shard_names(main)], _weight_map(main)

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {key: stored.dtype for key, stored in self.stored.items()}

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Copies of the named tensors: no shard stays mapped. A shard may not change meanwhile."""

        def file_of(name: str) -> Path:
            return self.stored[name].file

        tensors: dict[str, Tensor] = {}
        for file, wanted in groupby(sorted(names, key=file_of), key=file_of):
            try:
                tensors |= _copies(file, {name: self.stored[name] for name in wanted})
            finally:
                if file_stamp(file) != self._stamps[file]:
                    raise Refusal(
                        f"{file} has changed while it was in use. Restore it, and run again."
                    )
        return tensors


def _copies(file: Path, wanted: dict[str, Stored]) -> dict[str, Tensor]:
    """safetensors' own reading holds the GIL, and so would stop the thread that feeds a GPU."""
    if file.suffix != ".safetensors":
        mapped = _mapped(file)
        return {name: mapped[name].detach().clone() for name in wanted}
    tensors = {}
    with file.open("rb") as handle:
        header = _header(handle)
        start = handle.tell()
        for name, stored in wanted.items():
            tensors[name] = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
            handle.seek(start + header[name]["data_offsets"][0])
            handle.readinto(tensors[name].view(-1).view(torch.uint8).numpy().data)
    return tensors
