"""Rounding with error feedback: GPTQ, in the form that needs no inverse (LDLQ).

Column j is rounded at u_j = T_j + Σ_{k<j} (T_k − Q_k) A_kj, and then L = Σ_j D_j ‖u_j − Q_j‖².
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from quant.solver.grid import CandidateGrid, Grid, Quantized, fit_for_file, fit_grid
from quant.solver.problem import Problem, ProblemPart
from quant.solver.strips import runs, take_rows
from quant_kernels.gemm import add_product
from quant_kernels.sweep import BLOCK, Block, Grids, Trials, sweep_on_grids, sweep_with_trials

_PANEL = 512  # columns that get the feedback of all earlier panels in one product


class Rounding(ProblemPart, Protocol):
    def round(self, problem: Problem) -> Quantized:
        """Choose the grids and the codes."""

    def takes_whole_groups(self, grid: Grid, length: int) -> bool:
        """Whether the order must keep each group of `length` inputs together, as trials need."""
        return False


@dataclass(frozen=True)
class Sweep(Rounding):
    """Each column in turn takes its nearest level, and later columns make up for the error."""

    needs_hessian, supports_codebooks = False, True

    def round(self, problem: Problem) -> Quantized:
        inputs = problem.target.shape[-1]
        length = problem.scheme.group_length(inputs)
        if self.takes_whole_groups(problem.grid, length):
            return _sweep_with_trials(problem)
        if not problem.static_groups and length < inputs:
            return _sweep_fitting_groups(problem)
        return _sweep_on_fixed_grids(problem)


@dataclass(frozen=True)
class TrialSweep(Sweep):
    """A sweep that tries each of the grid's candidates on a group when it gets there.

    Each row takes the candidate that really added least to L. A grid without candidates, or a group
    of more than 128 inputs, gets a plain sweep.
    """

    needs_hessian, supports_codebooks = False, True

    def takes_whole_groups(self, grid: Grid, length: int) -> bool:
        return isinstance(grid, CandidateGrid) and length <= BLOCK


class Columns:
    """The state of a sweep. Its matrices are [n, m], with the columns in the order of rounding."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.feedback = problem, problem.curvature.feedback
        self.target = problem.curvature.as_columns(problem.target)
        self.errors = torch.empty_like(self.target)  # T − Q
        self.carry = torch.empty_like(self.target)  # u − T, and once a column is rounded, u − Q
        self.codes = torch.empty_like(self.target, dtype=torch.uint8)
        self._panel = slice(0, 0)

    def start_panel(self, panel: slice) -> None:
        """Give these columns Σ_k (T_k − Q_k) A_kj over all k before them."""
        self.carry[..., panel, :].zero_()
        self._feed(slice(panel.start), panel)
        self._panel = panel

    def block(self, span: slice) -> Block:
        """The next columns to be rounded, with the feedback of all before them."""
        if span.stop > self._panel.stop:
            self.start_panel(slice(span.start, span.start + max(_PANEL, span.stop - span.start)))
        self._feed(slice(self._panel.start, span.start), span)
        whole = self.target, self.carry, self.errors, self.codes
        target, carry, errors, codes = (each[..., span, :] for each in whole)
        return Block(target, carry, errors, carry, codes, self.feedback[..., span, span])

    def _feed(self, done: slice, span: slice) -> None:
        shares = self.feedback[..., done, span].mT
        add_product(self.carry[..., span, :], shares, self.errors[..., done, :])

    def updated(self, span: slice) -> Tensor:
        """The weights [k, m] as GPTQ has updated them by now: T + carry · (I + A)⁻¹."""
        feedback, carry = self.feedback[..., span, span], self.carry[..., span, :]
        moved = torch.linalg.solve_triangular(
            feedback, carry.mT, upper=True, left=False, unitriangular=True
        )
        return self.target[..., span, :] + moved.mT

    def result(self, scales: Tensor, zeros: Tensor) -> Quantized:
        """For grids [m, groups]. Static groups are runs of inputs, and others runs of the order."""
        problem, order = self.problem, self.problem.curvature.order
        groups = problem.scheme.groups(order.shape[-1], order.device)
        if not problem.static_groups:
            groups = groups[order.argsort()]
        codes = problem.curvature.as_rows(self.codes)
        grids = scales.contiguous(), zeros.contiguous()
        result = Quantized(codes, *grids, groups, problem.units, problem.scheme.codebook)
        problem.remember(result, residuals=self.carry)
        return result


def _sweep_on_fixed_grids(problem: Problem) -> Quantized:
    """The paper's Algorithm 1: fit every grid first, then round 128 columns at a time."""
    scheme, order = problem.scheme, problem.curvature.order
    importance = problem.curvature.importance()
    scales, zeros = fit_grid(problem.grid, problem.target, importance, scheme, problem.units)
    by_group = scales.mT.contiguous(), zeros.mT.contiguous()
    groups = scheme.groups(order.shape[-1], order.device)[order]
    columns = Columns(problem)
    for span in runs(0, order.shape[-1], BLOCK):
        grids = Grids(*by_group, groups[..., span])
        sweep_on_grids(columns.block(span), grids, scheme.top, problem.backend, scheme.codebook)
    return columns.result(scales, zeros)


def _sweep_fitting_groups(problem: Problem) -> Quantized:
    """Groups follow the order, and each is fitted to its updated weights when it is reached."""
    scheme, pivots = problem.scheme, problem.curvature.pivots
    columns, fitted = Columns(problem), []
    first_group = torch.zeros_like(problem.curvature.order[:BLOCK])
    for group in runs(0, len(pivots), scheme.group_length(len(pivots))):
        columns.start_panel(group)
        scale, zero = fit_grid(problem.grid, columns.updated(group).T, pivots[group], scheme)
        fitted.append((scale, zero))
        for span in runs(group.start, group.stop, BLOCK):
            grids = Grids(scale.T, zero.T, first_group[: span.stop - span.start])
            sweep_on_grids(columns.block(span), grids, scheme.top, problem.backend, scheme.codebook)
    scales, zeros = (torch.cat(each, dim=1) for each in zip(*fitted, strict=True))
    return columns.result(scales, zeros)


def _sweep_with_trials(problem: Problem) -> Quantized:
    """Candidates are proposed for a panel of groups at once, from its weights as the sweep finds
    them. One kernel then tries them on each group of a block in turn."""
    scheme, pivots = problem.scheme, problem.curvature.pivots
    numbers, panels = _groups_in_order(problem)
    units = problem.units  # as [groups, m, 2], in the order of rounding
    if units is not None:
        units = take_rows(units.transpose(-3, -2).flatten(-2), numbers).unflatten(-1, (-1, 2))
    columns, chosen, done = Columns(problem), [], 0
    for panel, length in panels:
        columns.start_panel(panel)
        weights = columns.updated(panel).unflatten(-2, (-1, length)).mT
        count, each = weights.shape[-3], BLOCK // length
        own_units = None if units is None else units[..., done : done + count, :, :]
        candidates = [x.split(each, -2) for x in _candidates(problem, weights, own_units)]
        spans = runs(panel.start, panel.stop, each * length)
        for span, scales, zeros in zip(spans, *candidates, strict=True):
            block, trials = columns.block(span), Trials(scales, zeros, pivots[..., span])
            best = sweep_with_trials(block, trials, scheme.top, problem.backend, scheme.codebook)
            chosen.append((best.scales, best.zeros))
        done += count
    in_order = (torch.cat(each, dim=-2) for each in zip(*chosen, strict=True))
    scales, zeros = (take_rows(each, numbers.argsort()).mT for each in in_order)
    return columns.result(scales, zeros)


def _groups_in_order(problem: Problem) -> tuple[Tensor, list[tuple[slice, int]]]:
    """The groups' numbers [groups] as the sweep meets them, and panels of whole groups, each with
    its groups' length. A short group is a panel by itself."""
    order = problem.curvature.order
    inputs = order.shape[-1]
    length = problem.scheme.group_length(inputs)
    whole, short = divmod(inputs, length)
    numbers = problem.scheme.groups(inputs, order.device)
    numbers = numbers[order] if problem.static_groups else numbers
    size = BLOCK // length * length * (_PANEL // BLOCK)
    if not short:
        return numbers[..., ::length], [(span, length) for span in runs(0, inputs, size)]
    start = int((numbers == whole).nonzero()[0])
    panels = [(span, length) for span in runs(0, start, size)]
    panels.append((slice(start, start + short), short))
    panels += [(span, length) for span in runs(start + short, inputs, size)]
    return numbers.unique_consecutive(), panels


def _candidates(problem: Problem, weights: Tensor, units: Tensor | None) -> tuple[Tensor, Tensor]:
    """Storable scales and zero points [trials, groups, m] for `weights` [groups, m, k]."""
    assert isinstance(problem.grid, CandidateGrid)
    scales, zeros = problem.grid.candidates(weights.flatten(0, -2), problem.scheme)
    units = None if units is None else units.flatten(0, -2)
    held = fit_for_file(scales, zeros, problem.scheme, units)
    scales, zeros = (each.unflatten(1, weights.shape[:-1]).movedim(0, -3) for each in held)
    return scales, zeros
