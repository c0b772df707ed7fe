"""The packed matrices of a checkpoint in any format, checked before a kernel sees them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from quant.errors import some
from quant.formats.base import Format, InvalidCheckpoint, Shape
from quant.model.lazy import LazyModel
from quant.model.store import Shards
from quant.solver import Scheme
from quant_kernels import PackedWeight


class Reader:
    """Reads the matrices among `shards`. A `LazyModel` calls `rename` and then `check` first."""

    def __init__(self, format: Format, shards: Shards, settings: dict[str, Any]) -> None:
        self.format = format
        self.store = shards
        self.settings = settings  # the config's `quantization_config`
        self.keys = {key for key in shards.stored if key.rpartition(".")[2] in format.suffixes}
        modules = sorted({key.rpartition(".")[0] for key in self.keys})
        self.on_disk = {name: name for name in modules}  # each matrix's name in the files
        self.schemes: dict[str, Scheme] = {}  # known once they are checked
        self._shapes: dict[str, Shape] = {}
        if not modules:
            with self._explained():
                raise InvalidCheckpoint(
                    f"its config says {format.method}, but it holds no packed tensors"
                )

    @property
    def names(self) -> Collection[str]:
        return self.on_disk.keys()

    @property
    def meta(self) -> dict[str, Any]:
        """What the config says of how the checkpoint was made."""
        meta = self.settings.get("meta")
        return meta if isinstance(meta, dict) else {}

    @property
    def is_symmetric(self) -> bool:
        return all(scheme.symmetric for scheme in self.schemes.values())

    def rename(self, module_name: Callable[[str], str]) -> None:
        """Go by the model's names from now on, which the names on disk need not be."""
        self.on_disk = {module_name(name): name for name in self.on_disk.values()}

    def check(self, matrices: dict[str, Shape], unused: list[str]) -> None:
        """Compare the headers with the model's `matrices`, and refuse any tensor left over."""
        self._shapes = matrices
        self.keys.update(filter(self._is_zero_bias, unused))
        if strays := [key for key in unused if key not in self.keys]:
            with self._explained():
                raise InvalidCheckpoint(f"the model has no place for {some(strays)}")
        for name in self.names:
            with self._explained(name):
                if name not in matrices:
                    raise InvalidCheckpoint(f"{name} is packed, but the model has no such matrix")
                try:
                    self.schemes[name] = self._checked_scheme(name, self.on_disk[name])
                except (
                    InvalidCheckpoint
                ):  # a rule may go by the model's name, which saving has converted
                    self.schemes[name] = self._checked_scheme(name, name)

    def read(self, names: Iterable[str]) -> dict[str, PackedWeight]:
        """The named matrices. Raises `InvalidCheckpoint` for values that a kernel must not see."""
        keys = {name: self._keys_of(name) for name in names}
        stored = self.store.read(key for own in keys.values() for key in own.values())
        weights = {}
        for name, own in keys.items():
            parts = {part: stored.pop(key) for part, key in own.items()}
            with self._explained(name):
                weights[name] = self._decoded(name, parts)
        return weights

    def matrix(self, name: str) -> PackedWeight:
        return self.read([name])[name]

    def is_reordered(self) -> bool:
        """Whether some groups are not runs of inputs. Reads only the maps from inputs to groups."""
        keys = (key for key in self.keys if key.endswith("g_idx"))
        return any((self.store.read([key])[key].flatten().diff() < 0).any() for key in keys)

    def _is_zero_bias(self, key: str) -> bool:
        """AutoGPTQ and Optimum long gave every packed layer a bias, even where it had none."""
        is_bias = key.endswith(".bias") and f"{key.removesuffix('.bias')}.qweight" in self.keys
        return is_bias and not self.store.read([key])[key].any()

    def _keys_of(self, name: str) -> dict[str, str]:
        """The key of each part of a matrix that the files hold."""
        keys = {part: f"{self.on_disk[name]}.{part}" for part in self.format.suffixes}
        return {part: key for part, key in keys.items() if key in self.keys}

    def _checked_scheme(self, name: str, in_config: str) -> Scheme:
        shape = self._shapes[name]
        headers = {part: self.store.stored[key] for part, key in self._keys_of(name).items()}
        scheme = self.format.stored_scheme(self.settings, in_config, headers, shape)
        for part, (sides, dtype) in self.format.tensor_specs(shape, scheme).items():
            stored = headers.get(part)
            if stored is None:
                if part in self.format.optional:
                    continue
                raise InvalidCheckpoint(f"{name}.{part} is missing", "missing_tensor")
            is_any_float = part in self.format.any_float and stored.dtype.is_floating_point
            if stored.shape != sides or not (stored.dtype == dtype or is_any_float):
                raise InvalidCheckpoint(
                    f"{name}.{part} is {stored.dtype} {list(stored.shape)}, but bits="
                    f"{scheme.bits} and group_size={scheme.group_size} in its config call for "
                    f"{dtype} {list(sides)}"
                )
        return scheme

    def _decoded(self, name: str, parts: dict[str, torch.Tensor]) -> PackedWeight:
        scheme = self.schemes[name]
        shape = self._shapes[name]
        weight = self.format.decode(parts, shape, scheme)
        if not (weight.scales.half().isfinite().all() and weight.qzeros.isfinite().all()):
            raise InvalidCheckpoint(f"{name}.scales holds a value that is not finite", "not_finite")
        if not torch.equal(weight.g_idx.sort().values.long(), scheme.groups(shape[1])):
            raise InvalidCheckpoint(
                f"{name}.g_idx does not give each group its share of inputs", "g_idx"
            )
        return weight

    @contextmanager
    def _explained(self, module: str | None = None) -> Iterator[None]:
        """Add the folder and the module to what is found unsound within."""
        try:
            yield
        except InvalidCheckpoint as unsound:
            unsound.folder = self.store.files[0].parent
            unsound.module = module
            raise


def reader_of(model: LazyModel) -> Reader | None:
    """A packed model's whole reader: `quant.model` lies below the formats, and knows only part."""
    return model.packed if isinstance(model.packed, Reader) else None
