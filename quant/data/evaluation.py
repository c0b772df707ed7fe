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
from quant.data.windows import check_tokens, tokenize_corpus, window_length
from quant.errors import Refusal, did_you_mean, some
from quant.model import ModelSpec
from quant.model.tokenizer import leading_tokens, tokenizer_digest
from quant.utils.cache import cache_path, cached, tensor_digest
from quant.utils.console import Fallbacks

AUTO_TOKENS = 32 * 1024  # what eval.windows=auto scores
SCORED_SPLITS = ("test", "validation")  # the splits of a saved dataset that are scored by default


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
        count, seqlen = self.windows.shape
        sizes = {"tokens": count * seqlen, "windows": count, "seqlen": seqlen}
        return sizes | {"fingerprint": tensor_digest(self.windows)} | self.details


def load_test_sets(config: EvalConfig, spec: ModelSpec, fallbacks: Fallbacks) -> dict[str, TestSet]:
    """The test sets by name. A file goes by its stem, or by its path if two stems are the same."""
    sets: dict[str, TestSet] = {}
    for entry in dict.fromkeys(config.datasets):
        try:
            name, test_set = _load(entry, config, spec, fallbacks)
        except Unavailable as error:
            if entry != "auto":
                raise Refusal(f"{error} Or score on eval.datasets=[pydoc], or a file.") from error
            fallbacks.add("eval", f"{error} Scoring on Python's manual (pydoc) instead.")
            name, test_set = _load("pydoc", config, spec, fallbacks)
        check_tokens(test_set.windows, spec, name)
        sets[entry if name in sets else name] = test_set
    return sets


def _load(
    entry: str, config: EvalConfig, spec: ModelSpec, fallbacks: Fallbacks
) -> tuple[str, TestSet]:
    """The name and the windows of one entry of `eval.datasets`."""
    name, _, split = entry.partition(":")
    if name in ("auto", "wikitext"):
        name = "wikitext2"
    if named := CORPORA.get(name):
        corpus = named_corpus(name, split or named.scored_split)
        test_set = _cut(corpus, config, spec, fallbacks, named.scored_rows, named.scored_windows)
        return (f"{name}:{split}" if split else name), test_set
    if entry == "pydoc":
        return entry, _cut(python_manual(), config, spec, fallbacks)
    folder, _, split = entry.rpartition(":") if ":" in entry else (entry, "", "")
    if splits := tables.saved_splits(path := Path(folder).expanduser()):
        split = split or next((each for each in SCORED_SPLITS if each in splits), splits[0])
        if split not in splits:
            raise Refusal(f"{folder} has no split {split}. Choose from {some(splits, 12)}.")
        return f"{path.name}:{split}", _from_file(path / split, config, spec, fallbacks)
    if not Path(entry).expanduser().exists():
        hint = did_you_mean(name, [*CORPORA, "pydoc"])
        raise Refusal(
            f"eval.datasets names {entry}, which is neither a file nor one of "
            f"{', '.join(CORPORA)} and pydoc. {hint}".strip()
        )
    path = readers.existing_file(entry)
    return path.stem, _from_file(path, config, spec, fallbacks)


def _from_file(path: Path, config: EvalConfig, spec: ModelSpec, fallbacks: Fallbacks) -> TestSet:
    if not readers.holds_token_ids(path):
        corpus = readers.file_corpus(path, config.column, config.encoding, fallbacks, "eval")
        return _cut(corpus, config, spec, fallbacks)
    windows = readers.read_token_ids(path)
    if config.seqlen not in ("auto", windows.shape[1]):
        fallbacks.add("eval", f"{path} is used as given: eval.seqlen does not apply.")
    windows = _first(windows, config, str(path), fallbacks)
    return TestSet(windows, {"joined_by": None, "bos": "as given"})


def _cut(
    corpus: Corpus,
    config: EvalConfig,
    spec: ModelSpec,
    fallbacks: Fallbacks,
    rows: int | None = None,
    most_windows: int | None = None,
) -> TestSet:
    """Join the rows, tokenize them as one text, and cut disjoint windows from the start."""
    tokenizer = spec.tokenizer
    length = window_length(config.seqlen, spec, "eval.seqlen")
    wanted = math.ceil(AUTO_TOKENS / length) if config.windows == "auto" else config.windows
    limit = None if wanted == "all" else wanted * length
    key: list[Any] = [corpus.key, rows, tokenizer_digest(tokenizer)]
    if limit is None or cache_path("tokens", key).exists():  # all the tokens serve any limit
        limit = None
    else:
        key.append(limit)

    def tokenize() -> Tensor:
        template = ChatTemplate(tokenizer)
        found = tokenize_corpus(corpus, template, rows, limit)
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
    windows = _first(windows[: None if wanted == "all" else wanted], config, corpus.name, fallbacks)
    bos = "once, at the start" if leading_tokens(tokenizer) else "none"
    return TestSet(windows, {"joined_by": corpus.joiner, "bos": bos, "commit": corpus.commit})


def _first(windows: Tensor, config: EvalConfig, name: str, fallbacks: Fallbacks) -> Tensor:
    """As many windows as `eval.windows` asks for, if it is a count."""
    count = config.windows if isinstance(config.windows, int) else len(windows)
    if len(windows) < count:
        fallbacks.add("eval", f"{name} fills only {len(windows)} of the {count} windows asked for.")
    return windows[:count]
