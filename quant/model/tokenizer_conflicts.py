"""Tokenizer files that disagree. Each reader picks its own winner, so a checkpoint keeps ours."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from quant.errors import Refusal
from quant.model.tokenizer import SETTINGS_FILES, Tokenizer, encode, leading_tokens, spelling
from quant.utils.files import read_json

_SPECIAL = ("bos_token", "eos_token", "unk_token", "pad_token")


@dataclass(frozen=True)
class Conflict:
    """A file that says something other than the tokenizer that transformers loads."""

    file: str
    difference: str
    changes: dict[str, Any] = field(default_factory=dict)  # to its keys, that end the conflict
    left_out: tuple[str, ...] = ()  # or else the files that a checkpoint does without

    def note(self) -> str:
        outcome = "is corrected in" if self.changes else "is left out of"
        ending = f" The file {outcome} the checkpoint." if self.changes or self.left_out else ""
        return f"The tokenizer's files disagree: {self.file} {self.difference}.{ending}"


def find_conflicts(folder: Path, tokenizer: Tokenizer) -> list[Conflict]:
    return [*_in_vocabularies(folder, tokenizer), *_in_settings(folder, tokenizer)]


def _in_vocabularies(folder: Path, tokenizer: Tokenizer) -> Iterator[Conflict]:
    """tokenizer.json overrules the older files, which llama.cpp and slow tokenizers still read."""
    if not ((folder / "tokenizer.json").is_file() and hasattr(tokenizer, "backend_tokenizer")):
        return
    ids, renamed = tokenizer.get_vocab(), set(tokenizer.added_tokens_decoder)
    older = {
        ("tokenizer.model",): _pieces(folder / "tokenizer.model"),
        ("vocab.json", "merges.txt"): _ids(folder / "vocab.json"),
    }
    for files, own in older.items():
        moved = [text for text, token in own.items() if ids.get(text) != token]
        if moved := [text for text in moved if own[text] not in renamed]:
            difference = f"gives {len(moved):,} tokens other ids than tokenizer.json, which is used"
            yield Conflict(files[0], difference, left_out=files)
    for text, token in _ids(folder / "added_tokens.json").items():
        if ids.get(text) != token:
            difference = f"gives {text!r} the id {token}, and transformers {ids.get(text)}"
            yield Conflict("added_tokens.json", difference)
            break


def _pieces(file: Path) -> dict[str, int]:
    """Empty if there is no SentencePiece model: Llama 3 has a tiktoken file of this name."""
    try:
        model = SentencePieceProcessor(model_proto=file.read_bytes())
    except (OSError, RuntimeError):
        return {}
    return {model.id_to_piece(token): token for token in range(len(model))}


def _ids(file: Path) -> dict[str, int]:
    try:
        return {text: token for text, token in read_json(file).items() if isinstance(token, int)}
    except Refusal:  # absent, or of no use to any reader
        return {}


def _in_settings(folder: Path, tokenizer: Tokenizer) -> Iterator[Conflict]:
    used = {key: getattr(tokenizer, key) for key in _SPECIAL}
    used |= _added_at_the_ends(tokenizer)
    for name in SETTINGS_FILES:
        stated = read_json(folder / name) if (folder / name).is_file() else {}
        for key, value in used.items():
            own = spelling(stated.get(key))
            if own not in (None, "", value) and value is not None:
                difference = f"has {key}={own!r}, but transformers uses {value!r}"
                yield Conflict(name, difference, {key: value})
        own, template = stated.get("chat_template"), tokenizer.chat_template
        if isinstance(own, str) and isinstance(template, str) and own.strip() != template.strip():
            difference = "has another chat template than chat_template.jinja, which is used"
            yield Conflict(name, difference, {"chat_template": template})


def _added_at_the_ends(tokenizer: Tokenizer) -> dict[str, bool]:
    """What the tokenizer does. transformers 5 goes by tokenizer.json, and 4 by these two keys."""
    has_eos = encode(tokenizer, "a")[-1:] == [tokenizer.eos_token_id]
    ends = {"bos": bool(leading_tokens(tokenizer)), "eos": has_eos}
    return {
        f"add_{end}_token": does for end, does in ends.items() if getattr(tokenizer, f"{end}_token")
    }
