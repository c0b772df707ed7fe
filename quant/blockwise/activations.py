"""Activations between blocks, batch by batch: on the device, in host memory or on the disk."""

import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from quant.utils.transfers import Background, upload

_PINNED_WASTE = 1.25  # torch rounds pinned memory up to a power of two


class BatchStore:
    """A list of tensors that are kept at `place` (None: in a file) and handed out on `device`.

    Where that takes a GPU's tensors elsewhere, they travel in the background, and reading them in
    order fetches the next one early.
    """

    def __init__(self, place: torch.device | None, device: torch.device, folder: Path) -> None:
        self.place, self.device, self.folder = place, device, folder
        self._likes: list[Tensor] = []  # on the meta device
        self._kept = _InFile(folder) if place is None else _InMemory(place)
        self._background = Background(device) if device.type == "cuda" and place != device else None
        self._writing: Future[None] | None = None
        self._ahead: dict[int, Future[Tensor]] = {}
        self._last_read = -1

    def __len__(self) -> int:
        return len(self._likes)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def shape(self, index: int) -> torch.Size:
        return self._likes[index].shape

    def append(self, tensor: Tensor) -> None:
        self._likes.append(tensor)
        self[len(self) - 1] = tensor

    def __setitem__(self, index: int, tensor: Tensor) -> None:
        """The caller must leave `tensor` unchanged from now on."""
        self._likes[index] = torch.empty_like(tensor, device="meta")
        background, kept = self._background, self._kept
        if background is None:
            kept.write(index, tensor)
            return

        def write() -> None:
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            staged.copy_(tensor, non_blocking=True)
            background.wait()
            kept.write(index, staged)

        self._ahead.pop(index, None)
        if self._writing:  # so that tensors do not pile up on the GPU
            self._writing.result()
        self._writing = background.submit(write)

    def __getitem__(self, index: int) -> Tensor:
        """A copy, since some blocks change their input in place."""
        tensor = self.peek(index)
        return tensor.clone() if self.place == self.device else tensor

    def peek(self, index: int) -> Tensor:
        """`self[index]`, for a caller that will not change it."""
        if self._background is None:
            return self._kept.read(index, self._likes[index]).to(self.device)
        wanted = self._ahead.pop(index, None) or self._fetch(self._background, index)
        if index in (0, self._last_read + 1) and index + 1 < len(self):
            self._ahead = {index + 1: self._fetch(self._background, index + 1)}
        self._last_read = index
        return wanted.result()

    def _fetch(self, background: Background, index: int) -> Future[Tensor]:
        like, kept, writing = self._likes[index], self._kept, self._writing
        tensor = torch.empty(like.shape, dtype=like.dtype, device=self.device)

        def read() -> Tensor:
            if writing:  # it is over, but may have failed
                writing.result()
            return tensor.copy_(kept.read(index, like, pinned=True), non_blocking=True)

        return background.submit(read)


class _InMemory:
    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._tensors: dict[int, Tensor] = {}

    def write(self, index: int, tensor: Tensor) -> None:
        is_wasteful = 1 << (tensor.nbytes - 1).bit_length() > _PINNED_WASTE * tensor.nbytes
        is_unpinned = is_wasteful and tensor.is_cpu and tensor.is_pinned()
        self._tensors[index] = tensor.to(self._place, copy=is_unpinned)

    def read(self, index: int, like: Tensor, pinned: bool = False) -> Tensor:
        return self._tensors[index].pin_memory() if pinned else self._tensors[index]


class _InFile:
    def __init__(self, folder: Path) -> None:
        self._file = _scratch_file(self, folder)
        self._spans: dict[int, tuple[int, int]] = {}  # each tensor's offset and bytes
        self._end = 0

    def write(self, index: int, tensor: Tensor) -> None:
        # A block may change the hidden size or the type.
        if index not in self._spans or self._spans[index][1] != tensor.nbytes:
            self._spans[index] = self._end, tensor.nbytes
            self._end += tensor.nbytes
        self._file.seek(self._spans[index][0])
        self._file.write(_bytes(tensor.cpu().contiguous()))

    def read(self, index: int, like: Tensor, pinned: bool = False) -> Tensor:
        tensor = torch.empty(like.shape, dtype=like.dtype, pin_memory=pinned)
        self._file.seek(self._spans[index][0])
        self._file.readinto(_bytes(tensor))  # type: ignore[attr-defined]
        return tensor


class Rows:
    """A matrix of up to `capacity` rows, kept in memory or in a file, from which any are taken."""

    def __init__(
        self, capacity: int, place: torch.device | None, device: torch.device, folder: Path
    ) -> None:
        self.place, self.device, self._capacity = place, device, capacity
        self._file = _scratch_file(self, folder) if place is None else None
        self._matrix = torch.empty(0)  # on the meta device, if its values are in the file
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def extend(self, rows: Tensor) -> None:
        """Add a copy of `rows` [count, columns]."""
        if not self._count:
            shape = self._capacity, rows.shape[1]
            self._matrix = rows.new_empty(shape, device=self.place or "meta")
        if self._file:
            self._file.write(_bytes(rows.cpu().contiguous()))
            self._file.flush()
        else:
            self._matrix[self._count : self._count + len(rows)] = rows
        self._count += len(rows)

    def take(self, numbers: Tensor) -> Tensor:
        """Those rows, on the device. `numbers` [count] are on the host, unless the rows are not."""
        if not self._file:
            return upload(self._matrix.index_select(0, numbers), self.device)
        mapped = np.memmap(self._file, np.uint8, "r", 0, (self._count, self._matrix[0].nbytes))
        found = torch.from_numpy(np.asarray(mapped[numbers.numpy()]))
        return upload(found.view(self._matrix.dtype), self.device)


def _scratch_file(owner: object, folder: Path) -> IO[bytes]:
    """It has no name, so that it vanishes even if the process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
