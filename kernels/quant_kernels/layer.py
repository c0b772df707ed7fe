"""The packed layers, which stand in for a model's `Linear`, `Conv1D` or `Embedding`."""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, ClassVar, Protocol, Self, runtime_checkable

import torch
from torch import Tensor, nn

from quant_kernels.backends import Product, choose_backend
from quant_kernels.codebook import UNIFORM
from quant_kernels.dense import has_tensor_cores
from quant_kernels.packing import PackedWeight, pack
from quant_kernels.trellis import TrellisWeight


@runtime_checkable
class Repacked(Protocol):
    """A product that holds the matrix in a layout of its own, and can give it back.

    One for a `PackedWeight` also has `stored_grids`.
    """

    def tensors(self) -> dict[str, Tensor]: ...

    def stored_words(self) -> Tensor: ...


class _Stored:
    """A tensor of the checkpoint: a buffer, or else rebuilt from the kernel's layout."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, owner: type | None = None) -> Tensor:
        if layer is None:
            return self  # type: ignore[return-value]
        if self._name in layer._buffers:
            return layer._buffers[self._name]
        if self._name in ("qweight", "trellis"):
            return layer._product.stored_words()
        scales, zeros = layer._product.stored_grids()
        return (scales if self._name == "scales" else pack(zeros.T, layer.bits).T).contiguous()

    def __set__(self, layer: Any, value: Tensor) -> None:
        layer._restore()
        layer._buffers[self._name] = value


class _KernelProduct(torch.autograd.Function):
    """x·Wᵀ by a kernel, with the gradient for x. The graph keeps neither x nor an unpacked W."""

    @staticmethod
    def forward(x: Tensor, layer: "QuantizedLinear") -> Tensor:
        return layer.prepare()(x).detach()  # a view could not be changed in place afterwards

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, "QuantizedLinear"], output: Tensor) -> None:
        _, ctx.layer = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """gradient [M, N] to gradient·W [M, K], summed in float32 over runs of W's rows."""
        total = gradient.new_zeros(len(gradient), ctx.layer.in_features, dtype=torch.float32)
        start = 0
        for rows in ctx.layer.dequantized_runs():
            part = gradient[:, start : start + len(rows)]
            dtype = part.dtype if has_tensor_cores(part) else torch.float32
            total = total + part.to(dtype) @ rows.to(dtype)
            start += len(rows)
        return total.to(gradient.dtype), None


class QuantizedLinear(nn.Module):
    """y = x·Wᵀ + bias for a quantized W. Follows `.to(device)` and `.to(dtype)`.

    W is frozen, and gradients pass through it to x.

    The weights are held once: as they are stored until the first use, and then as the kernel reads
    them. From then on, reading a stored tensor or the state dict may make a copy.
    """

    stored: ClassVar[tuple[str, ...]]  # the checkpoint's tensors, of which the last stays a buffer
    bias: Tensor | None
    is_embedding = False  # if so, it keeps the stored layout, in which rows are looked up

    def __init__(
        self, weight: PackedWeight | TrellisWeight, bias: Tensor | None, backend: str
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = weight.inputs, weight.outputs
        self.bits, self.backend = weight.bits, backend
        self._buffers.update({name: getattr(weight, name) for name in self.stored}, bias=bias)
        self._product: Product | None = None  # for the device of the time

    @property
    def packed(self) -> PackedWeight | TrellisWeight:
        raise NotImplementedError

    def dequantized_runs(self) -> Iterator[Tensor]:
        """The rows of W in float32 [rows, K], few enough at a time to take little memory."""
        raise NotImplementedError

    def _replaceable(self) -> list[str]:
        """The stored tensors that a repacked product holds exactly."""
        raise NotImplementedError

    def _device(self) -> torch.device:
        return getattr(self, self.stored[-1]).device

    def prepare(self) -> Product:
        """Repack the weights for the kernel, once. `torch.compile` needs that done before."""
        if self._product is None:
            self._product = choose_backend(self.backend, self._device()).prepare(self.packed)
            if isinstance(self._product, Repacked) and not self.is_embedding:
                self._hand_over(self._product)
        return self._product

    def _hand_over(self, product: Repacked) -> None:
        """Drop what `product` holds exactly. Its tensors become buffers, to be counted as such."""
        for name in self._replaceable():
            del self._buffers[name]
        for name, tensor in product.tensors().items():
            self.register_buffer(name, tensor, persistent=False)

    def _restore(self) -> None:
        """The inverse of `prepare`."""
        self.__dict__.update(self.__getstate__())

    def forward(self, x: Tensor) -> Tensor:
        """x [..., K] to [..., N], in x's type."""
        if x.shape[-1] != self.in_features or x.device != self._device():
            raise ValueError(
                f"This layer takes [..., {self.in_features}] on {self._device()}, "
                f"not {list(x.shape)} on {x.device}."
            )
        product, rows = self.prepare(), x.reshape(-1, self.in_features)
        needs_gradient = rows.requires_grad and torch.is_grad_enabled()
        y = _KernelProduct.apply(rows, self) if needs_gradient else product(rows)
        if self.bias is not None:
            y += self.bias
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bits={self.bits}, {self.backend=}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = torch.empty(0, dtype=torch.int, device=self._device())
        if (moved := fn(probe)) is not probe:  # a move, and not only a cast of floats
            self._restore()
            if moved.device.type != probe.device.type and self.backend != "reference":
                self.backend = "auto"  # the others each belong to one kind of device
        # Scales pass as integers, which a cast leaves alone: bfloat16 would change the weights.
        held = self._buffers
        kinds = {name: getattr(self, name).dtype for name in held.keys() & self.stored}
        kinds = {name: kind for name, kind in kinds.items() if kind.is_floating_point}
        for name, kind in kinds.items():
            held[name] = getattr(self, name).view(torch.short if kind == torch.half else torch.int)
        super()._apply(fn, recurse)
        for name, kind in kinds.items():
            held[name] = getattr(self, name).view(kind)
        return self

    def _replicate_for_data_parallel(self) -> Self:
        """Each replica would use the first GPU's weights, which the prepared product holds."""
        raise RuntimeError(
            "Packed layers do not work in DataParallel, which Trainer uses if it sees several "
            "GPUs. Set CUDA_VISIBLE_DEVICES to one of them, or start one process for each."
        )

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        nn.Module._save_to_state_dict(copy(self), *args, **kwargs)  # a copy is in the stored layout

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._restore()
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        buffers = {name: getattr(self, name) for name in (*self.stored, "bias")}
        return {**self.__dict__, "_buffers": buffers, "_product": None}


class PackedLinear(QuantizedLinear):
    """The layer for a `PackedWeight`: integer codes, with a scale and a zero point to a group."""

    stored = ("qweight", "qzeros", "scales", "g_idx")
    qweight, qzeros, scales = _Stored(), _Stored(), _Stored()
    g_idx: Tensor
    codebook = UNIFORM  # also that of a layer that was pickled without one

    def __init__(
        self, weight: PackedWeight, bias: Tensor | None = None, backend: str = "auto"
    ) -> None:
        super().__init__(weight.for_kernels(), bias, backend)
        self.codebook = weight.codebook

    @property
    def packed(self) -> PackedWeight:
        tensors = self.qweight, self.qzeros, self.scales, self.g_idx
        return PackedWeight(*tensors, self.bits, codebook=self.codebook)

    def dequantized_runs(self) -> Iterator[Tensor]:
        runs = self.packed.row_runs(8 if self._device().type == "cuda" else 1)  # fewer launches
        return (rows.dequantize() for rows in runs)

    def _replaceable(self) -> list[str]:
        is_exact = {
            "qweight": True,
            "scales": self.scales.dtype == torch.half or bool(self.codebook.levels),
            "qzeros": not self.qzeros.is_floating_point(),
        }
        return [name for name in is_exact if is_exact[name]]


class TrellisLinear(QuantizedLinear):
    """The layer for a `TrellisWeight`. Its inputs and outputs are those without padding."""

    stored = ("trellis", "suh", "svh")
    trellis = _Stored()
    suh: Tensor
    svh: Tensor

    def __init__(
        self, weight: TrellisWeight, bias: Tensor | None = None, backend: str = "auto"
    ) -> None:
        super().__init__(weight, bias, backend)
        self.codebook = weight.codebook

    @property
    def packed(self) -> TrellisWeight:
        parts = self.trellis, self.suh, self.svh, self.out_features, self.in_features
        return TrellisWeight(*parts, codebook=self.codebook)

    def dequantized_runs(self) -> Iterator[Tensor]:
        return self.packed.dequantized_runs()

    def _replaceable(self) -> list[str]:
        return ["trellis"]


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
    for name in PackedLinear.stored:
        if old + name in state:
            state[new + name] = state.pop(old + name)
