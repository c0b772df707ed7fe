"""Codebooks: the level that each code stands for. A weight is Q = scale · (levels[code] − zero)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Codebook:
    """A table of 2^bits levels in ascending order, such as NF4's.

    Without a table it is the uniform grid, where each code is its own level. Only that one has
    native and Triton kernels. A format whose codes are in another order maps them as it writes.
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
        """Whether this is the default. A subclass never is, as the kernels would bypass it."""
        return self == UNIFORM

    @property
    def has_kernels(self) -> bool:
        """Whether the native and Triton back ends multiply by a matrix of these levels."""
        return self.is_uniform

    def encode(self, values: Tensor, top: int, overwrite: bool = False) -> Tensor:
        """The code, from 0 to `top`, of the level nearest to each value, in the values' dtype.

        With `overwrite`, the result may take the memory of `values`.
        """
        if not self.levels:
            return (values.round_() if overwrite else values.round()).clamp_(0, top)
        levels = values.new_tensor(self.levels)
        return torch.bucketize(values.contiguous(), (levels[:-1] + levels[1:]) / 2).to(values.dtype)

    def decode(self, codes: Tensor) -> Tensor:
        """The float32 level of each code. The uniform grid returns `codes` itself, not a copy."""
        if not self.levels:
            return codes
        return codes.new_tensor(self.levels, dtype=torch.float32)[codes.long()]


UNIFORM = Codebook()
