"""Error correction: the target T that Q approaches is W, moved to undo earlier layers' errors."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from quant.solver.curvature import divide_in_place
from quant.solver.shrinkage import SamplingNoise
from quant.solver.statistics import Statistics
from quant.solver.strips import times


class Target(Protocol):
    residual: bool  # whether the statistics include the residual stream's error; False if absent

    def shift(self, weight: Tensor, statistics: Statistics, damp: float) -> Tensor | None:
        """T − W in float32 [m, n], for W [m, n]. None leaves W as it is."""


@dataclass(frozen=True)
class CorrectedTarget(Target):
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
        outputs, inputs = weight.shape[-2:]
        # With more rows than inputs, it is cheaper to divide before multiplying by W.
        drift = statistics.sums.get("drift") if outputs > inputs else None
        pull = statistics.take_pull(weight) if drift is None else drift.clone().mT
        if pull is None:
            return None
        ridge = SamplingNoise(self.ridge).share(inputs, statistics.tokens)
        divide_in_place(pull.mul_(self.alpha), statistics.hessian(), damp, ridge)
        return pull if drift is None else times(weight, pull)
