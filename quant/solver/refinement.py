"""Coordinate descent on L once every weight has a code. Each step keeps (T − Q) H up to date."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from quant.solver.curvature import Coupling, Curvature
from quant.solver.grid import Quantized, fit_for_file
from quant.solver.problem import Problem, ProblemPart
from quant_kernels.descent import descend_codes
from quant_kernels.precision import float32_products


class Refinement(ProblemPart, Protocol):
    """Its `rounds` (1 if absent) and `refit` (false if absent) go into the forecast of time."""

    def refine(self, result: Quantized, problem: Problem) -> Quantized:
        """Return a result whose loss is no higher."""


@dataclass(frozen=True)
class Descent:
    """In each of `rounds`, refit each row's scales if `refit` is set, and then revisit every code.

    Few codes move, so a round without the refit costs a small part of one with it.
    """

    rounds: int = 2
    refit: bool = True

    needs_hessian, supports_codebooks = False, True

    def __post_init__(self) -> None:
        if not isinstance(self.rounds, int) or self.rounds < 0:
            raise ValueError("rounds must be a whole number")
        if not isinstance(self.refit, bool):
            raise ValueError("refit must be true or false")

    def refine(self, result: Quantized, problem: Problem) -> Quantized:
        if not self.refit:
            return descend(result, problem, self.rounds) if self.rounds else result
        for _ in range(self.rounds):
            result = descend(refit_scales(result, problem), problem)
        return result


@float32_products(tf32=True)
def refit_scales(result: Quantized, problem: Problem) -> Quantized:
    """With codes fixed, a row is s·C, and its best scales s solve (C H Cᵀ) s = C H tᵀ.

    This is one step of conjugate gradients on that system, preconditioned by H's diagonal. It gains
    about nine tenths of what the exact solution would, at a cost that no group size changes.
    """
    scheme, curvature = problem.scheme, problem.curvature
    gradient, steps = problem.take_gradient(result), result.steps()
    by_group = result.groups.argsort(stable=True)

    def group_sums(values: Tensor) -> Tensor:
        return scheme.grouped(values.index_select(-1, by_group)).sum(-1)

    slope = group_sums(gradient * steps)  # C H (t − q)ᵀ [m, G]
    diagonal = group_sums(steps.square() * _coupling(curvature).diagonal[..., None, :])
    direction = (slope / diagonal).nan_to_num(0, 0, 0)  # a group of zeros has no best scale
    quadratic = curvature.losses(steps.mul_(direction.index_select(-1, result.groups)))
    step_size = ((slope * direction).sum(-1) / quadratic).nan_to_num(0, 0, 0)
    wanted = result.scales + step_size[..., None] * direction
    scales, zeros = fit_for_file(wanted, result.zeros, scheme, result.units)
    del steps

    # Rounding the scales for storage may undo the benefit, so each row's change in L is checked.
    moved = replace(result, scales=scales, zeros=zeros).dequantize().sub_(result.dequantize())
    change = curvature.times(moved)
    is_better = moved.mul_(2 * gradient - change).sum(-1, keepdim=True) > 0
    scales, zeros = scales.where(is_better, result.scales), zeros.where(is_better, result.zeros)
    result = replace(result, scales=scales, zeros=zeros)
    problem.remember(result, gradient=gradient.sub_(change.masked_fill_(~is_better, 0)))
    return result


def descend(result: Quantized, problem: Problem, passes: int = 1) -> Quantized:
    """Move each column in turn to its best level with all the others fixed.

    That level is the nearest to Q_j + ((T − Q) H)_j / H_jj.
    """
    coupling = _coupling(problem.curvature)
    diagonal = coupling.diagonal[..., None, :]
    pull = problem.take_gradient(result).div_(diagonal)
    codes = result.codes.to(torch.uint8, memory_format=torch.contiguous_format, copy=True)
    settings = problem.scheme.top, passes, problem.backend, result.codebook
    descend_codes(codes, pull, result.scales, result.groups, coupling.ratios, *settings)
    result = replace(result, codes=codes)
    problem.remember(result, gradient=pull.mul_(diagonal))
    return result


def _coupling(curvature: Curvature) -> Coupling:
    if curvature.coupling:
        return curvature.coupling
    assert curvature.undamped is not None
    return Coupling.of(curvature.undamped, curvature.added)
