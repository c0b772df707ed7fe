"""What the solver needs to know of a layer's inputs."""

import torch
from torch import Tensor

from quant_kernels.dense import add_outer_products


class Statistics:
    """Float32 sums over the calibration tokens, shared by the matrices that read one input."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self.tokens = 0
        self._lower = torch.zeros(inputs, inputs, device=device)

    def add(self, y: Tensor) -> None:
        """Count the inputs y [tokens, n]."""
        add_outer_products(self._lower, y, y)
        self.tokens += len(y)

    def hessian(self) -> Tensor:
        """Σ y yᵀ [n, n], undamped. Its scale does not affect the solution."""
        lower = self._lower.tril()
        return lower.add_(lower.tril(-1).T)
