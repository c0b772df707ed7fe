"""The windows that a model is scored on, cut by the GPTQ paper's protocol."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from quant.config import EvalConfig
from quant.data import readers, tables
from quant.data.corpus import Corpus
from quant.data.named import CORPORA, Unavailable, named_corpus, python_manual
from quant.data.templates import ChatTemplate
from quant.data.windows import check_tokens, first_tokens, window_length
from quant.errors import Refusal, did_you_mean, some
from quant.model.spec import ModelSpec
from quant.model.tokenizer import leading_tokens, tokenizer_digest
from quant.utils.cache import cache_path, cached, tensor_digest
from quant.utils.console import Fallbacks

AUTO_TOKENS = 32 * 1024  # what eval.windows=auto scores
SCORED_SPLITS = ("test", "validation")  # of a saved dataset, unless one is named


@dataclass(frozen=True)
class TestSet:
    windows: Tensor  # int64 [windows, length]
    details: dict[str, Any]  # how the text was joined and tokenized

    @property
    def seqlen(self) -> int:
        return self.windows.shape[1]

    @property
    def protocol(self) -> dict[str, Any]:
        """What two perplexities must share to be comparable."""
        sizes = {
            "tokens": self.windows.numel(),
            "windows": len(self.windows),
            "seqlen": self.seqlen,
        }
        return sizes | {"fingerprint": tensor_digest(self.windows)} | self.details


def load_test_sets(
    config: EvalConfig, source: ModelSpec, fallbacks: Fallbacks
) -> dict[str, TestSet]:
    """By name; a file goes by its stem, or by its path where two stems are alike."""
    sets: dict[str, TestSet] = {}
    for entry in dict.fromkeys(config.datasets):
        try:
            name, test_set = _load(entry, config, source, fallbacks)
        except Unavailable as error:
            if entry != "auto":
                raise Refusal(
                    f"{error} Or score on eval.datasets=[pydoc], or on a file."
                ) from error
            fallbacks.add("eval", f"{error} Scoring on Python's manual (pydoc) instead.")
            name, test_set = _load("pydoc", config, source, fallbacks)
        check_tokens(test_set.windows, source, name)
        if name in sets:
            name = entry
        sets[name] = test_set
    return sets


def _load(
    entry: str, config: EvalConfig, source: ModelSpec, fallbacks: Fallbacks
) -> tuple[str, TestSet]:
    """The name and the windows of one entry of `eval.datasets`."""
    name, _, split = entry.partition(":")
    if name in ("auto", "wikitext"):
        name = "wikitext2"
    if spec := CORPORA.get(name):
        corpus = named_corpus(name, split or spec.scored_split)
        test_set = _cut(corpus, config, source, fallbacks, spec.scored_rows, spec.scored_windows)
        return (f"{name}:{split}" if split else name), test_set
    if entry == "pydoc":
        return entry, _cut(python_manual(), config, source, fallbacks)
    folder, _, split = entry.rpartition(":") if ":" in entry else (entry, "", "")
    if splits := tables.saved_splits(path := Path(folder).expanduser()):
        split = split or next((each for each in SCORED_SPLITS if each in splits), splits[0])
        if split not in splits:
            raise Refusal(f"{folder} has no split {split}. Choose from {some(splits, 12)}.")
        return f"{path.name}:{split}", _from_file(path / split, config, source, fallbacks)
    if not Path(entry).expanduser().exists():
        hint = did_you_mean(name, [*CORPORA, "pydoc"])
        raise Refusal(
            f"eval.datasets names {entry}, which is neither a file nor one of "
            f"{', '.join(CORPORA)} and pydoc. {hint}".strip()
        )
    path = readers.existing_file(entry)
    return path.stem, _from_file(path, config, source, fallbacks)


def _from_file(path: Path, config: EvalConfig, source: ModelSpec, fallbacks: Fallbacks) -> TestSet:
    if not readers.holds_token_ids(path):
        corpus = readers.file_corpus(path, config.column, config.encoding, fallbacks, "eval")
        return _cut(corpus, config, source, fallbacks)
    windows = readers.read_token_ids(path)
    if config.seqlen not in ("auto", windows.shape[1]):
        fallbacks.add("eval", f"{path} is used as given: eval.seqlen does not apply.")
    if isinstance(config.windows, int):
        windows = _first(windows, config.windows, str(path), fallbacks)
    return TestSet(windows, {"joined_by": None, "bos": "as given"})


def _cut(
    corpus: Corpus,
    config: EvalConfig,
    source: ModelSpec,
    fallbacks: Fallbacks,
    rows: int | None = None,
    most_windows: int | None = None,
) -> TestSet:
    """Join the rows, tokenize them as one text, and cut disjoint windows from the start."""
    tokenizer = source.tokenizer
    length = window_length(config.seqlen, source, "eval.seqlen")
    wanted = math.ceil(AUTO_TOKENS / length) if config.windows == "auto" else config.windows
    limit = None if wanted == "all" else wanted * length
    key: list[Any] = [corpus.key, rows, tokenizer_digest(tokenizer)]
    if limit is None or cache_path("tokens", key).exists():  # all the tokens serve any limit
        limit = None
    else:
        key.append(limit)

    def tokenize() -> Tensor:
        template = ChatTemplate(tokenizer)
        found = first_tokens(corpus, template, rows, limit)
        template.report(corpus.name, "eval", fallbacks)
        return found

    tokens = cached("tokens", key, tokenize, fallbacks)
    if len(tokens) < length:
        raise Refusal(
            f"Too little text: {corpus.name} has {len(tokens):,} tokens, less than one window of "
            f"{length:,}. Add text, or lower eval.seqlen."
        )
    count = len(tokens) // length
    windows = tokens[: count * length].view(count, length)[:most_windows]
    if config.windows == "auto":
        windows = windows[: math.ceil(AUTO_TOKENS / length)]
    elif isinstance(config.windows, int):
        windows = _first(windows, config.windows, corpus.name, fallbacks)
    bos = "once, at the start" if leading_tokens(tokenizer) else "none"
    return TestSet(windows, {"joined_by": corpus.joiner, "bos": bos, "commit": corpus.commit})


def _first(windows: Tensor, count: int, name: str, fallbacks: Fallbacks) -> Tensor:
    if len(windows) < count:
        fallbacks.add("eval", f"{name} fills only {len(windows)} of the {count} windows asked for.")
    return windows[:count]
