"""The attention of replayed blocks: our CPU kernel where it applies, else transformers' own."""

from copy import copy
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from quant_kernels.attention import causal_attention

_NAME = "quant_sdpa"


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    causal = kwargs.get("is_causal") is not False and getattr(module, "is_causal", True)
    has_extras = any(isinstance(v, Tensor) for k, v in kwargs.items() if k != "position_ids")
    if attention_mask is None and causal and not has_extras and not kwargs.get("dropout"):
        scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
        if (output := causal_attention(query, key, value, scale)) is not None:
            return output, None
        if query.is_cpu and query.shape[2] == 1 and kwargs.get("softcap") is None:
            # Decoding: heads that share keys pass as positions, which torch runs thrice as fast.
            shared = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
            output = F.scaled_dot_product_attention(shared, key, value, scale=scale)
            return output.reshape(len(query), 1, query.shape[1], -1), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)


AttentionInterface.register(_NAME, _attend)


def use_fast_attention(block: nn.Module, model: PreTrainedModel) -> None:
    """Switch `block` over, if `model` takes its attention from transformers' registry."""
    if not model.is_backend_compatible():
        return
    for module in block.modules():
        config = vars(module).get("config")
        if config is not None and getattr(config, "_attn_implementation", None) == "sdpa":
            config = vars(module)["config"] = copy(config)
            config._attn_implementation_internal = _NAME
