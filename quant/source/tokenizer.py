"""A model's tokenizer, and the special tokens that it may or may not have."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from quant.errors import Refusal, first_line
from quant.files import digest

Tokenizer = Any  # transformers' tokenizers share behaviour, but no useful type
_PROBE = "A short text."


def load_tokenizer(location: Path | str) -> Tokenizer:
    remedy = "Copy the model's tokenizer files into that folder."
    try:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise Refusal(
            f"Cannot load a tokenizer from {location}: {first_line(error)}. {remedy}"
        ) from error
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # built from no files at all
        raise Refusal(f"{location} has no tokenizer. {remedy}")
    return tokenizer


def encode(tokenizer: Tokenizer, text: str, special: bool = True) -> list[int]:
    """Token ids, with those that the tokenizer adds by default if `special`."""
    return tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]


def leading_tokens(tokenizer: Tokenizer) -> list[int]:
    """[BOS] if the tokenizer starts every text with one, else []."""
    first = encode(tokenizer, _PROBE)[:1]
    return (
        first if first == [tokenizer.bos_token_id] != encode(tokenizer, _PROBE, False)[:1] else []
    )


def separator(tokenizer: Tokenizer) -> list[int]:
    """What ends a document: EOS, or a blank line if there is none."""
    eos = tokenizer.eos_token_id
    return encode(tokenizer, "\n\n", special=False) if eos is None else [eos]


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
    special = leading_tokens(tokenizer), separator(tokenizer), encode(tokenizer, _PROBE)
    return digest(rules, special, tokenizer.chat_template)
