"""`TensorStore`s that replace or rearrange stored tensors, and never touch the files."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.model.store import Stored, TensorStore, read_raw

Maker = Callable[[], Tensor]
View = tuple[Stored, Callable[[Tensor], Tensor]]  # and the function that undoes the arrangement


class Overlay:
    """A replacement is kept as a function that makes the tensor, so that it takes no memory."""

    def __init__(self, base: TensorStore) -> None:
        self.files = base.files
        self.stored = dict(base.stored)
        self._base = base
        self._makers: dict[str, Maker] = {}

    def put(self, key: str, make: Maker) -> None:
        like = make()
        self.stored[key] = Stored(self.files[0], tuple(like.shape), like.dtype)
        self._makers[key] = make

    def change(self, key: str, how: Callable[[Tensor], Tensor]) -> None:
        before = self._maker(key)
        self.put(key, lambda: how(before()).contiguous())

    def drop(self, key: str) -> None:
        del self.stored[key]

    def one(self, key: str) -> Tensor:
        return self._maker(key)()

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        names = list(names)
        made = {name: self._makers[name]().clone() for name in names if name in self._makers}
        return made | self._base.read(name for name in names if name not in made)

    def _maker(self, key: str) -> Maker:
        """Reads the tensor as it is now, whatever replaces it later."""
        return self._makers.get(key) or (lambda: self._base.read([key])[key])


class ViewStore:
    """For a container that names and arranges tensors otherwise than transformers does.

    `views` has, under transformers' names, where each tensor lies and how to arrange it.
    """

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
