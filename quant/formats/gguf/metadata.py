"""A language model as llama.cpp describes it: its sizes, its positions and its family's keys."""

from typing import Any

from torch import Tensor

from quant.errors import Refusal
from quant.formats.architectures import architecture_of, check_settings
from quant.formats.gguf import rotary
from quant.formats.gguf.changes import head_dim
from quant.formats.gguf.families import SLIDING_WINDOW, family_of
from quant.formats.gguf.keys import SLIDING
from quant.model import ModelSpec
from quant.utils.console import Fallbacks


def describe(model: ModelSpec, fallbacks: Fallbacks) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys, without the architecture's name in front, and the tensors that stand for settings.

    Refuses what they cannot express.
    """
    config = model.skeleton.config.get_text_config()
    architecture, family = architecture_of(config), family_of(model.skeleton.config)
    check_settings("llama.cpp", config, {**architecture.requires, **family.requires})
    keys: dict[str, Any] = {
        "context_length": _context_length(model, fallbacks),
        "embedding_length": model.hidden_size,
        "block_count": len(model.block_names),
        "attention.head_count": config.num_attention_heads,
    }
    tensors: dict[str, Tensor] = {}
    if architecture.positions == "rotary":
        positions, tensors = rotary.describe(model, fallbacks)
        keys |= positions | _llama_like(config)
    else:
        *_, (_, keys["feed_forward_length"]) = model.matrices(0).values()  # the last one's inputs
        keys["attention.layer_norm_epsilon"] = float(config.layer_norm_epsilon)
        kv_heads = 1 if architecture.is_multi_query else config.num_attention_heads
        keys["attention.head_count_kv"] = kv_heads
        keys |= _alibi(config.attn_config) if architecture.positions == "alibi" else {}
    for key in family.keys:
        keys |= key.write(config)
    return keys, tensors


def _context_length(model: ModelSpec, fallbacks: Fallbacks) -> int:
    """A sliding window limits it, in a family for which llama.cpp has none."""
    config = model.skeleton.config.get_text_config()
    slides = SLIDING in (getattr(config, "layer_types", None) or [SLIDING])
    is_lost = slides and SLIDING_WINDOW not in family_of(config).keys
    limits = [model.context, getattr(config, "sliding_window", None) if is_lost else None]
    if (context := min(limit for limit in limits if limit)) != model.context:
        note = f"llama.cpp has no sliding window here, so the context is {context:,}."
        fallbacks.add("target", note)
    return context


def _llama_like(config: Any) -> dict[str, Any]:
    keys: dict[str, Any] = {"attention.layer_norm_rms_epsilon": float(config.rms_norm_eps)}
    if getattr(config, "is_heterogeneous", False):  # its record has the sizes of each block
        return keys
    keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), head_dim(config))
    keys["attention.head_count_kv"] = config.num_key_value_heads
    if width := getattr(config, "intermediate_size", None):  # some mixtures have only experts
        keys["feed_forward_length"] = width
    return keys


def _alibi(attention: Any) -> dict[str, Any]:
    has_usual_alibi = attention.alibi and attention.alibi_bias_max == 8
    if not has_usual_alibi or attention.softmax_scale is not None:
        raise Refusal("Only an MPT with the usual ALiBi and softmax scale runs alike in llama.cpp.")
    keys = {"attention.max_alibi_bias": 8.0}
    if attention.clip_qkv:
        keys["attention.clamp_kqv"] = float(attention.clip_qkv)
    return keys
