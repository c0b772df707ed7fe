"""A container that is not safetensors, presented under transformers' names."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.model.store import Shards, Stored


@dataclass(frozen=True)
class Place:
    """Where a tensor's bytes lie."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def read(self) -> Tensor:
        data = torch.empty(self.nbytes, dtype=torch.uint8)
        with self.file.open("rb") as handle:
            handle.seek(self.offset)
            if handle.readinto(data.numpy().data) != self.nbytes:
                raise Refusal(f"{self.file} is cut short. Copy the model again.")
        return data.view(self.dtype).view(self.shape)


View = tuple[Place, Callable[[Tensor], Tensor]]  # and what undoes the container's arrangement


class Translated(Shards):
    """`views` says where each tensor lies, and how to arrange it as transformers does."""

    def __init__(self, files: list[Path], views: dict[str, View]) -> None:
        self.files = files
        self.stored = {}
        self._views = views
        for name, (place, arrange) in views.items():
            if not 0 <= place.offset <= place.file.stat().st_size - place.nbytes:
                raise Refusal(f"{place.file} is cut short: it ends before {name}. Copy it again.")
            try:
                like = arrange(torch.empty(place.shape, dtype=place.dtype, device="meta"))
            except (RuntimeError, IndexError) as error:
                raise Refusal(f"{name} in {place.file} does not fit config.json.") from error
            self.stored[name] = Stored(place.file, tuple(like.shape), like.dtype, like.nbytes)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            place, arrange = self._views[name]
            tensors[name] = arrange(place.read()).contiguous()
        return tensors
