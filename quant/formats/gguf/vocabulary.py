"""A tokenizer as llama.cpp's metadata: its tokens, and those that start, end and stop a text."""

import json
import re
from typing import Any

from quant.errors import Refusal, some
from quant.formats.chat_form import SYSTEM, TURNS, around_messages, chat_stops
from quant.formats.gguf.container import package
from quant.formats.gguf.families import family_of
from quant.formats.gguf.merging import Document, byte_level_keys, gemma4_keys, sentencepiece_keys
from quant.formats.gguf.tokenizer import KNOWN_STOPS, UNSTRIPPED_IN_PHI3
from quant.formats.tokenizer_checks import PROBE
from quant.model import ModelSpec
from quant.model.tokenizer import Tokenizer, tokens_around
from quant.utils.console import Fallbacks

_STOP_KEYS = ("eos", "eot", "eom")
_CONTEXT_FLAGS = ("lstrip", "rstrip", "single_word")
# Gemma 4's marks of thoughts and tool calls, which llama.cpp's parser must see in the output
_PRINTED = re.compile(
    r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>'
)


def vocabulary(model: ModelSpec, fallbacks: Fallbacks) -> dict[str, Any]:
    """The keys under `tokenizer.ggml`. Refuses a tokenizer that they cannot express."""
    backend: Any = getattr(model.tokenizer, "backend_tokenizer", None)
    document = json.loads(backend.to_str()) if backend else {"model": {}}
    if document["model"].get("type") != "BPE":
        raise Refusal(
            "Only byte-level and SentencePiece BPE tokenizers go to GGUF. Use target=gptq."
        )
    _check_added_tokens(model.tokenizer, document, fallbacks)
    is_byte_level = '"ByteLevel"' in json.dumps(document["pre_tokenizer"])
    is_sentencepiece = bool(document["model"].get("byte_fallback")) and not is_byte_level
    tokens, types = _tokens(model, document, is_sentencepiece)
    is_gemma4 = family_of(model.skeleton.config).name == "gemma4"
    if is_sentencepiece and is_gemma4 and (keys := gemma4_keys(model, document, fallbacks)):
        special = _special(model, tokens, fallbacks)
        if not special["add_bos_token"]:
            fallbacks.add("target", "llama.cpp starts every text with Gemma 4's BOS token.")
        return keys | {"tokens": tokens, "token_type": types} | special
    if is_sentencepiece:
        keys = sentencepiece_keys(model, document, tokens, fallbacks)
    else:
        keys = byte_level_keys(model, document, fallbacks)
    return keys | {"tokens": tokens, "token_type": types} | _special(model, tokens, fallbacks)


def strips_as_phi3(tokenizer: Tokenizer) -> bool:
    """Whether its added tokens swallow the space after them just as llama.cpp has Phi-3's do."""
    added = tokenizer.added_tokens_decoder.values()
    texts = {token.content for token in added}
    return {"</s>", *UNSTRIPPED_IN_PHI3} <= texts and all(
        token.rstrip == (token.content not in UNSTRIPPED_IN_PHI3)
        and not (token.lstrip or token.single_word)
        for token in added
    )


def _check_added_tokens(tokenizer: Tokenizer, document: Document, fallbacks: Fallbacks) -> None:
    """GGUF cannot say that a token swallows the space beside it.

    That gets only a note for a chat's marks, unless the template itself puts space there.
    """
    flagged = [each for each in document["added_tokens"] if any(map(each.get, _CONTEXT_FLAGS))]
    if not flagged or strips_as_phi3(tokenizer):
        return
    chats = (SYSTEM + TURNS, TURNS) if tokenizer.chat_template else ()
    rendered = "x".join("x".join(around_messages(tokenizer, chat) or []) for chat in chats)
    for token in flagged:
        text = re.escape(token["content"])
        spaced = {"lstrip": rf"\s{text}", "rstrip": rf"{text}\s", "single_word": ""}
        is_mark = token["special"] or re.fullmatch(r"<\|.+\|>", token["content"])
        flags = [flag for flag in _CONTEXT_FLAGS if token[flag]]
        if not is_mark or any(re.search(spaced[flag], rendered) for flag in flags):
            raise Refusal(
                f"The added token {token['content']!r} has {some(flags)} set, which GGUF cannot "
                "hold, so llama.cpp would read the text beside it otherwise. Unset that in the "
                "tokenizer's files, or use target=gptq."
            )
    texts = some([token["content"] for token in flagged], 2)
    note = f"llama.cpp keeps a message's spaces beside {texts}, which transformers drops."
    fallbacks.add("target", note)


def _tokens(
    model: ModelSpec, document: Document, is_sentencepiece: bool
) -> tuple[list[str], list[int]]:
    """The text and the type of a token for each of the embedding's rows."""
    texts, types, kinds = {}, {}, package().TokenType
    for text, token in document["model"]["vocab"].items():
        is_byte = is_sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        texts[token] = text
        types[token] = kinds.BYTE if is_byte else kinds.NORMAL
    for added in document["added_tokens"]:
        token, text = added["id"], added["content"]
        # Gemma's runs of spaces: llama.cpp would print an added token's marks as they are.
        if is_sentencepiece and texts.get(token) == text and not text.strip("▁"):
            continue
        is_hidden = added["special"] and not _PRINTED.fullmatch(text)
        texts[token], types[token] = text, kinds.CONTROL if is_hidden else kinds.USER_DEFINED
    if is_sentencepiece and model.tokenizer.unk_token_id is not None:
        types[model.tokenizer.unk_token_id] = kinds.UNKNOWN
    rows = range(model.vocab_size)
    return [texts.get(n, f"[PAD{n}]") for n in rows], [types.get(n, kinds.UNUSED) for n in rows]


def _special(model: ModelSpec, tokens: list[str], fallbacks: Fallbacks) -> dict[str, Any]:
    """llama.cpp can add only its BOS and its EOS, so what the tokenizer adds takes those roles."""
    tokenizer = model.tokenizer
    leading, trailing = tokens_around(tokenizer, PROBE)
    if max(len(leading), len(trailing)) > 1 or max([0, *leading, *trailing]) >= len(tokens):
        raise Refusal(
            f"This tokenizer puts the ids {leading} before a text and {trailing} after it. GGUF "
            "holds one of the model's tokens on each side at most. Use target=gptq."
        )
    roles = {
        "bos": leading[0] if leading else tokenizer.bos_token_id,
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
        **_stops(model, trailing, tokens, fallbacks),
    }
    for role in ("bos", "eos"):
        is_changed = roles.get(role) != getattr(tokenizer, f"{role}_token_id")
        if is_changed and f"{role}_token" in str(tokenizer.chat_template):
            note = f"In llama.cpp the chat template's {role}_token is not the tokenizer's."
            fallbacks.add("target", note)
    held = {role: n for role, n in roles.items() if n is not None and n < len(tokens)}
    keys: dict[str, Any] = {f"{role}_token_id": token for role, token in held.items()}
    return keys | {"add_bos_token": bool(leading), "add_eos_token": bool(trailing)}


def _stops(
    model: ModelSpec, trailing: list[int], tokens: list[str], fallbacks: Fallbacks
) -> dict[str, int]:
    """The stop tokens in GGUF's three places. Those that llama.cpp knows by their text go last.

    The tokenizer's own EOS goes first, since llama.cpp gives that place to the chat template.
    """
    own = chat_stops(model)
    wanted = dict.fromkeys([*trailing, model.tokenizer.eos_token_id, *own])
    stops = [stop for stop in wanted if stop is not None and stop < len(tokens)]
    if not stops:
        fallbacks.add("target", "The model has no stop token, so llama.cpp will take one for it.")
    if extra := [tokens[stop] for stop in trailing if stop not in own]:
        fallbacks.add("target", f"llama.cpp also stops at {extra[0]!r}, which ends every text.")
    stops[1:] = sorted(stops[1:], key=lambda stop: tokens[stop] in KNOWN_STOPS)
    left_over = (tokens[stop] for stop in stops[len(_STOP_KEYS) :])
    if lost := [text for text in left_over if text not in KNOWN_STOPS]:
        note = f"GGUF holds three stop tokens, so llama.cpp will not stop at {some(lost)}."
        fallbacks.add("target", note)
    return dict(zip(_STOP_KEYS, stops, strict=False))
