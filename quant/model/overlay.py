"""A `TensorStore` that replaces some of another store's tensors, and never touches the files."""

from collections.abc import Callable, Iterable

from torch import Tensor

from quant.model.store import Stored, TensorStore

Maker = Callable[[], Tensor]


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
