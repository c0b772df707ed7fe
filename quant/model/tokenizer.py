"""A model's tokenizer, and the special tokens that it may or may not have."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from quant.errors import Refusal, first_line
from quant.utils.files import digest, read_json

Tokenizer = Any  # transformers' tokenizers share behaviour, but no useful type
SETTINGS_FILES: tuple[str, ...] = ("tokenizer_config.json", "special_tokens_map.json")
_TEXT_FILES = (*SETTINGS_FILES, "tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json")
_TEXT_FILES += ("chat_template.jinja", "chat_template.json", "processor_config.json")
_TEXT_FILES += ("preprocessor_config.json", "config.json")
MORE_TEMPLATES = "additional_chat_templates"  # a folder
# A key of tokenizer_config.json: without it, some families' classes rebuild tokenizer.json's rules.
AS_WRITTEN = "from_gguf"
_PROBE = "A short text."


def load_tokenizer(location: Path | str) -> Tokenizer:
    """The tokenizer of a folder or a Hub id, with its `repaired_files`."""
    remedy = "Copy the model's tokenizer files into that folder."
    try:
        with _repaired(location) as readable:
            settings = Path(readable, SETTINGS_FILES[0])
            is_final = settings.is_file() and read_json(settings).get(AS_WRITTEN)
            kind = PreTrainedTokenizerFast if is_final else AutoTokenizer
            tokenizer = kind.from_pretrained(readable, trust_remote_code=False)
    except Refusal:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        for file in filter(Path.is_file, (Path(location, name) for name in _TEXT_FILES)):
            if file.suffix == ".json":
                read_json(file)  # which names the file, if it is at fault
        if "trust_remote_code" in str(error):
            raise Refusal(
                f"The tokenizer of {location} needs its own code (auto_map), which is never run. "
                "Name a version of the model that has a tokenizer.json."
            ) from error
        raise Refusal(
            f"Cannot load a tokenizer from {location}: {first_line(error)}. {remedy}"
        ) from error
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):  # built from no files at all
        raise Refusal(f"{location} has no tokenizer. {remedy}")
    if not isinstance(limit := tokenizer.model_max_length, int | float):
        raise Refusal(
            f"tokenizer_config.json in {location} has model_max_length={limit!r}. Make it a number."
        )
    tokenizer.own_template = tokenizer.chat_template
    if not tokenizer.chat_template and (template := _processor_template(Path(location))):
        tokenizer.chat_template = template
    return tokenizer


def _processor_template(folder: Path) -> str | None:
    """A multimodal model may keep its chat template only where its processor looks."""
    for name in ("chat_template.json", "processor_config.json"):
        template = (folder / name).is_file() and read_json(folder / name).get("chat_template")
        if isinstance(template, str):
            return template
    return None


def repaired_files(folder: Path) -> dict[str, dict[str, Any]]:
    """The tokenizer's files that transformers would misread or reject, as they should be.

    Early conversions of Llama spell its class `LLaMATokenizer`, and give "" as special tokens.
    """
    found = {}
    for name in SETTINGS_FILES:
        if not (folder / name).is_file():
            continue
        settings = read_json(folder / name)
        empty = [
            k for k, value in settings.items() if k.endswith("_token") and spelling(value) == ""
        ]
        repaired = {key: value for key, value in settings.items() if key not in empty}
        if isinstance(kind := repaired.get("tokenizer_class"), str):
            repaired["tokenizer_class"] = kind.replace("LLaMA", "Llama")
        if repaired != settings:
            found[name] = repaired
    return found


def spelling(token: Any) -> Any:
    """A special token's text, which a settings file gives bare or with its options."""
    return token.get("content") if isinstance(token, dict) else token


def recoded_files(folder: Path) -> dict[str, bytes]:
    """As plain UTF-8, the files that an editor has saved with a byte order mark.

    transformers refuses such JSON, and would begin every chat with a template's mark.
    """
    found = {}
    for file in filter(Path.is_file, (folder / name for name in _TEXT_FILES)):
        with file.open("rb") as handle:
            encoding = json.detect_encoding(handle.read(4))
        if encoding != "utf-8":
            with suppress(UnicodeError):  # then it is damaged, which its reader will say
                found[file.name] = file.read_bytes().decode(encoding).encode()
    return found


@contextmanager
def _repaired(location: Path | str) -> Iterator[Path | str]:
    """`location`, or a temporary copy of its small files if any must be repaired."""
    folder = Path(location)
    repaired = {name: json.dumps(each).encode() for name, each in repaired_files(folder).items()}
    files = recoded_files(folder) | repaired
    if not files:
        yield location
        return
    with TemporaryDirectory() as scratch:
        for file in filter(Path.is_file, folder.iterdir()):
            if file.suffix in (".json", ".model", ".txt", ".jinja", ".tiktoken"):
                shutil.copyfile(file, Path(scratch, file.name))
        if (templates := folder / MORE_TEMPLATES).is_dir():
            shutil.copytree(templates, Path(scratch, MORE_TEMPLATES))
        for name, data in files.items():
            Path(scratch, name).write_bytes(data)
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


def tokens_around(tokenizer: Tokenizer, text: str = _PROBE) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and those that it puts after."""
    whole, plain = encode(tokenizer, text), encode(tokenizer, text, special=False)
    start = next(n for n in range(len(whole)) if whole[n : n + len(plain)] == plain)
    return whole[:start], whole[start + len(plain) :]


def separator(tokenizer: Tokenizer) -> list[int]:
    """What ends a document: EOS, or a blank line if there is none."""
    eos = tokenizer.eos_token_id
    return encode(tokenizer, "\n\n", special=False) if eos is None else [eos]


def tokenizer_digest(tokenizer: Tokenizer, for_chats: bool = True) -> str:
    """A hash of all that decides a text's tokens, for the cache's keys.

    Runs on self-generated text are named by it, so only `for_chats` does it count a template
    that was taken from the processor.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()]
    special = leading_tokens(tokenizer), separator(tokenizer), encode(tokenizer, _PROBE)
    return digest(rules, special, tokenizer.chat_template if for_chats else tokenizer.own_template)
