"""Grids: the values Q = scale · (code − zero) that a group of weights may take."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from quant.solver.storage import Storage, storable
from quant_kernels import PackedWeight

_REACH = {2: 0.85, 3: 0.95}  # of the widest group's range, that units must cover; else all of it


@dataclass(frozen=True)
class Scheme:
    """What a file stores for one matrix."""

    bits: int
    group_size: int  # inputs per scale; -1 for a whole row
    symmetric: bool
    storage: Storage = field(default_factory=Storage)

    @property
    def top(self) -> int:
        """The largest code."""
        return 2**self.bits - 1

    @property
    def middle(self) -> int:
        """The zero point of a symmetric grid."""
        return 2 ** (self.bits - 1)

    def group_length(self, inputs: int) -> int:
        return inputs if self.group_size == -1 else min(self.group_size, inputs)

    def group_count(self, inputs: int) -> int:
        return -(-inputs // self.group_length(inputs))

    def groups(self, inputs: int, device: torch.device | None = None) -> Tensor:
        """The group of each input [n], where groups are runs of inputs. The last may be short."""
        return torch.arange(inputs, device=device) // self.group_length(inputs)

    def grouped(self, values: Tensor) -> Tensor:
        """[..., n] as [..., groups, length]. Zeros fill a short last group: every grid holds 0."""
        length = self.group_length(values.shape[-1])
        padding = -values.shape[-1] % length
        return (F.pad(values, (0, padding)) if padding else values).unflatten(-1, (-1, length))


@dataclass(frozen=True)
class Quantized:
    codes: Tensor  # uint8 [m, n]
    scales: Tensor  # float32 [m, groups], each a value that the file can hold
    zeros: Tensor  # float32 [m, groups], likewise
    groups: Tensor  # int64 [n]: the group of each input
    units: Tensor | None = None  # [m, groups, 2]; see storage.py

    def __getitem__(self, rows: int | slice | Tensor) -> "Quantized":
        units = None if self.units is None else self.units[rows]
        return Quantized(self.codes[rows], self.scales[rows], self.zeros[rows], self.groups, units)

    def rows(self, span: slice) -> "Quantized":
        """Some rows; of each expert, if this is a stack."""
        units = None if self.units is None else self.units[..., span, :, :]
        codes, scales, zeros = (x[..., span, :] for x in (self.codes, self.scales, self.zeros))
        return Quantized(codes, scales, zeros, self.groups, units)

    @classmethod
    def join(cls, parts: "list[Quantized]") -> "Quantized":
        """The rows of each part in turn."""
        if len(parts) == 1:
            return parts[0]
        fields = zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
        codes, scales, zeros = (torch.cat(each, dim=-2) for each in fields)
        units = [part.units for part in parts if part.units is not None]
        return cls(codes, scales, zeros, parts[0].groups, torch.cat(units, -3) if units else None)

    def to(self, device: torch.device) -> "Quantized":
        return Quantized(*(each.to(device) for each in vars(self).values() if each is not None))

    def steps(self) -> Tensor:
        """code − zero, in float32 [m, n]."""
        return self.codes - self.zeros.index_select(-1, self.groups)

    def dequantize(self) -> Tensor:
        """Q, in float32 [m, n]."""
        return self.steps() * self.scales.index_select(-1, self.groups)

    def rescaled(self, factors: Tensor, scheme: Scheme) -> "Quantized":
        """The same codes, with each grid times its factor [m, groups or 1].

        Groups that share a unit must share their factor.
        """
        units = None if self.units is None else storable(self.units * factors[..., None])
        scales, zeros = fit_for_file(self.scales * factors, self.zeros, scheme, units)
        return replace(self, scales=scales, zeros=zeros, units=units)

    def pack(self, bits: int) -> PackedWeight:
        parts = self.codes, self.scales, self.zeros, self.groups
        return PackedWeight.from_codes(*parts, bits, self.units)

    @classmethod
    def unpack(cls, packed: PackedWeight) -> "Quantized":
        parts = packed.codes(), packed.scales.float(), packed.zeros().float()
        codes, scales, zeros = (part.T.contiguous() for part in parts)
        units = None if packed.units is None else packed.units.float()
        return cls(codes, scales, zeros, packed.g_idx.long(), units)


class Grid(Protocol):
    def fit(self, weights: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """Scales and zeros [m, groups] for `weights` [m, groups, length].

        `importance` [groups, length] is what a unit of squared error costs in each column.
        A grid may also offer `candidates(weights, scheme)`, as `SearchGrid` does, for trial sweeps.
        """


def extremes(weights: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The range [low, high] that holds each group and 0; about 0 if the scheme is symmetric."""
    low, high = weights.amin(-1).clamp(max=0), weights.amax(-1).clamp(min=0)
    if scheme.symmetric:
        high = torch.maximum(-low, high)
        low = -high
    return low, high


@dataclass(frozen=True)
class MinMaxGrid:
    """The paper's grid: evenly spaced levels from a group's least weight to its greatest."""

    def fit(self, weights: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        low, high = extremes(weights, scheme)
        if scheme.storage.signed:  # the weight of greatest size takes the level at the long end
            peaks = torch.where(weights.amax(-1) == high, high, low)
            return -peaks / scheme.middle, torch.full_like(peaks, scheme.middle)
        scales = storable((high - low) / scheme.top)
        if scheme.symmetric:
            return scales, torch.full_like(scales, scheme.middle)
        zeros = -low / scales
        if scheme.storage.offsets:
            return scales, zeros
        return scales, zeros.round().clamp(0, scheme.top)


def choose_units(weight: Tensor, scheme: Scheme) -> Tensor | None:
    """The units for W [m, n], if its file has any."""
    if type(scheme.storage) is Storage:
        return None
    low, high = extremes(scheme.grouped(weight), scheme)
    reach = _REACH.get(scheme.bits, 1)
    low, high = reach * low, reach * high
    return scheme.storage.units((high - low).float() / scheme.top, -low.float())


def shared_units(spans: Iterable[Tensor], scheme: Scheme) -> Tensor | None:
    """The units [1, groups, 2] of the matrix with these spans of rows, if all rows share them."""
    if not scheme.storage.shares_rows:
        return None
    units = choose_units(torch.stack([rows.abs().amax(0) for rows in spans]), scheme)
    assert units is not None
    return units[:1]


def units_for(rows: Tensor, scheme: Scheme, shared: Tensor | None) -> Tensor | None:
    """The units [m, groups, 2] of some rows [m, n] of a matrix that has those `shared_units`."""
    if shared is None:
        return choose_units(rows, scheme)
    return shared.to(rows.device).expand(len(rows), -1, -1)


def fit_for_file(
    scales: Tensor, zeros: Tensor, scheme: Scheme, units: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """What any grid proposes, moved to values that the file can hold."""
    storage = scheme.storage
    held = storage.scales(scales, units)
    if scheme.symmetric:
        return held, torch.full_like(held, scheme.middle)
    if storage.offsets:  # the grid keeps its centre
        return held, storage.offset(scales * zeros + (held - scales) * scheme.top / 2, units) / held
    return held, zeros.float().round().clamp(storage.least_zero, scheme.top)


def fit_grid(
    grid: Grid, weights: Tensor, importance: Tensor, scheme: Scheme, units: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Scales and zeros [m, groups] for `weights` [m, n] and `importance` [n]."""
    importance = scheme.grouped(importance if weights.dim() == 2 else importance[:, None])
    proposed = grid.fit(scheme.grouped(weights.clone()), importance, scheme)
    return fit_for_file(*proposed, scheme, units)


def round_to_nearest(
    weight: Tensor, grid: Grid, scheme: Scheme, units: Tensor | None = None
) -> Quantized:
    """Each weight of W [m, n] at its nearest level, whatever the inputs are."""
    units = choose_units(weight, scheme) if units is None else units
    scales, zeros = fit_grid(grid, weight, torch.ones_like(weight[0]), scheme, units)
    return on_grids(weight, scales, zeros, scheme, units)


def on_grids(
    weight: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme, units: Tensor | None
) -> Quantized:
    """Each weight of W [..., m, n] at the nearest level of its group's grid [..., m, groups]."""
    groups = scheme.groups(weight.shape[-1], weight.device)
    codes = (weight / scales[..., groups] + zeros[..., groups]).round().clamp(0, scheme.top)
    return Quantized(codes.to(torch.uint8), scales, zeros, groups, units)
