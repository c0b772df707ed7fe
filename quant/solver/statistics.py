"""What the solver needs to know of a layer's inputs.

Y are the inputs in the partly quantized model, X those in the float model, and R the residual
stream that the layer's output is added to.
"""

import torch
from torch import Tensor

from quant.solver.strips import mirror_upper, row_spans
from quant_kernels.dense import add_outer_products, linear


class Statistics:
    """Float32 sums over the calibration tokens, shared by the matrices that read one input.

    `sums` holds `inputs`, Y Yᵀ [n, n], and at most one of `drift`, Y (X − Y)ᵀ [n, n], and
    `output_drift`, ((R_X + W X) − (R_Y + W Y)) Yᵀ [m, n].
    """

    def __init__(self, inputs: int, device: torch.device) -> None:
        self.sums = {"inputs": torch.zeros(inputs, inputs, device=device)}
        self.tokens = 0
        self._mirrored = False

    @property
    def device(self) -> torch.device:
        return self.sums["inputs"].device

    def add(
        self,
        y: Tensor,
        x: Tensor | None = None,
        output_gap: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> None:
        """Count y [tokens, n], each token times its weight.

        Give x [tokens, n], or else for a single matrix `output_gap` [tokens, m], which holds all
        that x would add and is cheaper where m < n.
        """
        kind = torch.float32 if y.dtype == torch.float16 else y.dtype  # weights need the range

        def weighted(values: Tensor) -> Tensor:
            values = values.float() if values.dtype == torch.float16 else values
            values = values if weights is None else values * weights[:, None].to(values.dtype)
            return values.to(self.device, kind)

        inputs = weighted(y)
        self._add("inputs", inputs, inputs)
        self._mirrored = False
        self.tokens += len(y)
        if x is not None:
            self._add("drift", inputs, weighted(x - y))
        elif output_gap is not None:
            self._add("output_drift", weighted(output_gap), inputs)

    def _add(self, name: str, a: Tensor, b: Tensor) -> None:
        if name not in self.sums:
            self.sums[name] = torch.zeros(a.shape[1], b.shape[1], device=self.device)
        add_outer_products(self.sums[name], a, b)

    def move(self, device: torch.device) -> None:
        for name in self.sums:
            self.sums[name] = self.sums[name].to(device)

    def hessian(self) -> Tensor:
        """Y Yᵀ [n, n], undamped. Its scale does not affect the solution."""
        if not self._mirrored:
            mirror_upper(self.sums["inputs"].T)
            self._mirrored = True
        return self.sums["inputs"]

    def take_pull(self, weight: Tensor) -> Tensor | None:
        """(W (X − Y) + R_X − R_Y) Yᵀ [m, n] for W [m, n], once. The caller may write into it."""
        if "drift" not in self.sums:
            return self.sums.pop("output_drift", None)
        pull = torch.empty(weight.shape, device=self.device)
        for rows in row_spans(pull):
            pull[rows] = linear(weight[rows].to(pull), self.sums["drift"])
        return pull

    def divide_inputs(self, factors: Tensor) -> None:
        """Become the statistics of Y / `factors` [n]. `take_pull` still takes W as it was."""
        self.hessian().div_(factors).div_(factors[:, None])
        if "drift" in self.sums:
            self.sums["drift"].div_(factors[:, None])
        if "output_drift" in self.sums:
            self.sums["output_drift"].div_(factors)
