"""Activations between blocks, batch by batch: on the device, in host memory or on the disk."""

import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_SMALL_BYTES = 2**26


class Store:
    """A list of tensors that are kept at `place` (None: in a file) and handed out on `device`."""

    def __init__(self, place: torch.device | None, device: torch.device, folder: Path) -> None:
        self.place, self.device, self._folder = place, device, folder
        self._tensors: list[Tensor] = []  # on the meta device, if their values are in the file
        self._offsets = [0]
        if place is None:
            folder.mkdir(parents=True, exist_ok=True)
            # It has no name, so that it vanishes even if the process is killed.
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def like(self) -> "Store":
        """An empty store for as much again, which waits in a file unless this one is small."""
        is_small = sum(tensor.nbytes for tensor in self._tensors) <= _SMALL_BYTES
        return Store(self.place if is_small else None, self.device, self._folder)

    def rows(self, index: int, rows: Tensor) -> Tensor:
        """`self[index][rows]`, without reading the other rows."""
        like = self._tensors[index]
        if self.place is not None:
            return like[rows.to(self.place)].to(self.device)
        self._file.flush()
        shape = len(like), like[0].nbytes
        mapped = np.memmap(self._file, np.uint8, "r", self._offsets[index], shape)
        found = torch.from_numpy(np.array(mapped[rows.cpu().numpy()])).view(like.dtype)
        return found.view(len(rows), *like.shape[1:]).to(self.device)

    def shape(self, index: int) -> torch.Size:
        return self._tensors[index].shape

    def append(self, tensor: Tensor) -> None:
        self._tensors.append(tensor.to("meta"))
        self._offsets.append(self._offsets[-1] + tensor.nbytes)
        self[len(self) - 1] = tensor

    def __setitem__(self, index: int, tensor: Tensor) -> None:
        if self.place is not None:
            self._tensors[index] = tensor.to(self.place)
            return
        if tensor.nbytes != self._tensors[index].nbytes:  # a block changed the width or the type
            self._offsets[index] = self._offsets[-1]
            self._offsets[-1] += tensor.nbytes
        self._tensors[index] = tensor.to("meta")
        self._file.seek(self._offsets[index])
        self._file.write(_bytes(tensor.cpu().contiguous()))

    def __getitem__(self, index: int) -> Tensor:
        """A copy, since some blocks change their input in place."""
        if self.place is not None:
            return self._tensors[index].to(self.device, copy=True)
        like = self._tensors[index]
        tensor = torch.empty(like.shape, dtype=like.dtype)
        self._file.seek(self._offsets[index])
        self._file.readinto(_bytes(tensor))
        return tensor.to(self.device)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
