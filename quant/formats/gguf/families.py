"""What llama.cpp must know of each family beyond its sizes: one record of data each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedConfig

from quant.errors import Refusal
from quant.formats.architectures import Allowed, Loader, supported
from quant.formats.gguf import changes as c
from quant.formats.gguf.changes import Change
from quant.formats.gguf.keys import FULL, LINEAR, SLIDING, Derived, Key, Period, Same


@dataclass(frozen=True)
class Family:
    name: str  # llama.cpp's `general.architecture`
    keys: tuple[Key, ...] = ()  # beyond the sizes and the positions
    changes: tuple[Change, ...] = ()  # in the order in which they are made
    # Names within a block that the `gguf` package does not know: transformers', then the file's
    names: Mapping[str, str] = field(default_factory=dict)
    biases: str = "^$"  # a pattern for the modules whose biases llama.cpp reads
    requires: Allowed = field(default_factory=dict)  # the first value of each is the usual one
    # What it has for rotary positions beyond linear scaling and YaRN: `divisors` of each frequency,
    # `longrope`, `partial` heads, the `sections` of multimodal positions, and YaRN's
    # `log_multiplier`. With `rounded_ramp`, YaRN's `truncate=false` gets a note and no refusal.
    # With `only_divisors`, the file must have divisors, and no other scaling.
    rotary: tuple[str, ...] = ()
    # From the blocks, the hidden size, the heads and a head's size, the `query_pre_attn_scalar`
    # that llama.cpp assumes.
    query_scalar: Callable[[int, int, int, int], int] | None = None


def _query_scalar(blocks_of_27b: int) -> Callable[[int, int, int, int], int]:
    return lambda blocks, hidden, heads, head: hidden // heads if blocks == blocks_of_27b else head


def _write_value_heads(config: PreTrainedConfig) -> dict[str, Any]:
    if config.linear_value_head_dim != config.linear_key_head_dim:
        raise Refusal("llama.cpp's linear attention has heads of one size. Use target=gptq.")
    return {"ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads}


def _read_value_heads(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {"linear_value_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"]}


def _check_rotary_blocks(config: PreTrainedConfig) -> dict[str, Any]:
    blocks = range(config.num_hidden_layers)
    if any(bool(config.no_rope_layers[n]) != (n % 4 != 3) for n in blocks):
        raise Refusal(
            "llama.cpp's SmolLM3 leaves out rotary positions in every fourth block, which these "
            "no_rope_layers do not. Use target=gptq."
        )
    return {}


def _write_gemma4_blocks(config: Any) -> dict[str, Any]:
    """The sizes that differ between the kinds of blocks. A list has one for each block."""
    blocks = [config.per_layer_config[n] for n in range(config.num_hidden_layers)]
    heads = {kind: block.head_dim for kind, block in zip(config.layer_types, blocks, strict=True)}
    first_shared = len(blocks) - config.num_kv_shared_layers
    width, sliding_head = config.intermediate_size, heads.get(SLIDING, heads[FULL])
    wide = width * (2 if config.use_double_wide_mlp else 1)
    lists = {
        "attention.head_count_kv": [block.num_key_value_heads for block in blocks],
        "feed_forward_length": [width if n < first_shared else wide for n in range(len(blocks))],
    }
    return {key: each if len(set(each)) > 1 else each[0] for key, each in lists.items()} | {
        _PATTERN: [kind == SLIDING for kind in config.layer_types],
        **dict.fromkeys(("attention.key_length", "attention.value_length"), heads[FULL]),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), sliding_head),
        "rope.dimension_count_swa": sliding_head,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0) or 0,
    }


def _read_gemma4_blocks(keys: Mapping[str, Any]) -> dict[str, Any]:
    """`attention_k_eq_v` is not among the keys: it is true if the last block's k has no v."""
    slides = keys[_PATTERN]
    kv_heads, widths = (
        value if isinstance(value, list) else [value] * len(slides)
        for value in (keys["attention.head_count_kv"], keys["feed_forward_length"])
    )
    usual = kv_heads[slides.index(True) if any(slides) else 0]
    full = {"head_dim": keys["attention.key_length"], "num_key_value_heads": kv_heads[-1]}
    return {
        "layer_types": [SLIDING if flag else FULL for flag in slides],
        "head_dim": keys["attention.key_length_swa"],
        "num_key_value_heads": usual,
        "per_layer_config": {n: full for n, flag in enumerate(slides) if not flag},
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys["embedding_length_per_layer_input"],
    }


def _write_gemma4_experts(config: PreTrainedConfig) -> dict[str, Any]:
    keys = _GEMMA4_EXPERTS if getattr(config, "enable_moe_block", False) else ()
    return {name: value for key in keys for name, value in key.write(config).items()}


def _read_gemma4_experts(keys: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: value for key in _GEMMA4_EXPERTS for name, value in key.read(keys).items()}
    return settings | {"enable_moe_block": True} if keys.get("expert_count") else {}


_SILU = {"hidden_act": ("silu",)}
_UNTIED = {"tie_word_embeddings": (False,)}
_ALL_SPARSE: Allowed = {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
SLIDING_WINDOW = Same(_WINDOW, "sliding_window")
_FINAL_CAP = Same("final_logit_softcapping", "final_logit_softcapping", float)
_USED = Same("expert_used_count", "num_experts_per_tok")
_LOCAL_EXPERTS = (Same("expert_count", "num_local_experts"), _USED)
_EXPERT_WIDTH = Same("expert_feed_forward_length", "moe_intermediate_size")
_QWEN_EXPERTS = (Same("expert_count", "num_experts"), _USED, _EXPERT_WIDTH)
_GEMMA4_EXPERTS = (_QWEN_EXPERTS[0], replace(_USED, setting="top_k_experts"), _EXPERT_WIDTH)
_SHARED_EXPERT = Same("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
_SHARED_GATE = Change(r"\.shared_expert_gate\.weight$", c.squeezed)

_LLAMA = Family(
    "llama",
    changes=(Change(r"\.[qk]_proj\.", c.interleaved),),
    biases=r"_proj$",
    rotary=("divisors",),
)
_GEMMA = Family(
    "gemma2",
    changes=(Change(r"norm\.weight$", c.plus_one),),
    requires={"hidden_activation": ("gelu_pytorch_tanh", "gelu_new")},
)
_GEMMA4 = Family(
    "gemma4",
    keys=(
        SLIDING_WINDOW,
        replace(_FINAL_CAP, is_optional=True),
        Same("attention.shared_kv_layers", "num_kv_shared_layers"),
        Derived(_write_gemma4_blocks, _read_gemma4_blocks),
        Derived(_write_gemma4_experts, _read_gemma4_experts),
    ),
    names={
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_proj": "ffn_gate_exps",
        "experts.up_proj": "ffn_up_exps",
    },
    requires={**_GEMMA.requires, "use_bidirectional_attention": (None, "vision")},
    rotary=("only_divisors",),
)
_QWEN3_5 = Family(
    "qwen35",
    keys=(
        Period("full_attention_interval", 4, LINEAR),
        Same("ssm.conv_kernel", "linear_conv_kernel_dim"),
        Same("ssm.state_size", "linear_key_head_dim"),
        Same("ssm.group_count", "linear_num_key_heads"),
        Same("ssm.time_step_rank", "linear_num_value_heads"),
        Derived(_write_value_heads, _read_value_heads),
    ),
    changes=(
        Change(r"(?<!linear_attn\.)norm\.weight$", c.plus_one),
        Change(r"\.A_log$", c.decay_rate),
        Change(r"\.conv1d\.weight$", c.squeezed),
        Change(r"\.(in_proj_qkv|conv1d)\.", c.tiled_after_keys),
        Change(r"\.(in_proj_[zab]\.|A_log$|dt_bias$)", c.tiled_rows),
        Change(r"\.linear_attn\.out_proj\.", c.tiled_columns),
    ),
    names={"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"},
    requires=_SILU,
    rotary=("partial", "sections"),
)

FAMILIES = {  # by the language model's `model_type`
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": replace(_LLAMA, keys=_LOCAL_EXPERTS, requires=_SILU),
    "ministral3": replace(
        _LLAMA, name="mistral3", requires=_SILU, rotary=("divisors", "log_multiplier")
    ),
    "granite": replace(
        _LLAMA,
        name="granite",
        keys=(
            Same("attention.scale", "attention_multiplier", float),
            Same("embedding_scale", "embedding_multiplier", float),
            Same("residual_scale", "residual_multiplier", float),
            Same("logit_scale", "logits_scaling", float),
        ),
        requires=_SILU,
    ),
    "smollm3": Family(
        "smollm3",
        keys=(Derived(_check_rotary_blocks, lambda keys: {"no_rope_layer_interval": 4}),),
        changes=_LLAMA.changes,
        requires=_SILU,
    ),
    "phi3": Family(
        "phi3",
        # llama.cpp applies no window, but its older builds need the key.
        keys=(Derived(lambda config: {_WINDOW: config.sliding_window or 0}, lambda keys: {}),),
        requires=_SILU,
        rotary=("partial", "longrope"),
    ),
    "qwen2": Family("qwen2", biases=r"[qkv]_proj$"),
    "qwen3": Family("qwen3"),
    "qwen2_moe": Family(
        "qwen2moe",
        keys=(*_QWEN_EXPERTS, _SHARED_EXPERT),
        changes=(_SHARED_GATE,),
        biases=r"[qkv]_proj$",
        requires={**_SILU, **_UNTIED, **_ALL_SPARSE, "norm_topk_prob": (False,)},
    ),
    "qwen3_moe": Family(
        "qwen3moe",
        keys=_QWEN_EXPERTS,
        requires={**_SILU, **_ALL_SPARSE, "norm_topk_prob": (True,)},
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        name="qwen35moe",
        keys=(*_QWEN3_5.keys, *_QWEN_EXPERTS, _SHARED_EXPERT),
        changes=(*_QWEN3_5.changes, _SHARED_GATE),
    ),
    "gemma2": replace(
        _GEMMA,
        keys=(
            SLIDING_WINDOW,
            Period(_PATTERN, 2),
            Same("attn_logit_softcapping", "attn_logit_softcapping", float),
            _FINAL_CAP,
        ),
        query_scalar=_query_scalar(46),
    ),
    "gemma3_text": replace(
        _GEMMA,
        name="gemma3",
        keys=(SLIDING_WINDOW, Period(_PATTERN, 6), replace(_FINAL_CAP, is_optional=True)),
        requires={**_GEMMA.requires, "attn_logit_softcapping": (None,)},
        query_scalar=_query_scalar(62),
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": Family(
        "gpt-oss",
        keys=(
            *_LOCAL_EXPERTS,
            Same("expert_feed_forward_length", "intermediate_size"),
            SLIDING_WINDOW,
            Period(_PATTERN, 2),
        ),
        names={"self_attn.sinks": "attn_sinks.weight"},
        biases=r"(_proj|router)$",
        requires={
            **_UNTIED,
            "attention_bias": (True,),
            "swiglu_alpha": (1.702,),
            "swiglu_limit": (7.0,),
        },
        rotary=("rounded_ramp",),
    ),
    "gpt2": Family(
        "gpt2", changes=(Change(r"\.c_\w+\.weight$", c.transposed),), biases="^transformer"
    ),
    "gpt_bigcode": Family("starcoder", biases="^transformer"),
    "mpt": Family("mpt", biases="^transformer"),
}


def family_of(config: PreTrainedConfig) -> Family:
    """The record of a model, or of a multimodal one's language part. Refuses if there is none."""
    text = config.get_text_config()
    for each in (config, text):
        supported(each, Loader.LLAMA_CPP, "The gguf targets cover")
    return FAMILIES[text.model_type]
