"""Solving a matrix for a trellis: change the basis, round there, and restore the gain."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from quant.solver.curvature import factor
from quant.solver.grid import Scheme
from quant.solver.matrix import Matrix
from quant.solver.method import Method
from quant.solver.problem import Problem
from quant.solver.solution import Solution, relative_error, row_losses
from quant.solver.strips import SingleProcess, Workers, row_spans
from quant.solver.transform import RandomHadamard, Transform, transformed_hessian
from quant.solver.trellis import DISTORTIONS, SCALES, Trellis, TrellisQuantized
from quant_kernels.trellis import TILE, hadamard, hadamard_size


class _Basis:
    """A padded float32 copy of T [m, n], which changes into T̃ in place, with its scales u and v."""

    def __init__(
        self,
        target: Tensor,
        codebook: Trellis,
        transform: Transform | None,
        input_costs: Tensor | None = None,
        output_costs: Tensor | None = None,
    ) -> None:
        self.codebook, (m, n) = codebook, target.shape
        self.unpadded, padding = (m, n), (codebook.padded(m) - m, codebook.padded(n) - n)
        self.target = F.pad(target, (0, padding[1], 0, padding[0])) if any(padding) else target
        self.size = hadamard_size(len(self.target))
        self.spans = row_spans(self.target, multiple=self.size)
        outputs, inputs = self.target.shape
        costs = self._padded(input_costs, inputs), self._padded(output_costs, outputs)
        u, v = (transform or RandomHadamard()).scales(self._squares, *costs)
        self.u, self.v = _as_stored(u), _as_stored(v * SCALES[codebook.bits])[:, None]
        for rows in self.spans:
            scaled = self.target[rows] / self.u / self.v[rows]
            self.target[rows] = hadamard(hadamard(scaled), -2, self.size)

    def _padded(self, costs: Tensor | None, length: int) -> Tensor:
        """Padding gets the mean cost. Costs that are not known are all 1."""
        if costs is None:
            return self.target.new_ones(length)
        return torch.cat([costs, costs.mean().expand(length - len(costs))])

    def _squares(self, scales: Tensor, dim: int) -> Tensor:
        if dim == 1:
            return torch.cat([(self.target[rows] / scales).square().mean(1) for rows in self.spans])
        sums = [(self.target[rows] / scales[rows, None]).square().sum(0) for rows in self.spans]
        return torch.stack(sums).sum(0) / len(self.target)

    def restore_rows(self) -> None:
        """Undo the change of the outputs' basis, and leave that of the inputs'."""
        for rows in self.spans:
            self.target[rows] = hadamard(self.target[rows], -2, self.size) * self.v[rows]

    def quantized(self, codes: Tensor) -> TrellisQuantized:
        """What `codes` for T̃ stand for after `restore_rows`."""
        return TrellisQuantized.of(codes, self.v, codebook=self.codebook, row_multiple=self.size)

    def finished(self, result: TrellisQuantized) -> TrellisQuantized:
        return replace(result, input_scales=self.u, unpadded=self.unpadded)


def _as_stored(scales: Tensor) -> Tensor:
    """In float16, and never 0."""
    return scales.abs().clamp(min=2**-24).copysign(scales).half().float()


def _costs(matrix: Tensor, damp: float) -> Tensor:
    """The diagonal of a Hessian or a Fisher matrix, damped. A vector is that diagonal."""
    diagonal = matrix.diagonal() if matrix.dim() == 2 else matrix
    return diagonal + damp * diagonal.mean()


def solve_transformed(
    weight: Tensor,
    scheme: Scheme,
    shift: Tensor | None,
    hessian: Tensor,
    fisher: Tensor | None,
    overwrite: bool,
    method: Method,
    shrinkage: float | Tensor,
    backend: str,
    workers: Workers,
) -> Solution:
    """For T = W + `shift` [m, n]. `fisher` is S [m, m], or its diagonal [m]. The undamped `hessian`
    is destroyed if `overwrite`."""
    assert isinstance(scheme.codebook, Trellis)
    target = weight.to(hessian, copy=True) if shift is None else shift.add_(weight.to(shift.device))
    output_costs = None
    if method.guidance and fisher is not None:
        output_costs = _costs(fisher := fisher.to(target), method.guidance.damp)
    costs = _costs(hessian, method.damp + float(shrinkage)), output_costs
    basis = _Basis(target, scheme.codebook, method.transform, *costs)
    del target  # of which the basis has a copy, if it is padded
    hessian = transformed_hessian(hessian, basis.u, overwrite)
    curvature = factor(
        hessian, method.damp, method.order, None, shrinkage, method.factors_in_place, backend
    )
    if fisher is not None:  # its diagonal alone gives no feedback from row to row
        is_whole = fisher.dim() == 2
        fisher = transformed_hessian(fisher, basis.v.flatten(), False) if is_whole else None

    rounding = replace(method, gain=None)  # which belongs to the rows as they were
    matrix = Matrix(basis.target, None, None, scheme, curvature, rounding, backend, workers)
    result = basis.quantized(matrix.round(fisher).codes)
    basis.restore_rows()
    if gain := method.gain:

        def restored(rows: slice) -> Tensor:
            problem = Problem(basis.target[rows], curvature, method.grid, scheme, backend=backend)
            return gain.restore(result[rows], problem).scales

        result = replace(result, scales=torch.cat(workers.map(restored, basis.spans)).to(basis.v))
    [error] = matrix.errors(result)
    return Solution(basis.finished(result), None, error, curvature.damping, curvature.attempts)


def nearest_path(
    weight: Tensor,
    codebook: Trellis,
    transform: Transform | None,
    hessian: Tensor | None = None,
    backend: str = "auto",
    workers: Workers | None = None,
) -> Solution:
    """W [m, n] with each tile on its nearest path. The `hessian` only measures the error."""
    device = weight.device if hessian is None else hessian.device
    workers = workers or SingleProcess()
    basis = _Basis(weight.to(device, torch.float32, copy=True), codebook, transform)
    spans = row_spans(basis.target, workers.size(), multiple=TILE)
    codes = workers.map(lambda rows: codebook.encode(basis.target[rows], backend=backend), spans)
    result, energies = basis.finished(basis.quantized(torch.cat(codes).to(device))), []
    for span in basis.spans:
        rows = weight[span].to(device).float()
        errors = rows - result[span].dequantize()[: len(rows), : rows.shape[1]]
        energies.append([float(row_losses(each, hessian).sum()) for each in (errors, rows)])
    return Solution(result, None, relative_error(energies))


def typical_errors(
    weight: Tensor, codebooks: list[Trellis], hessian: Tensor, method: Method
) -> Iterator[Tensor]:
    """For each codebook, an error W − Q [m, n] like the solver's, with no search.

    In the transformed basis the trellis leaves white noise, which the error feedback then shapes.
    """
    target, first = weight.to(hessian, copy=True), codebooks[0]
    basis = _Basis(target, first, method.transform, _costs(hessian, method.damp))
    curvature = factor(transformed_hessian(hessian, basis.u, False), method.damp, method.order)
    noise = torch.randn(basis.target.T.shape, generator=torch.Generator().manual_seed(0))
    tiles = noise.to(hessian).unflatten(0, (-1, TILE))  # u − Q, which has no feedback within a tile
    own = curvature.feedback.unflatten(1, (-1, TILE)).unflatten(0, (-1, TILE)).diagonal(0, 0, 2)
    residuals = (tiles + own.permute(2, 1, 0) @ tiles).flatten(0, 1)
    error = hadamard(hadamard(curvature.divide(curvature.gradient(residuals))), -2)
    error = (error * basis.u * basis.v / SCALES[first.bits])[: len(weight), : weight.shape[1]]
    return (error * DISTORTIONS[codebook.bits] ** 0.5 for codebook in codebooks)
