"""The target T that Q should approach: W, moved to undo the errors of earlier layers."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from quant.solver.curvature import factor
from quant.solver.shrinkage import SamplingNoise
from quant.solver.statistics import Statistics
from quant.solver.strips import row_spans


class Target(Protocol):
    def shift(self, weight: Tensor, statistics: Statistics, damp: float) -> Tensor | None:
        """T − W in float32 [m, n], for W [m, n]. None leaves W as it is."""


@dataclass(frozen=True)
class CorrectedTarget:
    """T = W + α (W (X − Y) + R_X − R_Y) Yᵀ H⁻¹.

    At α = 1, T minimizes ‖(R_X + W X) − (R_Y + T Y)‖² + λ‖W − T‖². This regression is noisy, since
    the errors of all earlier layers are far larger than one layer's own. So its λ is a larger one:
    the damping, plus `ridge` · √(inputs / tokens). `residual` switches the terms in R.
    """

    alpha: float = 0.6
    ridge: float = 4.0
    residual: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.alpha, int | float) or not 0 <= self.alpha <= 2:
            raise ValueError("alpha must be a number from 0 to 2")
        if not isinstance(self.ridge, int | float) or not self.ridge >= 0:
            raise ValueError("ridge must be a number, at least 0")

    def shift(self, weight: Tensor, statistics: Statistics, damp: float) -> Tensor | None:
        if (pull := statistics.take_pull(weight)) is None:
            return None
        ridge = SamplingNoise(self.ridge).share(weight.shape[1], statistics.tokens)
        curvature = factor(statistics.hessian(), damp, None, shrinkage=ridge)
        for rows in row_spans(pull):
            pull[rows] = self.alpha * curvature.divide(pull[rows])
        return pull
