"""A model's tokenizer, and the special tokens that it may or may not have."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoTokenizer

from quant.errors import Refusal, first_line
from quant.files import digest, read_json

Tokenizer = Any  # transformers' tokenizers share behaviour, but no useful type
_PROBE = "A short text."


def load_tokenizer(location: Path | str) -> Tokenizer:
    remedy = "Copy the model's tokenizer files into that folder."
    try:
        with _mended(location) as readable:
            tokenizer = AutoTokenizer.from_pretrained(readable, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise Refusal(
            f"Cannot load a tokenizer from {location}: {first_line(error)}. {remedy}"
        ) from error
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # built from no files at all
        raise Refusal(f"{location} has no tokenizer. {remedy}")
    return tokenizer


def mended_files(folder: Path) -> dict[str, dict[str, Any]]:
    """The tokenizer's files that transformers would misread or choke on, as they should be.

    Early conversions of Llama spell its class `LLaMATokenizer`, and give "" as special tokens.
    """
    found = {}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        settings = read_json(folder / name) if (folder / name).is_file() else {}
        mended = {k: v for k, v in settings.items() if not (k.endswith("_token") and _is_empty(v))}
        if isinstance(kind := mended.get("tokenizer_class"), str):
            mended["tokenizer_class"] = kind.replace("LLaMA", "Llama")
        if mended != settings:
            found[name] = mended
    return found


def _is_empty(token: Any) -> bool:
    return (token.get("content") if isinstance(token, dict) else token) == ""


@contextmanager
def _mended(location: Path | str) -> Iterator[Path | str]:
    if not (mended := mended_files(Path(location))):
        yield location
        return
    with TemporaryDirectory() as scratch:
        for file in Path(location).iterdir():
            if file.suffix in (".json", ".model", ".txt", ".jinja"):
                shutil.copyfile(file, Path(scratch, file.name))
        for name, settings in mended.items():
            Path(scratch, name).write_text(json.dumps(settings), encoding="utf-8")
        yield scratch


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
