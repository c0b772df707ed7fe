"""The calibration windows that a run's settings ask for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from quant.config import RunConfig
from quant.console import Fallbacks
from quant.data import readers
from quant.data.named import Unavailable, hub_corpus, named_corpus
from quant.data.windows import check_tokens, packed_windows, paper_windows, window_length
from quant.errors import Refusal
from quant.files import digest
from quant.source.outline import Outline
from quant.source.tokenizer import tokenizer_digest
from quant.tensor_files import cached, tensor_digest

LEAST_TOKENS, MOST_TOKENS = 32 * 1024, 128 * 2048  # the bounds of nsamples=auto
TOKENS_PER_INPUT = 20
MAX_TOKENS = 2**27


@dataclass(frozen=True)
class Calibration:
    dataset: str
    fingerprint: str  # of the dataset's tokens; for `self`, of how they are drawn
    given: Tensor  # int64 [windows, length], from the dataset
    own: Tensor  # the same, written by the model; zeros stand for them until the run samples them

    @classmethod
    def of(cls, dataset: str, given: Tensor) -> "Calibration":
        return cls(dataset, tensor_digest(given), given, given[:0])

    @classmethod
    def empty(cls) -> "Calibration":
        return cls.of("none", torch.empty(0, 0, dtype=torch.int64))

    def with_room(self, count: int) -> "Calibration":
        """With `count` more windows for the model to write."""
        return replace(self, own=self.own.new_zeros(len(self.own) + count, self.own.shape[1]))

    @cached_property
    def windows(self) -> Tensor:
        return torch.cat([self.given, self.own])

    @property
    def record(self) -> dict[str, Any]:
        asked = self.own if self.dataset == "self" else self.given
        return {
            "dataset": self.dataset,
            "tokens": asked.numel(),
            "windows": asked.shape[0],
            "seqlen": asked.shape[1],
            "fingerprint": self.fingerprint,
            "added_tokens": self.windows.numel() - asked.numel(),
        }


def load_calibration(
    config: RunConfig, source: Outline, widest: int, fallbacks: Fallbacks
) -> Calibration:
    """Windows for `source`, whose widest layer has `widest` inputs."""
    name = config.dataset.name
    if name == "auto" and config.dataset.path:
        name = "file"
    if name in ("auto", "none") and config.method.rounding is None and config.bpw is None:
        return Calibration.empty()
    if name == "none":
        raise Refusal("dataset=none goes only with method=rtn at a fixed width. Name a dataset.")
    try:
        wanted = "c4" if name == "auto" else name
        calibration = _load(wanted, config, source, widest, fallbacks)
    except Unavailable as error:
        if name != "auto":
            raise Refusal(
                f"{error} Or calibrate on your own text with dataset.path=FILE, or on the model's "
                "with dataset=self."
            ) from error
        fallbacks.add("dataset", f"{error} Calibrating on the model's own text (dataset=self).")
        calibration = _load("self", config, source, widest, fallbacks)
    check_tokens(calibration.windows, source, config.dataset.path or calibration.dataset)
    return calibration


def _load(
    name: str,
    config: RunConfig,
    source: Outline,
    widest: int,
    fallbacks: Fallbacks,
) -> Calibration:
    dataset = config.dataset
    path = readers.existing_file(str(dataset.path)) if name == "file" else None
    if path and readers.holds_token_ids(path):
        windows = readers.read_token_ids(path)
        asked = zip((config.nsamples, config.seqlen), windows.shape, strict=True)
        if any(setting not in ("auto", actual) for setting, actual in asked):
            fallbacks.add("dataset", f"{path} is used as given: nsamples and seqlen do not apply.")
        return Calibration.of(name, windows)

    length = window_length(config.seqlen, source, "seqlen")
    count = _window_count(config.nsamples, length, widest)
    recipe = count, length, config.seed, tokenizer_digest(source.tokenizer)
    if name == "self":
        none = torch.empty(0, length, dtype=torch.int64)
        return Calibration(name, digest(name, recipe), none, none).with_room(count)

    if path:
        corpus = readers.file_corpus(path, dataset.column, dataset.encoding, fallbacks)
    else:
        corpus = hub_corpus(dataset) if name == "hub" else named_corpus(name, dataset.split)
    draw = packed_windows if dataset.sampling == "pack" else paper_windows
    windows = cached(
        "tokens",
        [corpus.digest, dataset.sampling, recipe],
        lambda: draw(corpus, source.tokenizer, count, length, config.seed),
        fallbacks,
    )
    if len(windows) < count:
        found = (
            f"{corpus.name} has text for {len(windows)} windows of {length:,} tokens, not {count}"
        )
        if config.nsamples != "auto" or not len(windows):
            raise Refusal(f"Too little text: {found}. Add text, or lower nsamples or seqlen.")
        fallbacks.add("dataset", f"{found}; calibrating on {windows.numel():,} tokens.")
    return Calibration.of(name, windows)


def _window_count(wanted: int | str, length: int, widest: int) -> int:
    if isinstance(wanted, str):
        tokens = max(LEAST_TOKENS, TOKENS_PER_INPUT * widest)
        return max(1, min(-(-tokens // length), MOST_TOKENS // length))
    if wanted * length > MAX_TOKENS:
        raise Refusal(f"nsamples × seqlen may be at most {MAX_TOKENS:,} tokens. Lower one.")
    return wanted
