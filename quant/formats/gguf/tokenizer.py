"""A GGUF file's tokenizer, as transformers' files. It reads text as llama.cpp does.

transformers' own conversion goes by the architecture, and loses the rules of several tokenizers.
"""

import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers.tokenization_utils_base import generate_merges

from quant.errors import Refusal
from quant.formats.gguf.container import package
from quant.formats.gguf.splitting import RULES, Rule
from quant.formats.side_files import json_bytes
from quant.model.kinds import WrongKind
from quant.model.tokenizer import AS_WRITTEN, MORE_TEMPLATES

Keys = Mapping[str, Any]  # those under `tokenizer.ggml`

_TEMPLATE = "tokenizer.chat_template"
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
}  # transformers' and GGUF's
_SAME_RULE = {  # llama.cpp's further names for a rule
    "gpt-2": ("mpt", "olmo", "jais", "trillion", "granite-docling", "phi-2", "gigachat", "mellum"),
    "smollm": ("starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
    "qwen2": ("deepseek-r1-qwen", "stablelm2", "hunyuan", "megrez", "kormo"),
    "llama-bpe": ("llama3", "llama-v3", "falcon3", "midm-2.0"),
    "smaug-bpe": ("dbrx", "chatglm-bpe"),
    "tekken": ("pixtral",),
    "gpt-4o": ("llama4", "kanana2"),
    "deepseek-v3": ("hunyuan-dense",),
}
UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}  # its others swallow the space after them
_STARTS_WITH_BOS = ("llama-bpe", "tekken")  # unless the file says otherwise
# llama.cpp also stops at tokens with these texts, so files need not list them.
KNOWN_STOPS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<EOT>"),
    *("<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<turn|>"),
    *("<|tool_response>", "<｜end▁of▁sentence｜>"),
}


def tokenizer_files(metadata: Mapping[str, Any], name: object) -> dict[str, bytes]:
    """The tokenizer, its chat templates and the stop tokens. A refusal calls the file `name`."""
    prefix = "tokenizer.ggml."
    keys = {k.removeprefix(prefix): value for k, value in metadata.items() if k.startswith(prefix)}
    if not keys.get("tokens"):
        raise WrongKind(f"{name} has no vocabulary. Name a file that llama.cpp can give text to.")
    tokens, types = _tokens(keys, name)
    if keys.get("model") == "llama":
        keys = {"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0} | keys
    rules, has_bos = _rules(keys, tokens, name)
    kinds = package().TokenType
    is_phi3 = bool(re.search("phi-?3", str(metadata.get("general.name")).lower()))
    rules.add_tokens(
        [
            AddedToken(
                text,
                normalized=False,
                special=kind != kinds.USER_DEFINED,
                rstrip=is_phi3 and text not in UNSTRIPPED_IN_PHI3,
            )
            for text, kind in zip(tokens, types, strict=True)
            if kind in (kinds.CONTROL, kinds.USER_DEFINED, kinds.UNKNOWN)
        ]
    )
    stated = {role: keys.get(f"{own}_token_id", -1) for role, own in _ROLES.items()}
    ids = {role: token for role, token in stated.items() if 0 <= token < len(tokens)}
    before = ["bos"] if keys.get("add_bos_token", has_bos) and "bos" in ids else []
    after = ["eos"] if keys.get("add_eos_token") and "eos" in ids else []
    rules.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[
            {"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]}
            for role in before + after
        ],
    )
    # transformers would match a role's token whole, and llama.cpp does so only for an added one.
    added = rules.get_added_tokens_decoder()
    settings = {f"{role}_token": tokens[token] for role, token in ids.items() if token in added}
    generation = {"bos_token_id": ids.get("bos"), "eos_token_id": _stops(keys, tokens, types)}
    return _templates(metadata) | {
        "tokenizer.json": rules.to_str().encode(),
        "tokenizer_config.json": json_bytes(
            settings | {"tokenizer_class": "PreTrainedTokenizerFast", AS_WRITTEN: True}
        ),
        "generation_config.json": json_bytes(generation),
    }


def _tokens(keys: Keys, name: object) -> tuple[list[str], list[int]]:
    """Their texts and types, without those at the end that only pad the embedding."""
    kinds, tokens = package().TokenType, keys["tokens"]
    types = keys.get("token_type") or [kinds.NORMAL] * len(tokens)
    if min(len(types), len(keys.get("scores", tokens))) < len(tokens):
        raise Refusal(f"{name} has more tokens than types or scores. Download or copy it again.")
    count = len(tokens)
    while count > 1 and re.fullmatch(r"\[PAD\d+\]", tokens[count - 1]):
        count -= 1
    return [text or f"[EMPTY_{n}]" for n, text in enumerate(tokens[:count])], types[:count]


def _rules(keys: Keys, tokens: list[str], name: object) -> tuple[Tokenizer, bool]:
    """The tokenizer without its added tokens, and whether its kind starts a text with BOS."""
    vocabulary = {text: token for token, text in enumerate(tokens)}
    match keys.get("model"):
        case "gpt2":
            rule = _splitting_rule(keys.get("pre"), name)
            merges = _stated_merges(keys, vocabulary)
            rules = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.ignores_merges))
            rules.pre_tokenizer, rules.decoder = rule.pre_tokenizer(), decoders.ByteLevel()
            return rules, rule.name in _STARTS_WITH_BOS
        case "llama":
            scores = dict(zip(tokens, keys.get("scores") or [0.0] * len(tokens), strict=False))
            merges, has_prefix = generate_merges(vocabulary, scores), keys.get("add_space_prefix")
            return _sentencepiece(vocabulary, merges, has_prefix is not False), True
        case "gemma4":
            return _sentencepiece(vocabulary, _stated_merges(keys, vocabulary), False), True
    raise WrongKind(
        f"{name} has a tokenizer of the kind {keys.get('model')}. Only byte-level and "
        "SentencePiece BPE are read here; llama.cpp runs the file by itself."
    )


def _splitting_rule(pre: str | None, name: object) -> Rule:
    for rule in RULES:
        if pre in (rule.name, *_SAME_RULE.get(rule.name, ())):
            return rule
    if pre in (None, "default"):
        raise WrongKind(
            f"{name} does not say how its tokenizer splits text (tokenizer.ggml.pre), so llama.cpp "
            "too warns that it gets wrong tokens. Name a file that was converted more recently."
        )
    raise WrongKind(
        f"The tokenizer in {name} splits text by the rule {pre}, which is not known here. "
        "llama.cpp runs the file by itself."
    )


def _stated_merges(keys: Keys, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """Those that make a token of two tokens. A merge's first part may itself be a space."""
    cuts = ((text, text.find(" ", 1)) for text in keys.get("merges") or ())
    pairs = ((text[:cut], text[cut + 1 :]) for text, cut in cuts if cut > 0)
    return [(a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _sentencepiece(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], has_prefix: bool
) -> Tokenizer:
    """With `has_prefix`, a space is put before the text and after each added token."""
    rules = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    marking = [normalizers.Prepend("▁")] * has_prefix + [normalizers.Replace(" ", "▁")]
    unmarking = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    rules.normalizer = normalizers.Sequence(marking)
    rules.decoder = decoders.Sequence(unmarking + [decoders.Strip(" ", 1, 0)] * has_prefix)
    return rules


def _stops(keys: Keys, tokens: list[str], types: list[int]) -> list[int]:
    control = package().TokenType.CONTROL
    known = {
        text: n for n, text in enumerate(tokens) if text in KNOWN_STOPS and types[n] == control
    }
    if "<|return|>" in known:  # in GPT-OSS's chats it ends the thoughts, which the answer follows
        known.pop("<|end|>", None)
    stated = (keys.get(f"{role}_token_id", -1) for role in ("eos", "eot", "eom"))
    return list(dict.fromkeys([*(token for token in stated if token >= 0), *known.values()]))


def _templates(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    files = {}
    for key, template in metadata.items():
        if isinstance(template, str) and (found := re.fullmatch(rf"{_TEMPLATE}(?:\.(\w+))?", key)):
            file = f"{MORE_TEMPLATES}/{found[1]}" if found[1] else "chat_template"
            files[f"{file}.jinja"] = template.encode()
    return files
