"""The pipeline on the pretend GPU: the same weights as on the CPU, at a bounded cost."""

import numpy as np
import pytest
import torch

import tiny
from fake_cuda import fake_cuda
from outcomes import same_weights, scored_on_tokens
from places import needs_native
from quant import Refusal, evaluate
from quant.blockwise.activations import BatchStore, Rows
from quant.blockwise.replay import ModelEnds
from quant.formats import open_model
from quant.memory import budget
from quant.model.experts import find_experts
from quant.pipeline.block.hessians import Accumulator, Routing
from quant.pipeline.journal import Journal
from quant.utils import devices
from quant.utils.transfers import Background
from quant_kernels import viterbi

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Several batches of few tokens, and no timing of a large product."""
    monkeypatch.setattr(devices, "_BATCH_TOKENS", {"cpu": 64, "cuda": 64})
    monkeypatch.setattr("quant.pipeline.duration.product_speed", lambda *_: 1e12)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Each column costs the pretend GPU many operations."""
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    return tiny.save("llama", tmp_path_factory.mktemp("narrow"), **sizes)


@pytest.fixture(scope="module")
def one_block(tmp_path_factory):
    """Triton's interpreter is slower still."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    return tiny.save("llama", tmp_path_factory.mktemp("one_block"), **sizes)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    sizes = {"hidden_size": 32, "head_dim": 8, "num_hidden_layers": 1}
    return tiny.save("qwen3_moe", tmp_path_factory.mktemp("moe"), **sizes | EXPERTS)


def waits_in(counts, *files):
    return {line: n for line, n in counts.syncs.items() if any(f"/{f}.py" in line for f in files)}


def kl(results):
    [scores] = results["eval"].values()
    return scores["kl"]


@pytest.mark.parametrize(
    ("model", "method", "backend"),
    [
        ("narrow", "gptq", "reference"),
        pytest.param("one_block", "gptq", "triton", marks=pytest.mark.slow),
        pytest.param("narrow", "plus", "reference", marks=pytest.mark.slow),
        pytest.param("narrow", "tuned", "reference", marks=pytest.mark.slow),
        pytest.param("moe", "gptq", "reference", marks=pytest.mark.slow),
        pytest.param("moe", "plus", "reference", marks=pytest.mark.slow),
    ],
)
def test_a_run_is_as_good_as_on_the_cpu(run, request, model, method, backend):
    folder = request.getfixturevalue(model)
    settings = {"method": method, **scored_on_tokens()}
    if backend == "triton":
        settings |= {"nsamples": 4, "eval.windows": 1}
    expected = run(folder, backend="reference", out="cpu", **settings)
    with fake_cuda() as gpu:
        found = run(folder, backend=backend, device="cuda", **settings)
    assert found["environment"]["device"] == "cuda:0"
    assert not [note for note in found["fallbacks"] if note["kind"] == "memory"]
    assert kl(found) == pytest.approx(kl(expected), rel=0.2)
    assert not waits_in(gpu.counts, "hessians", "capture", "activations", "replay", "sequential")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("narrow", {"target": "w8a8", "method": "smoothquant", "kv_bits": "fp8"}),
        ("narrow", {"target": "mlx", "method": "hqq", "groupsize": 32}),
        ("narrow", {"target": "gguf_iq4_nl", "method": "quarot"}),
        ("moe", {"target": "nvfp4", "method": "awq"}),
    ],
)
def test_a_baseline_is_as_good_as_on_the_cpu(run, request, model, settings):
    folder = request.getfixturevalue(model)
    settings = {"groupsize": "auto", "backend": "reference", **scored_on_tokens(), **settings}
    expected = run(folder, out="cpu", **settings)
    with fake_cuda():
        found = run(folder, device="cuda", **settings)
    assert kl(found) == pytest.approx(kl(expected), rel=0.3)


@needs_native
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("narrow", {"method": "tuned"}),
        ("moe", {"method": "plus", "bpw": 5.5, "head_bits": 6}),
    ],
)
def test_a_trellis_run_is_as_good_as_on_the_cpu(run, request, monkeypatch, model, settings):
    """Only the search is done natively, as the interpreter would take hours over it."""
    search, folder = viterbi.search, request.getfixturevalue(model)

    def native_search(samples, values, bits, _):
        assert samples.device == values.device
        return search(samples.cpu(), values.cpu(), bits, "cpu").to(samples.device)

    monkeypatch.setattr(viterbi, "search", native_search)
    settings = settings | scored_on_tokens() | {"target": "trellis", "groupsize": "auto"}
    expected = run(folder, backend="reference", out="cpu", **settings)
    with fake_cuda():
        found = run(folder, backend="reference", device="cuda", **settings)
    assert not [note for note in found["fallbacks"] if note["kind"] == "memory"]
    assert kl(found) == pytest.approx(kl(expected), rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["narrow", "moe"])
def test_where_activations_wait_does_not_change_the_weights(run, request, monkeypatch, model):
    folder = request.getfixturevalue(model)
    settings = {
        "device": "cuda",
        "backend": "reference",
        "method": "plus",
        "method.rounding._target_": "quant.solver.Sweep",
    }
    with fake_cuda():
        expected = run(folder, **settings)
        monkeypatch.setattr(budget.Budget, "hold", lambda *_: 0)
        for number, place in enumerate([HOST, None]):
            monkeypatch.setattr(budget.Budget, "place", lambda *_, place=place: place)
            assert same_weights(run(folder, out=f"out{number}", **settings), expected)


@pytest.mark.slow
def test_running_out_of_gpu_memory_ends_on_the_host(run, narrow, monkeypatch):
    write = Journal.write

    def fill_the_gpu(*arguments):
        write(*arguments)
        gpu.capacity = 0

    monkeypatch.setattr(Journal, "write", fill_the_gpu)
    with fake_cuda() as gpu:
        results = run(narrow, device="cuda", backend="reference")
    notes = " ".join(note["message"] for note in results["fallbacks"])
    for step in ("activations moved out", "one window", "solver on the host", "all on the host"):
        assert step in notes
    assert len(results["layers"]) == 14


@pytest.mark.slow
def test_a_journal_that_cannot_be_written_ends_the_run_and_it_resumes(run, narrow, monkeypatch):
    write, settings = Journal.write, {"device": "cuda", "backend": "reference"}

    def fail_at_the_second(journal, index, entry):
        if index == 1:
            raise Refusal("The disk is full.")
        write(journal, index, entry)

    with fake_cuda():
        with monkeypatch.context() as patch, pytest.raises(Refusal, match="disk is full"):
            patch.setattr(Journal, "write", fail_at_the_second)
            run(narrow, **settings)
        resumed = run(narrow, **settings)
        assert resumed["resumed_blocks"] == 1
        assert same_weights(resumed, run(narrow, out="whole", **settings))


@pytest.mark.parametrize("place", [GPU, HOST, None])
@pytest.mark.parametrize("width", [8, 5])  # pinned memory suits only the first
def test_stored_activations_travel_pinned_and_early(tmp_path, monkeypatch, place, width):
    tasks, submit = [], Background.submit
    monkeypatch.setattr(Background, "submit", lambda *a: tasks.append(a[1]) or submit(*a))
    with fake_cuda() as gpu:
        store, batches = BatchStore(place, GPU, tmp_path), torch.randn(4, 2, width, device=GPU)
        for batch in batches:
            store.append(batch.clone())
        store[0]
        assert len(tasks) == (0 if place == GPU else 4 + 2)
        store[1] = batches[1] = -batches[1]  # which was on its way already
        for index in range(4):
            store[index] = store[index].mul_(2)
        found = torch.stack(list(store))
        assert not gpu.counts.syncs and all("pinned" in way for way in gpu.counts.moved)
        assert torch.equal(found, 2 * batches)


@pytest.mark.parametrize("place", [GPU, HOST, None])
def test_rows_come_back_from_any_place(tmp_path, place):
    with fake_cuda():
        rows, matrix = Rows(9, place, GPU, tmp_path), torch.randn(7, 3, device=GPU).bfloat16()
        for part in matrix.split(4):
            rows.extend(part)
        numbers = torch.tensor([6, 0, 5], device=place)
        assert torch.equal(rows.take(numbers), matrix[numbers])


def test_the_next_block_is_read_while_this_one_works(llama):
    with fake_cuda() as gpu:
        source = open_model(str(llama), "cuda", "auto", "reference")
        expected = source.load_block(1).state_dict()
        with source.reading_ahead(True):
            source.load_block(0)
            with gpu.counting() as counts:
                found = source.load_block(1).state_dict()
        assert not counts.syncs
        assert gpu.counts.moved["in, pinned"] == sum(each.nbytes for each in found.values())
        assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_scoring_takes_large_chunks_and_does_not_wait_for_each(command, tmp_path):
    sizes = {"vocab_size": 128256, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    folder = tiny.save("llama", tmp_path / "source", hidden_size=16, **sizes)
    np.save(tmp_path / "tokens.npy", np.ones((3, 2048), dtype=np.int64))
    arguments = (
        f"checkpoint={folder}",
        "eval.datasets=[tokens.npy]",
        "eval.prompts=[]",
        "device=cuda",
    )
    costs = []
    for limit in ("40GiB", "700MiB"):
        with fake_cuda(arithmetic=False) as gpu:
            assert command(evaluate, *arguments, f"max_gpu_memory={limit}")[0] == 0
        costs.append(gpu.counts)
    roomy, tight = costs
    assert roomy.launches["_log_softmax"] == 3 * 2 < tight.launches["_log_softmax"] / 5
    assert roomy.syncs.total() == tight.syncs.total() and tight.peak < 700 * 2**20
    assert sum(waits_in(roomy, "perplexity", "scoring", "replay").values()) <= 2


@pytest.mark.parametrize("family", ["llama", "gemma2", "cohere"])  # the last two change the logits
def test_logits_in_chunks_are_the_models_own(tmp_path, family):
    source = open_model(str(tiny.save(family, tmp_path)), "cpu", "auto", "auto")
    ends, hidden = ModelEnds(source, "back"), 30 * torch.randn(10, 64)
    chunks = list(ends.logit_chunks(hidden, 4))
    assert len(chunks) == 3 and ends._head_is_last == (family == "llama")
    torch.testing.assert_close(torch.cat(chunks), ends.logits(hidden[None])[0])


def test_experts_wait_once_and_launch_little(moe):
    with fake_cuda() as gpu:
        [experts] = find_experts(
            open_model(str(moe), "cuda", "auto", "reference").block(0)
        ).values()
        weights, index = torch.rand(50, 4, device=GPU).topk(2)
        hidden = torch.randn(50, 32, device=GPU)
        with gpu.counting() as counts:
            experts(hidden, index, weights)
    assert counts.syncs.total() == 1 and counts.launches.total() <= 10 + 8 * 4


def test_an_experts_hessian_sums_its_tokens_of_all_batches(run, moe, monkeypatch):
    routing, stage, seen, checked = Accumulator.routing, Routing.stage, [], []

    def watched(accumulator, mixture):
        tap = accumulator.own.block.get_submodule(f"{mixture}.tap")
        with tap.register_forward_pre_hook(lambda _, args: seen.append(args), prepend=True):
            return routing(accumulator, mixture)

    def compared(self, names, *how):
        found = stage(self, names, *how)
        if len(names) == 2:  # gate and up
            expert = int(names[0].split(".")[-2])
            y = torch.cat([hidden[(index == expert).any(1)] for hidden, index, _ in seen])
            torch.testing.assert_close(found[names].hessian(), y.T @ y, atol=1e-3, rtol=1e-4)
            checked.append(self.y.place)
        return found

    monkeypatch.setattr(Accumulator, "routing", watched)
    monkeypatch.setattr(Routing, "stage", compared)
    monkeypatch.setattr(budget, "ALLOWANCE", 0)  # the hidden states go to a file
    run(moe)
    assert len(seen) == 4 and checked == [HOST] * 4
