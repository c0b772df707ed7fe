"""mlc-chat-config.json: the model's sizes, and its chat template in MLC's own form."""

import re
from typing import Any

from transformers import PreTrainedConfig

from quant.formats.architectures import architecture_of
from quant.formats.chat_form import SYSTEM, TURNS, around_messages, chat_stops
from quant.model import ModelSpec
from quant.model.tokenizer import Tokenizer, leading_tokens
from quant.utils.console import Fallbacks

_MAX_PREFILL = 8192
_BATCH = 128  # MLC's own default; a config without one compiles for a batch of 1


def chat_config(
    model: ModelSpec, mode: str, shards: int, is_tied: bool, fallbacks: Fallbacks
) -> dict[str, Any]:
    """The whole file. `mode` is MLC's name for the quantization, such as q4f16_1."""
    config, tokenizer = model.skeleton.config, model.tokenizer
    stops = chat_stops(model)
    common = {
        "vocab_size": model.vocab_size,
        "context_window_size": model.context,
        "prefill_chunk_size": min(model.context or _MAX_PREFILL, _MAX_PREFILL),
        "tensor_parallel_shards": shards,
    }
    return {
        "version": "0.1.0",
        "model_type": config.model_type,
        "quantization": mode,
        "model_config": _sizes(config, is_tied) | common | {"max_batch_size": _BATCH},
        **common,
        "sliding_window_size": -1,
        "attention_sink_size": -1,
        "active_vocab_size": min(len(tokenizer), model.vocab_size),
        "temperature": 1.0,
        "top_p": 1.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "tokenizer_files": ["tokenizer.json"],
        "tokenizer_info": _tokenizer_info(tokenizer),
        "conv_template": _conversation(tokenizer, fallbacks) | {"stop_token_ids": stops},
        "pad_token_id": tokenizer.pad_token_id or 0,
        "bos_token_id": tokenizer.bos_token_id or 0,
        "eos_token_id": stops or 0,
    }


def _sizes(config: PreTrainedConfig, is_tied: bool) -> dict[str, Any]:
    """The part of `model_config` that depends on the architecture."""
    architecture = architecture_of(config)
    sizes = {key: getattr(config, key) for key in architecture.mlc_config_keys}
    if architecture.positions == "learned":
        return sizes | {"n_inner": config.n_inner or 4 * config.n_embd}
    rope = dict(config.rope_parameters)
    sizes["position_embedding_base"] = rope.pop("rope_theta")
    sizes["tie_word_embeddings"] = is_tied
    sizes["rope_scaling"] = rope if rope["rope_type"] == "llama3" else None
    return sizes


def _tokenizer_info(tokenizer: Tokenizer) -> dict[str, Any]:
    is_pieces = bool(getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False))
    has_prefix = tokenizer.tokenize("a")[0].startswith("▁")
    return {
        "token_postproc_method": "byte_fallback" if is_pieces else "byte_level",
        "prepend_space_in_encode": has_prefix,
        "strip_space_in_decode": has_prefix,
    }


def _conversation(tokenizer: Tokenizer, fallbacks: Fallbacks) -> dict[str, Any]:
    """MLC writes a preamble, and then each message with a separator after it.

    The roles have no names here: each separator also holds the start of the next turn.
    """
    form = {
        "name": "quant",
        "system_template": "{system_message}",
        "system_message": "",
        "system_prefix_token_ids": leading_tokens(tokenizer),
        "add_role_after_system_message": True,
        "roles": {"user": "", "assistant": ""},
        "role_templates": {"user": "{user_message}", "assistant": "{assistant_message}"},
        "messages": [],
        "seps": [""],
        "role_content_sep": "",
        "role_empty_sep": "",
        "stop_str": [],
    }
    if not tokenizer.chat_template:
        return form
    pieces = around_messages(tokenizer, TURNS)
    if pieces is None:
        fallbacks.add("target", "The chat template has no form in MLC, which will run plain text.")
        return form
    preamble, after_user, after_reply, after_last_user = pieces
    form["system_template"] = preamble
    form["system_prefix_token_ids"] = []
    form["seps"] = [after_last_user, after_reply]
    if after_user.startswith(after_last_user):
        reply = after_user.removeprefix(after_last_user) + "{assistant_message}"
        form["role_templates"] = {"user": "{user_message}", "assistant": reply}
    else:
        fallbacks.add("target", "In MLC, earlier turns of a chat end as the latest one does.")
    system = _system_message(tokenizer, preamble)
    if not system:
        note = "The chat template has no default system message, so MLC takes none."
        fallbacks.add("target", note)
    return form | system


def _system_message(tokenizer: Tokenizer, preamble: str) -> dict[str, str]:
    """The template's default system message and its frame, if the usual `preamble` holds one."""
    pieces = around_messages(tokenizer, SYSTEM + TURNS)
    if pieces is None:
        return {}
    before, after = pieces[:2]
    match = re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", preamble, re.DOTALL)
    if match is None:
        return {}
    return {"system_template": before + "{system_message}" + after, "system_message": match[1]}
