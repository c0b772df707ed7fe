"""Which scales and zero points a format can hold, so that nothing is rounded a second time.

Some formats hold a group's scale as a small integer times a *super-block scale*, which several
groups share. These are called `units` in signatures and in the journal: float32 [m, groups, 2], one
for the scale and one for the offset scale · zero. They are fixed before any weight is rounded.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_LEAST = 2.0**-24  # float16's smallest step


def storable(scales: Tensor) -> Tensor:
    """Scales as the file will hold them: in float16, and never zero."""
    return scales.clamp(min=_LEAST).half().float()


@dataclass(frozen=True)
class Storage:
    """A float16 scale and an integer zero point for each group."""

    signed: bool = False  # a negative scale turns a symmetric grid's longer side upwards
    offsets: bool = False  # scale · zero is stored, so the zero point need not be an integer
    least_zero: int = 0
    bfloat16: bool = False  # scales must be exact in that type too

    has_super_blocks = False  # whether scales are built from the result of `units`
    restricts_scales = False  # whether they are a type of its own, and not any float16
    shares_rows = False  # whether a super-block spans rows, so that none can be rescaled alone
    is_coarse = False  # whether scales lie too far apart to take a small correction

    def __init_subclass__(cls) -> None:
        """A subclass has these two properties by overriding the methods that they describe."""
        cls.has_super_blocks = cls.units is not Storage.units
        cls.restricts_scales = (cls.scales, cls.sizes) != (Storage.scales, Storage.sizes)

    @property
    def fits_float16(self) -> bool:
        """Whether every scale and zero point is exact in float16, as the kernels hold them."""
        return not (self.offsets or self.restricts_scales)

    @property
    def rescales_rows(self) -> bool:
        """Whether a solved row can be multiplied by any factor, through its scales."""
        return not (self.shares_rows or self.is_coarse)

    @property
    def super_block_groups(self) -> int:
        """How many consecutive groups of a row share a super-block scale."""
        return 1

    def units(self, scales: Tensor, offsets: Tensor) -> Tensor | None:
        """Super-block scales that reach these positive scales and offsets [m, groups]."""
        return None

    def tied(self, changes: Tensor) -> Tensor:
        """`changes` [m, groups], averaged over the groups of each super-block."""
        return changes

    def neighbours(self, scales: Tensor) -> Tensor | None:
        """The scales [candidates, ...] to try around min-max `scales`, if few can be stored."""
        return None

    def scales(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        """The storable scales nearest to `wanted` [m, groups]."""
        sizes = self.sizes(wanted.abs() if self.signed else wanted, units)
        return sizes.copysign(wanted) if self.signed else sizes

    def sizes(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        """`scales`, without their signs."""
        return storable(wanted.bfloat16().float() if self.bfloat16 else wanted)

    def offset(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        """The storable offsets nearest to `wanted` [m, groups]."""
        return wanted.half().float()


@dataclass(frozen=True)
class Affine(Storage):
    """MLX: a scale and an offset, both in `dtype`. Scales are exact in float16 too, for kernels."""

    dtype: str = "float16"

    @classmethod
    def of(cls, dtype: str) -> "Affine":
        return cls(offsets=True, bfloat16=dtype == "bfloat16", dtype=dtype)

    def offset(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        return wanted.to(getattr(torch, self.dtype)).float()


@dataclass(frozen=True)
class Multiples(Storage):
    """llama.cpp's K-quants: `shared` groups in a row have one pair of super-block scales."""

    most: int = 63  # the largest multiple of a super-block scale
    shared: int = 8

    @property
    def super_block_groups(self) -> int:
        return self.shared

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
    """EXL2: a scale is 1², 2², ... or 16² times a super-block scale, multiplied in float16."""

    shares_rows = True

    def units(self, scales: Tensor, offsets: Tensor) -> Tensor:
        return storable(scales.amax(-2, keepdim=True) / 256)[..., None].expand(*scales.shape, 2)

    def tied(self, changes: Tensor) -> Tensor:
        return changes.mean(0).expand_as(changes)

    def sizes(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        assert units is not None
        roots = (wanted / units[..., 0]).clamp(1, 256).sqrt().round()
        return storable(roots.square() * units[..., 0])


@dataclass(frozen=True)
class Tiles(Storage):
    """Block-wise FP8: the same groups of `rows` rows have one scale, which is their min-max one."""

    rows: int = 128

    shares_rows = True

    @property
    def fits_float16(self) -> bool:
        return True

    def units(self, scales: Tensor, offsets: Tensor) -> Tensor:
        largest = self._over_tiles(scales, torch.amax)
        return super().sizes(largest, None)[..., None].expand(*scales.shape, 2)

    def tied(self, changes: Tensor) -> Tensor:
        return self._over_tiles(changes, torch.mean)

    def neighbours(self, scales: Tensor) -> Tensor:
        return scales[None]

    def sizes(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        assert units is not None
        return super().sizes(units[..., 0], None).expand_as(wanted).contiguous()

    def _over_tiles(self, values: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
        bands = values.split(self.rows, dim=-2)
        return torch.cat([reduce(each, -2, keepdim=True).expand_as(each) for each in bands], dim=-2)


@dataclass(frozen=True)
class _SmallFloats(Storage):
    """Scales of a type with so few digits that no gain or tuning step reaches the next one."""

    is_coarse = True

    @property
    def fits_float16(self) -> bool:
        return True

    def tied(self, changes: Tensor) -> Tensor:
        return changes * 0


@dataclass(frozen=True)
class E4M3Scales(_SmallFloats):
    """NVFP4: E4M3's four significant bits. The file's global scale is a power of two.

    That only moves the exponents, so it is chosen as the file is written, when all the matrices
    that share it are known.
    """

    def neighbours(self, scales: Tensor) -> Tensor:
        """An octave has eight. These take the largest weight from above level 6 to below 4."""
        steps = torch.arange(-3, 9, dtype=torch.int32, device=scales.device) << 20
        patterns = self.sizes(scales, None).view(torch.int32) + steps.view(-1, *[1] * scales.dim())
        return storable(patterns.view(torch.float32))

    def sizes(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        fractions, exponents = wanted.clamp(min=_LEAST).frexp()
        return storable(torch.ldexp(fractions.mul_(16).round_(), exponents - 4))


@dataclass(frozen=True)
class PowersOfTwo(_SmallFloats):
    """MXFP4's E8M0. A min-max scale moves so that the largest weight is 3.5 to 7 scales."""

    def neighbours(self, scales: Tensor) -> Tensor:
        nearest = self.sizes(scales, None)
        return storable(torch.stack([nearest, nearest * 2, nearest / 2]))

    def sizes(self, wanted: Tensor, units: Tensor | None) -> Tensor:
        # 3.5 itself must count as reached, though `wanted` may have been rounded to float16.
        _, exponents = (wanted.clamp(min=_LEAST) * (6 / 3.5 + 2**-10)).frexp()
        return storable(torch.ldexp(torch.ones_like(wanted), exponents - 1))
