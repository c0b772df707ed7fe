"""Probe texts, and the checks that a checkpoint's tokenizer files give the source's ids on them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import tokenizers

from quant.errors import Refusal
from quant.formats.side_files import side_contents, side_files
from quant.model import LazyModel, ModelSpec
from quant.model.tokenizer import Tokenizer, encode, load_tokenizer

Encoder = Callable[[str], list[int]]

PROBE = (
    "The cat's mat, THEY'LL say: naïve café!  Two  spaces,\ttabs\n\n\nand 1234567 + 3.14 = x_y(z)?"
    "\r\n    def f(a):  # 猫が好き, привет 🙂 $100 (ok)...   \nI'd go 42km/h; e-mail@host.org 7 "
)
_SAMPLED_TOKENS = 400


def probes(tokenizer: Tokenizer) -> list[str]:
    """Awkward text, a sample of the vocabulary's own words, and each added token within text."""
    added = tokenizer.get_added_vocab()
    sample = range(0, len(tokenizer), len(tokenizer) // _SAMPLED_TOKENS + 1)
    words = (tokenizer.decode([token]) for token in set(sample) - set(added.values()))
    plain = "a " + " ".join(word.strip() for word in words if word.strip().isalpha())
    return [PROBE, plain, *(f"a {token} b{token}c" for token in added)]


def plain_encoder(tokenizer: Tokenizer) -> Encoder:
    """Without the tokens that it puts around a text."""
    return lambda text: encode(tokenizer, text, special=False)


def rules_encoder(rules: tokenizers.Tokenizer) -> Encoder:
    return lambda text: rules.encode(text, add_special_tokens=False).ids


def first_difference(first: Encoder, second: Encoder, texts: Iterable[str]) -> str | None:
    """The first text that gets other ids from the two."""
    return next((text for text in texts if first(text) != second(text)), None)


def check_copied_tokenizer(source: LazyModel) -> None:
    """Refuse a tokenizer that the files which go into a checkpoint would not rebuild."""
    _, left_behind = side_files(source)
    if not left_behind:
        return
    own = source.tokenizer
    with TemporaryDirectory() as scratch:
        files = side_contents(source)
        files["config.json"] = (source.folder / "config.json").read_bytes()
        for name, data in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(data)
        with suppress(Refusal):
            copied = load_tokenizer(scratch)
            if all(encode(copied, text) == encode(own, text) for text in probes(own)):
                return
    raise Refusal(
        f"The tokenizer of {source.folder} needs a file that no checkpoint takes along. Load "
        "it in transformers, and save it there again with `save_pretrained`."
    )


def bare_tokenizer_files(model: ModelSpec, runtime: str) -> dict[str, bytes]:
    """A `tokenizer.json` for a runtime that reads no other file, unless the source's will do.

    transformers lays its class's rules and `tokenizer_config.json` over that file, so alone it may
    give other ids.
    """
    tokenizer, file = model.tokenizer, model.folder / "tokenizer.json"

    def is_alike(document: str) -> bool:
        alone = rules_encoder(tokenizers.Tokenizer.from_str(document))
        return first_difference(alone, plain_encoder(tokenizer), probes(tokenizer)) is None

    if hasattr(tokenizer, "backend_tokenizer"):
        if file.is_file() and is_alike(file.read_text(encoding="utf-8")):
            return {}
        if is_alike(document := tokenizer.backend_tokenizer.to_str()):
            return {file.name: document.encode()}
    raise Refusal(
        f"{runtime} needs a tokenizer.json, and none gives this tokenizer's ids. Use target=gptq."
    )
