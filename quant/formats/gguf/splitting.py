"""The rules by which llama.cpp splits text before it merges bytes, and which one a tokenizer has.

A GGUF file holds only a rule's name. A rule is recognized by its regular expressions. Other
spellings of them are accepted if they split a long, dense mix of all kinds of characters alike.
"""

import random
from dataclasses import dataclass
from functools import cache
from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CJK = "[一-龥\u3040-ゟ゠-ヿ]+"
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)
_CASE_CAVEAT = "knows the case of ASCII letters only, and may split at a combining mark"


def _by_letters(digits: str, letters: str = r"\p{L}+", not_symbols: str = r"\s\p{L}\p{N}") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}{letters}|{digits}| ?[^{not_symbols}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Rule:
    name: str  # the value of `tokenizer.ggml.pre`
    expressions: tuple[str, ...]  # each splits the pieces of the one before
    ignores_merges: bool = False  # whether a piece that is a token skips the merges
    caveat: str | None = None  # where llama.cpp only approximates the expressions

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in self.expressions]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


RULES = (
    Rule("gpt-2", (_WORDS,)),
    Rule("smollm", (_DIGIT, _WORDS)),
    Rule("qwen2", (_by_letters(_DIGIT),)),
    Rule("qwen35", (_by_letters(_DIGIT, r"[\p{L}\p{M}]+", r"\s\p{L}\p{M}\p{N}"),)),
    Rule("llama-bpe", (_by_letters(_DIGITS),), ignores_merges=True),
    Rule("smaug-bpe", (_by_letters(_DIGITS),)),
    Rule("tekken", (_by_case(_DIGIT),), ignores_merges=True, caveat=_CASE_CAVEAT),
    Rule("gpt-4o", (_by_case(_DIGITS, f"{_CONTRACTIONS}?"),), caveat=_CASE_CAVEAT),
    Rule("deepseek-v3", (_DIGITS, _CJK, _DEEPSEEK_WORDS)),
)


def rules_of(tokenizer: Tokenizer, settings: dict[str, Any] | None) -> list[Rule]:
    """Those that split as the tokenizer does. `settings` is its `pre_tokenizer`, as JSON."""
    if settings is None:
        return []
    expressions = _expressions(settings)
    if same := [rule for rule in RULES if rule.expressions == expressions]:
        return same
    pieces = _pieces(tokenizer.pre_tokenizer)
    return [rule for rule in RULES if _pieces(rule.pre_tokenizer()) == pieces]


def _expressions(settings: dict[str, Any]) -> tuple[str | None, ...]:
    """What each step splits by; None for a step that does something else."""
    match settings:
        case {"type": "Sequence", "pretokenizers": steps}:
            return tuple(expression for step in steps for expression in _expressions(step))
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": expression}}:
            return (expression,)
        case {"type": "Digits", "individual_digits": True}:
            return (_DIGIT,)
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return (_WORDS,) if splits else ()
    return (None,)


def _pieces(splitter: pre_tokenizers.PreTokenizer) -> list[str]:
    return [piece for piece, _ in splitter.pre_tokenize_str(mixed_text())]


@cache
def mixed_text() -> str:
    """Every kind of character beside every other, alone and in runs."""
    kinds = [*"azAZéÉǅʰяЯ猫がカ한कกا", *"\u0301\u093e", *"07٣²Ⅳ", *"   \t\r\n\u00a0\u3000\u200b"]
    kinds += [*"""!"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~’。€🙂"""]
    contractions = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d"]
    kinds += [*contractions, *map(str.upper, contractions)]
    rng = random.Random(0)
    runs = [kind * length for kind in "aA猫7 \n." for length in (2, 3, 4, 5, 9, 17, 70, 600)]
    pairs = [first + second for first in kinds for second in kinds]
    return "".join(["a", *pairs, *rng.sample(runs, len(runs)), *rng.choices(kinds, k=4000)])
