"""Damping the Hessian and factoring it as H = (I + A) D (I + A)ᵀ, with no second copy of it.

A Hessian [experts, n, n] gives every tensor here that dimension in front; see batch.py.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quant.solver import cholesky
from quant.solver.cholesky import LEAST_PIVOT, diagonal_of
from quant.solver.order import Order, by_whole_groups
from quant.solver.strips import permute, runs, strips, take_rows
from quant_kernels.dense import is_finite

ATTEMPTS = 8
GROWTH = 10.0  # of the damping, from one attempt to the next
LEAST_RETRY = 1e-6  # the second attempt's damping, if the first had less than a tenth of this
WINDOW = 2048  # the inputs that `estimate_importance` factors together


class SingularHessian(ArithmeticError):
    """No damping that was tried made the Hessian positive definite."""


class NotFinite(ArithmeticError):
    """The Hessian holds a NaN or an infinity, which no damping can fix."""


@dataclass(frozen=True)
class Coupling:
    """The damped H in half the memory, and in the matrix's own order, for coordinate descent."""

    diagonal: Tensor  # H_jj [n]
    ratios: Tensor  # H_kj / H_jj, in bfloat16 [n, n]

    @classmethod
    def of(cls, undamped: Tensor, added: Tensor) -> "Coupling":
        diagonal = diagonal_of(undamped) + added
        ratios = torch.empty(undamped.shape, dtype=torch.bfloat16, device=undamped.device)
        for span in strips(undamped):
            ratios[..., span, :] = undamped[..., span, :] / diagonal[..., None, :]
        diagonal_of(ratios).fill_(1)
        return cls(diagonal, ratios)


@dataclass(frozen=True)
class Curvature:
    """A factored Hessian. `feedback` and `pivots` are in the order of rounding."""

    undamped: Tensor | None  # Y Yᵀ [n, n]; None if `feedback` has taken its memory
    added: Tensor  # [n]: H is that, with this on its diagonal
    order: Tensor  # [n]: the column that is rounded first, second, ...
    feedback: Tensor  # A [n, n], strictly upper triangular
    pivots: Tensor  # D [n]: the cost of a squared rounding error of 1 in each column
    damping: float  # the fraction of the mean diagonal that was added
    attempts: int
    coupling: Coupling | None = None

    def importance(self) -> Tensor:
        """D [n], in the matrix's own order."""
        return self.pivots.gather(-1, self.order.argsort())

    def diagonal(self) -> Tensor:
        """H_jj = D_j + Σ_k A_jk² D_k [n], in the matrix's own order."""
        pivots = self.pivots[..., None, :]
        rest = [(self.feedback[..., s, :].square() * pivots).sum(-1) for s in strips(self.feedback)]
        return (self.pivots + torch.cat(rest, -1)).gather(-1, self.order.argsort())

    def hessian(self, columns: Tensor | slice = slice(None)) -> Tensor:
        """A copy of some rows [k, n] of the damped H, in the matrix's own order."""
        assert self.undamped is not None
        columns = torch.arange(len(self.added), device=self.added.device)[columns]
        rows = self.undamped.index_select(0, columns)
        return rows.scatter_add_(1, columns[:, None], self.added[columns, None])

    def as_columns(self, rows: Tensor) -> Tensor:
        """A copy of `rows` [m, n] as [n, m], in the order of rounding, as the sweep holds them."""
        return take_rows(rows.mT.contiguous(), self.order)

    def as_rows(self, columns: Tensor) -> Tensor:
        """The inverse of `as_columns`."""
        return take_rows(columns, self.order.argsort()).mT.contiguous()

    def residuals(self, rows: Tensor) -> Tensor:
        """R = E (I + A) as columns [n, m], for E [m, n]. For E = T − Q, column j is u_j − Q_j."""
        return cholesky.multiply(self.feedback.mT, self.as_columns(rows), transposed=True)

    def gradient(self, residuals: Tensor) -> Tensor:
        """E H [m, n] = R D (I + A)ᵀ, from the `residuals` of E, which are overwritten."""
        weighted = residuals.mul_(self.pivots[..., None])
        return self.as_rows(cholesky.multiply(self.feedback.mT, weighted, transposed=False))

    def times(self, rows: Tensor) -> Tensor:
        """`rows` [m, n] times H."""
        return self.gradient(self.residuals(rows))

    def divide(self, rows: Tensor) -> Tensor:
        """`rows` [m, n] times H⁻¹."""
        return self.as_rows(cholesky.divide(self.feedback.mT, self.pivots, self.as_columns(rows)))

    def losses(self, rows: Tensor) -> Tensor:
        """e H eᵀ = Σ_j D_j R_j² [m], for each row e of `rows` [m, n]."""
        return self.residuals(rows).square_().mul_(self.pivots[..., None]).sum(-2)

    def undamped_losses(self, rows: Tensor) -> Tensor:
        """‖e Y‖² [m]: the same, less the damping's part."""
        return self.losses(rows) - (rows.square() * self.added[..., None, :]).sum(-1)

    def energy(self, rows: Tensor) -> float:
        """‖E Y‖² for E [m, n]."""
        return max(float(self.undamped_losses(rows).sum()), 0.0)


def factor(
    hessian: Tensor,
    damp: float,
    order: Order | None,
    groups: Tensor | None = None,
    shrinkage: float | Tensor = 0.0,
    overwrite: bool = False,
    backend: str = "auto",
    with_coupling: bool = False,
) -> Curvature:
    """Factor an undamped H [n, n], with the least damping of `damp`, 10·`damp`, ... that works.

    An input that was always 0 is coupled to no other, so its weights are rounded to nearest.
    With `groups` [n], the order keeps the inputs of each group together. `shrinkage` is a further
    fraction of the mean diagonal, which retries leave as it is. `overwrite` destroys `hessian`.
    """
    diagonal = diagonal_of(hessian).clone()
    for attempt, damping, added in _dampings(hessian, damp, shrinkage):
        columns = _columns(hessian, added, order, groups, backend)
        coupling = Coupling.of(hessian, added) if with_coupling else None
        work = hessian if overwrite else hessian.clone(memory_format=torch.contiguous_format)
        diagonal_of(work).add_(added)
        permute(work, columns)
        if (pivots := cholesky.eliminate(work)) is not None:
            undamped, feedback = None if overwrite else hessian, work.tril_(-1).mT
            return Curvature(undamped, added, columns, feedback, pivots, damping, attempt, coupling)
        if overwrite:
            cholesky.restore(work, diagonal.gather(-1, columns))
            permute(work, columns.argsort())
        del work, coupling
    raise AssertionError("`_dampings` ends by raising")


def divide_in_place(rows: Tensor, hessian: Tensor, damp: float, shrinkage: float | Tensor) -> None:
    """Multiply `rows` [m, n] by the damped H⁻¹. The factor borrows the memory of `hessian`."""
    diagonal = diagonal_of(hessian).clone()
    for *_, added in _dampings(hessian, damp, shrinkage):
        diagonal_of(hessian).add_(added)
        try:
            if (pivots := cholesky.eliminate(hessian)) is not None:
                cholesky.divide(hessian, pivots, rows.mT)
                return
        finally:
            cholesky.restore(hessian, diagonal)


def estimate_importance(hessian: Tensor, damp: float, shrinkage: float | Tensor) -> Tensor:
    """D [n] under act-order, in the matrix's own order; exact up to `WINDOW` inputs.

    D_j is the variance of input j that the less active inputs do not explain. The most active of
    those explain most, so it is taken given at least the next `WINDOW` / 2, at a cost linear in n.
    """
    inputs, diagonal = hessian.shape[-1], diagonal_of(hessian)
    order = diagonal.argsort(descending=True, stable=True)
    importance = torch.empty_like(diagonal)
    for *_, added in _dampings(hessian, damp, shrinkage):
        for span in runs(0, max(inputs - WINDOW // 2, 1), WINDOW // 2):
            own = order[..., span.start : span.start + WINDOW]
            window = take_rows(hessian, own)
            window = window.gather(-1, own[..., None, :].expand(*own.shape, own.shape[-1]))
            diagonal_of(window).add_(added.gather(-1, own))
            if (pivots := cholesky.eliminate(window)) is None:
                break
            importance.scatter_(-1, own, pivots)  # the next window replaces the second half
        else:
            break
    return importance


def _dampings(
    hessian: Tensor, damp: float, shrinkage: float | Tensor
) -> Iterator[tuple[int, float, Tensor]]:
    """Yield each attempt's number, damping and addition to the diagonal [n], and then raise.

    A batch has one attempt, so that no matrix gets more damping because another is singular.
    """
    if not is_finite(hessian):
        raise NotFinite
    diagonal = diagonal_of(hessian)
    mean = diagonal.double().mean(-1, keepdim=True).to(diagonal.dtype)
    mean, is_dead = mean + (mean == 0), diagonal == 0
    attempts, damping = ATTEMPTS if hessian.dim() == 2 else 1, damp
    for attempt in range(1, attempts + 1):
        yield attempt, damping, (is_dead * LEAST_PIVOT + damping + shrinkage) * mean
        tried, damping = damping, max(damping * GROWTH, LEAST_RETRY)
    raise SingularHessian(f"singular after {attempts} attempts, with damping up to {tried:g}")


def _columns(
    hessian: Tensor, added: Tensor, order: Order | None, groups: Tensor | None, backend: str
) -> Tensor:
    """The order of rounding [n]. `order` sees H with `added` on its diagonal, and not a copy."""
    inputs, diagonal = hessian.shape[-1], diagonal_of(hessian).clone()
    if order is None:
        return torch.arange(inputs, device=hessian.device).expand(diagonal.shape).contiguous()
    diagonal_of(hessian).add_(added)
    try:
        each = [order.permutation(one, backend) for one in hessian.view(-1, inputs, inputs)]
    finally:
        diagonal_of(hessian).copy_(diagonal)
    columns = torch.stack(each).to(hessian.device).view(diagonal.shape)
    return columns if groups is None else by_whole_groups(columns, groups)
