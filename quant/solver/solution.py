"""What the solver returns for a matrix."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from quant.solver.grid import Quantized
from quant.solver.strips import row_spans
from quant_kernels.dense import linear

SKETCH_ROWS = 256


@dataclass(frozen=True)
class Solution:
    """A solved matrix. Its weights are `quantized`, with each column divided by its factor."""

    quantized: Quantized
    factors: Tensor | None  # c [n]: the checkpoint must divide the layer's inputs by these
    error: float  # ‖(T − Q) Y‖² / ‖T Y‖²; the solver takes it from a `sketch`
    damping: float | None = None
    attempts: int = 0
    tuning_gain: float | None = None  # the fraction of its block's loss that tuning removed

    def weight(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense weights [m, n] that replace W."""
        weight = torch.empty_like(self.quantized.codes, dtype=dtype)
        for rows in row_spans(weight, multiple=self.quantized.row_multiple):
            rounded = self.quantized[rows].dequantize()
            weight[rows] = rounded if self.factors is None else rounded.div_(self.factors)
        return weight[tuple(map(slice, self.quantized.shape))].contiguous()  # without any padding

    def to(self, device: torch.device) -> "Solution":
        factors = None if self.factors is None else self.factors.to(device)
        return replace(self, quantized=self.quantized.to(device), factors=factors)


def relative_error(energies: list[list[float]]) -> float:
    """A solution's `error`, from [‖(T − Q) Y‖², ‖T Y‖²] of each span of its rows."""
    error, signal = map(sum, zip(*energies, strict=True))
    return max(error, 0.0) / signal if signal > 0 else 0.0


def sketch(rows: Tensor, first: int) -> Tensor:
    """The rows [m, n] of a matrix from its `first` on, summed with random signs into [256, n].

    On average ‖sketch · Y‖² is ‖rows · Y‖², and the sketches of a matrix's spans add up to one of
    the whole. No row is left out, as one with a huge output could be from a sample. Up to 256 rows
    it is exact; beyond, its standard error is under 9% divided by the root of the outputs' rank.
    """
    count = rows.shape[-2]
    signs = torch.randint(2, (count, 1), generator=torch.Generator().manual_seed(first)) * 2.0 - 1
    padding = 0, 0, first % SKETCH_ROWS, -(first + count) % SKETCH_ROWS
    return F.pad(rows * signs.to(rows), padding).unflatten(-2, (-1, SKETCH_ROWS)).sum(-3)


def row_losses(difference: Tensor, hessian: Tensor | None) -> Tensor:
    """e H eᵀ [m] for each row e of `difference` [m, n]. No Hessian stands for the identity."""
    weighted = difference if hessian is None else linear(difference, hessian)
    return (weighted * difference).sum(1)
