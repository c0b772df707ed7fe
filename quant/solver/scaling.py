"""Per-channel scaling as in AWQ: columns of W go up and their inputs down, at no cost in size."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from quant.solver.grid import Scheme
from quant.solver.statistics import Statistics
from quant.solver.strips import row_spans

LIMIT = 16.0  # on a factor and its inverse, to stay far inside float16's range


class Scaling(Protocol):
    def factors(self, weights: list[Tensor], importance: Tensor, ties: Tensor) -> Tensor:
        """Return c [n], such that each W·c [m, n] is easier to quantize on inputs y / c.

        `importance` [n] is D. Columns with the same number in `ties` [n] must get the same factor.
        """


@runtime_checkable
class ScalingSearch(Protocol):
    """A scaling that needs more than D: the schemes, the Hessian, or the inputs' magnitudes."""

    def search(
        self, matrices: list[tuple[Tensor, Scheme]], statistics: Statistics, ties: Tensor
    ) -> Tensor:
        """Return c [n], as `Scaling.factors` does. `statistics` have `magnitudes` and `peaks`."""


def over_ties(values: Tensor, ties: Tensor, reduce: str = "sum") -> Tensor:
    """For each of `values` [n], the "sum", "mean" or "amax" of those with its number in `ties`."""
    ties = ties.to(values.device)
    reduced = values.new_zeros(int(ties.max()) + 1)
    return reduced.scatter_reduce_(0, ties, values, reduce, include_self=False)[ties]


@dataclass(frozen=True)
class BalancedScaling:
    """c_j = (D_j / ‖W_j‖²) ^ `power`.

    A group's step grows with its weights, so L is about Σ_j D_j / c_j² · Σ_j c_j² ‖W_j‖². By the
    Cauchy-Schwarz inequality a power of 1/4 makes that least. A little less does better on new
    text.
    """

    power: float = 0.2

    def __post_init__(self) -> None:
        if not isinstance(self.power, int | float) or not 0 <= self.power <= 1:
            raise ValueError("power must be a number from 0 to 1")

    def factors(self, weights: list[Tensor], importance: Tensor, ties: Tensor) -> Tensor:
        squares = torch.zeros(len(ties))  # ‖W_j‖², over all the matrices
        for weight in weights:
            for rows in row_spans(weight):
                squares += weight[rows].float().square().sum(0).cpu()
        costs, sizes = (over_ties(x.cpu().double(), ties) + 1e-30 for x in (importance, squares))
        factors = (costs / sizes) ** self.power
        return (factors / factors.median()).clamp(1 / LIMIT, LIMIT).to(importance)
