"""Running a method's parts on the matrices that share an input.

scale the inputs → move the target → order and factor H → round → refine → restore the gain
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat, zip_longest

import torch
from torch import Tensor

from quant.solver.curvature import Curvature, estimate_importance, factor
from quant.solver.grid import Quantized, Scheme, shared_super_scales, super_scales
from quant.solver.method import Method, is_built_in
from quant.solver.nearest import nearest
from quant.solver.problem import Problem
from quant.solver.scaling import Scaling
from quant.solver.solution import Solution, relative_error, sketch
from quant.solver.statistics import Statistics
from quant.solver.strips import SingleProcess, Workers, row_spans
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
        hessian = statistics.hessian()
        return [nearest(weight, scheme, method.grid, hessian) for weight, scheme in matrices]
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
    shrinkage = method.shrinkage.share(inputs, statistics.tokens) if method.shrinkage else 0.0
    factors = None
    if method.scaling and ties is not None:
        importance = estimate_importance(hessian, method.damp, shrinkage)
        factors = _factors(method.scaling, weights, importance, ties, workers)
        statistics.divide_inputs(factors)
    shifts = _shifts(weights, statistics, method)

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
        matrix = _Matrix(weight, factors, shift, scheme, curvature, method, backend, workers)
        solutions.append(matrix.solve(fisher))
        del matrix, shift  # before the next shift takes as much memory again
    return solutions


def _check(matrices: list[tuple[Tensor, Scheme]], method: Method) -> None:
    for _, scheme in matrices:
        if obstacle := method.obstacle(scheme):
            raise ValueError(obstacle)


def _factors(
    scaling: Scaling, weights: list[Tensor], importance: Tensor, ties: Tensor, workers: Workers
) -> Tensor:
    """c [n]. One rank chooses for all, so that they agree to the last bit."""

    def choose(ties: Tensor) -> Tensor:
        if importance.dim() == 1:
            return scaling.factors(weights, importance, ties)
        each = zip(*weights, importance, strict=True)
        return torch.stack([scaling.factors(own, costs, ties) for *own, costs in each])

    [factors] = workers.map(choose, [ties])
    return factors.to(importance)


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


@dataclass(frozen=True)
class _Matrix:
    """One matrix. Its rows are independent, so they are solved a span at a time."""

    weight: Tensor  # W [m, n]
    factors: Tensor | None  # c [n]
    shift: Tensor | None  # T − W·c [m, n]
    scheme: Scheme
    curvature: Curvature
    method: Method
    backend: str
    workers: Workers

    def solve(self, fisher: Tensor | None) -> list[Solution]:
        guidance, curvature = self.method.guidance, self.curvature
        spans = row_spans(self.weight, self.workers.size(), curvature.pivots.device)
        if guidance and fisher is not None:
            target = self._target(slice(None))
            result = guidance.round_rows(target, fisher.to(target), self._round_set)
        else:
            result = self._round_spans(self._target, spans)
        errors, record = self._errors(result), (curvature.damping, curvature.attempts)
        if self.weight.dim() == 2:
            return [Solution(result, self.factors, errors[0], *record)]
        factors = [None] * len(errors) if self.factors is None else self.factors
        return [Solution(result[e], factors[e], error, *record) for e, error in enumerate(errors)]

    @float32_products(tf32=True)
    def _errors(self, result: Quantized) -> list[float]:
        """Each expert's `Solution.error`, or the one matrix's."""
        sketches = torch.zeros(())
        for rows in row_spans(result.codes):
            target = self._target(rows)
            error = target - result.rows(rows).dequantize()
            sketches = sketches + torch.cat([sketch(x, rows.start) for x in (error, target)], -2)
        losses = self.curvature.undamped_losses(sketches)
        energies = losses.unflatten(-1, (2, -1)).sum(-1).view(-1, 2)
        return [relative_error([pair]) for pair in energies.tolist()]

    def _target(self, rows: slice) -> Tensor:
        """Some rows of T, in float32."""
        target = self.weight[..., rows, :].to(self.curvature.pivots, copy=True)
        if self.factors is not None:
            target *= self.factors[..., None, :]
        if self.shift is not None:
            target += self.shift[..., rows, :]
        return target

    def _round(self, target: Tensor) -> Quantized:
        """Take some rows of T through the parts that choose grids and codes."""
        method = self.method
        units = super_scales(target, self.scheme, self._shared_super_scales)
        settings = method.static_groups, self.backend, units
        problem = Problem(target, self.curvature, method.grid, self.scheme, *settings)
        assert method.rounding is not None
        result = method.rounding.round(problem)
        if method.refinement:
            result = method.refinement.refine(result, problem)
        if method.gain:
            result = method.gain.restore(result, problem)
        return result

    def _round_spans(self, target: Callable[[slice], Tensor], spans: list[slice]) -> Quantized:
        """`_round` on each span, by one of the ranks. Only plain tensors pass between them."""
        parts = self.workers.map(lambda rows: self._round(target(rows)).tensors(), spans)
        device, codebook = self.curvature.pivots.device, self.scheme.codebook
        return Quantized.join([Quantized(**part, codebook=codebook).to(device) for part in parts])

    def _round_set(self, target: Tensor) -> Quantized:
        return self._round_spans(lambda rows: target[rows], row_spans(target, self.workers.size()))

    @cached_property
    def _shared_super_scales(self) -> Tensor | None:
        return shared_super_scales(map(self._target, row_spans(self.weight)), self.scheme)
