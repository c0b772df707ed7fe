"""What the solver needs to know of a layer's inputs.

Y are the inputs in the partly quantized model, X those in the float model, and R the residual
stream that the layer's output is added to.
"""

import torch
from torch import Tensor

from quant_kernels.dense import add_outer_products


class Statistics:
    """Float32 sums over the calibration tokens, shared by the matrices that read one input."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self._sum = torch.zeros(inputs, inputs, device=device)
        self._mirrored = True
        self.tokens = 0
        self.drift: Tensor | None = None  # (X − Y) Yᵀ [n, n]
        self.output_drift: Tensor | None = None  # ((R_X + W X) − (R_Y + W Y)) Yᵀ [m, n]

    def add(
        self,
        y: Tensor,
        x: Tensor | None = None,
        output_gap: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Count y [tokens, n], each token times its weight.

        Give x [tokens, n], or else `output_gap` [tokens, m], which holds all that x would add.
        """
        kind = torch.float32 if y.dtype == torch.float16 else y.dtype  # weights need the range

        def weighted(values: Tensor) -> Tensor:
            if values.dtype == torch.float16:
                values = values.float()
            return (values if weights is None else values * weights[:, None].to(values.dtype)).to(
                kind
            )

        inputs = weighted(y)
        add_outer_products(self._sum, inputs, inputs)
        self._mirrored = False
        self.tokens += len(y)
        if x is not None:
            self.drift = _added(self.drift, weighted(x - y), inputs)
        if output_gap is not None:
            self.output_drift = _added(self.output_drift, weighted(output_gap), inputs)

    def hessian(self) -> Tensor:
        """Y Yᵀ [n, n], undamped. Its scale does not affect the solution."""
        if not self._mirrored:
            self._sum.tril_().add_(self._sum.tril(-1).T)
            self._mirrored = True
        return self._sum

    def divide_inputs(self, factors: Tensor) -> None:
        """Become the statistics of the inputs divided by `factors` [n]."""
        self.hessian().div_(factors).div_(factors[:, None])
        if self.drift is not None:
            self.drift.div_(factors).div_(factors[:, None])
        if self.output_drift is not None:
            self.output_drift.div_(factors)


def _added(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    total = torch.zeros(a.shape[1], b.shape[1], device=a.device) if total is None else total
    add_outer_products(total, a, b)
    return total
