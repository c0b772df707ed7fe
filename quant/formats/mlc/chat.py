"""mlc-chat-config.json: the model's sizes, and its chat template in MLC's own form."""

import re
from typing import Any

from jinja2 import TemplateError

from quant.console import Fallbacks
from quant.source.outline import Outline
from quant.source.tokenizer import Tokenizer, leading_tokens
from quant_eval.generation import stop_tokens

_MOST_PREFILL = 8192
_MARKS = ("SYSTEMTEXT", "FIRSTTEXT", "REPLYTEXT", "SECONDTEXT")


def chat_config(
    model: Outline, mode: str, shards: int, is_tied: bool, fallbacks: Fallbacks
) -> dict[str, Any]:
    config, tokenizer = model.skeleton.config, model.tokenizer
    stops = stop_tokens(model.skeleton, tokenizer)
    common = {
        "vocab_size": model.vocabulary,
        "context_window_size": model.context,
        "prefill_chunk_size": min(model.context or _MOST_PREFILL, _MOST_PREFILL),
        "tensor_parallel_shards": shards,
    }
    if config.model_type == "llama":
        keys = ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"]
        keys += ["rms_norm_eps", "num_key_value_heads", "head_dim"]
        rope = dict(config.rope_parameters)
        sizes = {"position_embedding_base": rope.pop("rope_theta"), "tie_word_embeddings": is_tied}
        sizes["rope_scaling"] = rope if rope["rope_type"] == "llama3" else None
    else:
        keys = ["n_embd", "n_head", "n_layer", "n_positions", "layer_norm_epsilon"]
        sizes = {"n_inner": config.n_inner or 4 * config.n_embd}
    return {
        "version": "0.1.0",
        "model_type": config.model_type,
        "quantization": mode,
        "model_config": {key: getattr(config, key) for key in keys} | sizes | common,
        **common,
        "sliding_window_size": -1,
        "attention_sink_size": -1,
        "active_vocab_size": min(len(tokenizer), model.vocabulary),
        **{"temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0},
        **{"presence_penalty": 0.0, "frequency_penalty": 0.0},
        "tokenizer_files": ["tokenizer.json"],
        "tokenizer_info": _tokenizer_info(tokenizer),
        "conv_template": _conversation(tokenizer, fallbacks) | {"stop_token_ids": stops},
        "pad_token_id": tokenizer.pad_token_id or 0,
        "bos_token_id": tokenizer.bos_token_id or 0,
        "eos_token_id": stops or 0,
    }


def _tokenizer_info(tokenizer: Tokenizer) -> dict[str, Any]:
    is_pieces = bool(getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False))
    has_prefix = tokenizer.tokenize("a")[0].startswith("▁")
    return {
        "token_postproc_method": "byte_fallback" if is_pieces else "byte_level",
        "prepend_space_in_encode": has_prefix,
        "strip_space_in_decode": has_prefix,
    }


def _conversation(tokenizer: Tokenizer, fallbacks: Fallbacks) -> dict[str, Any]:
    """MLC writes an opening, and then each message with a separator behind it.

    The roles have no names here: each separator also holds the start of the next turn.
    """
    found = {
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
        return found
    if len(between := _between(tokenizer, with_system=False)) != 4:
        fallbacks.add("target", "The chat template has no form in MLC, which will run plain text.")
        return found
    opening, after_user, after_reply, last = between
    found |= {
        "system_template": opening,
        "system_prefix_token_ids": [],
        "seps": [last, after_reply],
    }
    if after_user.startswith(last):
        reply = after_user.removeprefix(last) + "{assistant_message}"
        found["role_templates"] = {"user": "{user_message}", "assistant": reply}
    else:
        fallbacks.add("target", "In MLC, earlier turns of a chat end as the latest one does.")
    around = _between(tokenizer, with_system=True)
    pattern = "(.*)".join(map(re.escape, around[:2])) if len(around) == 5 else "(?!)"
    if usual := re.fullmatch(pattern, opening, re.DOTALL):
        found |= {
            "system_template": "{system_message}".join(around[:2]),
            "system_message": usual[1],
        }
    else:
        fallbacks.add(
            "target", "The chat template has no default system message, so MLC takes none."
        )
    return found


def _between(tokenizer: Tokenizer, with_system: bool) -> list[str]:
    """What the template writes around the messages of a short chat."""
    turns = list(zip(("system", "user", "assistant", "user"), _MARKS, strict=True))
    chat = [{"role": role, "content": mark} for role, mark in turns[not with_system :]]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    except (TemplateError, ValueError):
        return []
    return re.split("|".join(_MARKS), text)
