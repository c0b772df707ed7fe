"""Score a checkpoint against its float model, one block and one chunk of logits at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant.blockwise import LOGITS_AT_ONCE, BatchStore, ModelEnds
from quant.config import CommonConfig, EvaluateConfig
from quant.data.evaluation import TestSet, load_test_sets
from quant.data.windows import check_tokens
from quant.evaluation.generation import encode_prompt, samples
from quant.evaluation.pairing import check_same_tokens, is_lone
from quant.evaluation.tasks import prepare_tasks, task_scores
from quant.formats import open_model
from quant.formats.gguf.store import GgufStore, note_decoded
from quant.formats.rounding_summary import rounding_in_file
from quant.memory import (
    Budget,
    estimates,
    hold_next_block,
    release,
    retry_on_oom,
    return_freed_memory,
)
from quant.model import LazyModel
from quant.model.adapters import with_adapter
from quant.results import CheckpointEvaluation, Score
from quant.utils.cache import cached, tensor_digest
from quant.utils.checksums import note_changed_weights
from quant.utils.console import Fallbacks, progress
from quant.utils.devices import Runtime
from quant.utils.files import cache_folder
from quant.utils.transfers import upload
from quant_eval.perplexity import Scorer
from quant_kernels.precision import float32_products, int16_products

MAX_CACHED_BYTES = 2**27  # of a float baseline: the last block's outputs, from which logits follow
_CHUNK_TOKENS = {"cpu": 256, "cuda": 1024}  # enough that the LM head is not bound by bandwidth


@float32_products()
def evaluate_checkpoint(config: EvaluateConfig) -> CheckpointEvaluation:
    """The `evaluate` command."""
    fallbacks, runtime = Fallbacks(), (config.device, config.dtype, config.backend)
    model = open_model(config.pinned(config.checkpoint), *runtime)
    model = model.simulating(config.abits, config.kv_bits)
    note_changed_weights(model.folder, fallbacks)
    reference = open_model(config.reference, *runtime) if config.reference else None
    for each in filter(None, (model, reference)):
        note_decoded(each, fallbacks)
    if reference:
        check_same_tokens(model, reference, fallbacks)
    # So that every file which is compared with one reference is scored on the same tokens.
    gives_tokens = reference if reference and is_lone(model, reference) else model
    test_sets = load_test_sets(config.eval, gives_tokens, fallbacks)
    for name, test_set in test_sets.items():
        for each in filter(None, (model, reference)):
            check_tokens(test_set.windows, each, name)
        budget = Budget.measure(config, model.runtime, fresh=True)
        budget.reserve(estimates.scoring_bytes(model, test_set.windows), "Scoring")
    for prompt in config.eval.prompts:
        encode_prompt(model, prompt, config.eval.chat)
    prepare_tasks(config.eval)
    model = with_adapter(model, config.adapter, fallbacks)
    with return_freed_memory(bool(config.max_memory)), int16_products(model.runtime.int16_products):
        measured = {
            "eval": score_all(model, reference, test_sets, config, cache_folder(), fallbacks),
            "samples": samples(model, reference, config.eval, config, fallbacks),
            "tasks": task_scores(model, reference, config.eval, config, fallbacks),
            "fallbacks": fallbacks.records,
        }
    subject: dict[str, Any] = {"checkpoint": config.checkpoint, **_stored_size(model)}
    if config.adapter:
        subject["adapter"] = config.adapter
    if rounding := rounding_in_file(model, config.abits, config.kv_bits):
        subject["activations"] = rounding
    return CheckpointEvaluation.model_validate(measured | model.backend_record | subject)


def _stored_size(model: LazyModel) -> dict[str, float]:
    """The bytes of the weights' files, and the bits per weight of all the tensors in them."""
    store = model.weights.store
    size = sum(file.stat().st_size for file in store.files)
    if isinstance(store, GgufStore):  # some of whose tensors are read as floats
        return {"file_bytes": size, "file_bits_per_weight": store.header.bits_per_weight}
    counts = {name: tensor.numel() for name, tensor in model.names.parameters.items()}
    if model.shares_embedding:
        del counts[f"{model.head_name}.weight"]
    return {"file_bytes": size, "file_bits_per_weight": 8 * size / sum(counts.values())}


@torch.no_grad()
def score_all(
    model: LazyModel,
    reference: LazyModel | None,
    test_sets: dict[str, TestSet],
    config: CommonConfig,
    scratch: Path,
    fallbacks: Fallbacks,
) -> dict[str, Score]:
    """Each test set's score, with its protocol. Activations that do not fit go under `scratch`."""

    def score(name: str, runtime: Runtime) -> Score:
        release()
        windows, tested = test_sets[name].windows, model.on(runtime)
        original = reference and reference.on(replace(runtime, dtype=reference.runtime.dtype))
        budget, size = Budget.measure(config, runtime), estimates.hidden_bytes(tested, windows)
        budget.reserve(estimates.scoring_bytes(tested, windows), "Scoring")
        own, theirs = (BatchStore(budget.place(size), runtime.device, scratch) for _ in range(2))
        reads_ahead = hold_next_block(original or tested, replace(budget))
        with tested.reading_ahead(reads_ahead):
            _run_blocks(tested, windows, own, name)
        if original:
            with original.reading_ahead(reads_ahead):
                _run_reference(original, windows, theirs, f"{name}, reference", fallbacks)
        release()
        length = _chunk_length(tested, windows, budget)
        rows = min(tested.vocab_size, (original or tested).vocab_size)
        wanted = _logits(original, theirs, length, rows) if original else repeat(repeat(None))
        found = _logits(tested, own, length, rows)
        figures = _compare(windows, found, wanted, runtime.device, name)
        return Score(**figures, **test_sets[name].protocol)

    return {
        name: retry_on_oom(partial(score, name), model.runtime, each.seqlen, "Scoring", fallbacks)
        for name, each in test_sets.items()
    }


def _chunk_length(model: LazyModel, windows: Tensor, budget: Budget) -> int:
    """Tokens whose logits are computed at once: what `estimates.scoring_bytes` counts, or more if
    memory allows. A GPU scores such a chunk whole, and a CPU in pieces."""
    kind, least = model.runtime.device.type, max(16, LOGITS_AT_ONCE // model.vocab_size)
    each = model.vocab_size * (6 * 4 if kind == "cuda" else 4 * model.runtime.dtype.itemsize)
    wanted = min(_CHUNK_TOKENS[kind], windows.shape[1])
    return least * (1 + budget.hold(least * each, max(0, -(-wanted // least) - 1)))


def _run_blocks(model: LazyModel, windows: Tensor, store: BatchStore, label: str) -> None:
    """Leave the last block's outputs in `store`."""
    activations = ModelEnds(model, "front").embed(windows, store)
    for index in progress(range(len(model.block_names)), label):
        activations.advance(model.block(index), index)


def _run_reference(
    model: LazyModel, windows: Tensor, store: BatchStore, label: str, fallbacks: Fallbacks
) -> None:
    """`_run_blocks`, through the cache where the outputs are small."""
    is_large = estimates.hidden_bytes(model, windows) > MAX_CACHED_BYTES
    if store.place is None or model.packed or is_large:
        return _run_blocks(model, windows, store, label)

    def compute() -> Tensor:
        _run_blocks(model, windows, store, label)
        return torch.cat([batch.cpu() for batch in store])

    runtime, tokens = model.runtime, tensor_digest(windows)
    key = [model.fingerprint, tokens, runtime.dtype, store.device.type, runtime.batch_tokens]
    outputs = cached("baselines", key, compute, fallbacks)
    if not len(store):
        for batch in outputs.split(runtime.batch_size(windows.shape[1])):
            store.append(batch)


def _logits(
    model: LazyModel, store: BatchStore, length: int, rows: int
) -> Iterator[Iterable[Tensor]]:
    """Each window's logits of the vocabulary's first `rows`, in chunks of `length` tokens, from the
    last block's outputs."""
    ends, at_once = ModelEnds(model, "back"), max(16, LOGITS_AT_ONCE // rows)
    for hidden in chain.from_iterable(store):
        chunks = ends.logit_chunks(hidden[:-1], length)
        if hidden.is_cpu:  # larger temporaries would each take fresh pages from the system
            chunks = (piece for chunk in chunks for piece in chunk.split(at_once))
        yield (chunk[:, :rows].contiguous() for chunk in chunks)


def _compare(
    windows: Tensor, own: Iterable[Any], wanted: Iterable[Any], device: torch.device, label: str
) -> dict[str, Any]:
    scorer = Scorer()
    next_tokens = progress(upload(windows[:, 1:], device), f"{label}, logits")
    scorer.add_windows(zip(next_tokens, own, wanted, strict=False))
    return scorer.result()
