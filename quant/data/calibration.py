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
from quant.model import ModelSpec
from quant.model.tokenizer import tokenizer_digest
from quant.utils.cache import cached, tensor_digest
from quant.utils.console import Fallbacks
from quant.utils.files import digest

# nsamples=auto takes this many tokens per input of the largest layer, within the two bounds.
TOKENS_PER_INPUT = 20
LEAST_TOKENS = 32 * 1024
MOST_TOKENS = 128 * 2048
MAX_TOKENS = 2**27  # the limit on nsamples × seqlen
_DEFAULTS = {"split": "train", "sampling": "pack"}  # the other `dataset` settings default to None


@dataclass(frozen=True)
class Calibration:
    dataset: str
    fingerprint: str  # of the dataset's tokens; for `self`, of how they are drawn
    given: Tensor  # int64 [windows, length], from the dataset
    generated: Tensor  # the same, self-generated; zeros until the run has sampled them
    recipe: str = ""  # a hash of the data, tokenizer and settings, however the data is then read
    commit: str | None = None  # of the dataset's repository, if it is from the Hub

    @classmethod
    def of(cls, dataset: str, given: Tensor, recipe: str | None = None) -> "Calibration":
        """The `given` windows, and no self-generated ones. Bare token ids are their own recipe."""
        fingerprint = tensor_digest(given)
        return cls(dataset, fingerprint, given, given[:0], recipe or fingerprint)

    @classmethod
    def empty(cls) -> "Calibration":
        return cls.of("none", torch.empty(0, 0, dtype=torch.int64))

    def with_room(self, count: int) -> "Calibration":
        """A copy with room for `count` more self-generated windows."""
        held, length = self.generated.shape
        return replace(self, generated=self.generated.new_zeros(held + count, length))

    @cached_property
    def windows(self) -> Tensor:
        return torch.cat([self.given, self.generated])

    @property
    def record(self) -> dict[str, Any]:
        """What results.json says of it."""
        asked = self.generated if self.dataset == "self" else self.given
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
    spec: ModelSpec,
    max_in_features: int,
    fallbacks: Fallbacks,
    as_released: bool = False,
    for_static_scales: bool = False,
) -> Calibration:
    """Calibration windows for a model whose linear layers have at most `max_in_features`.

    `as_released` gives the windows that the first release made of the same data, mistakes
    included, since its journals name a run by their hash.
    """
    dataset = config.dataset
    name = "file" if dataset.name == "auto" and dataset.path else dataset.name
    if name == "none" and for_static_scales:
        raise Refusal("This checkpoint holds calibrated scales for activations. Name a dataset.")
    is_needed = config.method.rounding is not None or config.bpw is not None or for_static_scales
    if name in ("auto", "none") and not is_needed:
        return Calibration.empty()
    if name == "none":
        raise Refusal("dataset=none needs method=rtn at a fixed bit-width. Name a dataset.")
    if name == "file" and readers.holds_token_ids(path := readers.existing_file(str(dataset.path))):
        return _from_token_ids(path, config, spec, fallbacks)

    length = window_length(config.seqlen, spec, "seqlen")
    count = _window_count(config.nsamples, length, max_in_features)
    name = "c4" if name == "auto" else name
    corpus = None if name == "self" else _corpus_if_available(name, dataset, fallbacks)
    recipe = [count, length, config.seed, tokenizer_digest(spec.tokenizer, corpus is not None)]
    if corpus is None:
        _note_unused(dataset, (), "self-generated calibration", fallbacks)
        none, drawn = torch.empty(0, length, dtype=torch.int64), digest("self", recipe)
        return Calibration("self", drawn, none, none, recipe=drawn).with_room(count)

    read, template = corpus, ChatTemplate(spec.tokenizer)
    if as_released and corpus.released:
        read, template = corpus.released(), VerbatimTemplate(spec.tokenizer, date=None)

    def draw() -> Tensor:
        cut = packed_windows if dataset.sampling == "pack" else paper_windows
        drawn = cut(read, template, count, length, config.seed)
        template.report(read.name, "dataset", fallbacks)
        return drawn

    windows = cached("tokens", [read.key, dataset.sampling, recipe], draw, fallbacks)
    if (found := len(windows)) < count:
        lack = f"{corpus.name} has text for {found} windows of {length:,} tokens, not {count}"
        if config.nsamples != "auto" or not found:
            raise Refusal(f"Too little text: {lack}. Add text, or lower nsamples or seqlen.")
        fallbacks.add("dataset", f"{lack}; calibrating on {windows.numel():,} tokens.")
    check_tokens(windows, spec, dataset.path or name)
    calibration = Calibration.of(name, windows, digest(corpus.digest, dataset.sampling, recipe))
    return replace(calibration, commit=corpus.commit)


def _from_token_ids(
    path: Path, config: RunConfig, spec: ModelSpec, fallbacks: Fallbacks
) -> Calibration:
    windows = readers.read_token_ids(path)
    count, length = windows.shape
    _note_unused(config.dataset, (), path, fallbacks)
    if config.nsamples not in ("auto", count) or config.seqlen not in ("auto", length):
        fallbacks.add("dataset", f"{path} is used as given: nsamples and seqlen do not apply.")
    check_tokens(windows, spec, str(path))
    return Calibration.of("file", windows)


def _corpus_if_available(name: str, dataset: DatasetConfig, fallbacks: Fallbacks) -> Corpus | None:
    """None if the default dataset cannot be downloaded. One that the user named is refused."""
    try:
        return _corpus(name, dataset, fallbacks)
    except Unavailable as error:
        if dataset.name != "auto" or dataset.revision:
            remedy = "Or set dataset.path=FILE for your own text, or dataset=self for the model's."
            raise Refusal(f"{error} {remedy}") from error
        fallbacks.add("dataset", f"{error} Using self-generated calibration (dataset=self).")
        return None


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
    """Note each setting that was changed from its default, but is not among the `used` ones."""
    for key, value in dataset.model_dump(exclude={"name", "path", *used}).items():
        if value != _DEFAULTS.get(key):
            fallbacks.add("dataset", f"dataset.{key} does not apply to {name}.")


def _split(path: Path, split: str, fallbacks: Fallbacks) -> Path:
    """That split's folder, if `path` is a saved `DatasetDict`."""
    splits = tables.saved_splits(path)
    if splits and split not in splits:
        raise Refusal(f"{path} has no {split}. Set dataset.split to one of {some(splits, 12)}.")
    if not splits and split != "train":
        fallbacks.add("dataset", f"dataset.split does not apply to {path}, which has no splits.")
    return path / split if splits else path


def _window_count(wanted: int | str, length: int, max_in_features: int) -> int:
    """The setting `nsamples`, resolved and checked."""
    if isinstance(wanted, str):
        tokens = max(LEAST_TOKENS, TOKENS_PER_INPUT * max_in_features)
        return max(1, min(math.ceil(tokens / length), MOST_TOKENS // length))
    if wanted * length > MAX_TOKENS:
        raise Refusal(f"nsamples × seqlen may be at most {MAX_TOKENS:,} tokens. Lower one.")
    return wanted
