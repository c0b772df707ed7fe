"""A run's peak memory and its time, worked out before it starts."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quant import team
from quant.config import RunConfig
from quant.data import self_sampled
from quant.data.calibration import LEAST_TOKENS, Calibration
from quant.devices import product_speed
from quant.pipeline import needs
from quant.pipeline.memory import GPU_SLACK, HEADROOM, LIBRARIES, Budget, resident_bytes
from quant.solver import Method
from quant.source.experts import mixtures
from quant.source.outline import Outline

WASTE, MOST_WASTE = 0.42, 2**30  # what the allocator holds beyond what is in use
EFFICIENCY = 0.6  # the share of a plain matrix product's speed that a whole block reaches
SOLVER_EFFICIENCY = 0.35  # the same for the solver, in float32
RESTARTS = 3.3  # forward passes through a block for a batch that is not kept paused
ELEMENTWISE = 2000  # what the work on one weight by itself costs, in operations of a product


@dataclass(frozen=True)
class Layout:
    """How the walk spends its budget."""

    places: list[torch.device | None]  # of each stream's hidden states; None is a file
    keep: int  # the batches of each stream that stay paused between stages
    room: float  # for the solver on a GPU
    left: Budget


def lay_out(model: Outline, windows: Tensor, method: Method, budget: Budget) -> Layout:
    """Spend a copy of `budget` on the walk over `windows`. Refuses if it falls short."""
    budget, runtime, streams = replace(budget), model.runtime, 1 + method.follows_float_model
    peaks = needs.quantizing(model, windows, method, budget.gpu)
    room = budget.gpu - needs.replaying(model, windows, method)
    budget.reserve(peaks["cuda"], "Quantizing", "cuda")
    budget.reserve(peaks["cpu"], "Quantizing", "cpu")
    if not windows.numel():
        return Layout([], 0, room, budget)
    places = [budget.place(needs.hidden(model, windows)) for _ in range(streams)]
    length = windows.shape[1]
    batches = -(-len(windows) // runtime.batch_size(length)) + 1  # and the openings
    if budget.allowance < math.inf and runtime.device.type == "cpu":
        batches = min(batches, LEAST_TOKENS // runtime.batch_size(length) // length + 2)
    keep = budget.hold(
        streams * needs.paused_pass(model, windows), batches * method.true_sequential
    )
    if runtime.device.type == "cuda":
        room = peaks["cuda"] - needs.replaying(model, windows, method) + budget.gpu
    return Layout(places, keep, room, budget)


def memory(
    config: RunConfig,
    model: Outline,
    method: Method,
    calibration: Calibration,
    tests: list[Tensor],
    packed_bytes: int,
) -> dict[str, int]:
    """The peak of `memory_bytes` and of `gpu_memory_bytes`. Refuses a run that would not fit.

    `memory_is_tight` says that the run cannot afford the allocator's usual waste.
    """
    start = Budget.measure(config, model.runtime, fresh=True)
    windows = calibration.windows[team.share(len(calibration.windows))]
    ends = [lay_out(model, windows, method, start).left]

    def step(count: int, purpose: str, *activations: int) -> None:
        ends.append(budget := replace(start))
        budget.reserve(count, purpose)
        for each in activations:
            budget.place(each)

    step(needs.surveying(model), "Checking the model")
    if method.guidance or method.distillation:
        step(needs.differentiating(model, windows), "Measuring gradients")
    if config.bpw:
        step(needs.measuring_widths(model, windows), "Measuring widths")
    for each in tests:
        step(needs.scoring(model, each), "Scoring", *[needs.hidden(model, each)] * 2)
    optional = {  # steps that go another way if they do not fit
        self_sampled.memory_needed(model): len(calibration.own),
        needs.distilling(model): method.distillation,
        needs.shell(model) + needs.block(model) + 2 * packed_bytes: config.eval.prompts,
    }
    for count, wanted in optional.items():
        if wanted and count <= HEADROOM * start.on_device:
            step(count, "")
    host = start.host - min(end.host for end in ends)
    on_gpu = model.runtime.device.type == "cuda"
    is_tight = 2 * host > start.host
    host += 0 if is_tight else min(int(WASTE * host), MOST_WASTE)
    return {
        "memory_bytes": resident_bytes() + LIBRARIES + host,
        "memory_is_tight": is_tight,
        "gpu_memory_bytes": on_gpu * (GPU_SLACK + start.gpu - min(e.gpu for e in ends)),
    }


def operations(
    model: Outline, windows: Tensor, method: Method, layout: Layout, processes: int
) -> tuple[float, float]:
    """One process's floating-point operations: on its `windows`, in the model's type, and in the
    solver, in float32."""
    length, config = windows.shape[1], model.skeleton.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    experts = max((each.num_experts for each in mixtures(model.skeleton).values()), default=1)
    forward, sums, solver = 2.0 * length * model.width * len(model.block_names), 0.0, 0.0
    for name, (m, n) in model.block_shapes.items():
        reached = min(chosen / experts, 1) if ".experts." in name else 1
        own = 0.6 if n == model.width else 1  # q, k and v share their sums, as do gate and up
        forward += reached * 2 * m * n
        sums += reached * own * n * (n + (2 * min(m, n) if method.target else 0))
        factoring, per_row = _solver_operations(n, method)
        solver += own * factoring + m * per_row / processes

    paused = min(1, layout.keep * model.runtime.batch_size(max(length, 1)) / max(len(windows), 1))
    again = RESTARTS if method.true_sequential else 2
    passes = (1 + method.follows_float_model) * (paused + (1 - paused) * again)
    passes += 3.5 if method.guidance else 0
    passes += 3.5 * method.tuning.passes + 1 if method.tuning else 0
    passes += 6 * method.distillation.passes if method.distillation else 0
    return windows.numel() * (passes * forward + sums), solver


def _solver_operations(n: int, method: Method) -> tuple[float, float]:
    """For a Hessian [n, n], and for each row that is solved on it."""
    each_weight = ELEMENTWISE * (3 if hasattr(method.grid, "candidates") else 1)
    if method.rounding is None:
        return 0, each_weight * n
    factorings = (
        1 + bool(method.scaling) + bool(method.target) + 2 * hasattr(method.order, "copies")
    )
    products = 3 + 4 * bool(method.target) + 12 * bool(method.refinement) + 2 * bool(method.gain)
    return factorings * n**3 / 3, products * n * n + each_weight * n


def seconds(
    config: RunConfig, model: Outline, method: Method, calibration: Calibration, tests: list[Tensor]
) -> dict[str, float]:
    """Rough times to `quantize` and to `evaluate`, from the speed of a matrix product here."""
    runtime, windows = model.runtime, calibration.windows[team.share(len(calibration.windows))]
    speed = EFFICIENCY * product_speed(runtime.device, runtime.dtype)
    layout = lay_out(model, windows, method, Budget.measure(config, runtime, fresh=True))
    on_tokens, solver = operations(model, windows, method, layout, team.size())
    solver /= SOLVER_EFFICIENCY * product_speed(runtime.device, torch.float32)
    weights = sum(m * n for m, n in model.block_shapes.values()) + model.vocabulary * model.width
    sampling = self_sampled.seconds_needed(model, calibration.own.numel())
    return {
        "quantize": on_tokens / speed + solver + sampling,
        "evaluate": sum(6 * weights * each.numel() for each in tests) / speed,
    }
