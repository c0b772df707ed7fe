"""The target T that Q should approach: W, moved to undo the errors of earlier layers."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from quant.solver.curvature import Curvature
from quant.solver.statistics import Statistics
from quant_kernels.dense import matmul


class Target(Protocol):
    def aim(self, weight: Tensor, statistics: Statistics, curvature: Curvature) -> Tensor:
        """T [m, n], for W [m, n]."""


@dataclass(frozen=True)
class CorrectedTarget:
    """T = W + α (W (X − Y) + R_X − R_Y) Yᵀ H⁻¹.

    At α = 1, L is ‖(R_X + W X) − (R_Y + Q Y)‖² + λ‖W − Q‖² but for a constant. Less than that
    overfits less. `residual` switches the terms in R.
    """

    alpha: float = 0.5
    residual: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.alpha, int | float) or not 0 <= self.alpha <= 2:
            raise ValueError("alpha must be a number from 0 to 2")

    def aim(self, weight: Tensor, statistics: Statistics, curvature: Curvature) -> Tensor:
        drift = statistics.drift
        pull = torch.zeros_like(weight) if drift is None else matmul(weight, drift)
        if self.residual and statistics.residual_drift is not None:
            pull += statistics.residual_drift
        return weight + self.alpha * curvature.divide(pull)
