"""Rounding to nearest (RTN): the baseline, and the fallback for a matrix that cannot be solved."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant.solver.grid import Grid, Quantized, Scheme, fit_grid, shared_super_scales, super_scales
from quant.solver.problem import Problem
from quant.solver.rounding import Rounding
from quant.solver.solution import Solution, relative_error, row_losses
from quant.solver.strips import Workers, row_spans
from quant.solver.transform import Transform
from quant.solver.transformed import nearest_path
from quant.solver.trellis import Trellis


@dataclass(frozen=True)
class Nearest(Rounding):
    """A rounding with no error feedback, for baselines that add other parts to RTN, as AWQ does."""

    needs_hessian, supports_codebooks = False, True

    def round(self, problem: Problem) -> Quantized:
        target, scheme, units = problem.target, problem.scheme, problem.units
        importance = problem.curvature.diagonal()  # no later column makes up for an error
        scales, zeros = fit_grid(problem.grid, target, importance, scheme, units)
        return on_grids(target, scales, zeros, scheme, units)


def round_to_nearest(
    weight: Tensor, grid: Grid, scheme: Scheme, units: Tensor | None = None
) -> Quantized:
    """Each weight of W [m, n] at its nearest level, whatever the inputs are."""
    units = super_scales(weight, scheme) if units is None else units
    scales, zeros = fit_grid(grid, weight, torch.ones_like(weight[0]), scheme, units)
    return on_grids(weight, scales, zeros, scheme, units)


def on_grids(
    weight: Tensor, scales: Tensor, zeros: Tensor, scheme: Scheme, units: Tensor | None
) -> Quantized:
    """Each weight of W [..., m, n] at the nearest level of its group's grid [..., m, groups]."""
    groups = scheme.groups(weight.shape[-1], weight.device)
    codes = scheme.codebook.encode(weight / scales[..., groups] + zeros[..., groups], scheme.top)
    return Quantized(codes.to(torch.uint8), scales, zeros, groups, units, scheme.codebook)


def nearest(
    weight: Tensor,
    scheme: Scheme,
    grid: Grid,
    hessian: Tensor | None = None,
    transform: Transform | None = None,
    backend: str = "auto",
    workers: Workers | None = None,
) -> Solution:
    """Quantize W [m, n]. The undamped `hessian` [n, n] serves only to measure the error.

    The last three arguments are for a trellis, whose `transform` takes the place of the grid.
    """
    if isinstance(scheme.codebook, Trellis):
        return nearest_path(weight, scheme.codebook, transform, hessian, backend, workers)
    device = weight.device if hessian is None else hessian.device
    spans = row_spans(weight, device=device)
    shared = shared_super_scales((weight[span] for span in spans), scheme)
    parts, energies = [], []
    for span in spans:
        rows = weight[span].to(device).float()
        units = None if shared is None else shared[span].to(device)
        parts.append(round_to_nearest(rows, grid, scheme, units))
        errors = rows - parts[-1].dequantize()
        energies.append([float(row_losses(each, hessian).sum()) for each in (errors, rows)])
    return Solution(Quantized.join(parts), None, relative_error(energies))
