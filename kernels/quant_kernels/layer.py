"""The packed layers, which stand in for a model's `Linear`, `Conv1D` or `Embedding`."""

from collections.abc import Callable
from copy import copy
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from quant_kernels.backends import Product, choose_backend
from quant_kernels.codebook import UNIFORM
from quant_kernels.packing import PackedWeight, pack

_STORED = ("qweight", "qzeros", "scales", "g_idx")


@runtime_checkable
class Repacked(Protocol):
    """A product that holds the matrix in a layout of its own, and can give it back."""

    def tensors(self) -> dict[str, Tensor]: ...

    def stored_words(self) -> Tensor: ...

    def stored_grids(self) -> Tensor: ...


class _Stored:
    """A tensor of the checkpoint: a buffer, or else rebuilt from the kernel's layout."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, owner: type | None = None) -> Tensor:
        if layer is None:
            return self  # type: ignore[return-value]
        if self._name in layer._buffers:
            return layer._buffers[self._name]
        if self._name == "qweight":
            return layer._product.stored_words()
        scales, zeros = layer._product.stored_grids()
        return (scales if self._name == "scales" else pack(zeros.T, layer.bits).T).contiguous()

    def __set__(self, layer: Any, value: Tensor) -> None:
        layer._restore()
        layer._buffers[self._name] = value


class _KernelProduct(torch.autograd.Function):
    """x·Wᵀ by a kernel, with the gradient for x. The graph keeps neither x nor an unpacked W."""

    @staticmethod
    def forward(x: Tensor, layer: "PackedLinear") -> Tensor:
        return layer.prepare()(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, "PackedLinear"], output: Tensor) -> None:
        _, ctx.layer = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """gradient [M, N] to gradient·W [M, K], summed in float32 over runs of W's rows."""
        weight = ctx.layer.packed
        parts = gradient.float().split(weight.run_length(weight.inputs), dim=1)
        total = gradient.new_zeros(len(gradient), weight.inputs, dtype=torch.float32)
        for part, rows in zip(parts, weight.row_runs(), strict=True):
            total = total + part @ rows.dequantize()
        return total.to(gradient.dtype), None


class PackedLinear(nn.Module):
    """y = x·Wᵀ + bias for a packed W. Follows `.to(device)` and `.to(dtype)`.

    W is frozen, and gradients pass through it to x.

    The weights are held once: as they are stored until the first use, and then as the kernel reads
    them. From then on, reading `qweight`, `qzeros`, `scales` or the state dict makes a copy.
    """

    qweight, qzeros, scales = _Stored(), _Stored(), _Stored()
    g_idx: Tensor
    bias: Tensor | None
    codebook = UNIFORM  # also that of a layer that was pickled without one
    is_embedding = False  # if so, it keeps the stored layout, in which rows are looked up

    def __init__(
        self, weight: PackedWeight, bias: Tensor | None = None, backend: str = "auto"
    ) -> None:
        super().__init__()
        weight = weight.for_kernels()
        self.in_features, self.out_features = weight.inputs, weight.outputs
        self.bits, self.codebook, self.backend = weight.bits, weight.codebook, backend
        self._buffers.update({name: getattr(weight, name) for name in _STORED}, bias=bias)
        self._product: Product | None = None  # for the device of the time

    @property
    def packed(self) -> PackedWeight:
        tensors = self.qweight, self.qzeros, self.scales, self.g_idx
        return PackedWeight(*tensors, self.bits, codebook=self.codebook)

    def prepare(self) -> Product:
        """Repack the weights for the kernel, once. `torch.compile` needs that done before."""
        if self._product is None:
            self._product = choose_backend(self.backend, self.g_idx.device).prepare(self.packed)
            if isinstance(self._product, Repacked) and not self.is_embedding:
                self._hand_over(self._product)
        return self._product

    def _hand_over(self, product: Repacked) -> None:
        """Drop what `product` holds exactly. Its tensors become buffers, to be counted as such."""
        del self._buffers["qweight"]
        if self.scales.dtype == torch.half:
            del self._buffers["scales"]
        if not self.qzeros.is_floating_point():
            del self._buffers["qzeros"]
        for name, tensor in product.tensors().items():
            self.register_buffer(name, tensor, persistent=False)

    def _restore(self) -> None:
        """The inverse of `prepare`."""
        self.__dict__.update(self.__getstate__())

    def forward(self, x: Tensor) -> Tensor:
        """x [..., K] to [..., N], in x's type."""
        if x.shape[-1] != self.in_features or x.device != self.g_idx.device:
            raise ValueError(
                f"This layer takes [..., {self.in_features}] on {self.g_idx.device}, "
                f"not {list(x.shape)} on {x.device}."
            )
        product, rows = self.prepare(), x.reshape(-1, self.in_features)
        if rows.requires_grad and torch.is_grad_enabled() and isinstance(product, Repacked):
            y = _KernelProduct.apply(rows, self)
        else:  # the reference is plain torch, which autograd follows by itself
            y = product(rows)
        if self.bias is not None:
            y += self.bias
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bits={self.bits}, {self.backend=}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if fn(self.g_idx) is not self.g_idx:  # a move, and not only a cast of floats
            self._restore()
        # Grids pass as integers, which a cast leaves alone: bfloat16 would change the weights.
        held = self._buffers
        kinds = {name: getattr(self, name).dtype for name in held.keys() & {"scales", "qzeros"}}
        for name, kind in kinds.items():
            held[name] = getattr(self, name).view(torch.short if kind == torch.half else torch.int)
        super()._apply(fn, recurse)
        for name, kind in kinds.items():
            held[name] = getattr(self, name).view(kind)
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        nn.Module._save_to_state_dict(copy(self), *args, **kwargs)  # a copy is in the stored layout

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._restore()
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        buffers = {name: getattr(self, name) for name in (*_STORED, "bias")}
        return {**self.__dict__, "_buffers": buffers, "_product": None}


class PackedEmbedding(nn.Module):
    """A packed embedding [vocabulary, hidden_size], looked up through the model's own module.

    Only the rows that are asked for are unpacked. The module keeps any scaling that it applies.
    """

    def __init__(self, table: PackedLinear, embedding: nn.Embedding) -> None:
        super().__init__()
        self.table, self.lookup = table, embedding
        table.is_embedding = True
        table._restore()
        like = torch.empty(0, dtype=embedding.weight.dtype, device=table.g_idx.device)
        del embedding.weight
        embedding.register_buffer("weight", like, persistent=False)
        embedding.padding_idx = None
        self.register_state_dict_post_hook(_use_checkpoint_keys)
        self.register_load_state_dict_pre_hook(_use_module_keys)

    @property
    def weight(self) -> Tensor:
        """Empty, for code that asks an embedding for its type or device."""
        return self.lookup.weight

    def forward(self, tokens: Tensor) -> Tensor:
        rows, positions = tokens.unique(return_inverse=True)
        weight = self.table.packed.look_up(rows).to(self.weight.dtype)
        return torch.func.functional_call(self.lookup, {"weight": weight}, (positions,))


def _use_checkpoint_keys(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """A checkpoint holds an embedding's tensors under the embedding's own name."""
    _move_keys(state, f"{prefix}table.", prefix)


def _use_module_keys(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    _move_keys(state, prefix, f"{prefix}table.")


def _move_keys(state: dict[str, Tensor], old: str, new: str) -> None:
    for name in _STORED:
        if old + name in state:
            state[new + name] = state.pop(old + name)
