"""The packed matrices of a checkpoint in any format, checked before a kernel sees them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from quant.errors import Refusal, some
from quant.formats.base import Format, Shape, Unsound
from quant.solver import Scheme
from quant.source.shards import Shards, Stored
from quant_kernels import PackedWeight


class Reader:
    def __init__(self, format: Format, shards: Shards, settings: dict[str, Any]) -> None:
        self.format, self.shards, self.settings = format, shards, settings
        self.keys = {key for key in shards.stored if key.rpartition(".")[2] in format.parts}
        self.on_disk = {name: name for name in sorted({k.rpartition(".")[0] for k in self.keys})}
        self.schemes: dict[str, Scheme] = {}  # known once they are checked
        self._shapes: dict[str, Shape] = {}
        with self._explained():
            if not self.names:
                raise Unsound(f"its config says {format.method}, but it holds no packed tensors")

    @property
    def names(self) -> Collection[str]:
        return self.on_disk.keys()

    def rename(self, module_name: Callable[[str], str]) -> None:
        """Go by the model's names from now on, which the names on disk need not be."""
        self.on_disk = {module_name(name): name for name in self.on_disk.values()}

    def nbytes(self) -> int:
        """About what the matrices take in memory."""
        sizes = {k: self.shards.stored[k].nbytes for k in self.keys}
        return sum(sizes.values()) * (1 + any(s.bits in (5, 6) for s in self.schemes.values()))

    @contextmanager
    def _explained(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except Unsound as problem:
            text = str(problem).replace("{name}", name)
            raise Refusal(
                f"Cannot load {self.shards.files[0].parent}: {text}. Copy or quantize it again; "
                "quant.doctor may be able to mend it."
            ) from problem

    def _headers(self, name: str) -> dict[str, Stored]:
        keys = {part: f"{self.on_disk[name]}.{part}" for part in self.format.parts}
        return {part: self.shards.stored[key] for part, key in keys.items() if key in self.keys}

    def check(self, matrices: dict[str, Shape], unused: list[str]) -> None:
        """Compare the headers with the model's `matrices`, and refuse any tensor left over."""
        self._shapes = matrices
        with self._explained():
            if strays := [key for key in unused if key not in self.keys]:
                raise Unsound(f"the model has no place for {some(strays)}")
        for name in self.names:
            with self._explained(name):
                if name not in matrices:
                    raise Unsound(f"{name} is packed, but the model has no such matrix")
                self.schemes[name] = self._checked(name, matrices[name])

    def _checked(self, name: str, shape: Shape) -> Scheme:
        format, headers = self.format, self._headers(name)
        scheme = format.stored_scheme(self.settings, self.on_disk[name], headers, shape)
        for part, (sides, dtype) in format.layout(shape, scheme).items():
            if (stored := headers.get(part)) is None:
                if part in format.optional:
                    continue
                raise Unsound(f"{name}.{part} is missing")
            is_any_float = part in format.any_float and stored.dtype.is_floating_point
            if stored.shape != sides or not (stored.dtype == dtype or is_any_float):
                raise Unsound(
                    f"{name}.{part} is {stored.dtype} {list(stored.shape)}, but bits="
                    f"{scheme.bits} and group_size={scheme.group_size} in its config call for "
                    f"{dtype} {list(sides)}"
                )
        return scheme

    def read(self, names: Iterable[str]) -> dict[str, PackedWeight]:
        keys = {
            name: {part: f"{self.on_disk[name]}.{part}" for part in self._headers(name)}
            for name in names
        }
        stored = self.shards.read(key for parts in keys.values() for key in parts.values())
        weights = {}
        for name, own in keys.items():
            scheme, parts = self.schemes[name], {part: stored.pop(key) for part, key in own.items()}
            with self._explained(name):
                weight = weights[name] = self.format.decode(parts, self._shapes[name], scheme)
                if not (weight.scales.half().isfinite().all() and weight.qzeros.isfinite().all()):
                    raise Unsound(f"{name}.scales holds a value that is not finite")
                if not torch.equal(weight.g_idx.sort().values.long(), scheme.groups(weight.inputs)):
                    raise Unsound(f"{name}.g_idx does not give each group its share of inputs")
        return weights
