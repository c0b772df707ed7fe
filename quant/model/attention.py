"""Faster attention: our CPU kernel where it applies, and a KV cache that grows in place."""

from copy import copy
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from quant_kernels.attention import causal_attention

_NAME = "quant_sdpa"


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """The output [batch, tokens, heads, head_dim], and None for the attention weights.

    `query` is [batch, heads, tokens, head_dim]; `key` and `value` may have fewer heads.
    """
    if attention_mask is None and _is_plain_causal(module, kwargs):
        batch, heads, tokens, head_dim = query.shape
        scale = kwargs.get("scaling") or head_dim**-0.5
        output = causal_attention(query, key, value, scale)
        if output is not None:
            return output, None
        if query.is_cpu and tokens == 1:
            # Decoding: heads that share keys are treated as positions, which is 3 times as fast.
            grouped = query.reshape(batch, key.shape[1], -1, head_dim)
            output = F.scaled_dot_product_attention(grouped, key, value, scale=scale)
            return output.reshape(batch, 1, heads, -1), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)


def _is_plain_causal(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Whether it is causal, with no dropout, no cap, and no tensor such as a position bias."""
    if kwargs.get("is_causal") is False or not getattr(module, "is_causal", True):
        return False
    if kwargs.get("dropout") or kwargs.get("softcap") is not None:
        return False
    return not any(isinstance(kwargs[name], Tensor) for name in kwargs.keys() - {"position_ids"})


AttentionInterface.register(_NAME, _attend)


def use_fast_attention(block: nn.Module, model: PreTrainedModel) -> None:
    """Switch `block` over, if `model` takes its attention from transformers' registry."""
    if not model.is_backend_compatible():
        return
    for module in block.modules():
        config = vars(module).get("config")
        if config is not None and getattr(config, "_attn_implementation", None) == "sdpa":
            own = copy(config)  # the original is shared with the model and its other blocks
            own._attn_implementation_internal = _NAME  # the setter would change sub-configs too
            vars(module)["config"] = own


class _GrowingLayer(DynamicLayer):
    """Keys and values [batch, heads, tokens, head_dim] that are the start of longer buffers.

    transformers' own layer is copied whole at every token.
    """

    def __init__(self, layer: DynamicLayer, capacity: int) -> None:
        self.__dict__.update(vars(layer))
        held = layer.keys, layer.values
        self._buffers = [x.new_empty(*x.shape[:2], capacity, x.shape[3]) for x in held]
        self._write(0, *held)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._write(self.get_seq_length(), key_states, value_states)

    def _write(self, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        count = keys.shape[2]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer.narrow(2, start, count).copy_(new)
        self.keys, self.values = (buffer[:, :, : start + count] for buffer in self._buffers)
        return self.keys, self.values


def grow_caches_in_place(model: nn.Module, capacity: int) -> None:
    """Make room for `capacity` tokens in the plain layers of each cache that `model` returns."""

    def make_room(_: nn.Module, args: Any, output: Any) -> None:
        layers = getattr(output.get("cache"), "layers", [])
        for index, layer in enumerate(layers):
            if type(layer) is DynamicLayer and layer.get_seq_length() and layer.keys.ndim == 4:
                layers[index] = _GrowingLayer(layer, capacity)

    model.register_forward_hook(make_room)
