"""What the solver returns for a matrix."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quant.solver.grid import Quantized
from quant.solver.strips import row_spans


@dataclass(frozen=True)
class Solution:
    """One matrix. It stands for `quantized` with each column divided by its factor."""

    quantized: Quantized
    factors: Tensor | None  # c [n]: the checkpoint must divide the layer's inputs by these
    error: float  # ‖(T − Q) Y‖² / ‖T Y‖²
    damping: float | None = None
    attempts: int = 0
    tuning_gain: float | None = None  # the share of its block's loss that tuning removed

    def weight(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """What takes W's place [m, n]."""
        weight = torch.empty_like(self.quantized.codes, dtype=dtype)
        for rows in row_spans(weight):
            rounded = self.quantized[rows].dequantize()
            weight[rows] = rounded if self.factors is None else rounded.div_(self.factors)
        return weight

    def to(self, device: torch.device) -> "Solution":
        factors = None if self.factors is None else self.factors.to(device)
        return replace(self, quantized=self.quantized.to(device), factors=factors)


def relative_error(energies: list[list[float]]) -> float:
    """A solution's `error`, from [‖(T − Q) Y‖², ‖T Y‖²] of each span of its rows."""
    error, signal = map(sum, zip(*energies, strict=True))
    return error / signal if signal > 0 else 0.0
