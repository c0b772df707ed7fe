"""Damping the Hessian and factoring it as H = (I + A) D (I + A)ᵀ, with no second copy of it."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quant.solver.order import Order, by_whole_groups
from quant.solver.strips import mirror_upper, permute, strips
from quant_kernels.dense import is_finite, linear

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

    undamped: Tensor | None  # Y Yᵀ [n, n]; None if `feedback` has taken its memory
    added: Tensor  # [n]: H is that, with this on its diagonal
    order: Tensor  # [n]: the column that is rounded first, second, ...
    feedback: Tensor  # A [n, n], strictly upper triangular
    pivots: Tensor  # D [n]: what a unit of squared rounding error costs in each column
    damping: float  # the share of the mean diagonal that was added
    attempts: int

    def importance(self) -> Tensor:
        """D [n], in the matrix's own order."""
        return self.pivots[self.order.argsort()]

    def hessian(self, columns: Tensor | slice = slice(None)) -> Tensor:
        """A copy of some rows [k, n] of the damped H, in the matrix's own order."""
        assert self.undamped is not None
        columns = torch.arange(len(self.added), device=self.added.device)[columns]
        rows = self.undamped.index_select(0, columns)
        return rows.scatter_add_(1, columns[:, None], self.added[columns, None])

    def times(self, rows: Tensor) -> Tensor:
        """`rows` [m, n] times H."""
        assert self.undamped is not None
        return linear(rows, self.undamped).addcmul_(rows, self.added)

    def divide(self, rows: Tensor) -> Tensor:
        """`rows` [m, n] times H⁻¹."""
        divided = partial(torch.linalg.solve_triangular, left=False, unitriangular=True)
        rows = divided(self.feedback.T, rows[:, self.order], upper=False) / self.pivots
        return divided(self.feedback, rows, upper=True)[:, self.order.argsort()]

    def energy(self, rows: Tensor) -> float:
        """‖E Y‖² for E [m, n]: Σ_j D_j ‖(E + E A)_j‖², less the damping's part."""
        total = -(rows.square().sum(0) @ self.added)
        rows = rows[:, self.order]
        for span in strips(len(self.order)):
            fed = rows[:, span] + linear(rows[:, : span.stop], self.feedback[: span.stop, span].T)
            total += fed.square_().sum(0) @ self.pivots[span]
        return max(float(total), 0.0)


def factor(
    hessian: Tensor,
    damp: float,
    order: Order | None,
    groups: Tensor | None = None,
    shrinkage: float = 0.0,
    overwrite: bool = False,
    backend: str = "auto",
) -> Curvature:
    """Factor an undamped H [n, n], with the least damping of `damp`, 10·`damp`, ... that works.

    An input that was always 0 is coupled to no other, so its weights are rounded to nearest.
    With `groups` [n], the order keeps the inputs of each group together. `shrinkage` is a further
    share of the mean diagonal, which retries leave as it is. `overwrite` uses up `hessian`.
    """
    if not is_finite(hessian):
        raise NotFinite
    diagonal = hessian.diagonal().clone()
    mean = float(diagonal.double().mean()) or 1.0
    damping = damp
    for attempt in range(1, ATTEMPTS + 1):
        added = ((diagonal == 0) * LEAST_PIVOT + damping + shrinkage).to(diagonal) * mean
        columns = _columns(hessian, added, order, groups, backend)
        work = hessian if overwrite else hessian.clone()
        work.diagonal().copy_(diagonal + added)
        permute(work, columns)
        if (pivots := _eliminate(work)) is not None:
            undamped = None if overwrite else hessian
            return Curvature(undamped, added, columns, work.T, pivots, damping, attempt)
        permute(work, columns.argsort())
        work.diagonal().copy_(diagonal)
        del work
        tried, damping = damping, max(damping * GROWTH, LEAST_RETRY)
    raise SingularHessian(f"singular after {ATTEMPTS} attempts, with damping up to {tried:g}")


def _columns(
    hessian: Tensor, added: Tensor, order: Order | None, groups: Tensor | None, backend: str
) -> Tensor:
    """The order of rounding [n]. `order` sees H with `added` on its diagonal, and not a copy."""
    diagonal = hessian.diagonal().clone()
    hessian.diagonal().add_(added)
    try:
        columns = order.permutation(hessian, backend) if order else torch.arange(len(added))
    finally:
        hessian.diagonal().copy_(diagonal)
    columns = columns.to(hessian.device)
    return columns if groups is None else by_whole_groups(columns, groups)


def _eliminate(matrix: Tensor) -> Tensor | None:
    """Turn H into Aᵀ and return D. If H is singular, leave it as it was and return None.

    This is Cholesky's method from the last column to the first, a strip at a time. It writes only
    on and below the diagonal, so what lies above can restore H.
    """
    spans = strips(len(matrix))
    corners = [matrix[span, span].clone() for span in spans]
    least = LEAST_PIVOT * matrix.diagonal()
    pivots = torch.empty_like(least)
    for span in reversed(spans):
        flipped, failed = torch.linalg.cholesky_ex(matrix[span, span].flip(0, 1))
        upper = flipped.flip(0, 1)  # (I + A)·√D within the strip
        roots = upper.diagonal()
        pivots[span] = roots.square()
        if failed or not (pivots[span] > least[span]).all():
            mirror_upper(matrix)
            for each, corner in zip(spans, corners, strict=True):
                matrix[each, each] = corner
            return None
        panel = torch.linalg.solve_triangular(upper, matrix[span, : span.start], upper=True)
        panel = panel.T.contiguous()
        for rows in strips(span.start):
            matrix[rows, : rows.stop] -= linear(panel[rows], panel[: rows.stop])
        matrix[span, : span.stop] = (torch.cat([panel, upper]) / roots).T
    matrix.tril_(-1)
    return pivots
