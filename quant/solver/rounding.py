"""Rounding with error feedback: GPTQ, in the form that needs no inverse (LDLQ).

Column j is rounded at u_j = T_j + Σ_{k<j} (T_k − Q_k) A_kj, and then L = Σ_j D_j ‖u_j − Q_j‖².
"""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from quant.solver.curvature import Curvature
from quant.solver.grid import Grid, Quantized, Scheme, fit_for_file, fit_grid
from quant_kernels.dense import linear
from quant_kernels.sweep import BLOCK, sweep_block, trial_costs


@dataclass(frozen=True)
class Problem:
    """One matrix to round."""

    target: Tensor  # T [m, n]
    curvature: Curvature
    grid: Grid
    scheme: Scheme
    static_groups: bool = True  # False: groups follow the order, and are fitted when reached
    backend: str = "auto"
    units: Tensor | None = None  # [m, groups, 2]; see storage.py


class Rounding(Protocol):
    def round(self, problem: Problem) -> Quantized:
        """Choose the grids and the codes."""


@dataclass(frozen=True)
class Sweep:
    """Each column in turn takes its nearest level, and later columns make up for the error."""

    def takes_whole_groups(self, grid: Grid, length: int) -> bool:
        """Whether groups of `length` inputs get trials, so must stay together in the order."""
        return False

    def round(self, problem: Problem) -> Quantized:
        curvature, scheme = problem.curvature, problem.scheme
        order, feedback = curvature.order, curvature.feedback
        target = problem.target[:, order]  # from here on, columns are in the order of rounding
        inputs = len(order)
        length = scheme.group_length(inputs)
        trying = self.takes_whole_groups(problem.grid, length)
        groups = scheme.groups(inputs, target.device)
        groups = groups[order] if problem.static_groups or length == inputs else groups

        fitted_on_the_way = trying or (not problem.static_groups and length < inputs)
        if fitted_on_the_way:
            scales, zeros = target.new_empty(2, len(target), scheme.group_count(inputs))
            sizes = groups.unique_consecutive(return_counts=True)[1].tolist()
        else:
            scales, zeros = fit_grid(
                problem.grid, problem.target, curvature.importance(), scheme, problem.units
            )
            sizes = [BLOCK] * -(-inputs // BLOCK)
        codes, errors = torch.empty_like(target, dtype=torch.uint8), torch.empty_like(target)

        for span in _spans(0, inputs, sizes):
            # Σ (T_k − Q_k) A_kj over the columns k before the span: one product for all its j.
            carry = linear(errors[:, : span.start], feedback[: span.start, span].T)
            if fitted_on_the_way:
                group = int(groups[span.start])
                units = None if problem.units is None else problem.units[:, group]
                grid = _grid_on_arrival(problem, target[:, span], carry, span, trying, units)
                scales[:, group], zeros[:, group] = grid
            for block in _spans(span.start, span.stop, [BLOCK] * -(-carry.shape[1] // BLOCK)):
                done = slice(span.start, block.start)
                own = carry[:, block.start - span.start : block.stop - span.start]
                block_codes, block_errors = sweep_block(
                    target[:, block].T,
                    (own + errors[:, done] @ feedback[done, block]).T,
                    scales.T[groups[block]],
                    zeros.T[groups[block]],
                    feedback[block, block],
                    scheme.top,
                    problem.backend,
                )
                codes[:, block], errors[:, block] = block_codes.T, block_errors.T

        undo = order.argsort()
        return Quantized(codes[:, undo], scales, zeros, groups[undo], problem.units)


@dataclass(frozen=True)
class TrialSweep(Sweep):
    """A sweep that tries each of the grid's candidates on a group when it gets there.

    Each row takes the candidate that really added least to L. A grid without candidates, or a group
    of more than 128 inputs, gets a plain sweep.
    """

    def takes_whole_groups(self, grid: Grid, length: int) -> bool:
        return hasattr(grid, "candidates") and length <= BLOCK


def _spans(start: int, stop: int, sizes: list[int]) -> list[slice]:
    ends = [min(start + end, stop) for end in accumulate(sizes)]
    return [slice(first, end) for first, end in pairwise([start, *ends])]


def _grid_on_arrival(
    problem: Problem, target: Tensor, carry: Tensor, span: slice, trying: bool, units: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Scales and zeros [m] for the group at `span`, whose `target` and `carry` are [m, length]."""
    scheme = problem.scheme
    feedback, pivots = problem.curvature.feedback[span, span], problem.curvature.pivots[span]
    # The weights as GPTQ has updated them by now: T + carry · (I + A)⁻¹.
    updated = target + torch.linalg.solve_triangular(
        feedback, carry, upper=True, left=False, unitriangular=True
    )
    if not trying:
        scales, zeros = fit_grid(problem.grid, updated, pivots, scheme)
        return scales[:, 0], zeros[:, 0]
    grid: Any = problem.grid
    scales, zeros = grid.candidates(updated, scheme)
    scales, zeros = fit_for_file(scales, zeros, scheme, units)
    costs = trial_costs(
        target.T, carry.T, scales, zeros, feedback, pivots, scheme.top, problem.backend
    )
    best = costs.min(0, keepdim=True).indices
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]
