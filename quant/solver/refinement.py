"""Lowering L further once every weight has a code."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from quant.solver.grid import Quantized, fit_for_file
from quant.solver.rounding import Problem
from quant.solver.strips import runs
from quant_kernels.dense import linear
from quant_kernels.sweep import BLOCK, sweep_block

_RIDGE = 1e-6  # pulls a refit towards the old scales: a group of all zeros leaves it singular
_SYSTEM_ELEMENTS = 2**21  # of the rows' systems that are held at once


class Refinement(Protocol):
    def refine(self, result: Quantized, problem: Problem) -> Quantized:
        """A result whose loss is no higher."""


@dataclass(frozen=True)
class Descent:
    """`rounds` times: refit all of each row's scales exactly, then revisit every code."""

    rounds: int = 2

    def __post_init__(self) -> None:
        if not isinstance(self.rounds, int) or self.rounds < 0:
            raise ValueError("rounds must be a whole number")

    def refine(self, result: Quantized, problem: Problem) -> Quantized:
        rows, groups = result.scales.shape
        spans = runs(0, rows, max(1, _SYSTEM_ELEMENTS // groups**2))
        for _ in range(self.rounds):
            parts = []
            for span in spans:
                some_rows = replace(problem, target=problem.target[span])
                parts.append(refit_scales(result[span], some_rows))
            result = descend(Quantized.join(parts), problem)
        return result


def refit_scales(result: Quantized, problem: Problem) -> Quantized:
    """With codes fixed, a row is s·C, and its best scales s solve (C H Cᵀ) s = C H tᵀ."""
    scheme, curvature = problem.scheme, problem.curvature
    by_group = result.groups.argsort(stable=True)
    steps = result.steps()[:, by_group]
    pull = curvature.times(problem.target - result.dequantize())[:, by_group]  # (t − q) H
    slope = (scheme.grouped(pull) * scheme.grouped(steps)).sum(-1).double()  # C H (t − q)ᵀ [m, G]
    system = _scale_systems(steps, by_group, problem)

    ridge = _RIDGE * system.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-30
    change = torch.linalg.solve_ex(system + ridge.expand_as(slope).diag_embed(), slope).result
    scales, zeros = fit_for_file(result.scales + change.float(), result.zeros, scheme, result.units)

    # The change as it will be stored may undo the gain, so each row's fall in L is worked out.
    if scheme.storage.offsets:
        moved = replace(result, scales=scales, zeros=zeros).dequantize() - result.dequantize()
        fall = ((2 * pull - curvature.times(moved)[:, by_group]) * moved[:, by_group]).sum(1)
    else:
        change = (scales - result.scales).double()
        second_order = (change[:, None] @ system @ change[..., None]).flatten()
        fall = 2 * (change * slope).sum(1) - second_order
    is_better = fall[:, None] > 0
    scales = scales.where(is_better, result.scales)
    zeros = zeros.where(is_better, result.zeros)
    return replace(result, scales=scales, zeros=zeros)


def _scale_systems(steps: Tensor, by_group: Tensor, problem: Problem) -> Tensor:
    """C H Cᵀ in float64 [m, G, G], for `steps` [m, n] whose columns are those of `by_group` [n]."""
    rows, inputs = steps.shape
    length, count = problem.scheme.group_length(inputs), problem.scheme.group_count(inputs)
    system = steps.new_empty(rows, count, count, dtype=torch.float64)
    for group, start in enumerate(range(0, inputs, length)):
        span = slice(start, start + length)
        hessian = problem.curvature.hessian(by_group[span]).T[by_group[start:]]
        products = linear(steps[:, span], hessian).mul_(steps[:, start:])
        sums = problem.scheme.grouped(products).sum(-1)
        system[:, group, group:] = system[:, group:, group] = sums
    return system


def descend(result: Quantized, problem: Problem) -> Quantized:
    """Move each column in turn to its best level with all the others fixed.

    That level is the nearest to Q_j + ((T − Q) H)_j / H_jj. This is a sweep whose target is the old
    Q, and whose feedback from column k to j is H_kj / H_jj.
    """
    old, codes = result.dequantize(), result.codes.clone()
    error = problem.target - old
    for block in runs(0, old.shape[1], BLOCK):
        hessian, groups = problem.curvature.hessian(block), result.groups[block]
        diagonal = hessian[:, block].diagonal()
        block_codes, moved_back = sweep_block(
            old[:, block].T,
            (linear(error, hessian) / diagonal).T,
            result.scales.T[groups],
            result.zeros.T[groups],
            (hessian[:, block] / diagonal).triu(1),
            problem.scheme.top,
            problem.backend,
        )
        codes[:, block] = block_codes.T
        error[:, block] += moved_back.T
    return replace(result, codes=codes)
