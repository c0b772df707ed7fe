"""Giving a rounded row its full strength back."""

from dataclasses import dataclass
from typing import Protocol

from quant.solver.grid import Quantized
from quant.solver.rounding import Problem

LIMIT = 1.25  # on a row's factor and its inverse


class Gain(Protocol):
    def restore(self, result: Quantized, problem: Problem) -> Quantized:
        """The same codes, with other scales."""


@dataclass(frozen=True)
class Unbiased:
    """Multiplies each row's scales by (t H tᵀ / q H tᵀ) ^ `power`.

    The q of least loss is t shrunken, plus noise. Noise averages out in later layers, but the
    shrinking compounds through all of them. So this raises L a little, and lowers the end loss.
    """

    power: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.power, int | float) or not 0 <= self.power <= 4:
            raise ValueError("power must be a number from 0 to 4")

    def restore(self, result: Quantized, problem: Problem) -> Quantized:
        if problem.scheme.storage.shares_rows:
            return result
        pull = problem.curvature.times(problem.target)
        ratios = (pull * problem.target).sum(1) / (pull * result.dequantize()).sum(1)
        factors = ratios.nan_to_num(1.0).clamp(1 / LIMIT, LIMIT) ** self.power
        return result.rescaled(factors[:, None], problem.scheme)
