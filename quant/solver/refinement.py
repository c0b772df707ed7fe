"""Lowering L further once every weight has a code."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch

from quant.solver.grid import Quantized, fit_for_file
from quant.solver.rounding import Problem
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
        for _ in range(self.rounds):
            count = max(1, _SYSTEM_ELEMENTS // result.scales.shape[1] ** 2)
            spans = [slice(start, start + count) for start in range(0, len(result.codes), count)]
            parts = [
                refit_scales(result[s], replace(problem, target=problem.target[s])) for s in spans
            ]
            result = descend(Quantized.join(parts), problem)
        return result


def refit_scales(result: Quantized, problem: Problem) -> Quantized:
    """With codes fixed, a row is s·C, and its best scales s solve (C H Cᵀ) s = C H tᵀ."""
    scheme, curvature, by_group = (
        problem.scheme,
        problem.curvature,
        result.groups.argsort(stable=True),
    )
    flat = result.steps()[:, by_group]
    steps, length = scheme.grouped(flat), scheme.group_length(len(by_group))
    pull = curvature.times(problem.target - result.dequantize())[:, by_group]
    slope = (scheme.grouped(pull) * steps).sum(-1).double()  # C H (t − q)ᵀ [m, G]
    system = slope.new_empty(*slope.shape, slope.shape[1])  # C H Cᵀ [m, G, G]
    for group, start in enumerate(range(0, len(by_group), length)):
        span = slice(start, start + length)
        hessian = curvature.hessian(by_group[span]).T[by_group[start:]]
        products = linear(flat[:, span], hessian).mul_(flat[:, start:])
        system[:, group, group:] = system[:, group:, group] = scheme.grouped(products).sum(-1)

    ridge = _RIDGE * system.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-30
    change = torch.linalg.solve_ex(system + ridge.expand_as(slope).diag_embed(), slope).result
    scales, zeros = fit_for_file(result.scales + change.float(), result.zeros, scheme, result.units)
    # The change as it will be stored may undo the gain.
    if scheme.storage.offsets:
        moved = replace(result, scales=scales, zeros=zeros).dequantize() - result.dequantize()
        gain = ((2 * pull - curvature.times(moved)[:, by_group]) * moved[:, by_group]).sum(1)
    else:
        change = (scales - result.scales).double()
        gain = (
            2 * (change * slope).sum(1) - (change[:, None] @ system @ change[..., None]).flatten()
        )
    better = gain[:, None] > 0
    return replace(
        result, scales=scales.where(better, result.scales), zeros=zeros.where(better, result.zeros)
    )


def descend(result: Quantized, problem: Problem) -> Quantized:
    """Move each column in turn to its best level with all the others fixed.

    That level is the nearest to Q_j + ((T − Q) H)_j / H_jj. This is a sweep whose target is the old
    Q, and whose feedback from column k to j is H_kj / H_jj.
    """
    old, codes = result.dequantize(), result.codes.clone()
    error = problem.target - old
    for start in range(0, old.shape[1], BLOCK):
        block = slice(start, start + BLOCK)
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
