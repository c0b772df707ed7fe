"""Running a method's parts on the matrices that share an input.

scale the inputs → move the target → order and factor H → round → refine → restore the gain

For a trellis, transformed.py changes the basis once the target has moved.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat, zip_longest

import torch
from torch import Tensor

from quant.solver.curvature import Curvature, estimate_importance, factor
from quant.solver.grid import Scheme
from quant.solver.matrix import Matrix
from quant.solver.method import Method, is_built_in
from quant.solver.nearest import nearest
from quant.solver.scaling import ScalingSearch
from quant.solver.solution import Solution
from quant.solver.statistics import Statistics
from quant.solver.strips import SingleProcess, Workers
from quant.solver.transformed import solve_transformed
from quant_kernels.precision import float32_products


def solve(
    matrices: list[tuple[Tensor, Scheme]],
    statistics: Statistics,
    method: Method,
    ties: Tensor | None = None,
    fishers: Sequence[Tensor | None] = (),
    backend: str = "auto",
    workers: Workers | None = None,
) -> list[Solution]:
    """Quantize each W [m, n] to its scheme, on the device of `statistics`, which are overwritten.

    `ties` is given where the inputs can be scaled; see `Scaling`. `fishers` holds S [m, m] for
    the matrices that have one; see `EndLoss`. May raise `SingularHessian`.
    """
    if method.rounding is None:
        _check(matrices, method)
        how = statistics.hessian(), method.transform, backend, workers
        return [nearest(weight, scheme, method.grid, *how) for weight, scheme in matrices]
    found = solve_stacked(matrices, statistics, method, ties, fishers, backend, workers)
    return [solution for [solution] in found]


@torch.no_grad()
@float32_products()
def solve_stacked(
    matrices: list[tuple[Tensor, Scheme]],
    statistics: Statistics,
    method: Method,
    ties: Tensor | None,
    fishers: Sequence[Tensor | None],
    backend: str,
    workers: Workers | None,
) -> list[list[Solution]]:
    """`solve`, where a W may be a batch [experts, m, n]. Each W gets a list of solutions."""
    _check(matrices, method)
    workers, hessian = workers or SingleProcess(), statistics.hessian()
    weights, inputs = [weight for weight, _ in matrices], hessian.shape[-1]
    shrinkage = _shrinkage(statistics, method)
    factors = None
    if method.scales_inputs and ties is not None:
        factors = input_factors(matrices, statistics, method, ties, workers)
        statistics.divide_inputs(factors)
    shifts = _shifts(weights, statistics, method)
    if method.transform:  # each matrix has a basis of its own, and so factors its own copy of H
        how, last = (method, shrinkage, backend, workers), len(matrices) - 1
        return [
            [solve_transformed(weight, scheme, next(shifts), hessian, fisher, number == last, *how)]
            for number, ((weight, scheme), fisher) in enumerate(zip_longest(matrices, fishers))
        ]

    # Matrices share one factored H, unless their orders must keep different groups together.
    sizes = (scheme.group_length(inputs) for _, scheme in matrices)
    lengths = [n if method.static_groups and method.takes_whole_groups(n) else None for n in sizes]
    overwrite = method.factors_in_place and len(set(lengths)) == 1
    settings = shrinkage, overwrite, backend, bool(method.refinement)
    curvatures: dict[int | None, Curvature] = {}
    solutions = []
    for (weight, scheme), length, fisher in zip_longest(matrices, lengths, fishers):
        shift = next(shifts)
        if length not in curvatures:
            groups = scheme.groups(inputs, hessian.device) if length else None
            curvatures[length] = factor(hessian, method.damp, method.order, groups, *settings)
        curvature = curvatures[length]
        matrix = Matrix(weight, factors, shift, scheme, curvature, method, backend, workers)
        solutions.append(matrix.solve(fisher))
        del matrix, shift  # before the next shift takes as much memory again
    return solutions


def _check(matrices: list[tuple[Tensor, Scheme]], method: Method) -> None:
    for _, scheme in matrices:
        if obstacle := method.obstacle(scheme):
            raise ValueError(obstacle)


def _shrinkage(statistics: Statistics, method: Method) -> float | Tensor:
    inputs = statistics.hessian().shape[-1]
    return method.shrinkage.share(inputs, statistics.tokens) if method.shrinkage else 0.0


@torch.no_grad()
@float32_products()
def input_factors(
    matrices: list[tuple[Tensor, Scheme]],
    statistics: Statistics,
    method: Method,
    ties: Tensor,
    workers: Workers,
) -> Tensor:
    """c [n]. One rank chooses for all, so that they agree to the last bit."""
    if statistics.factors is not None:
        return statistics.factors.to(statistics.device)
    scaling, hessian, weights = method.scaling, statistics.hessian(), [w for w, _ in matrices]
    assert scaling is not None
    if isinstance(scaling, ScalingSearch):
        [factors] = workers.map(partial(scaling.search, matrices, statistics), [ties])
        return factors.to(hessian)
    importance = estimate_importance(hessian, method.damp, _shrinkage(statistics, method))

    def choose(ties: Tensor) -> Tensor:
        if importance.dim() == 1:
            return scaling.factors(weights, importance, ties)
        each = zip(*weights, importance, strict=True)
        return torch.stack([scaling.factors(own, costs, ties) for *own, costs in each])

    [factors] = workers.map(choose, [ties])
    return factors.to(hessian)


def _shifts(
    weights: list[Tensor], statistics: Statistics, method: Method
) -> Iterator[Tensor | None]:
    """T − W·c for each W. Our target takes them as one tall matrix, so as to factor H once."""
    target = method.target
    if target is None:
        return repeat(None)
    if len(weights) == 1 or not is_built_in(target) or "drift" not in statistics.sums:
        return (target.shift(weight, statistics, method.damp) for weight in weights)
    shift = target.shift(torch.cat(weights, dim=-2), statistics, method.damp)
    assert shift is not None
    return iter(shift.split([weight.shape[-2] for weight in weights], dim=-2))
