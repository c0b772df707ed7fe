"""The calibration windows that a run's settings ask for."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant.config import DatasetConfig, RunConfig
from quant.data import readers, tables
from quant.data.corpus import Corpus
from quant.data.named import Unavailable, hub_corpus, named_corpus
from quant.data.released import VerbatimTemplate
from quant.data.templates import ChatTemplate
from quant.data.windows import check_tokens, packed_windows, paper_windows, window_length
from quant.errors import Refusal, some
from quant.model.spec import ModelSpec
from quant.model.tokenizer import tokenizer_digest
from quant.utils.cache import cached, tensor_digest
from quant.utils.console import Fallbacks
from quant.utils.files import digest

# nsamples=auto takes so many tokens for each input of the widest layer, within these bounds.
TOKENS_PER_INPUT = 20
LEAST_TOKENS = 32 * 1024
MOST_TOKENS = 128 * 2048

MAX_TOKENS = 2**27  # that may be asked for
_DEFAULTS = {"split": "train", "sampling": "pack"}  # of the dataset's settings that have one


@dataclass(frozen=True)
class Calibration:
    dataset: str
    fingerprint: str  # of the dataset's tokens; for `self`, of how they are drawn
    given: Tensor  # int64 [windows, length], from the dataset
    own: Tensor  # the same, written by the model; zeros stand for them until the run samples them
    recipe: str = ""  # a hash of the data, tokenizer and settings, however the data is then read
    commit: str | None = None  # of the dataset's repository, if it is from the Hub

    @classmethod
    def of(cls, dataset: str, given: Tensor, recipe: str | None = None) -> "Calibration":
        """The `given` windows, and none of the model's own. Bare token ids are their own recipe."""
        fingerprint = tensor_digest(given)
        return cls(dataset, fingerprint, given, given[:0], recipe or fingerprint)

    @classmethod
    def empty(cls) -> "Calibration":
        return cls.of("none", torch.empty(0, 0, dtype=torch.int64))

    def with_room(self, count: int) -> "Calibration":
        """With `count` more windows for the model to write."""
        held, length = self.own.shape
        return replace(self, own=self.own.new_zeros(held + count, length))

    @cached_property
    def windows(self) -> Tensor:
        return torch.cat([self.given, self.own])

    @property
    def record(self) -> dict[str, Any]:
        """What results.json says of it."""
        asked = self.own if self.dataset == "self" else self.given
        return {
            "dataset": self.dataset,
            "tokens": asked.numel(),
            "windows": asked.shape[0],
            "seqlen": asked.shape[1],
            "fingerprint": self.fingerprint,
            "commit": self.commit,
            "added_tokens": self.windows.numel() - asked.numel(),
        }


def load_calibration(
    config: RunConfig,
    source: ModelSpec,
    widest: int,
    fallbacks: Fallbacks,
    as_released: bool = False,
) -> Calibration:
    """Windows for `source`, whose widest layer has `widest` inputs.

    `as_released` gives the windows that the first release made of the same data, mistakes
    included, since its journals name a run by their hash.
    """
    name = config.dataset.name
    if name == "auto" and config.dataset.path:
        name = "file"
    needs_text = config.method.rounding is not None or config.bpw is not None
    if name in ("auto", "none") and not needs_text:
        return Calibration.empty()
    if name == "none":
        raise Refusal("dataset=none goes only with method=rtn at a fixed width. Name a dataset.")
    try:
        wanted = "c4" if name == "auto" else name
        calibration = _load(wanted, config, source, widest, fallbacks, as_released)
    except Unavailable as error:
        if name != "auto" or config.dataset.revision:
            raise Refusal(
                f"{error} Or calibrate on your own text with dataset.path=FILE, or on the model's "
                "with dataset=self."
            ) from error
        fallbacks.add("dataset", f"{error} Calibrating on the model's own text (dataset=self).")
        calibration = _load("self", config, source, widest, fallbacks, as_released)
    check_tokens(calibration.windows, source, config.dataset.path or calibration.dataset)
    return calibration


def _load(
    name: str,
    config: RunConfig,
    source: ModelSpec,
    widest: int,
    fallbacks: Fallbacks,
    as_released: bool,
) -> Calibration:
    if name == "file":
        path = readers.existing_file(str(config.dataset.path))
        if readers.holds_token_ids(path):
            return _as_given(path, config, fallbacks)

    length = window_length(config.seqlen, source, "seqlen")
    count = _window_count(config.nsamples, length, widest)
    recipe = [count, length, config.seed, tokenizer_digest(source.tokenizer, name != "self")]
    if name == "self":
        _note_unused(config.dataset, (), "the model's own text", fallbacks)
        none = torch.empty(0, length, dtype=torch.int64)
        drawn = digest(name, recipe)
        return Calibration(name, drawn, given=none, own=none, recipe=drawn).with_room(count)

    corpus = _corpus(name, config.dataset, fallbacks)
    commit = corpus.commit
    content, template = corpus.digest, ChatTemplate(source.tokenizer)
    if as_released and corpus.released:
        corpus, template = corpus.released(), VerbatimTemplate(source.tokenizer)

    def draw() -> Tensor:
        cut = packed_windows if config.dataset.sampling == "pack" else paper_windows
        drawn = cut(corpus, source.tokenizer, count, length, config.seed, template)
        template.report(corpus.name, "dataset", fallbacks)
        return drawn

    windows = cached("tokens", [corpus.key, config.dataset.sampling, recipe], draw, fallbacks)
    found = len(windows)
    if found < count:
        lack = f"{corpus.name} has text for {found} windows of {length:,} tokens, not {count}"
        if config.nsamples != "auto" or not found:
            raise Refusal(f"Too little text: {lack}. Add text, or lower nsamples or seqlen.")
        fallbacks.add("dataset", f"{lack}; calibrating on {windows.numel():,} tokens.")
    calibration = Calibration.of(name, windows, digest(content, config.dataset.sampling, recipe))
    return replace(calibration, commit=commit)


def _as_given(path: Path, config: RunConfig, fallbacks: Fallbacks) -> Calibration:
    windows = readers.read_token_ids(path)
    count, length = windows.shape
    _note_unused(config.dataset, (), path, fallbacks)
    if config.nsamples not in ("auto", count) or config.seqlen not in ("auto", length):
        fallbacks.add("dataset", f"{path} is used as given: nsamples and seqlen do not apply.")
    return Calibration.of("file", windows)


def _corpus(name: str, dataset: DatasetConfig, fallbacks: Fallbacks) -> Corpus:
    local = Path(str(dataset.path)).expanduser()
    is_one_split = tables.is_saved_dataset(local) and not tables.saved_splits(local)
    if name == "file" or (name == "hub" and is_one_split):  # which `load_dataset` does not take
        path = _split(readers.existing_file(str(dataset.path)), dataset.split, fallbacks)
        _note_unused(dataset, ("column", "encoding", "split", "sampling"), path, fallbacks)
        return readers.file_corpus(path, dataset.column, dataset.encoding, fallbacks)
    if name == "hub":
        used = ("column", "subset", "split", "revision", "sampling")
        _note_unused(dataset, used, dataset.path, fallbacks)
        return hub_corpus(dataset, fallbacks)
    _note_unused(dataset, ("split", "revision", "sampling"), name, fallbacks)
    return named_corpus(name, dataset.split, dataset.revision)


def _note_unused(
    dataset: DatasetConfig, used: tuple[str, ...], name: object, fallbacks: Fallbacks
) -> None:
    """A note for each setting that is not at its default, other than those that `name` has used."""
    for key, value in dataset.model_dump(exclude={"name", "path", *used}).items():
        if value != _DEFAULTS.get(key):
            fallbacks.add("dataset", f"dataset.{key} does not apply to {name}.")


def _split(path: Path, split: str, fallbacks: Fallbacks) -> Path:
    """That split's folder, if `path` is a saved `DatasetDict`."""
    splits = tables.saved_splits(path)
    if splits and split not in splits:
        raise Refusal(
            f"{path} has no split {split}. Set dataset.split to one of {some(splits, 12)}."
        )
    if not splits and split != "train":
        fallbacks.add("dataset", f"dataset.split does not apply to {path}, which has no splits.")
    return path / split if splits else path


def _window_count(wanted: int | str, length: int, widest: int) -> int:
    """The setting `nsamples`, resolved and checked."""
    if isinstance(wanted, str):
        tokens = max(LEAST_TOKENS, TOKENS_PER_INPUT * widest)
        count = min(math.ceil(tokens / length), MOST_TOKENS // length)
        return max(count, 1)
    if wanted * length > MAX_TOKENS:
        raise Refusal(f"nsamples × seqlen may be at most {MAX_TOKENS:,} tokens. Lower one.")
    return wanted
