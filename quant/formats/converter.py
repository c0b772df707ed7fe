"""A packed checkpoint's tensors and schemes, as another format holds them without loss."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import torch
from torch import Tensor

from quant.formats import TARGETS, format_of
from quant.formats.base import DEFAULT_SHARD_BYTES, Contents, Format, Shape, TensorGroup
from quant.formats.reader import Reader
from quant.formats.trellis import OtherTrellis
from quant.model import LazyModel
from quant.model.lazy import Matrix
from quant.solver import Quantized, Scheme, Trellis
from quant_kernels import PackedWeight, TrellisWeight

_FINER_GROUPS = (128, 64, 32)
_KEPT_DETAILS = ("method", "calibration")  # of how the checkpoint was made


def contents_of(
    source: LazyModel,
    reader: Reader,
    schemes: dict[str, Scheme],
    max_shard_size: int = DEFAULT_SHARD_BYTES,
    matrix: Callable[[str], Matrix] | None = None,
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
    how = reordered, details, max_shard_size
    return Contents(source, default, schemes, blocks, *how, quantizers=reader.quantizers)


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

    @cached_property
    def _mix(self) -> dict[str, Scheme | None]:
        return self.format.mix(self.source)

    @property
    def block_matrices(self) -> list[str]:
        return [name for name in self.source.block_shapes if name in self.reader.names]

    @property
    def outer_matrices(self) -> list[str]:
        """The packed embeddings and LM head."""
        return sorted(set(self.reader.names) - self.source.block_shapes.keys())

    def convert(self, name: str) -> tuple[Scheme | None, Matrix]:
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
        samples = {self._kind(name): name for name in self.block_matrices}.values()
        for name in (*samples, *filter(self._candidates, self.outer_matrices)):
            if scheme := self.convert(name)[0]:
                schemes[name] = scheme
        return schemes

    def _kind(self, name: str) -> tuple[Scheme, Shape | None]:
        """Whether a trellis converts depends on its padding too."""
        scheme = self.reader.schemes[name]
        return scheme, self.source.shapes[name] if isinstance(scheme.codebook, Trellis) else None

    def _candidates(self, name: str) -> list[Scheme]:
        """The schemes to try, smallest first. If the format allows none, the one to refuse.

        There are none for an outer matrix that the format's runtime would not read packed.
        """
        source, format, old = self.source, self.format, self.reader.schemes[name]
        is_trellis = isinstance(old.codebook, Trellis)
        if (not old.codebook.is_uniform or self._mix) and not self.changes_format:
            return [old]
        if mixed := self._mix.get(name):
            return [format.fallback(source, name, mixed) or mixed]
        is_readable = name in source.block_shapes or name in format.default_outer_bits(source)
        if self.changes_format and not (is_readable or is_trellis):
            return []
        length = old.group_length(source.shapes[name][1])
        sizes = [old.group_size, *(size for size in _FINER_GROUPS if length % size == 0)]
        symmetric = self.reader.is_symmetric
        choices = product(self._bit_widths(name), sizes)
        schemes = [format.holding(old, format.scheme(*choice, symmetric)) for choice in choices]
        if name not in source.block_shapes and not old.activations:
            schemes = [replace(each, activations=None) for each in schemes]
        distinct = dict.fromkeys(schemes)
        return [each for each in distinct if not format.obstacle(source, name, each)] or schemes[:1]

    def _bit_widths(self, name: str) -> list[int]:
        """A format whose name implies a bit-width has it in the blocks. Others keep the old one."""
        if self.bits and self.changes_format and name in self.source.block_shapes:
            return [self.bits]
        offered = self.format.bit_widths
        enough = [bits for bits in offered if bits >= self.reader.schemes[name].bits]
        return (enough if self.bits else enough[:1]) or [offered[-1]]


class Lossy(ValueError):
    """The other grid cannot hold a matrix exactly. The message says what it lacks."""


def convert(weight: Matrix, old: Scheme, new: Scheme, reorders: bool) -> Matrix:
    """`weight` in the scheme `new`. Only a format that `reorders` takes act-order groups."""
    if new.activations and new.activations != old.activations:
        raise Lossy(f"the activations would become {new.activations}, which it was not solved for")
    old = replace(old, activations=new.activations)
    if isinstance(weight, TrellisWeight):
        return _on_trellis(weight, old, new)
    if isinstance(new.codebook, Trellis):
        raise Lossy("the weights lie on a grid, and not on a trellis")
    old_groups = weight.g_idx.long()
    is_act_order = not torch.equal(old_groups, old.groups(weight.inputs))
    if is_act_order and not (reorders and old.group_size == new.group_size):
        raise Lossy("its groups follow the activation order, and are not runs of inputs")
    if old != new and not (old.codebook.is_uniform and new.codebook.is_uniform):
        raise Lossy("a codebook with a table of levels converts only to the very same scheme")
    if old == new and new.storage.offsets:
        return weight
    if new.storage.restricts_scales or not new.codebook.is_uniform:
        if old != new:
            raise Lossy("its scales are not multiples of a super-block scale that the format holds")
        return weight

    # `parents` gives, for each new group, the old one whose grid it takes.
    if is_act_order:
        groups = old_groups
        parents = torch.arange(len(weight.scales))
    else:
        groups = new.groups(weight.inputs)
        parents = old_groups[:: new.group_length(weight.inputs)]
    if not torch.equal(parents[groups], old_groups):
        raise Lossy(f"its groups of {old.group_size} do not split into groups of {new.group_size}")
    runs = []
    for rows in map(Quantized.unpack, weight.row_runs()):
        regrouped = Quantized(rows.codes, rows.scales[:, parents], rows.zeros[:, parents], groups)
        runs.append(_on_grid(regrouped, new).pack(new.bits))
    return PackedWeight.join(runs)


def _on_trellis(weight: TrellisWeight, old: Scheme, new: Scheme) -> TrellisWeight:
    """The padding is part of the code, since the Hadamard blocks mix it with the weights."""
    if not isinstance(new.codebook, Trellis):
        raise Lossy("the weights lie on a trellis, and not on a grid")
    if isinstance(old.codebook, OtherTrellis) and old != new:
        raise Lossy(f"the weights lie on {old.codebook}, which the format lacks")
    stored = len(weight.svh), len(weight.suh)
    wanted = new.codebook.padded(weight.outputs), new.codebook.padded(weight.inputs)
    if stored != wanted:
        sides = [" × ".join(map(str, shape)) for shape in (stored, wanted)]
        raise Lossy(f"the trellis covers {sides[0]} weights, where the format's covers {sides[1]}")
    return weight


def _on_grid(old: Quantized, new: Scheme) -> Quantized:
    """The same weights, with scales, zero points and codes that `new` can store."""
    if not torch.equal(old.scales.half().float(), old.scales):
        raise Lossy("its scales are finer than float16")
    if not new.storage.offsets:
        return _with_integer_zeros(old, new)
    offsets = new.storage.offset(old.scales * old.zeros, None)
    if not torch.equal(
        offsets / old.scales.where(old.scales != 0, 1), old.zeros * (old.scales != 0)
    ):
        raise Lossy("its offsets are finer than the format's")
    if old.codes.max() > new.top:
        raise Lossy(f"it has more levels than {new.bits} bits hold")
    return old


def _with_integer_zeros(old: Quantized, new: Scheme) -> Quantized:
    """Shift the codes to a zero point that `new` allows, and mirror a group that then overflows."""
    if not torch.equal(old.zeros.round(), old.zeros):
        raise Lossy("its zero points are not whole numbers")
    steps = old.steps()
    group_of = old.groups.expand_as(steps)
    lowest = torch.zeros_like(old.zeros).scatter_reduce_(1, group_of, steps, "amin")
    highest = torch.zeros_like(old.zeros).scatter_reduce_(1, group_of, steps, "amax")
    zeros, mirrored = _nearest_zeros(old.zeros, new), _nearest_zeros(new.top - old.zeros, new)
    fits = (lowest + zeros >= 0) & (highest + zeros <= new.top)
    signs, zeros = torch.where(fits, 1.0, -1.0), torch.where(fits, zeros, mirrored)
    codes = steps * signs[:, old.groups] + zeros[:, old.groups]
    if codes.min() < 0 or codes.max() > new.top:
        kind = "a symmetric" if new.symmetric else "the format's"
        raise Lossy(f"its levels do not all lie on {kind} grid of {new.bits} bits")
    return Quantized(codes.byte(), old.scales * signs, zeros, old.groups)


def _nearest_zeros(zeros: Tensor, scheme: Scheme) -> Tensor:
    if scheme.symmetric:
        return torch.full_like(zeros, scheme.middle)
    return zeros.clamp(scheme.storage.least_zero, scheme.top)
