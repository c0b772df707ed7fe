"""The config.json that a GGUF file's metadata stands for: the inverse of `metadata.describe`.

Where the metadata is silent, the config gets what llama.cpp assumes.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quant.errors import Refusal, first_line
from quant.formats.architectures import ARCHITECTURES
from quant.formats.gguf import rotary
from quant.formats.gguf.families import FAMILIES, SLIDING_WINDOW, Family
from quant.formats.gguf.header import Header
from quant.formats.gguf.keys import FULL, SLIDING, Values
from quant.model.kinds import WrongKind
from quant.model.store import read_raw

Keys = Mapping[str, Any]  # the metadata, without the architecture's name in front

_BASE = 10_000.0  # of rotary frequencies, if the file gives none
_ORIGINAL = "original_max_position_embeddings"
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}  # as Meta's have them
_BIASES = {"attention_bias": "attn_q", "qkv_bias": "attn_q", "mlp_bias": "ffn_up"}


def config_document(header: Header) -> Values:
    """Refuses a family that has no record, and metadata that describes no model."""
    file, name = header.files[0], header.metadata.get("general.architecture")
    keys = keys_of(header)
    model_type = _model_type(name, keys)
    if model_type is None:
        known = ", ".join(sorted({family.name for family in FAMILIES.values()}))
        raise WrongKind(
            f"{file} has the architecture {name}, and only {known} are read here. llama.cpp may "
            "run the file by itself."
        )
    if keys.get("attention.causal") is False or keys.get("pooling_type", 0) > 0:
        raise WrongKind(f"{file} is an embedding model or a reranker. Name one that writes text.")
    try:
        settings = _settings(model_type, keys, header)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise Refusal(f"{file} describes no model: {problem}. Download it again.") from error
    spelled = CONFIG_MAPPING[model_type].attribute_map
    return {spelled.get(key, key): value for key, value in settings.items()}


def keys_of(header: Header) -> Values:
    """`block_count` leaves out blocks that only draft further tokens, as transformers does."""
    prefix = f"{header.metadata.get('general.architecture')}."
    keys = {
        key.removeprefix(prefix): float(str(np.float32(value))) if type(value) is float else value
        for key, value in header.metadata.items()  # 1e-5 is stored as 9.99999974e-6
        if key.startswith(prefix)
    }
    if drafting := keys.get("nextn_predict_layers"):
        keys["block_count"] = keys.get("block_count", 0) - drafting
    return keys


def _model_type(name: object, keys: Keys) -> str | None:
    """Of those that llama.cpp gives one name, the first that has experts if the file has."""
    fitting = [kind for kind, family in FAMILIES.items() if family.name == name]
    has_experts = bool(keys.get("expert_count"))

    def misfits(kind: str) -> bool:
        return hasattr(CONFIG_MAPPING[kind], "num_experts_per_tok") != has_experts

    return min(fitting, key=misfits, default=None)


def _settings(model_type: str, keys: Keys, header: Header) -> Values:
    architecture, family = ARCHITECTURES[model_type], FAMILIES[model_type]
    ids = {role: f"tokenizer.ggml.{role}_token_id" for role in ("bos", "eos")}
    settings = {
        "model_type": model_type,
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]],
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": keys["embedding_length"],
        "num_hidden_layers": keys["block_count"],
        "num_attention_heads": keys["attention.head_count"],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **{f"{role}_token_id": header.metadata.get(key) for role, key in ids.items()},
        "pad_token_id": None,
        **{k: values[0] for k, values in {**architecture.requires, **family.requires}.items()},
    }
    if architecture.positions == "rotary":
        settings |= _llama_like(model_type, keys, header)
    else:
        settings["layer_norm_epsilon"] = keys["attention.layer_norm_epsilon"]
    if architecture.positions == "learned":
        settings["max_position_embeddings"] = header.tensors["position_embd.weight"].shape[0]
        settings["n_inner"] = keys["feed_forward_length"]
    if architecture.positions == "alibi":
        settings |= _alibi(keys, header)
    for key in family.keys:
        settings |= key.read(keys)
    if hasattr(CONFIG_MAPPING[model_type], "attention_k_eq_v"):  # Gemma 4
        settings |= _shown_by_tensors(settings, header)
    if SLIDING_WINDOW in family.keys and not keys.get(SLIDING_WINDOW.key):
        settings["layer_types"] = [FULL] * keys["block_count"]
    return settings


def _shown_by_tensors(settings: Values, header: Header) -> Values:
    """Gemma 4's settings that have no key."""
    first_full = f"blk.{settings['layer_types'].index(FULL)}"
    has_k, has_v = (f"{first_full}.attn_{each}.weight" in header.tensors for each in "kv")
    table = header.tensors.get("per_layer_token_embd.weight")
    return {
        "attention_k_eq_v": has_k and not has_v,
        "vocab_size_per_layer_input": table.shape[0] if table else settings["vocab_size"],
    }


def _alibi(keys: Keys, header: Header) -> Values:
    if keys.get("attention.max_alibi_bias") != 8:
        raise WrongKind(f"{header.files[0]} is an MPT without the ALiBi that transformers has.")
    return {
        "max_seq_len": keys["context_length"],
        "no_bias": not any(name.endswith(".bias") for name in header.tensors),
        "attn_config": {"clip_qkv": keys.get("attention.clamp_kqv") or None},
    }


def _llama_like(model_type: str, keys: Keys, header: Header) -> Values:
    kind, family = CONFIG_MAPPING[model_type], FAMILIES[model_type]
    hidden, heads = keys["embedding_length"], keys["attention.head_count"]
    head_dim = keys.get("attention.key_length", hidden // heads)
    sizes = {
        "head_dim": head_dim,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "intermediate_size": keys.get("feed_forward_length"),
    }
    # A size that differs between blocks is a list, which the family's own keys read.
    settings: Values = {key: size for key, size in sizes.items() if isinstance(size, int)}
    settings["max_position_embeddings"] = keys["context_length"]
    settings["rms_norm_eps"] = keys["attention.layer_norm_rms_epsilon"]
    for setting, module in _BIASES.items():
        if hasattr(kind, setting):
            settings[setting] = f"blk.0.{module}.bias" in header.tensors

    gain = keys.get("rope.scaling.attn_factor", 1.0)
    if family.query_scalar:  # the inverse of `rotary.query_gain`
        assumed = family.query_scalar(keys["block_count"], hidden, heads, head_dim)
        settings["query_pre_attn_scalar"], gain = round(assumed / gain**4), 1.0
    rope = _rope(family, keys, header, head_dim, gain)
    if hasattr(kind, _ORIGINAL):  # which would overrule the one in the parameters
        settings[_ORIGINAL] = rope.get(_ORIGINAL, keys["context_length"])
    if SLIDING in kind().rope_parameters:
        sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", _BASE)}
        rope = {FULL: rope, SLIDING: sliding}
    return settings | {"rope_parameters": rope}


def _rope(family: Family, keys: Keys, header: Header, head_dim: int, gain: float) -> Values:
    """The rotary parameters of the blocks with full attention."""
    base, size = keys.get("rope.freq_base", _BASE), keys.get("rope.dimension_count", head_dim)
    rope: Values = {"rope_theta": base}
    if "partial" in family.rotary:
        rope["partial_rotary_factor"] = size / head_dim
    elif size != head_dim:
        raise WrongKind(
            f"{header.files[0]} rotates {size} of a head's {head_dim} dimensions, which "
            f"transformers' {family.name} cannot. llama.cpp runs the file by itself."
        )
    if "sections" in family.rotary:
        rope |= {"mrope_section": keys["rope.dimension_sections"][:3], "mrope_interleaved": True}
    original = keys.get("rope.scaling.original_context_length", keys["context_length"])
    if "log_multiplier" in family.rotary:  # Mistral 3, whose queries grow with the position
        beta = keys.get("attention.temperature_scale", 0.0)
        rope |= {"llama_4_scaling_beta": beta, _ORIGINAL: original}

    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0
    if kind == "yarn":
        return rope | _yarn(keys, factor, gain) | {_ORIGINAL: original}
    factor = factor if kind == "linear" else 1.0
    stored = (header.tensors.get(name) for name in rotary.TENSORS)
    divisors, long, short = (read_raw(each.stored).float() if each else None for each in stored)
    if long is not None and short is not None:
        return rope | _per_frequency(short, long, gain, original, keys)
    if divisors is None and gain == 1:
        scaled = {"rope_type": "linear", "factor": factor}
        return rope | (scaled if factor != 1 else {"rope_type": "default"})
    divisors = factor * (torch.ones(size // 2) if divisors is None else divisors)
    named = _named_scaling(divisors, base) if gain == 1 else None
    return rope | (named or _per_frequency(divisors, divisors, gain, original, keys))


def _yarn(keys: Keys, factor: float, gain: float) -> Values:
    stated = {
        setting: keys[key]
        for setting in ("beta_fast", "beta_slow", "truncate")
        if (key := f"rope.scaling.yarn_{setting}") in keys
    }
    step = 0.1 * math.log(factor)
    if multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
        gain /= 1 + multiplier * step
    gain = keys.get("rope.scaling.yarn_attn_factor", gain * (1 + step))
    return {"rope_type": "yarn", "factor": factor, "attention_factor": gain} | stated


def _named_scaling(divisors: Tensor, base: float) -> Values | None:
    """The parameters of Gemma 4's scaling or of Llama 3's, if either gives these `divisors`."""
    pairs, factor = len(divisors), float(divisors.max())
    if (divisors.eq(1) | (divisors > 1e20)).all() and factor > 1:
        share = int(divisors.eq(1).sum()) / pairs
        return {"rope_type": "proportional", "partial_rotary_factor": share}
    low, high, context = _LLAMA3.values()
    turns = context / (2 * math.pi) * base ** -(torch.arange(pairs) / pairs)
    kept, factor = ((turns - low) / (high - low)).clamp(0, 1), round(factor, 4)
    if factor > 1 and torch.allclose(1 / divisors, kept + (1 - kept) / factor, rtol=1e-4):
        return {"rope_type": "llama3", "factor": factor} | _LLAMA3
    return None


def _per_frequency(short: Tensor, long: Tensor, gain: float, original: int, keys: Keys) -> Values:
    """LongRoPE's parameters, which can hold any divisors [pairs]."""
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "attention_factor": gain,
        "factor": keys["context_length"] / original,
        _ORIGINAL: original,
    }
