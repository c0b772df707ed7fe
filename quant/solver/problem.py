"""One matrix to round, as the rounding, the refinement and the gain get it."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from quant.solver.curvature import Curvature
from quant.solver.grid import Grid, Quantized, Scheme
from quant_kernels.precision import float32_products


class ProblemPart(Protocol):
    """What a rounding, a refinement or a gain declares. `Method` says how that is read."""

    needs_hessian: bool = True  # whether it calls `curvature.hessian()`, which costs a copy of H
    supports_codebooks: bool = False  # whether it rounds with `scheme.codebook`, and passes it on


@dataclass
class _Known:
    """The residuals or the gradient that the last part computed, and the result they are for."""

    result: Quantized | None = None
    versions: list[int] | None = None
    residuals: Tensor | None = None
    gradient: Tensor | None = None


@dataclass(frozen=True)
class Problem:
    """Minimize tr((T − Q) H (T − Q)ᵀ) over the matrices Q that `scheme` can store."""

    target: Tensor  # T [m, n]
    curvature: Curvature
    grid: Grid
    scheme: Scheme
    static_groups: bool = True  # False: groups follow the order, and are fitted when reached
    backend: str = "auto"
    units: Tensor | None = None  # [m, groups, 2]: the super-block scales; see storage.py
    _known: _Known = field(default_factory=_Known, init=False, repr=False, compare=False)

    def remember(
        self, result: Quantized, residuals: Tensor | None = None, gradient: Tensor | None = None
    ) -> None:
        """Keep what a part has computed for `result` anyway, which saves the next one a matmul."""
        known = self._known
        known.result, known.versions = result, self._versions(result)
        known.residuals, known.gradient = residuals, gradient

    @float32_products(tf32=True)
    def take_gradient(self, result: Quantized) -> Tensor:
        """(T − Q) H [m, n], which is −½ of L's gradient. The caller may write into it."""
        known = self._known
        is_known = known.result is result and known.versions == self._versions(result) is not None
        residuals, gradient = (known.residuals, known.gradient) if is_known else (None, None)
        known.result = known.residuals = known.gradient = None
        if gradient is not None:
            return gradient
        if residuals is None:
            residuals = self.curvature.residuals(self.target - result.dequantize())
        return self.curvature.gradient(residuals)

    def _versions(self, result: Quantized) -> list[int] | None:
        """torch's version counters for in-place changes, or None under `inference_mode`."""
        tensors = self.target, result.codes, result.scales, result.zeros
        return None if any(x.is_inference() for x in tensors) else [x._version for x in tensors]
