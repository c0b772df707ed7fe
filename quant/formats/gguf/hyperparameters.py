"""A model's sizes and its encoding of positions, as llama.cpp's metadata."""

from typing import Any

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.formats.gguf.architectures import architecture_of
from quant.source.outline import Outline

_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}


def describe(model: Outline) -> dict[str, Any]:
    """The keys that go under the architecture's name. Refuses what they cannot express."""
    config = model.skeleton.config
    limits = [model.context, getattr(config, "sliding_window", None)]
    *_, (_, feed_forward) = model.matrices(0).values()  # the inputs of a block's last matrix
    keys = {
        "context_length": min(limit for limit in limits if limit),
        "embedding_length": model.width,
        "block_count": len(model.block_names),
        "feed_forward_length": feed_forward,
        "attention.head_count": config.num_attention_heads,
    }
    if architecture_of(config).is_llama_like:
        head_width = model.skeleton.model.layers[0].self_attn.head_dim
        keys["attention.key_length"] = head_width
        keys["attention.value_length"] = head_width
        keys["rope.dimension_count"] = head_width
        keys |= _rotary(config.rope_parameters)
        keys["attention.head_count_kv"] = config.num_key_value_heads
        keys["attention.layer_norm_rms_epsilon"] = float(config.rms_norm_eps)
        return keys
    is_multi_query = config.model_type == "gpt_bigcode"
    keys["attention.layer_norm_epsilon"] = float(config.layer_norm_epsilon)
    keys["attention.head_count_kv"] = 1 if is_multi_query else config.num_attention_heads
    if config.model_type == "mpt":
        keys |= _alibi(config.attn_config)
    return keys


def _alibi(attention: Any) -> dict[str, Any]:
    has_usual_alibi = attention.alibi and attention.alibi_bias_max == 8
    if not has_usual_alibi or attention.softmax_scale is not None:
        raise Refusal("Only an MPT with the usual ALiBi and softmax scale runs alike in llama.cpp.")
    keys = {"attention.max_alibi_bias": 8.0}
    if attention.clip_qkv:
        keys["attention.clamp_kqv"] = float(attention.clip_qkv)
    return keys


def _rotary(rope: dict[str, Any]) -> dict[str, Any]:
    kind = rope["rope_type"]
    # Llama 3's scaling is a tensor, and dynamic scaling starts only beyond the context.
    needs_no_keys = kind in ("default", "llama3", "dynamic")
    has_keys = kind == "linear" or (kind == "yarn" and rope.keys() <= _PLAIN_YARN)
    if rope.get("partial_rotary_factor", 1) != 1 or not (needs_no_keys or has_keys):
        raise Refusal(
            f"These rotary positions cannot be written for llama.cpp: {rope}. Use target=gptq."
        )
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if has_keys:
        keys["rope.scaling.type"] = kind
        keys["rope.scaling.factor"] = float(rope["factor"])
        if original := rope.get("original_max_position_embeddings"):
            keys["rope.scaling.original_context_length"] = original
    return keys


def rotary_divisors(model: Outline) -> Tensor | None:
    """Llama 3's scaling, as what each frequency is divided by: float32 [head width / 2]."""
    rope = getattr(model.skeleton.config, "rope_parameters", {})
    if rope.get("rope_type") != "llama3":
        return None
    scaled = model.skeleton.model.rotary_emb.inv_freq.float()
    unscaled = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return unscaled / scaled
