"""A method is a choice of parts, and `solve` runs them on the matrices that share an input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from quant.solver.augmentation import OwnText
from quant.solver.curvature import Curvature, factor
from quant.solver.gain import Gain
from quant.solver.grid import Grid, Quantized, Scheme, choose_units, round_to_nearest
from quant.solver.guidance import EndLoss
from quant.solver.order import ActOrder, Order
from quant.solver.refinement import Refinement
from quant.solver.rounding import Problem, Rounding
from quant.solver.scaling import Scaling
from quant.solver.shrinkage import Shrinkage
from quant.solver.solution import Solution
from quant.solver.statistics import Statistics
from quant.solver.strips import Alone, Workers, row_spans
from quant.solver.target import Target
from quant.solver.tuning import BlockTuning, Distillation
from quant.solver.weighting import Weighting
from quant_kernels.dense import linear


@dataclass(frozen=True)
class Method:
    """The solver's parts and knobs. A part that is None is switched off."""

    grid: Grid
    weighting: Weighting | None = None
    scaling: Scaling | None = None
    shrinkage: Shrinkage | None = None
    order: Order | None = None  # None: first column to last
    target: Target | None = None  # None: T = W
    rounding: Rounding | None = None  # None: round to nearest, and use no other part but the grid
    refinement: Refinement | None = None
    gain: Gain | None = None
    augmentation: OwnText | None = None
    guidance: EndLoss | None = None
    tuning: BlockTuning | None = None
    distillation: Distillation | None = None
    damp: float = 0.01
    static_groups: bool = True
    true_sequential: bool = True

    @property
    def follows_float_model(self) -> bool:
        """Whether the float model's activations are needed beside the quantized one's."""
        return bool(self.target or self.tuning or self.distillation)

    @property
    def factors_in_place(self) -> bool:
        """Whether nothing needs H once it is factored."""
        return not (self.target or self.refinement or self.gain)

    @property
    def follows_residual(self) -> bool:
        """Whether a layer that adds to the residual stream aims at the float model's stream."""
        return bool(getattr(self.target, "residual", False))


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
    hessian, factors, workers = statistics.hessian(), None, workers or Alone()
    if method.rounding is None:
        return [nearest(weight, scheme, method.grid, hessian) for weight, scheme in matrices]

    inputs = len(hessian)
    extra = method.shrinkage.share(inputs, statistics.tokens) if method.shrinkage else 0.0
    if (scaling := method.scaling) and ties is not None:
        importance = factor(hessian, method.damp, ActOrder(), shrinkage=extra).importance()
        weights = [weight for weight, _ in matrices]
        [factors] = workers.map(partial(scaling.factors, weights, importance), [ties])
        factors = factors.to(hessian)
        statistics.divide_inputs(factors)

    solutions = []
    curvatures: dict[int | None, Curvature] = {}
    lengths = [_whole_group_length(method, scheme, inputs) for _, scheme in matrices]
    last_use = method.factors_in_place and len(set(lengths)) == 1
    for (weight, scheme), length, fisher in zip_longest(matrices, lengths, fishers):
        shift = method.target.shift(weight, statistics, method.damp) if method.target else None
        if length not in curvatures:
            groups = scheme.groups(inputs, hessian.device) if length else None
            curvatures[length] = factor(hessian, method.damp, method.order, groups, extra, last_use)
        job = _Matrix(weight, factors, shift, scheme, curvatures[length], method, backend, workers)
        solutions.append(job.solve(fisher))
        del job, shift
    return solutions


@dataclass(frozen=True)
class _Matrix:
    """One matrix. Its rows are independent, so they are solved a span at a time."""

    weight: Tensor
    factors: Tensor | None
    shift: Tensor | None
    scheme: Scheme
    curvature: Curvature
    method: Method
    backend: str
    workers: Workers

    def solve(self, fisher: Tensor | None) -> Solution:
        guidance, curvature = self.method.guidance, self.curvature
        spans = row_spans(self.weight, self.workers.size(), curvature.pivots.device)
        if guidance and fisher is not None:
            target = self.target(slice(None))
            result = guidance.round_rows(target, fisher.to(target), self.round_set)
        else:
            result = self.round_spans(self.target, spans)

        def energies(rows: slice) -> list[float]:
            target = self.target(rows)
            return [curvature.energy(target - result[rows].dequantize()), curvature.energy(target)]

        error = _ratio(self.workers.map(energies, spans))
        return Solution(result, self.factors, error, curvature.damping, curvature.attempts)

    def target(self, rows: slice) -> Tensor:
        target = self.weight[rows].to(self.curvature.pivots, copy=True)
        target = target if self.factors is None else target.mul_(self.factors)
        return target if self.shift is None else target.add_(self.shift[rows])

    @cached_property
    def common_units(self) -> Tensor | None:
        return _common_units(self.target, row_spans(self.weight), self.scheme)

    def round_set(self, target: Tensor) -> Quantized:
        return self.round_spans(target.__getitem__, row_spans(target, self.workers.size()))

    def round_spans(self, target: Callable[[slice], Tensor], spans: list[slice]) -> Quantized:
        method = self.method

        def round_span(rows: slice) -> dict[str, Tensor]:
            assert method.rounding is not None
            settings = method.grid, self.scheme, method.static_groups, self.backend
            wanted = target(rows)
            units = _units(wanted, self.scheme, self.common_units)
            problem = Problem(wanted, self.curvature, *settings, units)
            result = method.rounding.round(problem)
            result = method.refinement.refine(result, problem) if method.refinement else result
            return vars(method.gain.restore(result, problem) if method.gain else result)

        device = self.curvature.pivots.device
        return Quantized.join(
            [Quantized(**p).to(device) for p in self.workers.map(round_span, spans)]
        )


def nearest(weight: Tensor, scheme: Scheme, grid: Grid, hessian: Tensor | None = None) -> Solution:
    """Round to nearest. The undamped `hessian` serves only to measure the error."""
    parts, energies = [], []
    spans = row_spans(weight, 1, None if hessian is None else hessian.device)
    common = _common_units(weight.__getitem__, spans, scheme)
    for span in spans:
        rows = weight[span].float() if hessian is None else weight[span].to(hessian)
        parts.append(round_to_nearest(rows, grid, scheme, _units(rows, scheme, common)))
        errors = rows - parts[-1].dequantize()
        energies.append([float(row_losses(each, hessian).sum()) for each in (errors, rows)])
    return Solution(Quantized.join(parts), None, _ratio(energies))


def _common_units(
    rows: Callable[[slice], Tensor], spans: list[slice], scheme: Scheme
) -> Tensor | None:
    """Units [spans, groups, 2], all alike, for all of a matrix's rows, if they must share them."""
    if not scheme.storage.shares_rows:
        return None
    return choose_units(torch.stack([rows(span).abs().amax(0) for span in spans]), scheme)


def _units(rows: Tensor, scheme: Scheme, common: Tensor | None) -> Tensor | None:
    if common is None:
        return choose_units(rows, scheme)
    return common[:1].to(rows.device).expand(len(rows), -1, -1)


def _ratio(energies: list[list[float]]) -> float:
    error, signal = map(sum, zip(*energies, strict=True))
    return error / signal if signal > 0 else 0.0


def _whole_group_length(method: Method, scheme: Scheme, inputs: int) -> int | None:
    """The length of the groups that the order must keep together, if the rounding asks for that."""
    rounding: Any = method.rounding
    length = scheme.group_length(inputs)
    asks = hasattr(rounding, "takes_whole_groups") and rounding.takes_whole_groups(
        method.grid, length
    )
    return length if asks and method.static_groups else None


def row_losses(difference: Tensor, hessian: Tensor | None) -> Tensor:
    """e H eᵀ [m] for each row e of `difference` [m, n]. No Hessian stands for the identity."""
    weighted = difference if hessian is None else linear(difference, hessian)
    return (weighted * difference).sum(1)
