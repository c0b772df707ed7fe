"""The parts `kernels`, `solver` and `trellis`, which need only torch, Triton and numpy."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant import solver as parts
from quant.gpu_check.cases import Cases, Record, measured
from quant_kernels import gpu_check

Stage = tuple[int, tuple[int, ...]]  # the inputs, and the outputs of each matrix that reads them
BLOCK: dict[str, Stage] = {  # Llama-3-8B's
    "qkv": (4096, (4096, 1024, 1024)),
    "o": (4096, (4096,)),
    "gate_up": (4096, (14336, 14336)),
    "down": (14336, (4096,)),
}
# An expert of Qwen3-30B-A3B.
EXPERT: dict[str, Stage] = {"gate_up": (2048, (768, 768)), "down": (768, (2048,))}
EXPERTS = 32  # that are solved together
SMALL: Stage = 512, (256,)
GROUP_SIZES = 128, 32, 16
METHODS = {  # those of conf/method/, which only Hydra can read
    "gptq": parts.Method(parts.MinMaxGrid(), order=parts.ActOrder(), rounding=parts.Sweep()),
    "plus": parts.Method(
        grid=parts.SearchGrid(),
        weighting=parts.TokenWeighting(),
        scaling=parts.BalancedScaling(),
        shrinkage=parts.SamplingNoise(),
        order=parts.ActOrder(),
        target=parts.CorrectedTarget(),
        rounding=parts.TrialSweep(),
        refinement=parts.Descent(rounds=4, refit=False),
        gain=parts.Unbiased(),
    ),
}
TRELLIS = replace(  # `plus` under conf/target/trellis.yaml
    METHODS["plus"],
    transform=parts.RandomHadamard(),
    order=parts.TileOrder(),
    rounding=parts.ViterbiSweep(),
    scaling=None,
    refinement=None,
)
TRELLIS_SMALL: Stage = 128, (64,)  # a CPU without the extension takes a second for each ring
_MOST_ERROR = 0.05  # of the outputs' energy; rounding to nearest at 4 bits loses about 0.01
_MOST_GAP = 0.1  # between the GPU's error and the CPU's


def _kernels(run: Callable[[torch.device], Record], device: torch.device) -> Record:
    found = run(device)
    return found | {"passed": not found["failed"]}


def kernels(device: torch.device, _: Path) -> Cases:
    yield "products, sweeps and the decoder", partial(_kernels, gpu_check.run, device)
    yield "tables of levels", partial(_kernels, gpu_check.run_tables, device)


def trellis(device: torch.device, _: Path) -> Cases:
    setting = TRELLIS, parts.Trellis(bits=gpu_check.TRELLIS_BITS).scheme(), device
    yield "products, the search and the decoder", partial(_kernels, gpu_check.run_trellis, device)
    yield "plus, a block", partial(_time, partial(_block, *setting), device)
    yield "plus, against the CPU", partial(_compare, TRELLIS_SMALL, *setting)


def solver(device: torch.device, _: Path) -> Cases:
    """Launches are counted last, since the profiler slows every launch after it."""
    settings = {
        f"{name}, groups of {size}": (method, parts.Scheme(4, size, False), device)
        for size in GROUP_SIZES
        for name, method in METHODS.items()
    }
    for label, setting in settings.items():
        yield f"{label}, against the CPU", partial(_compare, SMALL, *setting)
    work = {f"{label}, a block": partial(_block, *setting) for label, setting in settings.items()}
    for label, setting in list(settings.items())[: len(METHODS)]:
        work[f"{label}, {EXPERTS} experts"] = partial(_experts, *setting)
    for label, calls in work.items():
        yield label, partial(_time, calls, device)
    for label, calls in work.items():
        yield f"{label}, launches", partial(_launches, calls, device)


def _generate(stage: Stage, device: torch.device) -> tuple[list[Tensor], Tensor, Tensor]:
    """Weights [m, n], correlated inputs y [2n, n] of uneven sizes, and the float model's x."""
    inputs, outputs = stage
    generator = torch.Generator(device).manual_seed(0)
    draw = partial(torch.randn, device=device, dtype=torch.bfloat16, generator=generator)
    rank = max(inputs // 16, 1)
    y = draw(2 * inputs, rank) @ draw(rank, inputs) / rank**0.5 + 0.5 * draw(2 * inputs, inputs)
    y *= (0.5 * draw(inputs)).exp()
    return [0.02 * draw(count, inputs) for count in outputs], y, y + 0.02 * draw(*y.shape)


def _statistics(
    weights: list[Tensor], y: Tensor, x: Tensor, method: parts.Method
) -> parts.Statistics:
    found = parts.Statistics(y.shape[1], y.device)
    if not method.target:
        found.add(y)
    elif len(weights) == 1:  # as for a matrix that adds to the residual stream
        found.add(y, output_gap=(x - y) @ weights[0].T)
    else:
        found.add(y, x)
    return found


def _solver_call(
    weights: list[Tensor], y: Tensor, x: Tensor, method: parts.Method, scheme: parts.Scheme
) -> Callable[[], list[parts.Solution]]:
    matrices, ties = [(each, scheme) for each in weights], torch.arange(y.shape[1], device=y.device)
    return partial(parts.solve, matrices, _statistics(weights, y, x, method), method, ties)


Calls = Iterator[tuple[str, Callable[[], list[parts.Solution]]]]


def _block(method: parts.Method, scheme: parts.Scheme, device: torch.device) -> Calls:
    """Each stage's call of the solver, with its statistics ready."""
    for name, stage in BLOCK.items():
        yield name, _solver_call(*_generate(stage, device), method, scheme)


def _experts(method: parts.Method, scheme: parts.Scheme, device: torch.device) -> Calls:
    """The same for a batch of experts, which are all alike."""

    def solve(*arguments: Any) -> list[parts.Solution]:
        return list(chain.from_iterable(parts.solve_batch(*arguments)))

    for name, stage in EXPERT.items():
        weights, y, x = _generate(stage, device)
        matrices = [[(each, scheme) for each in weights]] * EXPERTS
        statistics = [_statistics(weights, y, x, method) for _ in range(EXPERTS)]
        ties = torch.arange(stage[0], device=device)
        yield name, partial(solve, matrices, statistics, method, ties)


def _compare(
    stage: Stage, method: parts.Method, scheme: parts.Scheme, device: torch.device
) -> Record:
    """The error of the outputs, computed here, as each device solves the same small matrix."""
    [weight], y, x = _generate(stage, torch.device("cpu"))
    wanted = (x if method.target else y).float() @ weight.float().T
    errors = []
    for place in (device, weight.device):
        [solution] = _solver_call([weight.to(place)], y.to(place), x.to(place), method, scheme)()
        found = y.float() @ solution.weight(torch.float32).cpu().T
        errors.append(float((found - wanted).square().sum() / wanted.square().sum()))
    passed = abs(errors[0] / errors[1] - 1) <= _MOST_GAP
    return {"gpu_error": errors[0], "cpu_error": errors[1], "passed": passed}


def _time(calls: Callable[[], Calls], device: torch.device) -> Record:
    """A first round compiles the kernels and finds the host's syncs, and a second is timed."""
    syncs: Counter[str] = Counter()
    first, stages, errors = 0.0, {}, []
    for _, call in calls():
        with measured(device) as cost:
            syncs += _syncs(call)
        first += cost["seconds"]
    for name, call in calls():
        with measured(device) as stages[name]:
            solutions = call()
        errors += [float(solution.error or 0) for solution in solutions]
        del solutions
    return {
        "seconds": sum(stage["seconds"] for stage in stages.values()),
        "first_seconds": first,
        "peak_gpu_bytes": max(stage["peak_gpu_bytes"] for stage in stages.values()),
        "syncs": syncs.total(),
        "sync_lines": dict(syncs.most_common()),
        "stages": stages,
        "largest_error": max(errors),
        "passed": all(0 < error < _MOST_ERROR for error in errors),
    }


def _syncs(call: Callable[[], object]) -> Counter[str]:
    """How often each line syncs with the GPU, as torch itself warns of it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    return Counter(f"{Path(each.filename).name}:{each.lineno}" for each in waits)


def _launches(calls: Callable[[], Calls], device: torch.device) -> Record:
    """The kernels and copies that the GPU ran, those within libraries too, and the longest ones.

    There are no figures where the profiler cannot see the GPU.
    """
    launches: Counter[str] = Counter()
    nanoseconds: Counter[str] = Counter()
    on_gpu = torch.profiler.supported_activities() & {torch.profiler.ProfilerActivity.CUDA}
    for stage, call in calls():
        torch.cuda.synchronize(device)
        with torch.profiler.profile(activities=on_gpu or None) as profile:
            call()
            torch.cuda.synchronize(device)
        assert profile.profiler is not None
        for event in profile.profiler.kineto_results.events():  # `events()` is far slower
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                launches[stage] += 1
                nanoseconds[event.name()[:100]] += event.duration_ns()
    return {
        "launches": launches.total() or None,
        "busy_seconds": nanoseconds.total() / 1e9 or None,
        "stages": dict(launches),
        "kernel_seconds": {name: each / 1e9 for name, each in nanoseconds.most_common(12)},
    }
