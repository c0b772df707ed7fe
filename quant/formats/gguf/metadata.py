"""A model's sizes and its encoding of positions, as llama.cpp's metadata."""

import math
from typing import Any

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.formats.gguf.architectures import architecture_of
from quant.model.spec import ModelSpec

_YARN_TURNS = (32, 1)  # llama.cpp's beta_fast and beta_slow, which no file of ours can change


def describe(model: ModelSpec) -> dict[str, Any]:
    """The keys that go under the architecture's name. Refuses what they cannot express."""
    config = model.skeleton.config
    limits = [model.context, getattr(config, "sliding_window", None)]
    *_, (_, feed_forward) = model.matrices(0).values()  # the inputs of a block's last matrix
    keys = {
        "context_length": min(limit for limit in limits if limit),
        "embedding_length": model.hidden_size,
        "block_count": len(model.block_names),
        "feed_forward_length": feed_forward,
        "attention.head_count": config.num_attention_heads,
    }
    if architecture_of(config).is_llama_like:
        head_width = model.skeleton.model.layers[0].self_attn.head_dim
        keys["attention.key_length"] = head_width
        keys["attention.value_length"] = head_width
        keys["rope.dimension_count"] = head_width
        keys |= _rotary(model)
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


def _rotary(model: ModelSpec) -> dict[str, Any]:
    """Judged by the frequencies that transformers derives, whichever keys the config has."""
    config = model.skeleton.config
    rope, table = config.rope_parameters, model.skeleton.model.rotary_emb
    kind = rope["rope_type"]
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    is_whole_head = 2 * len(table.inv_freq) == model.skeleton.model.layers[0].self_attn.head_dim
    if is_whole_head and kind in ("default", "dynamic"):  # which starts only beyond the context
        return keys
    if is_whole_head and (kind == "linear" or _is_usual_yarn(model)):
        keys["rope.scaling.type"] = kind
        keys["rope.scaling.factor"] = factor = _factor(model)
        if original := rope.get("original_max_position_embeddings"):
            keys["rope.scaling.original_context_length"] = int(original)
        gain = table.attention_scaling / (1 + 0.1 * math.log(factor) if kind == "yarn" else 1)
    elif is_whole_head and rotary_divisors(model) is not None:
        gain = table.attention_scaling
    else:
        raise Refusal(
            f"These rotary positions cannot be written for llama.cpp: {rope}. Use target=gptq."
        )
    if not math.isclose(gain, 1, rel_tol=1e-6):
        keys["rope.scaling.attn_factor"] = float(gain)
    return keys


def _factor(model: ModelSpec) -> float:
    config = model.skeleton.config
    rope = config.rope_parameters
    factor = rope["factor"]
    return float(
        factor or config.max_position_embeddings / rope["original_max_position_embeddings"]
    )


def _divisors(model: ModelSpec) -> Tensor:
    """What the scaling divides each frequency by: float32 [head width / 2]."""
    scaled = model.skeleton.model.rotary_emb.inv_freq.float()
    base = model.skeleton.config.rope_parameters["rope_theta"]
    return base ** -(torch.arange(len(scaled)) / len(scaled)) / scaled


def _is_usual_yarn(model: ModelSpec) -> bool:
    """Whether llama.cpp's YaRN, from the factor and the first context, has these frequencies."""
    rope = model.skeleton.config.rope_parameters
    if rope["rope_type"] != "yarn":
        return False
    divisors = _divisors(model)
    pairs, context = len(divisors), rope["original_max_position_embeddings"]
    fast, slow = (
        pairs * math.log(context / (2 * math.pi * turns), rope["rope_theta"])
        for turns in _YARN_TURNS
    )
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / max(last - first, 1e-3)).clamp(0, 1)
    return torch.allclose(1 / divisors, 1 - slowed + slowed / _factor(model), rtol=1e-4)


def rotary_divisors(model: ModelSpec) -> Tensor | None:
    """A fixed scaling that no keys express, as the tensor that only llama.cpp's Llama reads."""
    config = model.skeleton.config
    if architecture_of(config).name != "llama":
        return None
    kind = config.rope_parameters["rope_type"]
    is_needed = kind == "llama3" or (kind == "yarn" and not _is_usual_yarn(model))
    return _divisors(model) if is_needed else None
