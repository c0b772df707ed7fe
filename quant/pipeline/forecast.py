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
from quant.source.outline import Outline

EFFICIENCY = 0.6  # the share of a plain matrix product's speed that a whole block reaches
SOLVER_EFFICIENCY = 0.35  # the same for the solver, in float32
RESTARTS = 3.3  # forward passes through a block for a batch that is not kept paused
SWEPT_TRIALS = 64  # candidates for each group, which are swept at about a product's speed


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
    """The peak of `memory_bytes` and of `gpu_memory_bytes`. Refuses a run that would not fit."""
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
    return {
        "memory_bytes": resident_bytes() + LIBRARIES + host,
        "gpu_memory_bytes": on_gpu * (GPU_SLACK + start.gpu - min(e.gpu for e in ends)),
    }


def operations(
    model: Outline, windows: Tensor, method: Method, paused: float
) -> tuple[float, float]:
    """Floating-point operations of the walk: on tokens, in the model's type, and in the solver.

    `paused` is the share of batches that stay paused between stages.
    """
    shapes, length = model.block_shapes, windows.shape[1]
    config = model.skeleton.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", 1) / (getattr(config, "num_experts", 0) or 1)
    active = {name: min(chosen, 1) if ".experts." in name else 1 for name in shapes}
    forward = sum(2 * m * n * active[name] for name, (m, n) in shapes.items())
    forward += 2 * length * model.width * len(model.block_names)  # causal attention
    streams = 1 + method.follows_float_model
    passes = streams * (paused + (1 - paused) * (RESTARTS if method.true_sequential else 2))
    passes += 3.5 * bool(method.guidance) + (3.5 * method.tuning.passes + 1 if method.tuning else 0)
    passes += 6 * method.distillation.passes if method.distillation else 0
    sums = solver = 0.0
    for name, (m, n) in shapes.items():
        shared = 0.6 if n == model.width else 1  # q, k and v share their sums, as do gate and up
        sums += shared * active[name] * n * (n + (2 * min(m, n) if method.target else 0))
        if method.rounding:
            factors = (
                1 + bool(method.scaling) + bool(method.target) + 2 * hasattr(method.order, "copies")
            )
            products = (
                3 + 4 * bool(method.target) + 12 * bool(method.refinement) + 4 * bool(method.gain)
            )
            solver += shared * factors * n**3 / 3 + products * m * n * n
        trials = SWEPT_TRIALS * 64 if hasattr(method.grid, "candidates") else 0
        solver += (2000 + trials) * m * n  # work on each weight by itself
    return windows.numel() * (passes * forward + sums), solver


def seconds(
    config: RunConfig, model: Outline, method: Method, calibration: Calibration, tests: list[Tensor]
) -> dict[str, float]:
    """Rough times to `quantize` and to `evaluate`, from the speed of a matrix product here."""
    runtime, windows = model.runtime, calibration.windows[team.share(len(calibration.windows))]
    speed = EFFICIENCY * product_speed(runtime.device, runtime.dtype)
    layout = lay_out(model, windows, method, Budget.measure(config, runtime, fresh=True))
    paused = min(
        1, layout.keep * runtime.batch_size(max(windows.shape[1], 1)) / max(len(windows), 1)
    )
    on_tokens, solver = operations(model, windows, method, paused)
    solver /= SOLVER_EFFICIENCY * product_speed(runtime.device, torch.float32) * team.size()
    weights = sum(m * n for m, n in model.block_shapes.values()) + model.vocabulary * model.width
    sampling = self_sampled.seconds_needed(model, calibration.own.numel())
    return {
        "quantize": on_tokens / speed + solver + sampling,
        "evaluate": sum(6 * weights * each.numel() for each in tests) / speed,
    }
