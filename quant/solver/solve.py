"""A method is a choice of parts, and `solve` runs them on one matrix."""

from dataclasses import dataclass

from torch import Tensor

from quant.solver.curvature import Curvature
from quant.solver.grid import Grid, Quantized, Scheme, round_to_nearest
from quant.solver.order import Order
from quant.solver.rounding import Problem, Rounding
from quant_kernels.dense import linear


@dataclass(frozen=True)
class Method:
    """The solver's parts and knobs. A part that is None is switched off."""

    grid: Grid
    order: Order | None = None  # None: first column to last
    rounding: Rounding | None = None  # None: round to nearest
    damp: float = 0.01
    static_groups: bool = True
    true_sequential: bool = True


def solve(
    weight: Tensor,
    curvature: Curvature | None,
    scheme: Scheme,
    method: Method,
    backend: str = "auto",
) -> Quantized:
    """Quantize W, float32 [m, n]. Without a curvature there is nothing to do but round."""
    if curvature is None or method.rounding is None:
        return round_to_nearest(weight, method.grid, scheme)
    problem = Problem(weight, curvature, method.grid, scheme, method.static_groups, backend)
    return method.rounding.round(problem)


def row_losses(difference: Tensor, hessian: Tensor | None) -> Tensor:
    """e H eᵀ [m] for each row e of `difference` [m, n]. No Hessian stands for the identity."""
    weighted = difference if hessian is None else linear(difference, hessian)
    return (weighted * difference).sum(1)


def relative_error(weight: Tensor, rounded: Tensor, hessian: Tensor | None) -> float:
    """‖(W − Q) Y‖² / ‖W Y‖², from the undamped H = Y Yᵀ."""
    signal = float(row_losses(weight, hessian).sum())
    return float(row_losses(weight - rounded, hessian).sum()) / signal if signal > 0 else 0.0
