"""The packed layers, which stand in for a model's `Linear`, `Conv1D` or `Embedding`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from quant_kernels.backends import Product, choose_backend
from quant_kernels.packing import PackedWeight


class PackedLinear(nn.Module):
    """y = x·Wᵀ + bias for a packed W, for inference. Follows `.to(device)` and `.to(dtype)`."""

    qweight: Tensor
    qzeros: Tensor
    scales: Tensor
    g_idx: Tensor
    bias: Tensor | None

    def __init__(
        self, weight: PackedWeight, bias: Tensor | None = None, backend: str = "auto"
    ) -> None:
        super().__init__()
        weight = weight.for_kernels()
        self.in_features, self.out_features = weight.inputs, weight.outputs
        self.bits, self.backend = weight.bits, backend
        for name in ("qweight", "qzeros", "scales", "g_idx"):
            self.register_buffer(name, getattr(weight, name))
        self.register_buffer("bias", bias)
        self._product: Product | None = None  # for the device of the time

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(self.qweight, self.qzeros, self.scales, self.g_idx, self.bits)

    def prepare(self) -> Product:
        """Lay the weights out for the kernel, once. `torch.compile` needs that done before."""
        if self._product is None:
            self._product = choose_backend(self.backend, self.qweight.device).prepare(self.packed)
        return self._product

    def forward(self, x: Tensor) -> Tensor:
        """x [..., K] to [..., N], in x's type."""
        if x.shape[-1] != self.in_features or x.device != self.qweight.device:
            raise ValueError(
                f"This layer takes [..., {self.in_features}] on {self.qweight.device}, "
                f"not {list(x.shape)} on {x.device}."
            )
        y = self.prepare()(x.reshape(-1, self.in_features))
        if self.bias is not None:
            y += self.bias
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bits={self.bits}, {self.backend=}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Grids pass as integers, which a cast leaves alone: bfloat16 would change the weights.
        kinds = self.scales.dtype, self.qzeros.dtype
        self.scales = self.scales.view(torch.int16 if kinds[0] == torch.half else torch.int32)
        self.qzeros = self.qzeros.view(torch.int32)
        super()._apply(fn, recurse)
        self.scales, self.qzeros = self.scales.view(kinds[0]), self.qzeros.view(kinds[1])
        self._product = None
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._product = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_product": None}  # it is made again when needed


class PackedEmbedding(nn.Module):
    """Rows of a packed matrix [vocabulary, width], looked up by the model's own embedding module.

    Only the rows that are asked for are unpacked. The module keeps any scaling that it applies.
    """

    def __init__(self, table: PackedLinear, embedding: nn.Embedding) -> None:
        super().__init__()
        self.table, self.lookup = table, embedding
        like = torch.empty(0, dtype=embedding.weight.dtype, device=table.qweight.device)
        del embedding.weight
        embedding.register_buffer("weight", like, persistent=False)
        embedding.padding_idx = None

    @property
    def weight(self) -> Tensor:
        """Empty, for code that asks an embedding for its type or device."""
        return self.lookup.weight

    def forward(self, tokens: Tensor) -> Tensor:
        rows, positions = tokens.unique(return_inverse=True)
        weight = self.table.packed.dequantize(rows).to(self.weight.dtype)
        return torch.func.functional_call(self.lookup, {"weight": weight}, (positions,))
