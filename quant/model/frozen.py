"""Packed layers as frozen `nn.Linear`s, which is the class that PEFT puts adapters on."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from quant.errors import Refusal
from quant.model.spec import ModelSpec
from quant_kernels import PackedLinear, TrellisLinear

_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "is_meta", "requires_grad")
_METADATA = {Tensor.size, Tensor.dim, Tensor.numel}
_METADATA |= {getattr(Tensor, name).__get__ for name in _PROPERTIES}


class _WeightMetadata(Tensor):
    """A weight's shape, dtype and device. It has no values, and refuses any use of them."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            raise Refusal(
                "A packed layer has no float weight to read or change. So an adapter cannot be "
                "merged into it, and DoRA, PiSSA, OLoRA and LoftQ do not apply. Train a plain "
                "LoRA, save it with `save_pretrained`, and load both with "
                "`quant.load(CHECKPOINT, adapter=FOLDER)`."
            )
        return super().__torch_function__(func, types, args, kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<packed weight {list(self.shape)}, for {self.dtype} inputs on {self.device}>"


class _FrozenLinear(nn.Module):
    """What a packed layer lacks to pass for an `nn.Linear`."""

    compute_dtype: torch.dtype  # the model's, which follows casts

    @property
    def weight(self: Any) -> Tensor:
        one = torch.empty((), dtype=self.compute_dtype, device=self._device())
        return one.expand(self.out_features, self.in_features).as_subclass(_WeightMetadata)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype)).dtype
        return super()._apply(fn, recurse)


class FrozenPackedLinear(_FrozenLinear, PackedLinear, nn.Linear):  # type: ignore[misc, override]
    pass


class FrozenTrellisLinear(_FrozenLinear, TrellisLinear, nn.Linear):  # type: ignore[misc, override]
    pass


_FROZEN = {PackedLinear: FrozenPackedLinear, TrellisLinear: FrozenTrellisLinear}


def present_as_linear(model: nn.Module, spec: ModelSpec) -> None:
    """Make the packed layers in `model`'s blocks instances of `nn.Linear`, in place.

    They keep their tensors and hooks. A packed LM head is left out, since transformers would take
    its `weight` for one that can be tied.
    """
    for name in spec.block_names:
        for layer in model.get_submodule(name).modules():
            if frozen := _FROZEN.get(type(layer)):
                layer.__class__ = frozen
                vars(layer)["compute_dtype"] = spec.runtime.dtype
