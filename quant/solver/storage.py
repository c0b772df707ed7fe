"""Which scales and zero points a file can hold, so that nothing is rounded a second time.

Every grid is Q = scale · (code − zero). Some files hold a scale as a small whole number of a
*unit*. Units are float32 [m, groups, 2], of the scale and of the offset scale · zero, and are fixed
before any weight is rounded.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_LEAST = 2.0**-24  # float16's smallest step


def storable(scales: Tensor) -> Tensor:
    """Scales as the file will hold them: in float16, and never zero."""
    return scales.clamp(min=_LEAST).half().float()


@dataclass(frozen=True)
class Storage:
    """A float16 scale and a whole zero point for each group."""

    signed: bool = False  # a negative scale turns a symmetric grid's longer side upwards
    offsets: bool = False  # the file holds scale · zero, so the zero need not be whole
    least_zero: int = 0
    bfloat16: bool = False  # scales must be exact in that type too

    shares_rows = False  # whether all rows have the same units, so that none can be rescaled alone

    def units(self, scales: Tensor, offsets: Tensor) -> Tensor | None:
        """Units that reach as far as these positive scales and offsets [m, groups]."""
        return None

    def tied(self, changes: Tensor) -> Tensor:
        """`changes` [m, groups], averaged over the groups that share a unit."""
        return changes

    def scales(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        sizes = self.sizes(wanted.abs() if self.signed else wanted, units)
        return sizes.copysign(wanted) if self.signed else sizes

    def sizes(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        return storable(wanted.bfloat16().float() if self.bfloat16 else wanted)

    def offset(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        return wanted.half().float()


@dataclass(frozen=True)
class Multiples(Storage):
    """llama.cpp's K-quants: `shared` groups in a row have one pair of float16 units."""

    most: int = 63  # multiple of a unit
    shared: int = 8

    def units(self, scales: Tensor, offsets: Tensor) -> Tensor:
        largest = torch.stack([scales, offsets], dim=-1).unflatten(-2, (-1, self.shared)).amax(-2)
        return storable(largest / self.most).repeat_interleave(self.shared, dim=-2)

    def tied(self, changes: Tensor) -> Tensor:
        return changes.unflatten(1, (-1, self.shared)).mean(2).repeat_interleave(self.shared, dim=1)

    def sizes(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        assert units is not None
        return (wanted / units[..., 0]).round().clamp(1, self.most) * units[..., 0]

    def offset(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        assert units is not None
        return (wanted / units[..., 1]).round().clamp(0, self.most) * units[..., 1]


@dataclass(frozen=True)
class Squares(Storage):
    """EXL2: a scale is 1², 2², ... or 16² of its group's unit, multiplied out in float16."""

    shares_rows = True

    def units(self, scales: Tensor, offsets: Tensor) -> Tensor:
        return storable(scales.amax(0) / 256)[None, :, None].expand(*scales.shape, 2)

    def tied(self, changes: Tensor) -> Tensor:
        return changes.mean(0).expand_as(changes)

    def sizes(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        assert units is not None
        roots = (wanted / units[..., 0]).clamp(1, 256).sqrt().round()
        return storable(roots.square() * units[..., 0])
