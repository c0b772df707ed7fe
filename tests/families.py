"""The model families that are tested at a tiny size."""

SLIDING = {"sliding_window": 8, "head_dim": 16}


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


FAMILIES = {  # the config's changes, and the matrices in its two blocks
    "llama": ({"attention_bias": True}, 14),
    "mistral": (SLIDING, 14),
    "qwen2": ({}, 14),
    "qwen3": ({"head_dim": 32}, 14),
    "gemma2": (SLIDING, 14),  # capped logits
    "gemma3_text": (SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}, 14),
    "phi3": ({}, 8),
    "opt": ({"ffn_dim": 96, "word_embed_proj_dim": 32}, 12),
    "bloom": ({}, 8),  # blocks return tuples
    "falcon": ({}, 8),
    "gpt2": ({}, 8),
    "gpt_neox": ({}, 8),  # attention beside the MLP; another name for the head
    "gpt_bigcode": ({}, 8),
    "mpt": ({}, 8),
    "mixtral": ({"num_local_experts": 3}, 26),
    "qwen3_moe": (EXPERTS | {"mlp_only_layers": [0]}, 23),
    "qwen2_moe": (EXPERTS | {"shared_expert_intermediate_size": 32}, 38),
    "gpt_oss": (SLIDING | {"num_local_experts": 3, "num_experts_per_tok": 2}, 26),  # stored fused
}
