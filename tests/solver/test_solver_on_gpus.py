"""What the solver costs a GPU, counted on the fake one at real sizes, and batches of experts."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace

import pytest
import torch

import tiny
from fake_cuda import fake_cuda
from places import needs_triton
from problems import layer
from quant import solver
from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.formats.compressed_tensors.presets import PRESETS
from quant.memory import estimates
from quant.methods import build_method
from quant.solver import Scheme
from quant.solver.float_levels import E4M3
from quant.solver.storage import Multiples, Tiles

LLAMA_3_8B = [(4096, [4096, 1024, 1024]), (4096, [4096]), (4096, [14336, 14336]), (14336, [4096])]
TABLE = solver.Codebook([-1, -0.2, 0.3, 1])
MIN_PIVOT_AND_REFIT = {"order": solver.MinPivot(), "refinement": solver.Descent()}


def method_of(name, target_name="gptq", **changes):
    config = compose("run", RunConfig, {"method": name, "target": target_name})
    return replace(build_method(config), **changes)


def empty_statistics(inputs, outputs):
    statistics = solver.Statistics(inputs, torch.device("cuda"))
    name, rows = ("output_drift", outputs[0]) if len(outputs) == 1 else ("drift", inputs)
    statistics.sums[name], statistics.tokens = torch.empty(rows, inputs, device="cuda"), 2**18
    return statistics


def block_counts(method, size, stages=LLAMA_3_8B):
    with fake_cuda(arithmetic=False) as gpu, gpu.counting() as counts:
        for inputs, outputs in stages:
            weights = [torch.empty(m, inputs, device="cuda").bfloat16() for m in outputs]
            scheme = solver.Trellis(bits=4).scheme() if method.transform else Scheme(4, size, False)
            matrices = [(weight, scheme) for weight in weights]
            statistics, ties = empty_statistics(inputs, outputs), torch.arange(inputs)
            for solution in solver.solve(matrices, statistics, method, ties):
                solution.quantized.pack(4)
    return counts


@needs_triton
@pytest.mark.parametrize(
    ("name", "size", "changes"),
    [
        ("gptq", 16, {}),
        pytest.param("plus", 128, {}, marks=pytest.mark.slow),
        pytest.param("plus", 8, {}, marks=pytest.mark.slow),
        pytest.param("gptq", 128, {"order": solver.MinPivot()}, marks=pytest.mark.slow),
    ],
)
def test_an_8b_block_takes_under_20000_launches(name, size, changes):
    counts = block_counts(method_of(name, **changes), size)
    assert counts.launches.total() < 20_000, counts


@needs_triton
@pytest.mark.parametrize(
    ("name", "size", "changes"),
    [
        ("gptq", 128, {}),
        pytest.param("plus", 128, {}, marks=pytest.mark.slow),
        pytest.param("plus", 16, {}, marks=pytest.mark.slow),
        pytest.param("plus", 16, {"rounding": solver.Sweep()}, marks=pytest.mark.slow),
    ],
)
def test_the_solvers_memory_is_forecast_at_any_group_size(name, size, changes):
    method, (inputs, outputs) = method_of(name, **changes), LLAMA_3_8B[2]
    peak = block_counts(method, size, [(inputs, outputs)]).peak - 2 * inputs * sum(outputs)
    forecast = estimates.solver_bytes((outputs[0], inputs), method, torch.device("cuda"))
    assert forecast == pytest.approx(peak, rel=0.25)


@needs_triton
def test_more_columns_and_groups_add_no_syncs():
    method = method_of("plus", order=solver.MinPivot(), refinement=solver.Descent(1))
    few, many = (
        block_counts(method, *case) for case in [(128, [(256, [64])]), (16, [(1280, [64])])]
    )
    assert few.syncs == many.syncs


@needs_triton
@pytest.mark.slow
def test_a_trellis_sweep_adds_no_syncs_and_few_launches():
    """The host queues these launches in a fraction of the time that the search takes."""
    method = method_of("plus", "trellis")
    few, many = (block_counts(method, -1, [(inputs, [64, 32])]) for inputs in (128, 384))
    assert few.syncs == many.syncs
    assert many.launches["triton search_kernel"] == 2 * 384 // 16
    assert many.launches.total() - few.launches.total() <= 25 * 2 * 256 // 16, many


def experts(count, outputs, inputs):
    """Each has its own order, number of tokens and drift."""
    made = []
    for seed in range(count):
        weight, x = layer(2 * outputs, inputs, tokens=200 + 90 * seed, seed=seed)
        statistics = solver.Statistics(inputs, x.device)
        statistics.add(x, x + 0.1 * torch.randn_like(x))
        made.append((weight.split(outputs), statistics))
    return made


@pytest.mark.parametrize(
    ("name", "changes", "scheme"),
    [
        ("gptq", {}, Scheme(4, 32, True)),
        ("plus", {}, Scheme(3, 32, False)),
        ("plus", MIN_PIVOT_AND_REFIT, Scheme(2, -1, False)),
        pytest.param("plus", {}, Scheme(2, 32, True, codebook=TABLE), marks=pytest.mark.slow),
        ("plus", {"order": None}, Scheme(4, 32, False, Multiples(offsets=True))),
        ("plus", {}, PRESETS["nvfp4a16"]),
        ("gptq", {}, Scheme(8, 128, True, Tiles(rows=16), E4M3)),
    ],
)
@pytest.mark.parametrize("outputs", [24, 140])
def test_a_batch_of_experts_is_solved_as_each_would_be(name, changes, scheme, outputs, monkeypatch):
    monkeypatch.setattr("quant.solver.strips.STRIP_SIZE", 100)
    method, made, ties = method_of(name, **changes), experts(3, outputs, 256), torch.arange(256)
    matrices = [[(weight, scheme) for weight in weights] for weights, _ in made]
    together = solver.solve_batch(matrices, [each for _, each in made], method, ties)
    for own, (_, statistics), found in zip(matrices, made, together, strict=True):
        for alone, batched in zip(solver.solve(own, statistics, method, ties), found, strict=True):
            is_same = (alone.weight() - batched.weight()).abs().amax(1) < 1e-3
            assert is_same.float().mean() > 0.8
            assert batched.error == pytest.approx(alone.error, rel=0.05)


def test_a_batch_raises_instead_of_damping_all_experts_more():
    made = experts(2, 8, 256)  # the first has fewer tokens than inputs
    before = deepcopy(made[1][1].sums)
    matrices = [[(weights[0], Scheme(4, 32, False))] for weights, _ in made]
    with pytest.raises(solver.SingularHessian):
        solver.solve_batch(matrices, [each for _, each in made], method_of("gptq", damp=0.0))
    assert all(torch.equal(before[name], made[1][1].sums[name]) for name in before)


@pytest.mark.slow
def test_a_run_on_a_gpu_takes_its_experts_in_batches(run, tmp_path, monkeypatch):
    folder = tiny.save("mixtral", tmp_path / "source", num_local_experts=3, num_hidden_layers=1)
    alone = run(folder, method="gptq", out="alone")["layers"]
    sizes, solve_batch = [], solver.solve_batch
    monkeypatch.setattr(
        solver, "solve_batch", lambda *a: sizes.append(len(a[0])) or solve_batch(*a)
    )
    with fake_cuda():
        batched = run(folder, method="gptq", device="cuda", backend="reference")["layers"]
    assert sizes == [3, 3]
    assert [each["name"] for each in batched] == [each["name"] for each in alone]
    for ours, theirs in zip(batched, alone, strict=True):
        assert ours["error"] == pytest.approx(theirs["error"], rel=0.2)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_float16_hessians_use_tensor_cores_beyond_float16s_range(is_real):
    y, x = (300 * torch.randn(2, 64, 40)).half()
    weights = 1000 * torch.rand(64)
    weighted, gap = y.double() * weights[:, None], (x - y).double() * weights[:, None]
    with ExitStack() as stack:
        gpu = None if is_real else stack.enter_context(fake_cuda())
        statistics = solver.Statistics(40, torch.device("cuda"))
        statistics.add(y.cuda(), x.cuda(), None, weights.cuda())
        found = statistics.hessian().cpu(), statistics.sums["drift"].cpu()
    assert is_real or not any("gemm.py" in line for line in gpu.counts.launch_lines)
    for ours, right in zip(found, (weighted.T @ weighted, weighted.T @ gap), strict=True):
        assert (ours - right).norm() < 1e-3 * right.norm()
