"""A packed checkpoint's tensors and schemes, as another format would hold them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from quant.formats import TARGETS, format_of
from quant.formats.base import DEFAULT_SHARD_BYTES, Contents, Format, TensorGroup
from quant.formats.conversion import Lossy, convert
from quant.formats.reader import Reader
from quant.model.lazy import LazyModel
from quant.solver import Scheme
from quant_kernels import PackedWeight

_FINER_GROUPS = (128, 64, 32)
_KEPT_DETAILS = ("method", "calibration")  # of how the checkpoint was made


def contents_of(
    source: LazyModel,
    reader: Reader,
    schemes: dict[str, Scheme],
    max_shard_size: int = DEFAULT_SHARD_BYTES,
    matrix: Callable[[str], PackedWeight] | None = None,
) -> Contents:
    """A packed model's own tensors. `matrix`, if given, supplies the packed ones by name.

    An embedding or an LM head that has no scheme becomes float32, which holds it exactly.
    """
    floats = source.weights.expected.keys() - source.weights.aliases

    def blocks() -> Iterator[TensorGroup]:
        for index in (None, *range(len(source.block_names))):
            float_names = floats.intersection(source.tensor_names(index))
            block: TensorGroup = {**source.weights.read(float_names)}
            names = [name for name in reader.names if source.in_block(name, index)]
            packed = {name: matrix(name) for name in names} if matrix else reader.read(names)
            for name in names:
                if name in schemes:
                    block[name] = packed.pop(name)
                else:
                    block[f"{name}.weight"] = packed.pop(name).dequantize()
            yield block

    in_blocks = [scheme for name, scheme in schemes.items() if name in source.block_shapes]
    [(default, _)] = Counter(in_blocks or schemes.values()).most_common(1)
    details = {key: value for key, value in reader.meta.items() if key in _KEPT_DETAILS}
    reordered = reader.is_reordered()
    return Contents(source, default, schemes, blocks, reordered, details, max_shard_size)


@dataclass(frozen=True)
class Converter:
    """Finds, for each matrix of a checkpoint, a scheme of `format` that holds it exactly."""

    source: LazyModel
    reader: Reader
    format: Format
    bits: int | None  # the bit-width that the format's name implies

    @classmethod
    def to(cls, source: LazyModel, reader: Reader, target: str) -> Self:
        """To the named format, with its default settings."""
        settings = TARGETS[target](target).defaults()
        return cls(source, reader, format_of(settings, source), settings.bits)

    @property
    def changes_format(self) -> bool:
        return self.format.name != self.reader.format.name

    @property
    def block_matrices(self) -> list[str]:
        return [name for name in self.source.block_shapes if name in self.reader.names]

    @property
    def outer_matrices(self) -> list[str]:
        """The packed embeddings and LM head."""
        return sorted(set(self.reader.names) - self.source.block_shapes.keys())

    def convert(self, name: str) -> tuple[Scheme | None, PackedWeight]:
        """Read a matrix, and put it on the first candidate scheme that holds it exactly.

        If none does, a block's matrix raises `Lossy`, and an outer one is returned unchanged.
        """
        weight, old = self.reader.matrix(name), self.reader.schemes[name]
        reasons = []
        for new in self._candidates(name):
            try:
                return new, convert(weight, old, new, self.format.reorders)
            except Lossy as reason:
                reasons.append(str(reason))
        if name in self.source.block_shapes:
            raise Lossy(f"in {name}, {reasons[0]}")
        return None, weight

    def sampled_schemes(self) -> dict[str, Scheme]:
        """Every matrix's scheme, having converted only one of each kind. Raises `Lossy`."""
        schemes = {name: self._candidates(name)[0] for name in self.block_matrices}
        samples = {self.reader.schemes[name]: name for name in self.block_matrices}.values()
        for name in (*samples, *filter(self._candidates, self.outer_matrices)):
            if scheme := self.convert(name)[0]:
                schemes[name] = scheme
        return schemes

    def _candidates(self, name: str) -> list[Scheme]:
        """The schemes to try, smallest first. If the format allows none, the one to refuse.

        There are none for an outer matrix that the format's runtime would not read packed.
        """
        source, format, old = self.source, self.format, self.reader.schemes[name]
        is_readable = name in source.block_shapes or name in format.default_outer_bits(source)
        if self.changes_format and not is_readable:
            return []
        length = old.group_length(source.shapes[name][1])
        sizes = [old.group_size, *(size for size in _FINER_GROUPS if length % size == 0)]
        symmetric = self.reader.is_symmetric
        schemes = [
            format.scheme(bits, size, symmetric)
            for bits in self._bit_widths(name)
            for size in sizes
        ]
        distinct = dict.fromkeys(schemes)
        return [each for each in distinct if not format.obstacle(source, name, each)] or schemes[:1]

    def _bit_widths(self, name: str) -> list[int]:
        """A format whose name implies a bit-width has it in the blocks. Others keep the old one."""
        if self.bits and self.changes_format and name in self.source.block_shapes:
            return [self.bits]
        offered = self.format.bit_widths
        enough = [bits for bits in offered if bits >= self.reader.schemes[name].bits]
        return (enough if self.bits else enough[:1]) or [offered[-1]]
