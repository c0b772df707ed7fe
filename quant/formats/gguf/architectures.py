"""The models that llama.cpp runs as transformers does: their tensors' names, and their settings."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from quant.console import Fallbacks
from quant.errors import Refusal, some
from quant.source.outline import Outline

_LLAMA = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
_GPT2 = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_MPT = {
    "transformer.wte": "token_embd",
    "transformer.norm_f": "output_norm",
    "norm_1": "attn_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm_2": "ffn_norm",
    "ffn.up_proj": "ffn_up",
    "ffn.down_proj": "ffn_down",
}
_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu")  # llama.cpp has the tanh form for all


@dataclass(frozen=True)
class Architecture:
    name: str
    blocks: str  # what precedes a block's number in transformers
    modules: dict[str, str]
    biases: str  # a pattern for the modules whose biases llama.cpp reads
    needs: dict[str, tuple[Any, ...]]  # the values that the config's keys may have

    def stored_name(self, name: str) -> str | None:
        """A module's name in the file."""
        if match := re.fullmatch(rf"{self.blocks}\.(\d+)\.(.+)", name):
            return f"blk.{match[1]}.{self.modules[match[2]]}" if match[2] in self.modules else None
        return "output" if name == "lm_head" else self.modules.get(name)

    def module_name(self, stored: str) -> str:
        """The inverse. An unknown name stays as it is."""
        inverse = {theirs: ours for ours, theirs in self.modules.items()} | {"output": "lm_head"}
        if match := re.fullmatch(r"blk\.(\d+)\.(.+)", stored):
            return f"{self.blocks}.{match[1]}.{inverse.get(match[2], match[2])}"
        return inverse.get(stored, stored)

    def arrange(
        self, key: str, tensor: Tensor, config: PreTrainedConfig, back: bool = False
    ) -> Tensor:
        """A tensor as the file has it, or `back`. Rows move whole, so blocks move as they are.

        llama.cpp's Llama turns neighbours in a head of q or k, where transformers turns its halves.
        """
        if self.name == "gpt2" and re.search(r"\.c_\w+\.weight$", key):
            return tensor.T
        if self.name != "llama" or not re.search(r"\.[qk]_proj\.", key):
            return tensor
        halves = (config.head_dim // 2, 2) if back else (2, config.head_dim // 2)
        return tensor.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)


_SILU = {"hidden_act": ("silu",)}
_SCALED = {"activation_function": _GELUS, "scale_attn_weights": (True,)}
_AS_LLAMA = Architecture("llama", "model.layers", _LLAMA, r"_proj$", _SILU)
ARCHITECTURES = {
    "llama": _AS_LLAMA,
    "mistral": _AS_LLAMA,
    "qwen2": Architecture("qwen2", "model.layers", _LLAMA, r"[qkv]_proj$", _SILU),
    "qwen3": Architecture("qwen3", "model.layers", _LLAMA, r"^$", _SILU),
    "gpt2": Architecture(
        "gpt2",
        "transformer.h",
        _GPT2,
        "^transformer",
        _SCALED | {"scale_attn_by_inverse_layer_idx": (False,)},
    ),
    "gpt_bigcode": Architecture(
        "starcoder", "transformer.h", _GPT2, "^transformer", _SCALED | {"multi_query": (True,)}
    ),
    "mpt": Architecture("mpt", "transformer.blocks", _MPT, "^transformer", {}),
}


def architecture_of(config: PreTrainedConfig) -> Architecture:
    if config.model_type not in ARCHITECTURES:
        raise Refusal(
            f"The gguf targets cover {', '.join(ARCHITECTURES)}, not {config.model_type}. "
            "Use target=gptq."
        )
    return ARCHITECTURES[config.model_type]


def check(model: Outline, fallbacks: Fallbacks) -> None:
    """Refuse a model with a setting or a tensor that llama.cpp would leave out."""
    config = model.skeleton.config
    architecture, lost = architecture_of(config), []
    for key, allowed in architecture.needs.items():
        if (value := getattr(config, key)) not in allowed:
            raise Refusal(
                f"llama.cpp cannot run {architecture.name} with {key}={value}. Use target=gptq."
            )
    for key in model.skeleton.state_dict():
        module, _, kind = key.rpartition(".")
        is_read = kind == "weight" or (kind == "bias" and re.search(architecture.biases, module))
        lost += [] if is_read and architecture.stored_name(module) else [key]
    if lost:
        raise Refusal(
            f"llama.cpp's {architecture.name} does not read {some(lost, 2)}. Use target=gptq."
        )
    if (length := metadata(model)["context_length"]) != model.context:
        fallbacks.add(
            "target", f"llama.cpp has no sliding window here, so the context is {length:,}."
        )


def metadata(model: Outline) -> dict[str, Any]:
    """The settings that go under the architecture's name."""
    config, block = model.skeleton.config, model.matrices(0)
    heads, windows = config.num_attention_heads, [getattr(config, "sliding_window", None)]
    found = {
        "context_length": min(filter(None, [model.context, *windows])),
        "embedding_length": model.width,
        "block_count": len(model.block_names),
        "feed_forward_length": list(block.values())[-1][1],
        "attention.head_count": heads,
    }
    if architecture_of(config).modules is _LLAMA:
        width = model.skeleton.model.layers[0].self_attn.head_dim
        sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return (
            found
            | dict.fromkeys(sizes, width)
            | _rotary(config.rope_parameters)
            | {
                "attention.head_count_kv": config.num_key_value_heads,
                "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            }
        )
    found["attention.layer_norm_epsilon"] = float(config.layer_norm_epsilon)
    found["attention.head_count_kv"] = 1 if config.model_type == "gpt_bigcode" else heads
    if config.model_type == "mpt":
        attention = config.attn_config
        if (
            attention.softmax_scale is not None
            or not attention.alibi
            or attention.alibi_bias_max != 8
        ):
            raise Refusal(
                "Only an MPT with the usual ALiBi and softmax scale runs alike in llama.cpp."
            )
        found["attention.max_alibi_bias"] = 8.0
        found |= {"attention.clamp_kqv": float(attention.clip_qkv)} if attention.clip_qkv else {}
    return found


def _rotary(rope: dict[str, Any]) -> dict[str, Any]:
    kind, found = rope["rope_type"], {"rope.freq_base": float(rope["rope_theta"])}
    usual = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
    if rope.get("partial_rotary_factor", 1) == 1:
        if kind in ("default", "llama3", "dynamic"):  # the last changes only beyond the context
            return found
        if kind == "linear" or (kind == "yarn" and rope.keys() <= usual):
            found |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
            original = rope.get("original_max_position_embeddings")
            return found | ({"rope.scaling.original_context_length": original} if original else {})
    raise Refusal(
        f"These rotary positions cannot be written for llama.cpp: {rope}. Use target=gptq."
    )


def rotary_divisors(model: Outline) -> Tensor | None:
    """Llama 3's scaling, as what each frequency is divided by: float32 [head width / 2]."""
    config = model.skeleton.config
    if getattr(config, "rope_parameters", {}).get("rope_type") != "llama3":
        return None
    scaled = model.skeleton.model.rotary_emb.inv_freq.float()
    return (
        config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    )
