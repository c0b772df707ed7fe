"""Grids: the values Q = scale · (code − zero) that a group of weights may take."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import PackedWeight


@dataclass(frozen=True)
class Scheme:
    """What a file stores for one matrix."""

    bits: int
    group_size: int  # inputs per scale; -1 for a whole row
    symmetric: bool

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
    scales: Tensor  # float32 [m, groups], each exact in float16
    zeros: Tensor  # float32 [m, groups], each an integer
    groups: Tensor  # int64 [n]: the group of each input

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return Quantized(self.codes[rows], self.scales[rows], self.zeros[rows], self.groups)

    @classmethod
    def join(cls, parts: "list[Quantized]") -> "Quantized":
        """The rows of each part in turn."""
        fields = zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
        codes, scales, zeros = map(torch.cat, fields)
        return cls(codes, scales, zeros, parts[0].groups)

    def to(self, device: torch.device) -> "Quantized":
        return Quantized(*(tensor.to(device) for tensor in vars(self).values()))

    def steps(self) -> Tensor:
        """code − zero, in float32 [m, n]."""
        return self.codes - self.zeros.index_select(1, self.groups)

    def dequantize(self) -> Tensor:
        """Q, in float32 [m, n]."""
        return self.steps() * self.scales.index_select(1, self.groups)

    def pack(self, bits: int) -> PackedWeight:
        return PackedWeight.from_codes(self.codes, self.scales, self.zeros, self.groups, bits)

    @classmethod
    def unpack(cls, packed: PackedWeight) -> "Quantized":
        parts = packed.codes(), packed.scales.float(), packed.zeros().float()
        codes, scales, zeros = (part.T.contiguous() for part in parts)
        return cls(codes, scales, zeros, packed.g_idx.long())


class Grid(Protocol):
    def fit(self, weights: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """Scales and zeros [m, groups] for `weights` [m, groups, length].

        `importance` [groups, length] is what a unit of squared error costs in each column.
        A grid may also offer `candidates(weights, scheme)`, as `SearchGrid` does, for trial sweeps.
        """


def storable(scales: Tensor) -> Tensor:
    """Scales as the file will hold them: in float16, and never zero."""
    return scales.clamp(min=2.0**-24).half().float()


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
        scales = storable((high - low) / scheme.top)
        if scheme.symmetric:
            return scales, torch.full_like(scales, scheme.middle)
        return scales, (-low / scales).round().clamp(0, scheme.top)


def fit_for_file(scales: Tensor, zeros: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """What any grid proposes, moved to values that the file can hold."""
    if scheme.symmetric:
        zeros = torch.full_like(scales, scheme.middle)
    return storable(scales), zeros.float().round().clamp(0, scheme.top)


def fit_grid(
    grid: Grid, weights: Tensor, importance: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor]:
    """Scales and zeros [m, groups] for `weights` [m, n] and `importance` [n]."""
    return fit_for_file(
        *grid.fit(scheme.grouped(weights.clone()), scheme.grouped(importance), scheme), scheme
    )


def round_to_nearest(weight: Tensor, grid: Grid, scheme: Scheme) -> Quantized:
    """Each weight of W [m, n] at its nearest level, whatever the inputs are."""
    scales, zeros = fit_grid(grid, weight, torch.ones_like(weight[0]), scheme)
    groups = scheme.groups(weight.shape[1], weight.device)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, scheme.top)
    return Quantized(codes.to(torch.uint8), scales, zeros, groups)
