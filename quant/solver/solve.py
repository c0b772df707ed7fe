"""Running a method's parts on the matrices that share an input.

scale the inputs → move the target → order and factor H → round → refine → restore the gain
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest

from torch import Tensor

from quant.solver.curvature import Curvature, factor
from quant.solver.grid import Quantized, Scheme, shared_units, units_for
from quant.solver.method import Method
from quant.solver.nearest import nearest
from quant.solver.order import ActOrder
from quant.solver.rounding import Problem
from quant.solver.solution import Solution, relative_error
from quant.solver.statistics import Statistics
from quant.solver.strips import Alone, Workers, row_spans


def solve(
    matrices: list[tuple[Tensor, Scheme]],
    statistics: Statistics,
    method: Method,
    ties: Tensor | None = None,
    fishers: Sequence[Tensor | None] = (),
    backend: str = "auto",
    workers: Workers | None = None,
) -> list[Solution]:
    """Quantize each W [m, n] to its scheme, on the device of `statistics`, which are used up.

    `ties` is given where the inputs can be scaled; see `Scaling`. `fishers` holds S [m, m] for
    the matrices that have one; see `EndLoss`. May raise `SingularHessian`.
    """
    workers = workers or Alone()
    hessian = statistics.hessian()
    if method.rounding is None:
        return [nearest(weight, scheme, method.grid, hessian) for weight, scheme in matrices]

    inputs = len(hessian)
    shrinkage = method.shrinkage.share(inputs, statistics.tokens) if method.shrinkage else 0.0
    factors = None
    if method.scaling and ties is not None:
        importance = factor(hessian, method.damp, ActOrder(), shrinkage=shrinkage).importance()
        weights = [weight for weight, _ in matrices]
        # One worker chooses for all, so that they agree to the last bit.
        [factors] = workers.map(partial(method.scaling.factors, weights, importance), [ties])
        factors = factors.to(hessian)
        statistics.divide_inputs(factors)

    # Matrices share one factored H, unless their orders must keep different groups together.
    lengths = [_whole_group_length(method, scheme, inputs) for _, scheme in matrices]
    overwrite = method.factors_in_place and len(set(lengths)) == 1
    curvatures: dict[int | None, Curvature] = {}
    solutions = []
    for (weight, scheme), length, fisher in zip_longest(matrices, lengths, fishers):
        shift = method.target.shift(weight, statistics, method.damp) if method.target else None
        if length not in curvatures:
            groups = scheme.groups(inputs, hessian.device) if length else None
            curvatures[length] = factor(
                hessian, method.damp, method.order, groups, shrinkage, overwrite, backend
            )
        curvature = curvatures[length]
        matrix = _Matrix(weight, factors, shift, scheme, curvature, method, backend, workers)
        solutions.append(matrix.solve(fisher))
        del matrix, shift  # before the next shift takes as much memory again
    return solutions


def _whole_group_length(method: Method, scheme: Scheme, inputs: int) -> int | None:
    """The length of the groups that the order must keep together, if the rounding asks for that."""
    length = scheme.group_length(inputs)
    asks = getattr(method.rounding, "takes_whole_groups", None)
    return length if method.static_groups and asks and asks(method.grid, length) else None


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

    def solve(self, fisher: Tensor | None) -> Solution:
        guidance, curvature = self.method.guidance, self.curvature
        spans = row_spans(self.weight, self.workers.size(), curvature.pivots.device)
        if guidance and fisher is not None:
            target = self._target(slice(None))
            result = guidance.round_rows(target, fisher.to(target), self._round_set)
        else:
            result = self._round_spans(self._target, spans)

        def energies(rows: slice) -> list[float]:
            target = self._target(rows)
            return [curvature.energy(target - result[rows].dequantize()), curvature.energy(target)]

        error = relative_error(self.workers.map(energies, spans))
        return Solution(result, self.factors, error, curvature.damping, curvature.attempts)

    def _target(self, rows: slice) -> Tensor:
        """Some rows of T, in float32."""
        target = self.weight[rows].to(self.curvature.pivots, copy=True)
        if self.factors is not None:
            target *= self.factors
        if self.shift is not None:
            target += self.shift[rows]
        return target

    def _round(self, target: Tensor) -> Quantized:
        """Take some rows of T through the parts that choose grids and codes."""
        method = self.method
        units = units_for(target, self.scheme, self._shared_units)
        problem = Problem(
            target=target,
            curvature=self.curvature,
            grid=method.grid,
            scheme=self.scheme,
            static_groups=method.static_groups,
            backend=self.backend,
            units=units,
        )
        assert method.rounding is not None
        result = method.rounding.round(problem)
        if method.refinement:
            result = method.refinement.refine(result, problem)
        if method.gain:
            result = method.gain.restore(result, problem)
        return result

    def _round_spans(self, target: Callable[[slice], Tensor], spans: list[slice]) -> Quantized:
        """`_round` on each span, by one of the workers. Only plain tensors pass between them."""
        parts = self.workers.map(lambda rows: vars(self._round(target(rows))), spans)
        device = self.curvature.pivots.device
        return Quantized.join([Quantized(**part).to(device) for part in parts])

    def _round_set(self, target: Tensor) -> Quantized:
        return self._round_spans(lambda rows: target[rows], row_spans(target, self.workers.size()))

    @cached_property
    def _shared_units(self) -> Tensor | None:
        return shared_units(map(self._target, row_spans(self.weight)), self.scheme)
