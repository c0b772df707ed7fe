"""Codebooks: the level that each code stands for. A weight is Q = scale · (levels[code] − zero)."""

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from quant_kernels.table import LARGE, levels_on, round_to_table


@dataclass(frozen=True)
class Codebook:
    """A table of 2^bits levels in ascending order, such as NF4's.

    Without a table it is the uniform grid, where each code is its own level. Levels may repeat.
    A format whose codes are in another order maps them as it writes.
    """

    levels: tuple[float, ...] = ()
    tile: ClassVar[int] = 1  # the side of the squares of weights that are coded together

    def __post_init__(self) -> None:
        levels = tuple(map(float, self.levels))  # so that a list or a tensor can be hashed
        if not all(map(math.isfinite, levels)) or list(levels) != sorted(levels):
            raise ValueError("A codebook's levels must be finite and in ascending order.")
        object.__setattr__(self, "levels", levels)

    @property
    def is_uniform(self) -> bool:
        """Whether this is the default. A subclass never is."""
        return self == UNIFORM

    @property
    def has_kernels(self) -> bool:
        """Whether the native and Triton back ends take it. They would bypass a subclass."""
        return type(self) is Codebook and len(self.levels) <= LARGE

    def check_top(self, top: int) -> None:
        """Kernels index the table by codes from 0 to `top`, unchecked."""
        if top < 1 or (self.levels and len(self.levels) != top + 1):
            raise ValueError(f"Codes from 0 to {top} do not fit {len(self.levels)} levels.")

    def encode(self, values: Tensor, top: int, overwrite: bool = False) -> Tensor:
        """The code, from 0 to `top`, of the level nearest to each value, in the values' dtype.

        With `overwrite`, the result may take the memory of `values`.
        """
        if not self.levels:
            return (values.round_() if overwrite else values.round()).clamp_(0, top)
        return round_to_table(values, self.levels, as_codes=True, overwrite=overwrite)

    def nearest(self, values: Tensor, top: int, overwrite: bool = False) -> Tensor:
        """The level nearest to each float32 value: `decode` after `encode`, in one pass."""
        if self.levels and self.has_kernels:
            return round_to_table(values, self.levels, as_codes=False, overwrite=overwrite)
        return self.decode(self.encode(values, top, overwrite))

    def decode(self, codes: Tensor) -> Tensor:
        """The float32 level of each code. The uniform grid returns `codes` itself, not a copy."""
        if not self.levels:
            return codes
        levels = levels_on(self.levels, codes.device)
        return levels.index_select(0, codes.int().flatten()).view(codes.shape)


UNIFORM = Codebook()
