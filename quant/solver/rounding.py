"""Rounding with error feedback: GPTQ, in the form that needs no inverse (LDLQ).

Column j is rounded at u_j = T_j + Σ_{k<j} (T_k − Q_k) A_kj, and then L = Σ_j D_j ‖u_j − Q_j‖².
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from quant.solver.curvature import Curvature
from quant.solver.grid import Grid, Quantized, Scheme, fit_grid
from quant_kernels.dense import linear
from quant_kernels.sweep import BLOCK, sweep_block


@dataclass(frozen=True)
class Problem:
    """One matrix to round."""

    target: Tensor  # T [m, n]
    curvature: Curvature
    grid: Grid
    scheme: Scheme
    static_groups: bool = True  # False: groups follow the order, and are fitted when reached
    backend: str = "auto"


class Rounding(Protocol):
    def round(self, problem: Problem) -> Quantized:
        """Choose the grids and the codes."""


@dataclass(frozen=True)
class Sweep:
    """Each column in turn takes its nearest level, and later columns make up for the error."""

    def round(self, problem: Problem) -> Quantized:
        curvature, scheme = problem.curvature, problem.scheme
        order, feedback = curvature.order, curvature.feedback
        target = problem.target[:, order]  # from here on, columns are in the order of rounding
        inputs = len(order)
        length = scheme.group_length(inputs)
        dynamic = not problem.static_groups and length < inputs

        # Dynamic groups overwrite these grids, one by one.
        scales, zeros = fit_grid(problem.grid, problem.target, curvature.importance(), scheme)
        groups = scheme.groups(inputs, target.device)
        groups = groups if dynamic else groups[order]
        codes, errors = torch.empty_like(target, dtype=torch.uint8), torch.empty_like(target)

        for span in _spans(0, inputs, length if dynamic else inputs):
            if dynamic:
                group = span.start // length
                wanted = _best_unrounded(target, errors, feedback, span)
                fitted = fit_grid(problem.grid, wanted, curvature.pivots[span], scheme)
                scales[:, group, None], zeros[:, group, None] = fitted
            for block in _spans(span.start, span.stop, BLOCK):
                block_codes, block_errors = sweep_block(
                    target[:, block].T,
                    _carry(errors, feedback, block).T,
                    scales.T[groups[block]],
                    zeros.T[groups[block]],
                    feedback[block, block],
                    scheme.top,
                    problem.backend,
                )
                codes[:, block], errors[:, block] = block_codes.T, block_errors.T

        undo = order.argsort()
        return Quantized(codes[:, undo], scales, zeros, groups[undo])


def _spans(start: int, stop: int, length: int) -> list[slice]:
    return [slice(first, min(first + length, stop)) for first in range(start, stop, length)]


def _carry(errors: Tensor, feedback: Tensor, span: slice) -> Tensor:
    """Σ (T_k − Q_k) A_kj over the columns k before `span`, for each j in it: [m, span]."""
    return linear(errors[:, : span.start], feedback[: span.start, span].T)


def _best_unrounded(target: Tensor, errors: Tensor, feedback: Tensor, span: slice) -> Tensor:
    """The weights of `span` as GPTQ has updated them on reaching it: T + carry · (I + A)⁻¹."""
    return target[:, span] + torch.linalg.solve_triangular(
        feedback[span, span],
        _carry(errors, feedback, span),
        upper=True,
        left=False,
        unitriangular=True,
    )
