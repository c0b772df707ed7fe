"""Grids: the values Q = scale · (levels[code] − zero) that a group of weights may take."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional as F

from quant.solver.activations import ActivationScheme
from quant.solver.storage import Storage, storable
from quant_kernels import PackedWeight
from quant_kernels.codebook import UNIFORM, Codebook

# By bit-width: the share of its groups' largest range that a super-block scale covers, if not all.
_REACH = {2: 0.85, 3: 0.95}


@dataclass(frozen=True)
class Scheme:
    """How a format stores one matrix."""

    bits: int
    group_size: int  # inputs per scale; -1 for a whole row
    symmetric: bool
    storage: Storage = field(default_factory=Storage)
    codebook: Codebook = UNIFORM
    activations: ActivationScheme | None = None  # how the runtime rounds the matrix's inputs

    def __post_init__(self) -> None:
        if not (levels := self.codebook.levels):
            return
        if len(levels) != self.top + 1 or levels[0] == levels[-1]:
            raise ValueError(f"A {self.bits}-bit codebook needs {self.top + 1} unequal levels.")
        if self.symmetric and not levels[0] < 0 < levels[-1]:
            raise ValueError("A symmetric scheme needs a codebook with levels on both sides of 0.")
        if not self.symmetric and (not self.storage.offsets or self.storage.has_super_blocks):
            raise ValueError(
                "A codebook with a table of levels takes neither integer zero points nor offsets "
                "in super-blocks. Make the scheme symmetric, or give it Storage(offsets=True)."
            )

    def __repr__(self) -> str:
        """Cache keys hash this text, so the defaults of later fields must not show in it."""
        shown = (
            f"{k}={value!r}" for k, value in vars(self).items() if value not in (UNIFORM, None)
        )
        return f"Scheme({', '.join(shown)})"

    @property
    def top(self) -> int:
        """The largest code."""
        return 2**self.bits - 1

    @property
    def middle(self) -> int:
        """The zero point of a symmetric grid. A table of levels is centred on 0 already."""
        return 0 if self.codebook.levels else 2 ** (self.bits - 1)

    @property
    def level_range(self) -> tuple[float, float]:
        """The lowest level and the highest."""
        levels = self.codebook.levels or (0, self.top)
        return levels[0], levels[-1]

    @property
    def level_span(self) -> float:
        """The range of weights that a grid covers at a scale of 1."""
        lowest, highest = self.level_range
        return highest - lowest

    def group_length(self, inputs: int) -> int:
        return inputs if self.group_size == -1 else min(self.group_size, inputs)

    def group_count(self, inputs: int) -> int:
        return -(-inputs // self.group_length(inputs))

    def groups(self, inputs: int, device: torch.device | None = None) -> Tensor:
        """The group of each input [n], where groups are runs of inputs. The last may be short."""
        return torch.arange(inputs, device=device) // self.group_length(inputs)

    def grouped(self, values: Tensor) -> Tensor:
        """[..., n] as [..., groups, length]. Zeros pad a short last group: every range holds 0."""
        length = self.group_length(values.shape[-1])
        padding = -values.shape[-1] % length
        return (F.pad(values, (0, padding)) if padding else values).unflatten(-1, (-1, length))


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix, not yet packed. A batch of experts has one more dimension in front."""

    codes: Tensor  # uint8 [m, n]
    scales: Tensor  # float32 [m, groups], each a value that the format can hold
    zeros: Tensor  # float32 [m, groups]: the zero points, likewise
    groups: Tensor  # int64 [n]: the group of each input
    units: Tensor | None = None  # [m, groups, 2]: the super-block scales; see storage.py
    codebook: Codebook = UNIFORM

    row_multiple = 1  # rows can be taken apart only at multiples of this

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __getitem__(self, rows: int | slice | Tensor | tuple[slice, ...]) -> "Quantized":
        units = None if self.units is None else self.units[rows]
        codes, scales, zeros = self.codes[rows], self.scales[rows], self.zeros[rows]
        return replace(self, codes=codes, scales=scales, zeros=zeros, units=units)

    def rows(self, span: slice) -> "Quantized":
        """Some rows of the matrix, or of each expert in a batch."""
        return self[span] if self.codes.dim() == 2 else self[:, span]

    @classmethod
    def join(cls, parts: "list[Quantized]") -> "Quantized":
        """Concatenate the rows of the parts."""
        if len(parts) == 1:
            return parts[0]
        fields = zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
        codes, scales, zeros = (torch.cat(each, dim=-2) for each in fields)
        each_units = [part.units for part in parts if part.units is not None]
        units = torch.cat(each_units, -3) if each_units else None
        return replace(parts[0], codes=codes, scales=scales, zeros=zeros, units=units)

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    def to(self, device: torch.device) -> "Quantized":
        moved: dict[str, Any] = {name: each.to(device) for name, each in self.tensors().items()}
        return replace(self, **moved)

    def steps(self) -> Tensor:
        """levels[code] − zero, which is Q before its scales, in float32 [m, n]."""
        return self.codebook.decode(self.codes) - self.zeros.index_select(-1, self.groups)

    def dequantize(self) -> Tensor:
        """Q, in float32 [m, n]."""
        return self.steps() * self.scales.index_select(-1, self.groups)

    def rescaled(self, factors: Tensor, scheme: Scheme) -> "Quantized":
        """The same codes, with each grid times its factor [m, groups or 1].

        The groups of a super-block must share their factor.
        """
        units = None if self.units is None else storable(self.units * factors[..., None])
        scales, zeros = fit_for_file(self.scales * factors, self.zeros, scheme, units)
        return replace(self, scales=scales, zeros=zeros, units=units)

    def pack(self, bits: int) -> PackedWeight:
        parts = self.codes, self.scales, self.zeros, self.groups
        return PackedWeight.from_codes(*parts, bits, self.units, self.codebook)

    @classmethod
    def unpack(cls, packed: PackedWeight) -> "Quantized":
        parts = packed.codes(), packed.scales.float(), packed.zeros().float()
        codes, scales, zeros = (part.T.contiguous() for part in parts)
        units = None if packed.units is None else packed.units.float()
        return cls(codes, scales, zeros, packed.g_idx.long(), units, packed.codebook)


class Grid(Protocol):
    """Chooses each group's scale and zero point. `Method` says how declarations are read."""

    supports_codebooks: bool = False  # whether it fits `scheme.level_range`, not 0 to `scheme.top`

    def fit(self, weights: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """Scales and zero points [m, groups] for `weights` [m, groups, length].

        `importance` [groups, length] is the cost of a squared error of 1 in each column.
        """


@runtime_checkable
class CandidateGrid(Protocol):
    """What a grid offers in addition if trial sweeps are to choose among its proposals."""

    def candidates(self, weights: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """Scales and zero points [candidates, ...] for `weights` [..., length]."""


def extremes(weights: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The range [low, high] that holds each group and 0; about 0 if the scheme is symmetric."""
    low, high = weights.amin(-1).clamp(max=0), weights.amax(-1).clamp(min=0)
    if scheme.symmetric:
        high = torch.maximum(-low, high)
        low = -high
    return low, high


@dataclass(frozen=True)
class MinMaxGrid:
    """The paper's grid: its levels run from a group's least weight to its greatest."""

    supports_codebooks = True

    def fit(self, weights: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        low, high = extremes(weights, scheme)
        if scheme.storage.signed:  # the weight of greatest size takes the level at the long end
            peaks = torch.where(weights.amax(-1) == high, high, low)
            long_end = max((level - scheme.middle for level in scheme.level_range), key=abs)
            return peaks / long_end, torch.full_like(peaks, scheme.middle)
        scales = storable((high - low) / scheme.level_span)
        if scheme.symmetric:
            return scales, torch.full_like(scales, scheme.middle)
        zeros = -low / scales
        if lowest := scheme.level_range[0]:
            zeros += lowest
        return scales, zeros if scheme.storage.offsets else zeros.round().clamp(0, scheme.top)


def super_scales(rows: Tensor, scheme: Scheme) -> Tensor | None:
    """The super-block scales [m, groups, 2] of `rows` [m, n], if the format has any."""
    if not scheme.storage.has_super_blocks:
        return None
    return _covering(*extremes(scheme.grouped(rows), scheme), scheme)


def shared_super_scales(spans: Iterable[Tensor], scheme: Scheme) -> Tensor | None:
    """`super_scales` of the matrix that these spans of rows make up, if rows share them."""
    if not scheme.storage.shares_rows:
        return None
    peaks = torch.cat([scheme.grouped(rows.abs()).amax(-1) for rows in spans], dim=-2)
    return _covering(-peaks, peaks, scheme)


def _covering(low: Tensor, high: Tensor, scheme: Scheme) -> Tensor | None:
    reach = _REACH.get(scheme.bits, 1)
    low, high = reach * low, reach * high
    return scheme.storage.units((high - low).float() / scheme.level_span, -low.float())


def fit_for_file(
    scales: Tensor, zeros: Tensor, scheme: Scheme, units: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Move the scales and zero points that a grid proposes to values that the format can hold."""
    storage = scheme.storage
    held = storage.scales(scales, units)
    if scheme.symmetric:
        return held, torch.full_like(held, scheme.middle)
    if storage.offsets:  # the grid keeps its centre
        offsets = scales * zeros + (held - scales) * sum(scheme.level_range) / 2
        return held, storage.offset(offsets, units) / held
    return held, zeros.float().round().clamp(storage.least_zero, scheme.top)


def fit_grid(
    grid: Grid, weights: Tensor, importance: Tensor, scheme: Scheme, units: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Scales and zero points [m, groups] for `weights` [m, n] and `importance` [n]."""
    importance = scheme.grouped(importance if weights.dim() == 2 else importance[:, None])
    proposed = grid.fit(scheme.grouped(weights.clone()), importance, scheme)
    return fit_for_file(*proposed, scheme, units)
