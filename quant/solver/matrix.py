"""Taking one matrix through the parts that choose its grids and codes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from quant.solver.curvature import Curvature
from quant.solver.grid import Quantized, Scheme, shared_super_scales, super_scales
from quant.solver.method import Method
from quant.solver.problem import Problem
from quant.solver.solution import Solution, relative_error, sketch
from quant.solver.storage import Tiles
from quant.solver.strips import Workers, row_spans
from quant_kernels.precision import float32_products


@dataclass(frozen=True)
class Matrix:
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
        result, curvature = self.round(fisher), self.curvature
        errors, record = self.errors(result), (curvature.damping, curvature.attempts)
        if self.weight.dim() == 2:
            return [Solution(result, self.factors, errors[0], *record)]
        factors = [None] * len(errors) if self.factors is None else self.factors
        return [Solution(result[e], factors[e], error, *record) for e, error in enumerate(errors)]

    def round(self, fisher: Tensor | None) -> Quantized:
        # Guidance would round the rows out of order, and so apart from their tiles' scales.
        if not self.method.guidance or fisher is None or isinstance(self.scheme.storage, Tiles):
            return self._round_spans(self._target, self._spans(self.weight))
        target, tiles = self._target(slice(None)), self.scheme.codebook.tile > 1
        round_rows = partial(self.method.guidance.round_rows, target, fisher.to(target))
        return round_rows(self._round_set, in_tiles=True) if tiles else round_rows(self._round_set)

    @float32_products(tf32=True)
    def errors(self, result: Quantized) -> list[float]:
        """Each expert's `Solution.error`, or the one matrix's."""
        sketches = torch.zeros(())
        for rows in row_spans(result.codes, multiple=result.row_multiple):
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

    def _round(self, target: Tensor, rows: slice) -> Quantized:
        """Take some rows of T through the parts that choose grids and codes."""
        method, shared = self.method, self._shared_super_scales
        units = super_scales(target, self.scheme) if shared is None else shared[..., rows, :, :]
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
        parts = self.workers.map(lambda rows: self._round(target(rows), rows).tensors(), spans)
        device, codebook = self.curvature.pivots.device, self.scheme.codebook
        return Quantized.join([Quantized(**part, codebook=codebook).to(device) for part in parts])

    def _round_set(self, target: Tensor) -> Quantized:
        return self._round_spans(lambda rows: target[rows], self._spans(target))

    def _spans(self, matrix: Tensor) -> list[slice]:
        device, tile = self.curvature.pivots.device, self.scheme.codebook.tile
        return row_spans(matrix, self.workers.size(), device, tile)

    @cached_property
    def _shared_super_scales(self) -> Tensor | None:
        return shared_super_scales(map(self._target, row_spans(self.weight)), self.scheme)
