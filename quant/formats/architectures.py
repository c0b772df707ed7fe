"""What the formats and their runtimes must know of each model family: one record of data each.

What GGUF needs beyond that is in `gguf/families.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any, Literal

from transformers import PreTrainedConfig

from quant.errors import Refusal

Allowed = Mapping[str, tuple[Any, ...]]  # the values that each key of a config may have


class Loader(Flag):
    """The code with which a runtime reads a format. CT stands for compressed-tensors."""

    NONE = 0
    TRANSFORMERS_GPTQ = auto()
    TRANSFORMERS_CT = auto()
    GPTQMODEL = auto()
    VLLM_GPTQ = auto()
    VLLM_CT = auto()
    ONNX = auto()
    LLAMA_CPP = auto()  # which Ollama uses too
    MLC = auto()
    EXLLAMA = auto()
    EXLLAMA_3 = auto()
    GPTQMODEL_EXL3 = auto()
    AWQ = auto()  # in transformers, GPTQModel and mlx-lm
    TRANSFORMERS = TRANSFORMERS_GPTQ | TRANSFORMERS_CT
    VLLM = VLLM_GPTQ | VLLM_CT
    EXL3 = EXLLAMA_3 | GPTQMODEL_EXL3
    GENERAL = TRANSFORMERS | GPTQMODEL | VLLM  # those that take most dense families


_FUSIONS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_WRITERS = ("o_proj", "out_proj", "down_proj", "c_proj", "dense", "4h_to_h", "fc2", "fc_out", "w2")


@dataclass(frozen=True)
class Architecture:
    """The defaults describe a family that has no record."""

    runs_in: Loader = Loader.NONE  # where it has run, or has been checked against the rules
    fails_in: Loader = Loader.NONE  # with an error
    misread_in: Loader = Loader.NONE  # with no error, and wrong output

    # For runtimes that have their own implementation of the family
    requires: Allowed = field(default_factory=dict)  # what llama.cpp and MLC assume
    positions: Literal["rotary", "learned", "alibi"] = "rotary"
    is_multi_query: bool = False  # whether it has one KV head, and no key that says so
    fusions: Mapping[str, tuple[str, ...]] = field(default_factory=_FUSIONS.copy)  # vLLM's, MLC's
    row_parallel: tuple[str, ...] = _WRITERS  # matrices whose inputs tensor parallelism splits
    vllm_refusal: str = ""  # why target=vllm is refused outright

    exl3_config_keys: tuple[str, ...] = ()  # which transformers may save under another name

    mlc_requires: Allowed = field(default_factory=dict)  # beyond `requires`
    mlc_config_keys: tuple[str, ...] = ()  # those that go into MLC's `model_config`
    mlc_ties: bool = True  # whether MLC can use the embedding as the LM head


_LLAMA_LIKE = Architecture(
    Loader.GENERAL | Loader.ONNX | Loader.LLAMA_CPP | Loader.EXLLAMA | Loader.EXL3 | Loader.AWQ,
    requires={"hidden_act": ("silu",)},
)
_GPT2_REQUIRES = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu"),  # all run as the tanh form
    "scale_attn_weights": (True,),
}
_QWEN_MOE = Architecture(Loader.GENERAL & ~Loader.TRANSFORMERS_GPTQ)
_NOT_IN_VLLM = Architecture(Loader.GENERAL & ~Loader.VLLM, fails_in=Loader.VLLM)

ARCHITECTURES = {  # by `model_type`
    "llama": replace(
        _LLAMA_LIKE,
        runs_in=_LLAMA_LIKE.runs_in | Loader.MLC,
        mlc_requires={"attention_bias": (False,), "mlp_bias": (False,)},
        mlc_config_keys=(
            *("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"),
            *("rms_norm_eps", "num_key_value_heads", "head_dim"),
        ),
    ),
    "mistral": _LLAMA_LIKE,
    "qwen2": _LLAMA_LIKE,
    "qwen3": _LLAMA_LIKE,
    "gemma": Architecture(Loader.GENERAL | Loader.EXLLAMA),
    "gemma2": Architecture(Loader.GENERAL | Loader.EXLLAMA | Loader.EXL3),
    "gemma3_text": Architecture(Loader.GENERAL | Loader.GPTQMODEL_EXL3, fails_in=Loader.EXLLAMA_3),
    "cohere": Architecture(Loader.GENERAL | Loader.EXL3),
    "olmo2": Architecture(Loader.GENERAL),
    "opt": Architecture(Loader.GENERAL),
    "gpt_neox": Architecture(Loader.GENERAL),
    "phi3": Architecture(
        Loader.TRANSFORMERS | Loader.VLLM, fails_in=Loader.GPTQMODEL | Loader.EXLLAMA_3
    ),
    "falcon": Architecture(Loader.GPTQMODEL | Loader.VLLM, fails_in=Loader.TRANSFORMERS_CT),
    "gpt2": Architecture(
        Loader.GPTQMODEL | Loader.VLLM_GPTQ | Loader.LLAMA_CPP,
        fails_in=Loader.TRANSFORMERS_GPTQ,
        requires=_GPT2_REQUIRES | {"scale_attn_by_inverse_layer_idx": (False,)},
        positions="learned",
    ),
    "gpt_bigcode": Architecture(
        Loader.GPTQMODEL | Loader.VLLM | Loader.LLAMA_CPP | Loader.MLC,
        fails_in=Loader.TRANSFORMERS,
        requires=_GPT2_REQUIRES | {"multi_query": (True,)},
        positions="learned",
        is_multi_query=True,
        mlc_config_keys=("n_embd", "n_head", "n_layer", "n_positions", "layer_norm_epsilon"),
        mlc_ties=False,
    ),
    "bloom": _NOT_IN_VLLM,
    "gpt_neo": _NOT_IN_VLLM,
    "mpt": replace(
        _NOT_IN_VLLM,
        runs_in=_NOT_IN_VLLM.runs_in | Loader.LLAMA_CPP,
        positions="alibi",
        vllm_refusal="vLLM no longer runs MPT. Use target=gptq, or a gguf target.",
    ),
    "mixtral": Architecture(
        Loader.TRANSFORMERS_CT | Loader.VLLM | Loader.EXLLAMA_3, fails_in=Loader.GPTQMODEL
    ),
    "qwen2_moe": _QWEN_MOE,
    "qwen3_moe": Architecture(_QWEN_MOE.runs_in | Loader.EXL3, exl3_config_keys=("num_experts",)),
    "gpt_oss": Architecture(misread_in=Loader.GENERAL & ~Loader.TRANSFORMERS_GPTQ),
    "nemotron_h": Architecture(fails_in=Loader.TRANSFORMERS_CT),
    **dict.fromkeys(
        ("arcee", "cohere2", "ministral3", "olmo3", "seed_oss", "smollm3"),
        Architecture(Loader.EXLLAMA_3),
    ),
}
# Further families that llama.cpp runs. Of a multimodal one, that is the language part.
for _family in (
    *("gemma2", "gemma3", "gemma3_text", "gpt_oss", "granite", "ministral3", "mistral3", "mixtral"),
    *("phi3", "qwen2_moe", "qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe"),
    *("qwen3_5_moe_text", "smollm3"),
    *("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
):
    _record = ARCHITECTURES.get(_family, Architecture())
    ARCHITECTURES[_family] = replace(_record, runs_in=_record.runs_in | Loader.LLAMA_CPP)


def architecture_of(config: PreTrainedConfig) -> Architecture:
    return ARCHITECTURES.get(config.model_type) or Architecture()


def families_in(loader: Loader) -> list[str]:
    return [family for family, record in ARCHITECTURES.items() if loader & record.runs_in]


def supported(config: PreTrainedConfig, loader: Loader, subject: str) -> Architecture:
    """The family's record, or a refusal that starts with `subject` if `loader` does not run it."""
    if config.model_type not in (families := families_in(loader)):
        raise Refusal(f"{subject} {', '.join(families)}, not {config.model_type}. Use target=gptq.")
    return ARCHITECTURES[config.model_type]


def check_settings(runtime: str, config: PreTrainedConfig, allowed: Allowed) -> None:
    """Refuse a config whose keys have other values than those that the `runtime` assumes."""
    for key, values in allowed.items():
        if (value := getattr(config, key)) not in values:
            raise Refusal(
                f"{runtime} cannot run {config.model_type} with {key}={value}. Use target=gptq."
            )
