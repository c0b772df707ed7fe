"""Damping the Hessian and factoring it as H = (I + A) D (I + A)ᵀ."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quant.solver.order import Order, by_whole_groups

ATTEMPTS = 8
GROWTH = 10.0  # of the damping, from one attempt to the next
LEAST_RETRY = 1e-6  # the second attempt's damping, if the first had less than a tenth of this
LEAST_PIVOT = 1e-6  # as a share of its diagonal entry: a smaller one is float32 rounding noise


class SingularHessian(ArithmeticError):
    """No damping that was tried made the Hessian positive definite."""


class NotFinite(ArithmeticError):
    """The Hessian holds a NaN or an infinity, which no damping can mend."""


@dataclass(frozen=True)
class Curvature:
    """A factored Hessian. `feedback` and `pivots` are in the order of rounding."""

    hessian: Tensor  # H [n, n], damped, in the matrix's own order
    order: Tensor  # [n]: the column that is rounded first, second, ...
    feedback: Tensor  # A [n, n], strictly upper triangular
    pivots: Tensor  # D [n]: what a unit of squared rounding error costs in each column
    damping: float  # the share of the mean diagonal that was added
    attempts: int

    def importance(self) -> Tensor:
        """D [n], in the matrix's own order."""
        return self.pivots[self.order.argsort()]

    def divide(self, rows: Tensor) -> Tensor:
        """`rows` [m, n] times H⁻¹."""
        divided = partial(torch.linalg.solve_triangular, left=False, unitriangular=True)
        rows = divided(self.feedback.T, rows[:, self.order], upper=False) / self.pivots
        return divided(self.feedback, rows, upper=True)[:, self.order.argsort()]


def factor(
    hessian: Tensor,
    damp: float,
    order: Order | None,
    groups: Tensor | None = None,
    shrinkage: float = 0.0,
) -> Curvature:
    """Factor an undamped H [n, n], with the least damping of `damp`, 10·`damp`, ... that works.

    An input that was always 0 is coupled to no other, so its weights are rounded to nearest.
    With `groups` [n], the order keeps the inputs of each group together. `shrinkage` is a further
    share of the mean diagonal, which retries leave as it is.
    """
    diagonal = hessian.diagonal()
    if not hessian.isfinite().all():
        raise NotFinite
    mean = float(diagonal.double().mean()) or 1.0
    alive = torch.where(diagonal == 0, LEAST_PIVOT * mean, diagonal)
    damping = damp
    for attempt in range(1, ATTEMPTS + 1):
        damped = hessian.clone()
        damped.diagonal().copy_(alive + (damping + shrinkage) * mean)
        columns = order.permutation(damped) if order else torch.arange(len(alive)).to(alive.device)
        columns = columns if groups is None else by_whole_groups(columns, groups)
        # The Cholesky factor of H in reversed order, reversed again, is (I + A)·√D.
        backwards = columns.flip(0)
        lower, failed = torch.linalg.cholesky_ex(damped[backwards].index_select(1, backwards))
        roots = lower.diagonal().clone()
        if not failed and (roots.square() > LEAST_PIVOT * damped.diagonal()[backwards]).all():
            feedback = lower.div_(roots).flip(0, 1).triu_(1)
            return Curvature(damped, columns, feedback, roots.flip(0).square(), damping, attempt)
        tried, damping = damping, max(damping * GROWTH, LEAST_RETRY)
    raise SingularHessian(f"singular after {ATTEMPTS} attempts, with damping up to {tried:g}")
