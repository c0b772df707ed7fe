"""Rescaling each row, to undo the shrinkage that rounding causes."""

from dataclasses import dataclass
from typing import Protocol

from quant.solver.grid import Quantized
from quant.solver.problem import Problem, ProblemPart
from quant_kernels.precision import float32_products

LIMIT = 1.25  # on a row's factor and its inverse


class Gain(ProblemPart, Protocol):
    def restore(self, result: Quantized, problem: Problem) -> Quantized:
        """Return the same codes with corrected scales."""


@dataclass(frozen=True)
class Unbiased:
    """Multiplies each row's scales by (t H tᵀ / q H tᵀ) ^ `power`.

    The row q of least loss is a shrunken t plus noise. Noise averages out in later layers, but
    the shrinkage compounds through them. So this raises L a little, and lowers the end loss.
    """

    power: float = 1.0

    needs_hessian, supports_codebooks = False, True

    def __post_init__(self) -> None:
        if not isinstance(self.power, int | float) or not 0 <= self.power <= 4:
            raise ValueError("power must be a number from 0 to 4")

    @float32_products(tf32=True)
    def restore(self, result: Quantized, problem: Problem) -> Quantized:
        if not problem.scheme.storage.rescales_rows:
            return result
        lost = problem.take_gradient(result).mul_(problem.target).sum(-1)  # (t − q) H tᵀ
        energy = problem.curvature.losses(problem.target)
        ratios = energy / (energy - lost)
        factors = ratios.nan_to_num(1.0).clamp(1 / LIMIT, LIMIT) ** self.power
        return result.rescaled(factors[..., None], problem.scheme)
