"""A `TensorStore` for a container that names and arranges tensors otherwise than transformers."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.model.store import Stored, read_raw

View = tuple[Stored, Callable[[Tensor], Tensor]]  # and the function that undoes the arrangement


class ViewStore:
    """`views` has, under transformers' names, where each tensor lies and how to arrange it."""

    def __init__(self, files: list[Path], views: dict[str, View]) -> None:
        self.files = files
        self.stored: dict[str, Stored] = {}
        self._views = views
        for name, (raw, arrange) in views.items():
            if not 0 <= raw.offset <= raw.file.stat().st_size - raw.nbytes:
                raise Refusal(f"{raw.file} is cut short: it ends before {name}. Copy it again.")
            try:
                like = arrange(torch.empty(raw.shape, dtype=raw.dtype, device="meta"))
            except (RuntimeError, IndexError) as error:
                raise Refusal(f"{name} in {raw.file} does not fit config.json.") from error
            self.stored[name] = Stored(raw.file, tuple(like.shape), like.dtype)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        views = {name: self._views[name] for name in names}
        return {name: arrange(read_raw(raw)).contiguous() for name, (raw, arrange) in views.items()}
