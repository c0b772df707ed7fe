"""Any family that transformers ships, shrunk from its default config to a few random blocks."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import tiny

_ROPE = "rope_parameters"
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers"
_SIZES = {
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size",
    128: "intermediate_size_mlp max_position_embeddings n_positions n_ctx max_seq_len"
    " max_target_positions original_max_position_embeddings context_length mamba_d_ssm",
    64: "hidden_size n_embd d_model emb_dim embedding_dim embedding_size word_embed_proj_dim"
    " input_embedding_size output_embedding_size intermediate_size ffn_dim decoder_ffn_dim"
    " encoder_ffn_dim ffn_hidden_size dff dim_ff d_inner feed_forward_size lru_width"
    " dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size"
    " attention_hidden_size ple_embed_dim ngram_vocab_size_base",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size"
    " q_lora_rank kv_lora_rank o_lora_rank hidden_size_per_layer_input laurel_rank hc_lowrank"
    " adapter_rank router_hidden_size time_step_rank mamba_dt_rank gated_norm_rank"
    " pronunciation_embed_dim shape_embed_dim pronunciation_vocab_size shape_vocab_size",
    16: "head_dim global_head_dim swa_head_dim v_head_dim qk_head_dim index_head_dim index_topk"
    " indexer_head_dim indexer_budget linear_key_head_dim linear_value_head_dim linear_head_dim"
    " attention_chunk_size mamba_head_dim mamba_d_head mamba_d_state ssm_state_size state_size"
    " chunk_size mamba_chunk_size kv_channels d_head dim_head attention_head_size"
    " query_pre_attn_scalar",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_num_heads mamba_n_heads sliding_window"
    " sliding_window_size window_size attention_window_size",
    4: f"{_DEPTHS} num_blocks encoder_layers num_encoder_layers"
    " num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads"
    " swa_num_attention_heads num_attention_heads_per_layer num_kv_heads num_experts"
    " num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads",
    2: "num_key_value_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token"
    " top_k_experts moe_k moe_topk zero_expert_num linear_num_key_heads index_n_heads"
    " indexer_n_heads index_num_heads o_groups eos_token_id split_ngram_parts heads_per_ngram",
    1: "n_group n_groups num_expert_group topk_group first_k_dense_replace num_dense_layers"
    " bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
}
_TEXT = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_TEXT |= {"initializer_range": 0.05, "is_decoder": True}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1}
_TOWER |= {"num_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_TOWER |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0], "position_embedding_size": 16}
_TOWER |= {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
_TOWER |= {"num_blocks": 1, "encoder_layers": 1, "d_model": 32, "encoder_attention_heads": 2}
_TOWER |= {"encoder_ffn_dim": 32, "mm_embed_dim": 32, "output_proj_dims": 32}
_TOWER |= {"adapter_in_dim": 32, "adapter_input_size": 32, "adapter_out_dim": 64}
_TOWER |= {"ext_pw_out_channel": 32, "depthwise_separable_out_channel": 32}
_TOWER |= {"conf_num_hidden_layers": 1, "conf_num_attention_heads": 2}
_TOWER |= {"downsample_hidden_size": 32, "nemo_conv_channels": 32, "output_channels": 32}


def _rotary(sections, **more):
    plain = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    return {_ROPE: plain | more}


_QWEN3_5 = _rotary([2, 1, 1], partial_rotary_factor=0.5, mrope_interleaved=True)
_SHARED_KV = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_COMPRESSION = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
_BLT = {"hidden_size": 64, "hidden_size_global": 64, "intermediate_size": 64}
_BLT |= {"num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": tiny.VOCABULARY}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_MOE |= {"moe_intermediate_size": 32, "attention_k_eq_v": True}

# What a config must be made with, by family.
_NO_OWN_INPUTS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_MUSIC = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}}
_REQUIRED = dict.fromkeys(("musicgen", "musicgen_melody"), _MUSIC | {"decoder": {}})
_REQUIRED["gemma3n"] = {"vision_config": {"architecture": "mobilenetv3_small_050"}}
_REQUIRED["gemma4_assistant"] = {"text_config": {"model_type": "gemma4_text"} | _NO_OWN_INPUTS}

# What the sizes alone leave inconsistent, by the type of the language model's config.
_CHANGES = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_vl_text": _rotary([4, 2, 2]),
    "qwen3_vl_moe_text": _rotary([4, 2, 2]),
    "gemma3n_text": _SHARED_KV,
    "gemma4_text": _SHARED_KV,
    "llama4_text": {"moe_layers": [0, 1, 2, 3], "num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rotary([4, 2, 2])[_ROPE]}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4},
    },
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "blt": dict.fromkeys(("patcher_config", "encoder_config", "decoder_config"), _BLT)
    | {"global_config": _BLT, "encoder_hash_byte_group_vocab": 64},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"compress_rates": _COMPRESSION},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", *["indexed_attention"] * 3],
        "kv_source_layers": [0, 1, 1, 3],
        "index_layers": [1, 3],
    },
    "mamba2": {"num_heads": 8},
    "minimax": {"block_size": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _QWEN3_5 | _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16}
    | {"hybrid_layer_ids": [1, 3], "num_query_groups": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def config(family, **changes):
    """Four blocks, among them one of each kind. `changes` are for the language model's config."""
    whole = AutoConfig.for_model(family, **deepcopy(_REQUIRED.get(family, {})))
    settings = whole.to_dict()
    text = settings.get("text_config") or settings
    depth = next((text[key] for key in _DEPTHS.split() if key in text), None)
    for key, value in text.items():
        if isinstance(value, list) and len(value) == depth:
            kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
            text[key] = [_TEXT[key]] * 4 if key in _TEXT else (kinds * 4)[:4]
        elif key in _TEXT and (value is not None or key == "head_dim" or "token" in key):
            text[key] = _TEXT[key]
    text.pop("per_layer_config", None)
    if text.get("kv_lora_rank"):
        text |= {"num_key_value_heads": 4, "head_dim": 8}
    text |= _CHANGES.get(text["model_type"], {}) | changes
    if family == "gemma4_assistant":
        text |= _NO_OWN_INPUTS | {"num_kv_shared_layers": 4}
    for key, value in settings.items():
        if key.endswith(("vision_config", "audio_config")) and value:
            value |= {"per_layer_config": {}} if value.get("per_layer_config") else {}
            value |= {"mlp_layer_types": ["dense"]} if "mlp_layer_types" in value else {}
            value |= {name: _TOWER[name] for name in _TOWER if value.get(name) is not None}
        elif key == "vocabulary_map":  # Emu3's
            settings[key] = {"<image>": 318, "<|extra_200|>": 319}
        elif key == "vq_config":
            value |= {"base_channels": 32, "channel_multiplier": [1], "attn_resolutions": []}
            value |= {"hidden_size": 32, "codebook_size": 16}
        elif "token" in key and type(value) is int:
            settings[key] = min(value, tiny.VOCABULARY - 1)
    return type(whole).from_dict(settings)


def model(family, **changes):
    settings = config(family, **changes)
    is_multimodal = settings.sub_configs and family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    kind = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        count = kind.from_config(settings).num_parameters()
    if count > 2e7:
        raise ValueError(f"{family} still has {count:,} weights")
    torch.manual_seed(0)
    made = kind.from_config(settings, dtype=torch.float32).eval()
    for name, tensor in made.state_dict().items():
        if name.endswith("tid2eid"):  # the experts of each token id
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
        elif tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
            tensor += 0.05 * torch.randn_like(tensor)  # zeros and ones would hide their loss
        if name.endswith("q_norm.weight"):  # sharp attention would make a random model chaotic
            tensor *= 0.25
    return made


def save(family, folder, **changes):
    """Returns the model, which `folder` now holds with a tokenizer."""
    made = model(family, **changes)
    made.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return made
