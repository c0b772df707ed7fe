"""The Hessian, and the other statistics of a layer's inputs that the solver needs.

Y are the inputs in the partly quantized model, X those in the float model, and R the residual
stream that the layer's output is added to.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from quant.solver.strips import mirror_upper, times
from quant_kernels.dense import add_outer_products, has_tensor_cores

_Scaled = tuple[Tensor, Tensor | None]  # values, and any scalar that they must be multiplied by
_PER_INPUT = ("magnitudes", "peaks")


class Statistics:
    """Statistics in float32 over the calibration tokens, for all matrices that read one input.

    `sums` holds the Hessian `inputs`, Y Yᵀ [n, n], and at most one of `drift`, Y (X − Y)ᵀ [n, n],
    and `output_drift`, ((R_X + W X) − (R_Y + W Y)) Yᵀ [m, n]. With `magnitudes`, it also holds
    `magnitudes`, Σ |y| [n], and `peaks`, max |y| [n].
    """

    def __init__(self, inputs: int, device: torch.device, magnitudes: bool = False) -> None:
        self.sums = {"inputs": torch.zeros(inputs, inputs, device=device)}
        if magnitudes:
            self.sums |= {key: torch.zeros(inputs, device=device) for key in _PER_INPUT}
        self.tokens: Any = 0  # an int; for a batch, a tensor [experts, 1]
        self.factors: Tensor | None = None  # c [n], if Y was rounded as Y / c, which settles them
        self._mirrored = False

    @classmethod
    def stack(cls, each: "Sequence[Statistics]") -> "Statistics":
        """A copy of several experts' statistics, with a batch dimension in front."""
        stacked = cls(0, each[0].device)
        for name in each[0].sums:
            stacked.sums[name] = torch.stack([one.sums[name] for one in each])
        stacked.tokens = torch.tensor([[one.tokens] for one in each], device=stacked.device)
        if factors := [one.factors for one in each if one.factors is not None]:
            stacked.factors = torch.stack(factors)
        return stacked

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
        """Accumulate the activations y [tokens, n], each token times its weight.

        Give x [tokens, n], or else for a single matrix `output_gap` [tokens, m], which holds all
        that x would add and is cheaper where m < n.
        """

        def weighted(values: Tensor) -> _Scaled:
            if y.dtype != torch.float16:
                values = values if weights is None else values * weights[:, None].to(values.dtype)
                return values.to(self.device, y.dtype), None
            if weights is not None:  # they need more than float16's range
                values = values * weights[:, None].float()
            return _within_float16(values.to(self.device), y)

        inputs = weighted(y)
        self._add("inputs", inputs, inputs)
        self._mirrored = False
        self.tokens += len(y)
        if "peaks" in self.sums and len(y):
            sizes = y.abs()
            self.sums["magnitudes"] += sizes.sum(0, dtype=torch.float32).to(self.device)
            self.sums["peaks"].clamp_(min=sizes.amax(0).to(self.device))
        if x is not None:
            self._add("drift", inputs, weighted(x - y))
        elif output_gap is not None:
            self._add("output_drift", weighted(output_gap), inputs)

    def _add(self, name: str, left: _Scaled, right: _Scaled) -> None:
        (a, _), (b, _) = left, right
        if name not in self.sums:
            self.sums[name] = torch.zeros(a.shape[1], b.shape[1], device=self.device)
        scales = [scale for _, scale in (left, right) if scale is not None]
        add_outer_products(self.sums[name], a, b, reduce(torch.mul, scales) if scales else None)

    def move(self, device: torch.device) -> None:
        for name in self.sums:
            self.sums[name] = self.sums[name].to(device)

    def hessian(self) -> Tensor:
        """Y Yᵀ [n, n], undamped. Its scale does not affect the solution."""
        if not self._mirrored:
            mirror_upper(self.sums["inputs"].mT)
            self._mirrored = True
        return self.sums["inputs"]

    def take_pull(self, weight: Tensor) -> Tensor | None:
        """(W (X − Y) + R_X − R_Y) Yᵀ [m, n] for W [m, n], once. The caller may write into it."""
        if "drift" not in self.sums:
            return self.sums.pop("output_drift", None)
        return times(weight, self.sums["drift"].mT)

    def divide_inputs(self, factors: Tensor) -> None:
        """Become the statistics of Y / `factors` [n]. `take_pull` still takes W as it was."""
        across, down = factors[..., None, :], factors[..., None]
        self.hessian().div_(across).div_(down)
        if "drift" in self.sums:
            self.sums["drift"].div_(down)
        if "output_drift" in self.sums:
            self.sums["output_drift"].div_(across)
        for name in self.sums.keys() & _PER_INPUT:
            self.sums[name].div_(factors)


def _within_float16(values: Tensor, y: Tensor) -> _Scaled:
    """Scale `values` into float16's range, if their product with y can then use tensor cores."""
    if values.dtype == torch.float16 or not (values.is_cuda and has_tensor_cores(y) and len(y)):
        return values, None
    scale = torch.linalg.vector_norm(values, torch.inf).clamp(min=1e-12) / 2**15
    return (values / scale).half(), scale
