"""Budgets, plans for cards that are not here, and running out of memory all the same.

benchmarks/large_models.py measures real peaks.
"""

import itertools
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

import tiny
from outcomes import same_weights, scored_on_tokens
from problems import layer
from quant import Refusal, methods, solver
from quant.blockwise.calls import Call
from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.data.calibration import Calibration
from quant.evaluation import scoring
from quant.memory import budget, estimates, oom
from quant.memory.placement import place_activations
from quant.model.spec import ModelSpec
from quant.pipeline import Workload
from quant.pipeline.forecast import forecast
from quant.pipeline.phases import phases_of
from quant.pipeline.schemes import choose_schemes
from quant.solver import strips
from quant.utils import devices
from quant.utils.console import Fallbacks
from quant_eval.perplexity import Scorer
from quant_kernels import Backend

GIB = 2**30
CARD = devices.Runtime(torch.device("cuda", 0), torch.float16, Backend("triton", "a test"))
WINDOWS = torch.zeros(128, 2048, dtype=torch.int64)


def planned(monkeypatch, card_bytes, family, sizes, **settings):
    """A forecast on a host with 64 GiB, and a card of that size."""
    monkeypatch.setattr(budget, "_host_limit", lambda: 64 * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (card_bytes, card_bytes))
    for name in ("memory_allocated", "memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    config = compose("run", RunConfig, settings)
    model, method = (
        ModelSpec(Path(), AutoConfig.for_model(family, **sizes), CARD),
        methods.build_method(config),
    )
    schemes, tests = choose_schemes(config, model, Fallbacks()), {"c4": Mock(windows=WINDOWS)}
    work = Workload(config, model, method, schemes, Calibration.of("c4", WINDOWS), tests)
    monkeypatch.setattr("quant.pipeline.duration.product_speed", lambda *_: 1e12)
    peaks = forecast(work, phases_of(work, {})).as_dict()
    placement = place_activations(model, WINDOWS, method, budget.Budget.measure(config, CARD))
    return peaks, model, method, placement


@pytest.mark.parametrize("method", ["gptq", "plus"])
def test_a_7b_llama_fits_a_6_gb_card(monkeypatch, method):
    peaks, model, parts, placement = planned(
        monkeypatch, 6 * GIB, "llama", {}, method=method, max_gpu_memory="5.5GiB"
    )
    assert sum(parameter.numel() for parameter in model.skeleton.parameters()) > 6.7e9
    assert 1.5 * GIB < peaks["gpu_memory_bytes"] <= 5.5 * GIB
    assert (
        estimates.solver_devices(
            model.runtime, (4096, 11008), parts, placement.solver_bytes
        ).solving
        == CARD.device
    )
    with pytest.raises(Refusal, match="max_gpu_memory"):
        planned(monkeypatch, 6 * GIB, "llama", {}, method=method, max_gpu_memory="1GiB")


def test_a_card_without_bfloat16_gets_a_type_of_no_less_range(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert devices._fast_dtype(torch.float16, CARD.device) == torch.float16
    assert devices._fast_dtype(torch.bfloat16, CARD.device) == torch.float32
    monkeypatch.setattr(f"{__name__}.CARD", replace(CARD, dtype=torch.float32))
    assert (
        planned(monkeypatch, 6 * GIB, "llama", {}, max_gpu_memory="5.5GiB")[0]["gpu_memory_bytes"]
        <= 5.5 * GIB
    )


@pytest.mark.parametrize(("method", "solved_on"), [("gptq", "cuda"), ("plus", "cpu")])
def test_49152_inputs_fit_a_24_gb_card(monkeypatch, method, solved_on):
    sizes = {
        "hidden_size": 8192,
        "intermediate_size": 49152,
        "num_attention_heads": 64,
        "num_hidden_layers": 2,
    }
    peaks, model, parts, placement = planned(monkeypatch, 24 * 10**9, "llama", sizes, method=method)
    where = estimates.solver_devices(model.runtime, (8192, 49152), parts, placement.solver_bytes)
    assert (where.accumulating.type, where.solving.type) == ("cuda", solved_on)
    assert 4 * 49152**2 < peaks["gpu_memory_bytes"] <= 24 * 10**9


class LiveBytes(TorchDispatchMode):
    """The most bytes that the tensors made in its scope have held at one time."""

    def __init__(self, earlier):
        super().__init__()
        self.live, self.peak = {StorageWeakRef(earlier.untyped_storage()): 0}, 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.nbytes > 2**14:
                storage = tensor.untyped_storage()
                self.live.setdefault(StorageWeakRef(storage), storage.nbytes())
                self.live = {key: size for key, size in self.live.items() if not key.expired()}
                self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.slow
@pytest.mark.parametrize(("method", "hessians"), [("gptq", 1.5), ("plus", 2.5)])
def test_a_wide_layer_is_factored_in_place(monkeypatch, method, hessians):
    """A 4,096 × 16,384 matrix, with its strips and spans, at a sixteenth of the size."""
    monkeypatch.setattr(strips, "STRIP_SIZE", strips.STRIP_SIZE // 16)
    monkeypatch.setitem(strips.WEIGHTS_AT_ONCE, "cpu", strips.WEIGHTS_AT_ONCE["cpu"] // 256)
    monkeypatch.setattr("quant.solver.order.PANEL", 8)
    monkeypatch.setattr("quant.solver.curvature.WINDOW", 128)
    monkeypatch.setattr("quant.solver.solution.SKETCH_ROWS", 16)
    monkeypatch.setattr("quant.solver.order._COPIED", {"cpu": 2**14})
    parts = methods.build_method(compose("run", RunConfig, {"method": method}))
    weight, statistics = (
        torch.randn(256, 1024).bfloat16(),
        solver.Statistics(1024, torch.device("cpu")),
    )
    statistics.add(torch.randn(99, 1024), None, torch.randn(99, 256) if parts.target else None)
    with LiveBytes(weight) as counted:
        [tensor.view(-1) for tensor in statistics.sums.values()]
        solver.solve(
            [(weight, solver.Scheme(4, 32, False))],
            statistics,
            parts,
            torch.arange(1024),
        )
    assert 1 < counted.peak / (4 * 1024**2) <= hessians


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(256, 1024), (1024, 256)])
def test_the_estimate_for_a_trellis_holds(monkeypatch, shape):
    monkeypatch.setattr(strips, "STRIP_SIZE", 24)
    monkeypatch.setitem(strips.WEIGHTS_AT_ONCE, "cpu", 2**15)
    monkeypatch.setattr("quant.solver.solution.SKETCH_ROWS", 16)
    monkeypatch.setattr("quant_kernels.viterbi.search", lambda x, *_: torch.zeros_like(x).byte())
    monkeypatch.setattr(estimates, "STRIP_SIZE", 24)
    parts = methods.build_method(compose("run", RunConfig, {"target": "trellis"}))
    (m, n), scheme = shape, solver.Trellis(bits=3).scheme()
    weight, statistics = torch.randn(shape).bfloat16(), solver.Statistics(n, torch.device("cpu"))
    scheme.codebook.decode(torch.zeros(16, 16).byte())  # makes the table of levels, once
    compared = (None, torch.randn(99, m)) if m < n else (torch.randn(99, n), None)
    statistics.add(torch.randn(99, n), *compared)
    with LiveBytes(weight) as counted:
        [tensor.view(-1) for tensor in statistics.sums.values()]
        solver.solve([(weight, scheme)] * (1 if m < n else 2), statistics, parts)
    assert 0.7 < counted.peak / estimates.solver_bytes(shape, parts, torch.device("cpu")) < 1.1


def test_solving_in_spans_and_strips_changes_nothing_but_rounding(monkeypatch):
    weight, x = layer(40, 96)
    parts = methods.build_method(compose("run", RunConfig, {}))

    def solved():
        statistics = solver.Statistics(96, x.device)
        statistics.add(x, 1.1 * x)
        return solver.solve(
            [(weight, solver.Scheme(3, 32, False))], statistics, parts, torch.arange(96)
        )[0]

    whole = solved()
    monkeypatch.setattr(strips, "STRIP_SIZE", 20)
    monkeypatch.setitem(strips.WEIGHTS_AT_ONCE, "cpu", 700)
    cut = solved()
    assert ((whole.weight() - cut.weight()).abs().amax(1) < 1e-3).float().mean() >= 0.9
    assert cut.error == pytest.approx(whole.error, rel=0.02)


def short_of_memory(patch, holder, name, when):
    original, calls = getattr(holder, name), itertools.count()

    def allocate(*arguments):
        if when(next(calls), *arguments):
            torch.empty(2**60, dtype=torch.uint8)
        return original(*arguments)

    patch.setattr(holder, name, allocate)


@pytest.mark.parametrize(
    ("holder", "name", "call", "step"),
    [
        (solver, "solve", 6, "Quantizing"),
        (scoring, "_compare", 0, "Scoring"),
        (Call, "step", 0, "Checking the model"),
    ],
)
def test_running_out_of_memory_once_costs_nothing(run, monkeypatch, holder, name, call, step):
    settings = {"method": "plus", **scored_on_tokens()}
    roomy = run(out="roomy", **settings)
    short_of_memory(monkeypatch, holder, name, lambda count, *_: count == call)
    tight = run(**settings)
    assert same_weights(roomy, tight)
    assert (tight["eval"], tight["layers"], tight["resumed_blocks"]) == (
        roomy["eval"],
        roomy["layers"],
        0,
    )
    assert f"{step} ran out of memory" in tight["fallbacks"][0]["message"]


@pytest.mark.slow
def test_a_batch_that_never_fits_is_made_smaller(run, monkeypatch):
    roomy = run(out="roomy", **scored_on_tokens())
    short_of_memory(monkeypatch, Call, "step", lambda _, __, ___, hidden: len(hidden) > 2)
    tight = run(**scored_on_tokens())
    assert sum("one window at a time" in note["message"] for note in tight["fallbacks"]) == 2
    first = [[layer["error"] for layer in results["layers"][:3]] for results in (roomy, tight)]
    assert first[1] == pytest.approx(first[0], rel=0.02)
    assert any("one window" in note["message"] for note in run()["fallbacks"])  # it stays on record


def test_a_long_context_and_a_large_vocabulary_come_in_pieces(
    run, tmp_path, text_file, monkeypatch
):
    sizes = {"max_position_embeddings": 32768, "vocab_size": 20000, "num_hidden_layers": 1}
    folder, chunks, add = tiny.save("llama", tmp_path / "source", **sizes), [], Scorer._totals
    monkeypatch.setattr(
        Scorer, "_totals", lambda s, t, own, *a: chunks.append(own.numel()) or add(s, t, own, *a)
    )
    scored = {"eval.datasets": [str(text_file)], "eval.windows": 1}
    results = run(folder, nsamples=1, seqlen="auto", **scored)
    assert results["calibration"]["seqlen"] == results["eval"]["prose"]["seqlen"] == 2048
    assert sum(chunks) == 2047 * 20000 and max(chunks) <= 6 * 2**20


def test_a_head_that_would_not_fit_is_refused_at_once(monkeypatch):
    sizes = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "num_attention_heads": 8,
        "intermediate_size": 2304,
    }
    settings = {"method": "gptq", "max_gpu_memory": "2.5GiB", "eval": "none"}
    monkeypatch.setattr(estimates, "scoring_bytes", lambda *_: 0)
    sizes |= {"tie_word_embeddings": True, "num_hidden_layers": 2}
    planned(monkeypatch, 6 * GIB, "llama", sizes, **settings)
    with pytest.raises(Refusal, match="Quantizing needs"):
        planned(monkeypatch, 6 * GIB, "llama", sizes, embedding_bits=4, **settings)


def test_a_gpu_falls_back_to_the_host_in_the_end():
    *_, solving, last = (runtime for runtime, _ in oom._frugal_runtimes(CARD, 2048))
    assert (solving.device, solving.solves_on_host, solving.batch_size(2048)) == (
        CARD.device,
        True,
        1,
    )
    assert last.device.type == "cpu" and last.backend.name != "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["gptq", "tuned"])
def test_solving_on_the_host_of_a_gpu(run, monkeypatch, method):
    settings = {"device": "cuda", "method": method, **scored_on_tokens()}
    roomy = run(out="roomy", **settings)["eval"]["test"]["kl"]
    short_of_memory(
        monkeypatch, solver, "solve", lambda _, __, found, *___: found.device.type == "cuda"
    )
    tight = run(**settings)
    assert any("solver on the host" in note["message"] for note in tight["fallbacks"])
    assert tight["eval"]["test"]["kl"] == pytest.approx(roomy, rel=0.3)


def test_experts_may_wait_on_the_disk(run, tmp_path, monkeypatch):
    folder = tiny.save("mixtral", tmp_path / "source", num_local_experts=3, dtype=torch.bfloat16)
    settings = {"method": "plus", "nsamples": 40, "seqlen": 64}
    roomy = run(folder, out="roomy", **settings)
    monkeypatch.setattr(budget, "ALLOWANCE", 0)
    assert same_weights(roomy, run(folder, **settings))


@pytest.mark.parametrize(("quota", "threads"), [("150000 100000", [2]), ("max 100000", [])])
def test_threads_keep_to_a_containers_quota(tmp_path, monkeypatch, quota, threads):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    with devices.within_cpu_quota(tmp_path):
        assert chosen == threads
    assert chosen == threads + [64] * len(threads)
