"""A tiny model of each family that GGUF gained, with settings like those of the published ones."""

import json
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GemmaTokenizer,
)

import tiny

SLIDING = {"sliding_window": 8, "head_dim": 16}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1, 1.5, 2, 2, 3, 3.0], "long_factor": [2, 3.0, 5, 9, 17, 40]}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
GEMMA = SLIDING | {"query_pre_attn_scalar": 16}
MROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
MROPE |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
QWEN3_5 = {"head_dim": 32, "rope_parameters": MROPE, "num_hidden_layers": 4}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
QWEN3_5 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
MINISTRAL = YARN | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL |= {"beta_fast": 32.0, "beta_slow": 1.0, "llama_4_scaling_beta": 0.5}
GPT_OSS = {"rope_type": "yarn", "rope_theta": 15e4, "factor": 32.0, "truncate": False}
GPT_OSS |= {"original_max_position_embeddings": 4096}
GEMMA4 = SLIDING | {"global_head_dim": 32, "final_logit_softcapping": 3.0, "num_hidden_layers": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "pad_token_id": 0}
GEMMA4_SMALL = GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}  # as E2B
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": tiny.VOCABULARY}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = GEMMA4_LARGE | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 3}
GEMMA4_MOE |= {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
GEMMA4_MOE |= {"num_kv_shared_layers": 0, "use_double_wide_mlp": False}

TEXT_MODELS = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"rope_parameters": GEMMA3_ROPE, "num_hidden_layers": 6},
    "gemma4_text": GEMMA4_SMALL,
    "gemma4_unified_text": GEMMA4_LARGE,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | SHARED,
    "qwen2_moe": SHARED,
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "head_dim": 32},
    "mixtral": {"num_local_experts": 3},
    "ministral3": {"head_dim": 32, "rope_parameters": MINISTRAL},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    "granite": {"attention_multiplier": 0.4, "embedding_multiplier": 3.0}
    | {"residual_multiplier": 0.5, "logits_scaling": 0.7, "tie_word_embeddings": True},
    "smollm3": {"num_hidden_layers": 4},
    "gpt_oss": SLIDING
    | {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 64}
    | {"rope_parameters": GPT_OSS, "max_position_embeddings": 131072},
}
LANGUAGE_PARTS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "ministral3",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1}
VISION |= {"num_heads": 2, "num_attention_heads": 2, "head_dim": 16, "out_hidden_size": 64}


def save(family, folder="source", dtype=torch.float32, **changes):
    """Every vector gets values of its own, since equal ones would hide a wrong place or order."""
    text = LANGUAGE_PARTS.get(family, family)
    settings = TEXT_MODELS.get(text, {}) | {"initializer_range": 0.05} | changes
    config, kind = tiny.model(text, **settings).config, AutoModelForCausalLM
    if family != text:
        vision = AutoConfig.for_model(family).to_dict()["vision_config"] or {}
        parts = {"text_config": config.to_dict(), "vision_config": vision | VISION}
        parts["tie_word_embeddings"] = config.tie_word_embeddings
        config, kind = AutoConfig.for_model(family, **parts), AutoModelForImageTextToText
    model = kind.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 or name.endswith("bias"):
            tensor += 0.2 * torch.randn_like(tensor)
        elif name.endswith(("q_proj.weight", "k_proj.weight", "qkv_proj.weight", "conv1d.weight")):
            tensor *= 3  # or attention is so even that positions hardly matter
        if text.startswith("gemma4") and name.endswith("q_norm.weight"):
            tensor /= 3  # it does not divide the scores by the root of a head's size
        elif name.endswith("router.proj.weight"):
            tensor *= 30  # or it is so even that llama.cpp's rounding changes the experts
    model.to(dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return Path(folder)


def sentencepiece_rules():
    """The vocabulary and the merges of the tiny SentencePiece model."""
    converted = AutoTokenizer.from_pretrained(tiny.save_as_old_llama(Path("old")))
    rules = json.loads(converted.backend_tokenizer.to_str())["model"]
    return {"vocab": rules["vocab"], "merges": list(map(tuple, rules["merges"]))}


def gemma_tokenizer():
    rules = sentencepiece_rules()
    rules["vocab"]["\n"] = len(rules["vocab"])
    marks = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    return GemmaTokenizer(**rules, **marks, extra_special_tokens=["<turn|>", "<|channel>"])
