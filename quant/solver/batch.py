"""Solving many experts of an MoE at once. One alone is so small that a GPU waits for launches.

Every tensor of the solver gets a batch dimension in front, and the same code runs on it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quant.solver.grid import Scheme
from quant.solver.method import Method
from quant.solver.solution import Solution
from quant.solver.solve import solve_stacked
from quant.solver.statistics import Statistics
from quant.solver.strips import WEIGHTS_AT_ONCE, Workers

Matrices = list[tuple[Tensor, Scheme]]


def batch_size(shape: tuple[int, int], method: Method) -> int:
    """How many experts with matrices of (outputs, inputs) a GPU should solve at once."""
    is_alone = method.transform or method.searches_scaling
    if is_alone or not (method.rounding and method.is_built_in and method.static_groups):
        return 1
    outputs, inputs = shape
    return max(1, WEIGHTS_AT_ONCE["cuda"] // max(outputs * inputs, inputs * inputs // 2))


def can_batch(matrices: Matrices) -> bool:
    """Whether groups lie at the same places in every expert's sweep."""
    return not any(
        weight.shape[1] % scheme.group_length(weight.shape[1]) for weight, scheme in matrices
    )


def solve_batch(
    matrices: Sequence[Matrices],
    statistics: Sequence[Statistics],
    method: Method,
    ties: Tensor | None = None,
    backend: str = "auto",
    workers: Workers | None = None,
) -> list[list[Solution]]:
    """`solve` for each expert, where all have the same shapes, schemes and `ties`.

    `batch_size` and `can_batch` say which methods and matrices this takes.
    If any Hessian needs more damping, this raises `SingularHessian`. `statistics` stay as they are,
    so that the experts can then be solved one by one.
    """
    stacked = [
        (torch.stack([weight for weight, _ in same]), same[0][1])
        for same in zip(*matrices, strict=True)
    ]
    found = solve_stacked(stacked, Statistics.stack(statistics), method, ties, (), backend, workers)
    return [list(own) for own in zip(*found, strict=True)]
