"""Weighting a layer's errors by what they cost at the end of the model.

With g the gradient of the end loss at a layer's output, an error E = T − Q costs Σ_t (g_tᵀ E y_t)².
That is about tr(S E H Eᵀ), where H weights each token by its gradient and S = Σ g gᵀ is the Fisher
matrix of the outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quant.solver.curvature import factor
from quant.solver.grid import Quantized
from quant.solver.order import ActOrder, TileOrder
from quant.solver.strips import runs
from quant_kernels.dense import linear
from quant_kernels.trellis import TILE


@dataclass(frozen=True)
class EndLoss:
    """Token weights in H, and error feedback from row to row through S."""

    power: float = 0.5  # on the gradient's norm; at 1, a few tokens decide the solution
    row_sets: int = 8  # rows are rounded in this many sets; 1 switches their feedback off
    damp: float = 0.05  # the damping of S

    def __post_init__(self) -> None:
        if not (0 <= self.power <= 1 and self.damp >= 0):
            raise ValueError("power must be from 0 to 1, and damp at least 0")
        if not isinstance(self.row_sets, int) or self.row_sets < 1:
            raise ValueError("row_sets must be a positive count")

    def weights(self, gradient_norms: Tensor, base: Tensor | None) -> Tensor:
        """Factors [tokens] on the errors, between `base` (or 1) and the gradients' norms.

        A typical token keeps its `base`, so that these mix with tokens that have no gradient.
        """
        base = torch.ones_like(gradient_norms) if base is None else base
        ratios = (gradient_norms / base) ** self.power
        return base * ratios / ratios.mean().clamp(min=1e-30)

    def round_rows(
        self,
        target: Tensor,
        fisher: Tensor,
        round_set: Callable[[Tensor], Quantized],
        in_tiles: bool = False,
    ) -> Quantized:
        """Round T [m, n] a set of rows at a time; later sets make up for earlier ones' errors.

        This is the column sweep's recursion, on S [m, m] and across rows. `in_tiles` keeps each
        16 rows together, for a trellis.
        """
        curvature = factor(fisher, self.damp, TileOrder() if in_tiles else ActOrder())
        tile = TILE if in_tiles else 1
        order, feedback = curvature.order, curvature.feedback
        target = target[order]
        errors = torch.empty_like(target)
        parts = []
        for span in runs(0, len(target), tile * -(-len(target) // (tile * self.row_sets))):
            done = slice(span.start)
            carry = linear(feedback[done, span].T, errors[done].T)
            shift = torch.linalg.solve_triangular(
                feedback[span, span].T, carry, upper=False, unitriangular=True
            )
            parts.append(round_set(target[span] + shift))
            errors[span] = target[span] - parts[-1].dequantize()
        return Quantized.join(parts)[order.argsort()]
