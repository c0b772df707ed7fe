"""A tokenizer as llama.cpp's metadata.

llama.cpp splits text by one of a few named rules. Each rule is rebuilt here with the `tokenizers`
library, and one is chosen only if it gives the source's own pieces and ids on awkward text.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from quant.console import Fallbacks
from quant.errors import Refusal, some
from quant.source.outline import Outline
from quant.source.tokenizer import encode, leading_tokens
from quant_eval.generation import stop_tokens

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PROBE = (
    "The cat's mat, THEY'LL say: naïve café!  Two  spaces,\ttabs\n\n\nand 1234567 + 3.14 = x_y(z)?"
    "\r\n    def f(a):  # 猫が好き, привет 🙂 $100 (ok)...   \nI'd go 42km/h; e-mail@host.org 7 "
)
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LINES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RULES = {  # the patterns that split text in turn, and whether a whole known word skips the merges
    "gpt-2": ([_WORDS], False),
    "smollm": ([r"\p{N}", _WORDS], False),
    "qwen2": ([_LINES.replace("DIGITS", r"\p{N}")], False),
    "llama-bpe": ([_LINES.replace("DIGITS", r"\p{N}{1,3}")], True),
    "smaug-bpe": ([_LINES.replace("DIGITS", r"\p{N}{1,3}")], False),
}
_STOP_KEYS = ("eos", "eot", "eom")
_KNOWN_STOPS = ("<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end_of_text|>", "</s>")


def vocabulary(model: Outline, fallbacks: Fallbacks) -> dict[str, Any]:
    """The keys under `tokenizer.ggml`."""
    tokenizer = model.tokenizer
    own: Any = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(own.to_str()) if own else {"model": {}}
    if rules["model"].get("type") != "BPE":
        raise Refusal(
            "Only byte-level and SentencePiece BPE tokenizers go to GGUF. Use target=gptq."
        )
    tokens, types = _tokens(model, rules)
    merges = [
        pair.split(" ") if isinstance(pair, str) else pair for pair in rules["model"]["merges"]
    ]
    if rules["model"].get("byte_fallback"):
        found = _sentencepiece(own, rules, tokens, merges)
    else:
        found = {"model": "gpt2", "pre": _rule(own, rules), "merges": [*map(" ".join, merges)]}
    special = {
        "bos": tokenizer.bos_token_id,
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
    }
    stops = stop_tokens(model.skeleton, tokenizer)
    stops = [stop for stop in stops if stop < len(tokens)]
    stops[1:] = sorted(stops[1:], key=lambda stop: tokens[stop] in _KNOWN_STOPS)
    if lost := [
        tokens[stop] for stop in stops[len(_STOP_KEYS) :] if tokens[stop] not in _KNOWN_STOPS
    ]:
        fallbacks.add(
            "target", f"GGUF holds three stop tokens, so llama.cpp will not stop at {some(lost)}."
        )
    special |= dict(zip(_STOP_KEYS, stops, strict=False))
    ids = {f"{k}_token_id": v for k, v in special.items() if v is not None and v < len(tokens)}
    ends = encode(tokenizer, "a")[-1:] == [tokenizer.eos_token_id]
    added = {"add_bos_token": bool(leading_tokens(tokenizer)), "add_eos_token": ends}
    return found | {"tokens": tokens, "token_type": types} | ids | added


def _tokens(model: Outline, rules: dict[str, Any]) -> tuple[list[str], list[int]]:
    """One for each of the embedding's rows."""
    found = {n: (f"[PAD{n}]", UNUSED) for n in range(model.vocabulary)}
    for text, n in rules["model"]["vocab"].items():
        is_byte = rules["model"].get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        found[n] = text, BYTE if is_byte else NORMAL
    for token in rules["added_tokens"]:
        found[token["id"]] = token["content"], CONTROL if token["special"] else USER_DEFINED
    if rules["model"].get("byte_fallback") and (n := model.tokenizer.unk_token_id) is not None:
        found[n] = found[n][0], UNKNOWN
    kept = [found[n] for n in range(model.vocabulary)]
    return [text for text, _ in kept], [kind for _, kind in kept]


def _rebuilt(rules: dict[str, Any], **changes: Any) -> Tokenizer:
    """The vocabulary and merges alone. Added tokens match their exact text only."""
    plain = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    bare = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "truncation", "padding"))
    added = [token | plain for token in rules["added_tokens"]]
    parts = {"added_tokens": added, "model": rules["model"] | changes}
    return Tokenizer.from_str(json.dumps(rules | bare | parts))


def _same_ids(own: Tokenizer, other: Tokenizer, text: str) -> bool:
    ours, theirs = (each.encode(text, add_special_tokens=False).ids for each in (own, other))
    return ours == theirs


def _candidates(rules: dict[str, Any]) -> Iterator[tuple[str, Tokenizer]]:
    whole_words = bool(rules["model"].get("ignore_merges"))
    rebuilt = _rebuilt(rules)
    for name, (patterns, skips_merges) in _RULES.items():
        if skips_merges == whole_words:
            splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            rebuilt.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
            yield name, rebuilt


def _rule(own: Tokenizer, rules: dict[str, Any]) -> str:
    def pieces(tokenizer: Tokenizer) -> list[str]:
        splitter = tokenizer.pre_tokenizer
        return [piece for piece, _ in splitter.pre_tokenize_str(PROBE)] if splitter else []

    text = PROBE + "".join(
        f"a {t['content']} b{t['content']}c" for t in rules["added_tokens"][:300]
    )
    for name, rebuilt in _candidates(rules):
        if pieces(rebuilt) == pieces(own) and _same_ids(own, rebuilt, text):
            return name
    raise _unlike()


def _sentencepiece(
    own: Tokenizer, rules: dict[str, Any], tokens: list[str], merges: list[list[str]]
) -> dict[str, Any]:
    """llama.cpp merges the pair whose result has the best score, so scores follow the merges."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    rebuilt, spaces = _rebuilt(rules), normalizers.Replace(" ", "▁")
    for has_prefix in (True, False):
        rebuilt.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * has_prefix + [spaces]
        )
        if _same_ids(own, rebuilt, PROBE):
            scores = [-1.0 - ranks.get(token, len(merges)) for token in tokens]
            return {
                "model": "llama",
                "pre": "default",
                "scores": scores,
                "add_space_prefix": has_prefix,
            }
    raise _unlike()


def _unlike() -> Refusal:
    return Refusal(
        "None of llama.cpp's splitting rules that are known here gives this tokenizer's ids on "
        "probe text, so llama.cpp would feed the model other tokens. Use target=gptq."
    )
