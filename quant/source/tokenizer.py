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
    """The tokenizer of a folder or a Hub id, with its `mended_files`."""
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
        if not (folder / name).is_file():
            continue
        settings = read_json(folder / name)
        mended = {key: value for key, value in settings.items() if not _is_empty_token(key, value)}
        if isinstance(kind := mended.get("tokenizer_class"), str):
            mended["tokenizer_class"] = kind.replace("LLaMA", "Llama")
        if mended != settings:
            found[name] = mended
    return found


def _is_empty_token(key: str, value: Any) -> bool:
    spelling = value.get("content") if isinstance(value, dict) else value
    return key.endswith("_token") and spelling == ""


@contextmanager
def _mended(location: Path | str) -> Iterator[Path | str]:
    """`location`, or a temporary copy of its small files if any must be mended."""
    mended = mended_files(Path(location))
    if not mended:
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
    bos = [tokenizer.bos_token_id]
    with_special = encode(tokenizer, _PROBE)
    plain = encode(tokenizer, _PROBE, special=False)
    return bos if with_special[:1] == bos and plain[:1] != bos else []


def separator(tokenizer: Tokenizer) -> list[int]:
    """What ends a document: EOS, or a blank line if there is none."""
    eos = tokenizer.eos_token_id
    return encode(tokenizer, "\n\n", special=False) if eos is None else [eos]


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """A hash of all that decides a text's tokens, for the cache's keys."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
    special = leading_tokens(tokenizer), separator(tokenizer), encode(tokenizer, _PROBE)
    return digest(rules, special, tokenizer.chat_template)
