"""Rounding with error feedback: GPTQ, in the form that needs no inverse (LDLQ).

Column j is rounded at u_j = T_j + Σ_{k<j} (T_k − Q_k) A_kj, and then L = Σ_j D_j ‖u_j − Q_j‖².
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from quant.solver.curvature import Curvature
from quant.solver.grid import Grid, Quantized, Scheme, fit_for_file, fit_grid
from quant.solver.strips import runs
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
        inputs = problem.target.shape[1]
        length = problem.scheme.group_length(inputs)
        if self.takes_whole_groups(problem.grid, length):
            return _sweep_by_groups(problem, _best_trial)
        if not problem.static_groups and length < inputs:
            return _sweep_by_groups(problem, _plain_fit)
        return _sweep_on_fixed_grids(problem)


@dataclass(frozen=True)
class TrialSweep(Sweep):
    """A sweep that tries each of the grid's candidates on a group when it gets there.

    Each row takes the candidate that really added least to L. A grid without candidates, or a group
    of more than 128 inputs, gets a plain sweep.
    """

    def takes_whole_groups(self, grid: Grid, length: int) -> bool:
        return hasattr(grid, "candidates") and length <= BLOCK


class _Columns:
    """A sweep under way. All its matrices [m, n] have their columns in the order of rounding."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.target = problem.target[:, problem.curvature.order]
        self.errors = torch.empty_like(self.target)  # T − Q
        self.codes = torch.empty_like(self.target, dtype=torch.uint8)

    def carry(self, span: slice) -> Tensor:
        """Σ_k (T_k − Q_k) A_kj over all k before `span`: one product for all its j."""
        done = slice(span.start)
        return linear(self.errors[:, done], self.problem.curvature.feedback[done, span].T)

    def round(self, block: slice, carry: Tensor, scales: Tensor, zeros: Tensor) -> None:
        """The loop over a block's columns, on grids [columns or 1, m]. It is a kernel."""
        feedback = self.problem.curvature.feedback[block, block]
        top, backend = self.problem.scheme.top, self.problem.backend
        target = self.target[:, block]
        codes, errors = sweep_block(target.T, carry.T, scales, zeros, feedback, top, backend)
        self.codes[:, block], self.errors[:, block] = codes.T, errors.T

    def result(self, scales: Tensor, zeros: Tensor, groups: Tensor) -> Quantized:
        undo = self.problem.curvature.order.argsort()
        return Quantized(self.codes[:, undo], scales, zeros, groups[undo], self.problem.units)


def _sweep_on_fixed_grids(problem: Problem) -> Quantized:
    """The paper's Algorithm 1: fit every grid first, then round 128 columns at a time."""
    scheme, order = problem.scheme, problem.curvature.order
    importance = problem.curvature.importance()
    scales, zeros = fit_grid(problem.grid, problem.target, importance, scheme, problem.units)
    groups = scheme.groups(len(order), order.device)[order]
    columns = _Columns(problem)
    for block in runs(0, len(order), BLOCK):
        own = groups[block]
        columns.round(block, columns.carry(block), scales.T[own], zeros.T[own])
    return columns.result(scales, zeros, groups)


@dataclass(frozen=True)
class _Group:
    """A group of k inputs, as the sweep finds it on arrival."""

    target: Tensor  # [m, k]
    carry: Tensor  # [m, k]
    feedback: Tensor  # A [k, k]
    pivots: Tensor  # D [k]
    units: Tensor | None  # [m, 2]

    def updated(self) -> Tensor:
        """The weights [m, k] as GPTQ has updated them by now: T + carry · (I + A)⁻¹."""
        return self.target + torch.linalg.solve_triangular(
            self.feedback, self.carry, upper=True, left=False, unitriangular=True
        )


def _sweep_by_groups(
    problem: Problem, choose_grid: Callable[[Problem, _Group], tuple[Tensor, Tensor]]
) -> Quantized:
    """Choose each group's scales and zeros [m] only when the sweep reaches it."""
    scheme, order = problem.scheme, problem.curvature.order
    feedback, pivots = problem.curvature.feedback, problem.curvature.pivots
    groups = scheme.groups(len(order), order.device)
    if problem.static_groups:  # the order has kept each together
        groups = groups[order]
    columns = _Columns(problem)
    scales, zeros = columns.target.new_empty(2, len(columns.target), scheme.group_count(len(order)))

    numbers, sizes = groups.unique_consecutive(return_counts=True)
    spans = [slice(*ends) for ends in pairwise([0, *sizes.cumsum(0).tolist()])]
    for number, span in zip(numbers.tolist(), spans, strict=True):
        carry = columns.carry(span)
        units = None if problem.units is None else problem.units[:, number]
        group = _Group(columns.target[:, span], carry, feedback[span, span], pivots[span], units)
        scale, zero = choose_grid(problem, group)
        scales[:, number], zeros[:, number] = scale, zero
        for block in runs(span.start, span.stop, BLOCK):
            own = carry if block.start == span.start else columns.carry(block)
            columns.round(block, own[:, :BLOCK], scale[None], zero[None])
    return columns.result(scales, zeros, groups)


def _plain_fit(problem: Problem, group: _Group) -> tuple[Tensor, Tensor]:
    scales, zeros = fit_grid(problem.grid, group.updated(), group.pivots, problem.scheme)
    return scales[:, 0], zeros[:, 0]


def _best_trial(problem: Problem, group: _Group) -> tuple[Tensor, Tensor]:
    """Sweep the group on every candidate, and give each row the one that costs it least."""
    scheme = problem.scheme
    grid: Any = problem.grid
    scales, zeros = grid.candidates(group.updated(), scheme)
    scales, zeros = fit_for_file(scales, zeros, scheme, group.units)
    costs = trial_costs(
        group.target.T,
        group.carry.T,
        scales,
        zeros,
        group.feedback,
        group.pivots,
        scheme.top,
        problem.backend,
    )
    best = costs.min(0, keepdim=True).indices
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]
