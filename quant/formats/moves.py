"""A packed checkpoint's tensors and schemes, as another target would hold them."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Self

from quant.cli.overrides import compose
from quant.config import ExportConfig
from quant.formats import format_of
from quant.formats.base import Contents, Format, TensorGroup
from quant.formats.conversion import Lossy, convert
from quant.formats.reader import Reader
from quant.model.lazy import LazyModel
from quant.solver import Scheme
from quant.utils.console import Fallbacks
from quant_kernels import PackedWeight

_FINER_GROUPS = (128, 64, 32)
_KEPT_DETAILS = ("method", "calibration")  # of how the checkpoint was made


@cache
def export_defaults(target: str) -> ExportConfig:
    """The command's settings where only the target is given."""
    return compose("export", ExportConfig, {"checkpoint": ".", "out": ".", "target": target})


def contents_of(
    source: LazyModel,
    reader: Reader,
    schemes: dict[str, Scheme],
    max_shard_size: int,
    change: Callable[[str, PackedWeight], PackedWeight] | None = None,
) -> Contents:
    """A packed model's own tensors, with any `change` applied to each matrix.

    A table that has no scheme becomes float32, which holds it exactly.
    """
    floats = source.weights.expected.keys() - source.weights.aliases

    def parts() -> Iterator[TensorGroup]:
        for index in (None, *range(len(source.block_names))):
            part: TensorGroup = {
                **source.weights.read(floats.intersection(source.tensor_names(index)))
            }
            names = [name for name in reader.names if source.in_block(name, index)]
            for name, weight in reader.read(names).items():
                if name in schemes:
                    part[name] = change(name, weight) if change else weight
                else:
                    part[f"{name}.weight"] = weight.dequantize()
            yield part

    in_blocks = [scheme for name, scheme in schemes.items() if name in source.block_shapes]
    [(default, _)] = Counter(in_blocks or schemes.values()).most_common(1)
    details = {key: value for key, value in reader.meta.items() if key in _KEPT_DETAILS}
    return Contents(source, default, schemes, parts, reader.is_reordered(), details, max_shard_size)


@dataclass(frozen=True)
class Move:
    """The choice of each matrix's scheme, on its way from a checkpoint to a target."""

    source: LazyModel
    reader: Reader
    target: Format
    bits: int | None  # the width that the target's name implies

    @classmethod
    def to(cls, source: LazyModel, reader: Reader, target: str) -> Self:
        """With the named target's default settings."""
        settings = export_defaults(target).target
        return cls(source, reader, format_of(settings, source), settings.bits)

    @property
    def changes_target(self) -> bool:
        return self.target.name != self.reader.format.name

    @property
    def block_matrices(self) -> list[str]:
        return [name for name in self.source.block_shapes if name in self.reader.names]

    def fitting(self, name: str) -> Scheme:
        """The first candidate that holds the matrix exactly. Raises `Lossy` if none does."""
        weight = self.reader.matrix(name)
        reasons = []
        for scheme in self.candidates(name):
            try:
                convert(weight, self.reader.schemes[name], scheme, self.target.reorders)
            except Lossy as reason:
                reasons.append(reason)
            else:
                return scheme
        raise Lossy(f"in {name}, {reasons[0]}")

    def sampled_schemes(self) -> dict[str, Scheme]:
        """Every matrix's scheme, having tried only one of each kind. Raises `Lossy`."""
        schemes = {name: self.candidates(name)[0] for name in self.block_matrices}
        tried = {self.reader.schemes[name]: name for name in self.block_matrices}.values()
        schemes |= {name: self.fitting(name) for name in tried}
        return schemes | self.table_schemes(Fallbacks(quiet=True))

    def candidates(self, name: str) -> list[Scheme]:
        """The schemes to try, smallest first. If the target allows none, the one to refuse."""
        old = self.reader.schemes[name]
        length = old.group_length(self.source.shapes[name][1])
        sizes = [old.group_size, *(size for size in _FINER_GROUPS if length % size == 0)]
        schemes = [
            self.target.scheme(bits, size, self.reader.is_symmetric)
            for bits in self._widths(name)
            for size in sizes
        ]
        allowed = [
            scheme
            for scheme in dict.fromkeys(schemes)
            if not self.target.obstacle(self.source, name, scheme)
        ]
        return allowed or schemes[:1]

    def _widths(self, name: str) -> list[int]:
        """A target whose name implies a width has that in its blocks. Any other keeps the width."""
        if self.bits and self.changes_target and name in self.source.block_shapes:
            return [self.bits]
        old = self.reader.schemes[name]
        wide_enough = [bits for bits in self.target.bit_widths if bits >= old.bits]
        if not wide_enough:
            return [self.target.bit_widths[-1]]
        return wide_enough if self.bits else wide_enough[:1]

    def table_schemes(self, fallbacks: Fallbacks) -> dict[str, Scheme]:
        """Those of the packed tables that the target's runtime reads, and that fit exactly."""
        schemes = {}
        for name in sorted(set(self.reader.names) - self.source.block_shapes.keys()):
            if name in self.target.default_outer_bits(self.source) or not self.changes_target:
                with suppress(Lossy):
                    schemes[name] = self.fitting(name)
            if name not in schemes:
                fallbacks.add("tensors", f"{name} is written as float32, which holds it exactly.")
        return schemes
