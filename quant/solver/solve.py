"""A method is a choice of parts, and `solve` runs them on the matrices that share an input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from quant.solver.augmentation import OwnText
from quant.solver.curvature import Curvature, factor
from quant.solver.grid import Grid, Quantized, Scheme, round_to_nearest
from quant.solver.guidance import EndLoss
from quant.solver.order import ActOrder, Order
from quant.solver.refinement import Refinement
from quant.solver.rounding import Problem, Rounding
from quant.solver.scaling import Scaling
from quant.solver.shrinkage import Shrinkage
from quant.solver.solution import Solution
from quant.solver.statistics import Statistics
from quant.solver.target import Target
from quant.solver.tuning import BlockTuning, Distillation
from quant.solver.weighting import Weighting
from quant_kernels.dense import linear


@dataclass(frozen=True)
class Method:
    """The solver's parts and knobs. A part that is None is switched off."""

    grid: Grid
    weighting: Weighting | None = None
    scaling: Scaling | None = None
    shrinkage: Shrinkage | None = None
    order: Order | None = None  # None: first column to last
    target: Target | None = None  # None: T = W
    rounding: Rounding | None = None  # None: round to nearest, and use no other part but the grid
    refinement: Refinement | None = None
    augmentation: OwnText | None = None
    guidance: EndLoss | None = None
    tuning: BlockTuning | None = None
    distillation: Distillation | None = None
    damp: float = 0.01
    static_groups: bool = True
    true_sequential: bool = True

    @property
    def follows_float_model(self) -> bool:
        """Whether the float model's activations are needed beside the quantized one's."""
        return bool(self.target or self.tuning or self.distillation)

    @property
    def follows_residual(self) -> bool:
        """Whether a layer that adds to the residual stream aims at the float model's stream."""
        return bool(getattr(self.target, "residual", False))


def solve(
    matrices: list[tuple[Tensor, Scheme]],
    statistics: Statistics,
    method: Method,
    ties: Tensor | None = None,
    fishers: Sequence[Tensor | None] = (),
    backend: str = "auto",
) -> list[Solution]:
    """Quantize each W, float32 [m, n], to its scheme. Changes `statistics` if it scales the inputs.

    `ties` is given where the inputs can be scaled; see `Scaling`. `fishers` holds S [m, m] for
    the matrices that have one; see `EndLoss`. May raise `SingularHessian`.
    """
    if method.rounding is None:
        return [
            nearest(weight, scheme, method.grid, statistics.hessian())
            for weight, scheme in matrices
        ]

    hessian, factors = statistics.hessian(), None
    extra = method.shrinkage.share(len(hessian), statistics.tokens) if method.shrinkage else 0.0
    if method.scaling and ties is not None:
        importance = factor(hessian, method.damp, ActOrder(), shrinkage=extra).importance()
        factors = method.scaling.factors(torch.cat([w for w, _ in matrices]), importance, ties)
        statistics.divide_inputs(factors)
        matrices = [(weight * factors, scheme) for weight, scheme in matrices]

    solutions = []
    curvatures: dict[int | None, Curvature] = {}
    for (weight, scheme), fisher in zip_longest(matrices, fishers):
        length = _whole_group_length(method, scheme, weight.shape[1])
        if length not in curvatures:
            groups = scheme.groups(weight.shape[1], weight.device) if length else None
            curvatures[length] = factor(hessian, method.damp, method.order, groups, extra)
        curvature = curvatures[length]
        target = method.target.aim(weight, statistics, curvature) if method.target else weight
        round_rows = partial(_round, method, curvature, scheme, backend)
        if method.guidance and fisher is not None:
            result = method.guidance.round_rows(target, fisher, round_rows)
        else:
            result = round_rows(target)
        error = relative_error(target, result.dequantize(), hessian)
        solutions.append(Solution(result, factors, error, curvature.damping, curvature.attempts))
    return solutions


def _round(
    method: Method, curvature: Curvature, scheme: Scheme, backend: str, target: Tensor
) -> Quantized:
    assert method.rounding is not None
    problem = Problem(target, curvature, method.grid, scheme, method.static_groups, backend)
    result = method.rounding.round(problem)
    return method.refinement.refine(result, problem) if method.refinement else result


def nearest(weight: Tensor, scheme: Scheme, grid: Grid, hessian: Tensor | None = None) -> Solution:
    """Round to nearest. The undamped `hessian` serves only to measure the error."""
    result = round_to_nearest(weight, grid, scheme)
    return Solution(result, None, relative_error(weight, result.dequantize(), hessian))


def _whole_group_length(method: Method, scheme: Scheme, inputs: int) -> int | None:
    """The length of the groups that the order must keep together, if the rounding asks for that."""
    rounding: Any = method.rounding
    length = scheme.group_length(inputs)
    asks = hasattr(rounding, "takes_whole_groups") and rounding.takes_whole_groups(
        method.grid, length
    )
    return length if asks and method.static_groups else None


def row_losses(difference: Tensor, hessian: Tensor | None) -> Tensor:
    """e H eᵀ [m] for each row e of `difference` [m, n]. No Hessian stands for the identity."""
    weighted = difference if hessian is None else linear(difference, hessian)
    return (weighted * difference).sum(1)


def relative_error(weight: Tensor, rounded: Tensor, hessian: Tensor | None) -> float:
    """‖(W − Q) Y‖² / ‖W Y‖², from the undamped H = Y Yᵀ."""
    signal = float(row_losses(weight, hessian).sum())
    return float(row_losses(weight - rounded, hessian).sum()) / signal if signal > 0 else 0.0
