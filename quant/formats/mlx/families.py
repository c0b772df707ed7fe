"""How mlx-lm's own implementation of each model family differs from transformers'."""

from dataclasses import dataclass, field, replace

from quant.formats.architectures import Allowed
from quant.model import ModelSpec

_PLAIN_ROPE = ("default",)
_SILU = {"hidden_act": ("silu",)}
_UNBIASED = _SILU | {"attention_bias": (False,)}
_OFFSET_NORMS = r"(input_layernorm|post_attention_layernorm|model\.norm|[qk]_norm)\.weight$"

# A multimodal model's parts lie side by side, and the head is within the language part.
_LANGUAGE_PART = (
    (r"^(model\.language_model|language_model\.model)\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.visual\.", "vision_tower."),
    (r"^model\.", ""),
)


@dataclass(frozen=True, kw_only=True)
class Family:
    """The defaults describe Llama, and are assumed in reading a family that has no record."""

    wrapper: str = ""  # the multimodal `model_type` through which alone it runs this one
    renames: tuple[tuple[str, str], ...] = ()  # from our names to mlx-lm's; the first match counts
    experts: str = "switch_mlp"  # what stands in the place of `experts`, and holds them stacked
    offset_norms: str = "^$"  # a pattern for the gains that it holds with their implied 1 added

    requires: Allowed = field(default_factory=_SILU.copy)  # the settings that it assumes
    constants: dict[str, bool] = field(default_factory=dict)  # settings that transformers lacks
    rope_types: tuple[str, ...] = ("default", "linear", "llama3", "yarn")
    tied: bool | None = None  # whether the embedding is the LM head; None if the config decides
    slides: bool = False  # whether it applies a sliding window
    period_key: str = ""  # says that every n-th block has full attention, in place of `layer_types`


_LLAMA = Family()
_QWEN3 = Family(requires=_UNBIASED)
_QWEN3_MOE = Family(requires=_UNBIASED, rope_types=_PLAIN_ROPE)
_QWEN3_NEXT = Family(offset_norms=_OFFSET_NORMS, period_key="full_attention_interval")
_QWEN3_5 = replace(_QWEN3_NEXT, renames=_LANGUAGE_PART)
_QWEN3_5_TEXT = replace(_QWEN3_NEXT, renames=(("^", "language_model."),))
_GEMMA = Family(requires={"attention_bias": (False,)}, rope_types=_PLAIN_ROPE, tied=True)
_GEMMA3 = Family(
    requires={"attention_bias": (False,), "final_logit_softcapping": (None,)},
    slides=True,
    period_key="sliding_window_pattern",
)
_GEMMA4 = Family(
    experts="experts.switch_glu", requires={}, rope_types=("default", "proportional"), slides=True
)

FAMILIES = {  # by `model_type`. A test runs each in mlx-lm.
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": _LLAMA,
    "mistral3": Family(renames=_LANGUAGE_PART),
    "mixtral": Family(rope_types=_PLAIN_ROPE),
    "qwen2": _LLAMA,
    "qwen2_moe": Family(
        requires=_SILU | {"norm_topk_prob": (False,)}, rope_types=_PLAIN_ROPE, tied=False
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_vl": replace(_QWEN3, renames=_LANGUAGE_PART),
    "qwen3_vl_moe": replace(
        _QWEN3_MOE, renames=_LANGUAGE_PART, constants={"norm_topk_prob": True}, tied=False
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_text": replace(_QWEN3_5_TEXT, wrapper="qwen3_5"),
    "qwen3_5_moe_text": replace(_QWEN3_5_TEXT, wrapper="qwen3_5_moe"),
    "gemma": _GEMMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA3,
    "gemma3": replace(_GEMMA3, renames=_LANGUAGE_PART),
    "gemma4_text": _GEMMA4,
    "gemma4": replace(_GEMMA4, renames=_LANGUAGE_PART),
    "phi3": Family(rope_types=("default", "longrope")),
    "granite": _LLAMA,
    "smollm3": _LLAMA,
    "olmo2": _LLAMA,
    "glm4_moe": Family(rope_types=_PLAIN_ROPE, tied=False),
    "gpt_oss": Family(experts="experts", requires={}, tied=False, slides=True),
    "gpt2": Family(
        renames=((r"^transformer\.", "model."),),
        requires={
            "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
        tied=True,
    ),
}


def family_of(model: ModelSpec) -> Family:
    config = model.skeleton.config
    is_multimodal = config.get_text_config() is not config
    renames = _LANGUAGE_PART if is_multimodal else ()
    return FAMILIES.get(config.model_type) or Family(renames=renames)
