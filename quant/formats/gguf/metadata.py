"""A model as llama.cpp describes it: sizes, positions, and its tensors' names and row order."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from quant.errors import Refusal, some
from quant.formats.architectures import architecture_of
from quant.formats.gguf.container import package
from quant.model import ModelSpec

_YARN_TURNS = (32, 1)  # llama.cpp's beta_fast and beta_slow, which no file of ours can change


def context_length(model: ModelSpec) -> int:
    """A sliding window limits it, since llama.cpp has none for these families."""
    limits = [model.context, getattr(model.skeleton.config, "sliding_window", None)]
    return min(limit for limit in limits if limit)


def describe(model: ModelSpec) -> dict[str, Any]:
    """The keys that contain `{arch}`, the architecture's name. Refuses what they cannot express."""
    config, names = model.skeleton.config, package().Keys
    architecture, attention = architecture_of(config), names.Attention
    *_, (_, feed_forward) = model.matrices(0).values()  # the inputs of a block's last matrix
    keys = {
        names.LLM.CONTEXT_LENGTH: context_length(model),
        names.LLM.EMBEDDING_LENGTH: model.hidden_size,
        names.LLM.BLOCK_COUNT: len(model.block_names),
        names.LLM.FEED_FORWARD_LENGTH: feed_forward,
        attention.HEAD_COUNT: config.num_attention_heads,
    }
    if architecture.positions == "rotary":
        of_head = attention.KEY_LENGTH, attention.VALUE_LENGTH, names.Rope.DIMENSION_COUNT
        keys |= dict.fromkeys(of_head, model.head_dim) | _rotary(model)
        keys[attention.HEAD_COUNT_KV] = config.num_key_value_heads
        return keys | {attention.LAYERNORM_RMS_EPS: float(config.rms_norm_eps)}
    keys[attention.LAYERNORM_EPS] = float(config.layer_norm_epsilon)
    keys[attention.HEAD_COUNT_KV] = 1 if architecture.is_multi_query else config.num_attention_heads
    return keys | (_alibi(config.attn_config) if architecture.positions == "alibi" else {})


def _alibi(attention: Any) -> dict[str, Any]:
    has_usual_alibi = attention.alibi and attention.alibi_bias_max == 8
    if not has_usual_alibi or attention.softmax_scale is not None:
        raise Refusal("Only an MPT with the usual ALiBi and softmax scale runs alike in llama.cpp.")
    names = package().Keys.Attention
    keys = {names.MAX_ALIBI_BIAS: 8.0}
    if attention.clip_qkv:
        keys[names.CLAMP_KQV] = float(attention.clip_qkv)
    return keys


def _rotary(model: ModelSpec) -> dict[str, Any]:
    """Judged by the frequencies that transformers derives, whichever keys the config has."""
    rope, rotary = model.skeleton.config.rope_parameters, model.skeleton.model.rotary_emb
    kind, names = rope["rope_type"], package().Keys.Rope
    keys: dict[str, Any] = {names.FREQ_BASE: float(rope["rope_theta"])}
    is_whole_head = 2 * len(rotary.inv_freq) == model.head_dim
    if is_whole_head and kind in ("default", "dynamic"):  # dynamic starts only beyond the context
        return keys
    if is_whole_head and (kind == "linear" or _is_usual_yarn(model)):
        keys[names.SCALING_TYPE] = kind
        keys[names.SCALING_FACTOR] = factor = _factor(model)
        if original := rope.get("original_max_position_embeddings"):
            keys[names.SCALING_ORIG_CTX_LEN] = int(original)
        gain = rotary.attention_scaling / (1 + 0.1 * math.log(factor) if kind == "yarn" else 1)
    elif is_whole_head and rotary_divisors(model) is not None:
        gain = rotary.attention_scaling
    else:
        raise Refusal(
            f"These rotary positions cannot be written for llama.cpp: {rope}. Use target=gptq."
        )
    if not math.isclose(gain, 1, rel_tol=1e-6):
        keys[names.SCALING_ATTN_FACTOR] = float(gain)
    return keys


def _factor(model: ModelSpec) -> float:
    config = model.skeleton.config
    rope = config.rope_parameters
    if rope["factor"]:
        return float(rope["factor"])
    return config.max_position_embeddings / rope["original_max_position_embeddings"]


def _divisors(model: ModelSpec) -> Tensor:
    """What the scaling divides each frequency by: float32 [head_dim / 2]."""
    scaled = model.skeleton.model.rotary_emb.inv_freq.float()
    base = model.skeleton.config.rope_parameters["rope_theta"]
    return base ** -(torch.arange(len(scaled)) / len(scaled)) / scaled


def _is_usual_yarn(model: ModelSpec) -> bool:
    """Whether llama.cpp's YaRN, from the factor and the original context, has these frequencies."""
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
    if not architecture_of(config).gguf_rope_divisors:
        return None
    kind = config.rope_parameters["rope_type"]
    is_needed = kind == "llama3" or (kind == "yarn" and not _is_usual_yarn(model))
    return _divisors(model) if is_needed else None


def stored_names(model: Any) -> dict[str, str]:
    """llama.cpp's name for each module of `model` that it has a place for."""
    gguf, config = package(), model.config
    by_name = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    architecture = by_name[architecture_of(config).gguf_name]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    modules = (name for name, module in model.named_modules() if hasattr(module, "weight"))
    return {name: names[name] for name in modules if name in names}


def check_all_are_read(model: Any) -> None:
    """Refuse a model with a tensor that llama.cpp would leave out."""
    architecture, names = architecture_of(model.config), stored_names(model)

    def is_read(key: str) -> bool:
        module, _, attribute = key.rpartition(".")
        is_read_bias = attribute == "bias" and re.search(architecture.gguf_biases, module)
        return module in names and bool(attribute == "weight" or is_read_bias)

    if lost := [key for key in model.state_dict() if not is_read(key)]:
        raise Refusal(
            f"llama.cpp's {architecture.gguf_name} does not read {some(lost, 2)}. Use target=gptq."
        )


def arrange(config: PreTrainedConfig, key: str, tensor: Tensor, back: bool = False) -> Tensor:
    """A tensor as the file has it, or if `back`, as transformers does.

    In a head of q or k, llama.cpp's Llama rotates neighbouring rows together, and transformers
    row i with row i + head_dim / 2. Rows move whole, so packed ones need no unpacking.
    """
    architecture = architecture_of(config)
    if re.search(architecture.gguf_transposed, key):
        return tensor.T
    if not re.search(architecture.gguf_interleaved, key):
        return tensor
    halves = (config.head_dim // 2, 2) if back else (2, config.head_dim // 2)
    return tensor.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)
