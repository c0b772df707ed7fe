"""Rounding to nearest: the baseline, and what a matrix gets when it cannot be solved."""

from torch import Tensor

from quant.solver.grid import Grid, Quantized, Scheme, round_to_nearest, shared_units, units_for
from quant.solver.solution import Solution, relative_error
from quant.solver.strips import row_spans
from quant_kernels.dense import linear


def nearest(weight: Tensor, scheme: Scheme, grid: Grid, hessian: Tensor | None = None) -> Solution:
    """Quantize W [m, n]. The undamped `hessian` [n, n] serves only to measure the error."""
    device = weight.device if hessian is None else hessian.device
    spans = row_spans(weight, device=device)
    shared = shared_units((weight[span] for span in spans), scheme)
    parts, energies = [], []
    for span in spans:
        rows = weight[span].to(device).float()
        parts.append(round_to_nearest(rows, grid, scheme, units_for(rows, scheme, shared)))
        errors = rows - parts[-1].dequantize()
        energies.append([float(row_losses(each, hessian).sum()) for each in (errors, rows)])
    return Solution(Quantized.join(parts), None, relative_error(energies))


def row_losses(difference: Tensor, hessian: Tensor | None) -> Tensor:
    """e H eᵀ [m] for each row e of `difference` [m, n]. No Hessian stands for the identity."""
    weighted = difference if hessian is None else linear(difference, hessian)
    return (weighted * difference).sum(1)
