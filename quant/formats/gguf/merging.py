"""The keys that decide a text's tokens, for llama.cpp's byte-level BPE and its SentencePiece.

Each is rebuilt here from those keys alone, and compared with the source on probe texts. What
llama.cpp cannot do for most text is refused. What it does otherwise for every model of a kind, and
only on unusual text, gets a note.
"""

import heapq
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from quant.errors import Refusal
from quant.formats import tokenizer_checks as checks
from quant.formats.gguf.splitting import RULES, Rule, mixed_text, rules_of
from quant.formats.tokenizer_checks import PROBE, Encoder, first_difference, probes
from quant.model import ModelSpec
from quant.utils.console import Fallbacks

Document = dict[str, Any]  # as in tokenizer.json
_REMEDY = "so llama.cpp would feed the model other tokens. Use target=gptq."
# Text that the usual normalizers change: accents, case, ligatures, spaces and control characters.
_UNNORMALIZED = " A\u030a e\u0301 Éﬁ ２²…\u00a0\u200b\x01 “a” ``b''\r\n\t  "


def byte_level_keys(model: ModelSpec, document: Document, fallbacks: Fallbacks) -> dict[str, Any]:
    tokenizer = model.tokenizer
    _check_normalizer(tokenizer.backend_tokenizer, fallbacks)
    candidates = rules_of(tokenizer.backend_tokenizer, document["pre_tokenizer"])
    if not candidates:
        raise Refusal(
            "This tokenizer splits text by none of llama.cpp's splitting rules that are known here "
            f"({', '.join(rule.name for rule in RULES)}), {_REMEDY}"
        )
    ignores_merges = bool(document["model"].get("ignore_merges"))
    rule = min(candidates, key=lambda rule: rule.ignores_merges != ignores_merges)
    rebuilt = _byte_level(document, rule, rule.ignores_merges)
    if rule.ignores_merges != ignores_merges and (word := _unmerged_word(document, rule)):
        raise Refusal(
            f"This tokenizer has ignore_merges={str(ignores_merges).lower()} and llama.cpp's rule "
            f"{rule.name} has not, which matters for {word!r}, {_REMEDY}"
        )
    _check_alike(checks.rules_encoder(rebuilt), checks.plain_encoder(tokenizer), _probes(model))
    if rule.caveat:
        fallbacks.add("target", f"With this tokenizer's splitting rule, llama.cpp {rule.caveat}.")
    merges = [" ".join(pair) for pair in document["model"]["merges"]]
    return {"model": "gpt2", "pre": rule.name, "merges": merges}


def _byte_level(document: Document, rule: Rule, ignores_merges: bool) -> Tokenizer:
    """The vocabulary, the merges and the rule alone."""
    added = {token["content"]: token["id"] for token in document["added_tokens"]}
    merges = [tuple(pair) for pair in document["model"]["merges"]]
    vocabulary = document["model"]["vocab"] | added
    rebuilt = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=ignores_merges))
    rebuilt.pre_tokenizer = rule.pre_tokenizer()
    rebuilt.add_special_tokens(_added_tokens(document))
    return rebuilt


def _added_tokens(document: Document) -> list[AddedToken]:
    """They match their exact text. The space that they swallow is judged in `vocabulary`."""
    return [
        AddedToken(
            token["content"], lstrip=token["lstrip"], rstrip=token["rstrip"], normalized=False
        )
        for token in document["added_tokens"]
    ]


def gemma4_keys(model: ModelSpec, document: Document, fallbacks: Fallbacks) -> dict[str, Any]:
    """Gemma 4's own kind, which merges each line's characters. Empty if that gives other ids."""
    _check_normalizer(model.tokenizer.backend_tokenizer, fallbacks)
    added = {token["content"]: token["id"] for token in document["added_tokens"]}
    merges = [tuple(pair) for pair in document["model"]["merges"]]
    rebuilt = Tokenizer(models.BPE(document["model"]["vocab"] | added, merges, byte_fallback=True))
    rebuilt.normalizer = normalizers.Replace(" ", "▁")
    rebuilt.pre_tokenizer = pre_tokenizers.Split(Regex(r"[^\n]+|\n+"), "isolated")
    rebuilt.add_special_tokens(_added_tokens(document))
    theirs, own = checks.rules_encoder(rebuilt), checks.plain_encoder(model.tokenizer)
    if first_difference(theirs, own, _probes(model)) is not None:
        return {}
    return {"model": "gemma4", "merges": list(map(" ".join, merges)), "add_space_prefix": False}


def _unmerged_word(document: Document, rule: Rule) -> str | None:
    """A token that the merges do not build from its own bytes, if there is one."""
    merging = _byte_level(document, rule, ignores_merges=False).model
    added = {token["content"] for token in document["added_tokens"]}
    words = (word for word in document["model"]["vocab"] if word not in added)
    return next((word for word in words if len(merging.tokenize(word)) > 1), None)


def _check_normalizer(backend: Tokenizer, fallbacks: Fallbacks) -> None:
    """llama.cpp has none. Composing accents is tolerated, since most text is in NFC already."""
    if backend.normalizer is None:
        return
    text = _UNNORMALIZED + mixed_text() + " "
    normalized = backend.normalizer.normalize_str(text)
    spaced = normalized.replace("▁", " ")  # SentencePiece's mark, which it may also put in front
    if spaced in (text, f" {text}"):
        return
    composed = unicodedata.normalize("NFC", text)
    if spaced not in (composed, f" {composed}"):
        raise Refusal(
            f"This tokenizer first changes text by {str(backend.normalizer)[:60]}, which GGUF "
            f"cannot hold, {_REMEDY}"
        )
    note = "This tokenizer composes accents and llama.cpp does not: give it text in Unicode's NFC."
    fallbacks.add("target", note)


def _probes(model: ModelSpec) -> list[str]:
    """In NFC, which not all of a vocabulary's words are. `_check_normalizer` judges other text."""
    return [unicodedata.normalize("NFC", text) for text in probes(model.tokenizer)]


def _check_alike(theirs: Encoder, own: Encoder, texts: list[str]) -> None:
    if (text := first_difference(theirs, own, texts)) is not None:
        raise Refusal(f"GGUF cannot hold how this tokenizer reads {text[:40]!r}, {_REMEDY}")


def sentencepiece_keys(
    model: ModelSpec, document: Document, tokens: list[str], fallbacks: Fallbacks
) -> dict[str, Any]:
    """`tokens` is the text of each of the embedding's rows."""
    tokenizer = model.tokenizer
    _check_normalizer(tokenizer.backend_tokenizer, fallbacks)
    added = {token["content"]: token["id"] for token in document["added_tokens"]}
    stripping = {token["content"] for token in document["added_tokens"] if token["rstrip"]}
    plain = [_around(added).sub("", text) for text in _probes(model)[:2]]
    own = checks.plain_encoder(tokenizer)
    for scores, source in _scorings(model.folder, document, tokens, own):
        for has_prefix in (True, False):
            theirs = _SentencePiece(tokens, scores, added, stripping, has_prefix)
            if first_difference(theirs, source, plain) is None:
                _note_spaces(theirs, own, plain, list(added), fallbacks)
                keys = {"model": "llama", "pre": "default", "scores": scores}
                return keys | {"add_space_prefix": has_prefix}
    raise Refusal(f"No SentencePiece scores give this tokenizer's ids on probe text, {_REMEDY}")


def _scorings(
    folder: Path, document: Document, tokens: list[str], own: Encoder
) -> Iterator[tuple[list[float], Encoder]]:
    """Scores for the tokens, each with the tokenizer that they should reproduce.

    A lone `tokenizer.model` has the true ones, which transformers drops as it converts the file.
    Otherwise they follow the order of the merges.
    """
    file = folder / "tokenizer.model"
    if file.is_file() and not (folder / "tokenizer.json").exists():
        processor = SentencePieceProcessor(model_proto=file.read_bytes())
        stored = {processor.id_to_piece(n): processor.get_score(n) for n in range(len(processor))}
        least = min(stored.values()) - 1
        yield [stored.get(token, least) for token in tokens], processor.encode
    merges = document["model"]["merges"]
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    yield [-1.0 - ranks.get(token, len(merges)) for token in tokens], own


def _note_spaces(
    theirs: Encoder, own: Encoder, plain: list[str], added: list[str], fallbacks: Fallbacks
) -> None:
    """Say where transformers, with which the model was calibrated, departs from SentencePiece."""
    if first_difference(theirs, own, plain) is not None:
        note = "llama.cpp follows tokenizer.model, from which transformers departs on some text."
        fallbacks.add("target", note)
    edges = [f" {PROBE[:3]}", *(f"a{token}{after}" for token in added for after in ("a", " a"))]
    if (text := first_difference(theirs, own, edges)) is not None:
        fallbacks.add(
            "target",
            "llama.cpp treats a space at the start of a text, or after an added token, otherwise "
            f"than transformers does with this tokenizer, as in {text!r}.",
        )


def _around(added: Collection[str]) -> re.Pattern[str]:
    """Finds added tokens, the longest first."""
    longest_first = sorted(added, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class _SentencePiece:
    """Merges the neighbours that make the best-scored token, the leftmost first, as llama.cpp does.

    A character that is no token becomes its bytes. The `stripping` added tokens swallow the space
    after them.
    """

    def __init__(
        self,
        tokens: list[str],
        scores: list[float],
        added: dict[str, int],
        stripping: set[str],
        has_prefix: bool,
    ) -> None:
        self._ids = {token: number for number, token in enumerate(tokens)}
        self._scores = scores
        self._added = added
        self._prefix = " " * has_prefix
        self._stripping = stripping
        self._around_added = _around(added)

    def __call__(self, text: str) -> list[int]:
        ids = []
        parts = self._around_added.split(text)
        for before, whole in zip(["", *parts], parts, strict=False):
            if not (part := whole.lstrip() if before in self._stripping else whole):
                continue
            if part in self._added:
                ids.append(self._added[part])
                continue
            for piece in self._merged((self._prefix + part).replace(" ", "▁")):
                names = [piece] if piece in self._ids else map("<0x{:02X}>".format, piece.encode())
                ids += [self._ids.get(name, -1) for name in names]
        return ids

    def _merged(self, text: str) -> list[str]:
        ends = {start: start + 1 for start in range(len(text))}  # of each piece, by its start
        starts = {end: start for start, end in ends.items()}
        queue: list[tuple[float, int, int, int]] = []

        def offer(middle: int) -> None:
            if middle in starts and middle in ends:
                start, end = starts[middle], ends[middle]
                if (token := self._ids.get(text[start:end])) is not None:
                    heapq.heappush(queue, (-self._scores[token], start, middle, end))

        for middle in range(1, len(text)):
            offer(middle)
        while queue:
            _, start, middle, end = heapq.heappop(queue)
            if ends.get(start) == middle and ends.get(middle) == end:
                del ends[middle], starts[middle]
                ends[start], starts[end] = end, start
                offer(start)
                offer(end)
        return [text[start:end] for start, end in ends.items()]
