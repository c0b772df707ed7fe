"""A checkpoint's tensors, with mends laid over them. The files are never touched."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from quant.source.shards import Shards


class OneFile(Shards):
    """A bare state dict."""

    @staticmethod
    def _find(folder: Path) -> tuple[list[Path], dict[str, str]]:
        return [folder], {}


class Overlay(Shards):
    def __init__(self, base: Shards) -> None:
        self.base, self.files, self.stored = base, base.files, dict(base.stored)
        self._makers: dict[str, Callable[[], Tensor]] = {}

    def maker(self, key: str) -> Callable[[], Tensor]:
        """Reads the tensor as it is now, whatever is laid over it later."""
        return self._makers.get(key) or (lambda: self.base.read([key])[key])

    def put(self, key: str, make: Callable[[], Tensor]) -> None:
        like, other = make(), next(iter(self.stored.values()))
        self.stored[key] = replace(
            other, shape=tuple(like.shape), dtype=like.dtype, nbytes=like.nbytes
        )
        self._makers[key] = make

    def change(self, key: str, how: Callable[[Tensor], Tensor]) -> None:
        before = self.maker(key)
        self.put(key, lambda: how(before()).contiguous())

    def drop(self, key: str) -> None:
        del self.stored[key]

    def one(self, key: str) -> Tensor:
        return self.maker(key)()

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        names = list(names)
        made = {name: self._makers[name]().clone() for name in names if name in self._makers}
        return made | self.base.read(name for name in names if name not in made)
