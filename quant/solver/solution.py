"""What the solver returns for a matrix."""

from dataclasses import dataclass

from torch import Tensor

from quant.solver.grid import Quantized


@dataclass(frozen=True)
class Solution:
    """One matrix. It stands for `quantized` with each column divided by its factor."""

    quantized: Quantized
    factors: Tensor | None  # c [n]: the checkpoint must divide the layer's inputs by these
    error: float  # ‖(T − Q) Y‖² / ‖T Y‖²
    damping: float | None = None
    attempts: int = 0
    tuning_gain: float | None = None  # the share of its block's loss that tuning removed

    def weight(self) -> Tensor:
        """What takes W's place, in float32 [m, n]."""
        rounded = self.quantized.dequantize()
        return rounded if self.factors is None else rounded / self.factors
