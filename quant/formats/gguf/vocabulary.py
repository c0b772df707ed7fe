"""A tokenizer as llama.cpp's metadata.

llama.cpp splits text by one of a few named rules. Each rule is rebuilt here with the `tokenizers`
library, and one is chosen only if it gives the source's own pieces and ids on awkward text.
"""

import json
import re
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
_UNLIKE = (
    "None of llama.cpp's splitting rules that are known here gives this tokenizer's ids on probe "
    "text, so llama.cpp would feed the model other tokens. Use target=gptq."
)


def vocabulary(model: Outline, fallbacks: Fallbacks) -> dict[str, Any]:
    """The keys under `tokenizer.ggml`."""
    tokenizer = model.tokenizer
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"model": {}}  # as in tokenizer.json
    if rules["model"].get("type") != "BPE":
        raise Refusal(
            "Only byte-level and SentencePiece BPE tokenizers go to GGUF. Use target=gptq."
        )
    tokens, types = _tokens(model, rules)
    if rules["model"].get("byte_fallback"):
        keys = _sentencepiece(backend, rules, tokens)
    else:
        keys = _byte_level(backend, rules)
    keys |= {"tokens": tokens, "token_type": types}
    special = {
        "bos": tokenizer.bos_token_id,
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
        **_stops(model, tokens, fallbacks),
    }
    for role, token in special.items():
        if token is not None and token < len(tokens):
            keys[f"{role}_token_id"] = token
    keys["add_bos_token"] = bool(leading_tokens(tokenizer))
    keys["add_eos_token"] = encode(tokenizer, "a")[-1:] == [tokenizer.eos_token_id]
    return keys


def _tokens(model: Outline, rules: dict[str, Any]) -> tuple[list[str], list[int]]:
    """The text and the type of a token for each of the embedding's rows."""
    is_sentencepiece = rules["model"].get("byte_fallback")
    texts, types = {}, {}
    for text, token in rules["model"]["vocab"].items():
        is_byte = is_sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        texts[token] = text
        types[token] = BYTE if is_byte else NORMAL
    for added in rules["added_tokens"]:
        texts[added["id"]] = added["content"]
        types[added["id"]] = CONTROL if added["special"] else USER_DEFINED
    if is_sentencepiece and model.tokenizer.unk_token_id is not None:
        types[model.tokenizer.unk_token_id] = UNKNOWN
    rows = range(model.vocabulary)
    return [texts.get(n, f"[PAD{n}]") for n in rows], [types.get(n, UNUSED) for n in rows]


def _stops(model: Outline, tokens: list[str], fallbacks: Fallbacks) -> dict[str, int]:
    """The stop tokens in GGUF's three places. Those that llama.cpp knows by their text go last."""
    stops = [stop for stop in stop_tokens(model.skeleton, model.tokenizer) if stop < len(tokens)]
    stops[1:] = sorted(stops[1:], key=lambda stop: tokens[stop] in _KNOWN_STOPS)
    left_over = (tokens[stop] for stop in stops[len(_STOP_KEYS) :])
    if lost := [text for text in left_over if text not in _KNOWN_STOPS]:
        note = f"GGUF holds three stop tokens, so llama.cpp will not stop at {some(lost)}."
        fallbacks.add("target", note)
    return dict(zip(_STOP_KEYS, stops, strict=False))


def _byte_level(own: Tokenizer, rules: dict[str, Any]) -> dict[str, Any]:
    """The keys of a byte-level tokenizer, with the first of `_RULES` that splits text alike."""
    added = (token["content"] for token in rules["added_tokens"][:300])
    text = PROBE + "".join(f"a {token} b{token}c" for token in added)
    rebuilt = _rebuilt(rules)
    for name, (patterns, skips_merges) in _RULES.items():
        if skips_merges != bool(rules["model"].get("ignore_merges")):
            continue
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        rebuilt.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        if _pieces(rebuilt) == _pieces(own) and _same_ids(own, rebuilt, text):
            merges = [" ".join(pair) for pair in _merges(rules)]
            return {"model": "gpt2", "pre": name, "merges": merges}
    raise Refusal(_UNLIKE)


def _sentencepiece(own: Tokenizer, rules: dict[str, Any], tokens: list[str]) -> dict[str, Any]:
    """llama.cpp merges the pair whose result has the best score, so scores follow the merges."""
    merges = _merges(rules)
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    scores = [-1.0 - ranks.get(token, len(merges)) for token in tokens]
    rebuilt = _rebuilt(rules)
    for has_prefix in (True, False):
        prefix = [normalizers.Prepend("▁")] if has_prefix else []
        rebuilt.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        if _same_ids(own, rebuilt, PROBE):
            keys = {"model": "llama", "pre": "default", "scores": scores}
            return keys | {"add_space_prefix": has_prefix}
    raise Refusal(_UNLIKE)


def _merges(rules: dict[str, Any]) -> list[list[str]]:
    """The pairs in order. Older files join each with a space."""
    return [pair.split(" ") if isinstance(pair, str) else pair for pair in rules["model"]["merges"]]


def _rebuilt(rules: dict[str, Any]) -> Tokenizer:
    """The vocabulary and merges alone. Added tokens match their exact text only."""
    exact = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    bare = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "truncation", "padding"))
    added = [token | exact for token in rules["added_tokens"]]
    return Tokenizer.from_str(json.dumps(rules | bare | {"added_tokens": added}))


def _pieces(tokenizer: Tokenizer) -> list[str]:
    """What the probe text is split into before any merge."""
    splitter = tokenizer.pre_tokenizer
    return [piece for piece, _ in splitter.pre_tokenize_str(PROBE)] if splitter else []


def _same_ids(own: Tokenizer, other: Tokenizer, text: str) -> bool:
    own_ids = own.encode(text, add_special_tokens=False).ids
    return own_ids == other.encode(text, add_special_tokens=False).ids
