"""How a run will spend its memory, and its peak, worked out before it starts."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quant import team
from quant.config import RunConfig
from quant.data import self_sampled
from quant.data.calibration import LEAST_TOKENS, Calibration
from quant.pipeline import needs
from quant.pipeline.memory import GPU_SLACK, HEADROOM, LIBRARIES, Budget, resident_bytes
from quant.pipeline.schemes import Choice
from quant.solver import Method
from quant.source.experts import mixtures
from quant.source.outline import Outline

WASTE, MOST_WASTE = 0.42, 2**30  # what the allocator holds beyond what is in use


@dataclass(frozen=True)
class Layout:
    """How the walk spends its budget."""

    places: list[torch.device | None]  # of each stream's hidden states; None is a file
    keep: int  # the batches of each stream that stay paused between stages
    room: float  # for the solver on a GPU
    left: Budget
    reads_ahead: bool = False  # whether the next block waits on the GPU
    expert_places: tuple[torch.device | None, ...] = (None, None)  # of each stream's MoE inputs


def lay_out(
    model: Outline, windows: Tensor, method: Method, budget: Budget, with_tables: bool = False
) -> Layout:
    """Spend a copy of `budget` on the walk over `windows`. Refuses if it falls short."""
    budget, runtime = replace(budget), model.runtime
    streams = 1 + method.follows_float_model
    peaks = needs.quantizing(model, windows, method, budget.gpu, with_tables)
    room = budget.gpu - needs.holding(model, method) - needs.passing(model, windows, method)
    budget.reserve(peaks["cuda"], "Quantizing", "cuda")
    budget.reserve(peaks["cpu"], "Quantizing", "cpu")
    if not windows.numel():
        return Layout([], 0, room, budget, hold_next_block(model, budget))
    places = [budget.place(needs.hidden(model, windows)) for _ in range(streams)]
    experts = tuple(_expert_place(model, windows, budget) for _ in range(streams))
    length = windows.shape[1]
    batches = -(-len(windows) // runtime.batch_size(length)) + 1  # and the openings
    if budget.allowance < math.inf and runtime.device.type == "cpu":
        batches = min(batches, LEAST_TOKENS // runtime.batch_size(length) // length + 2)
    wanted = batches if method.true_sequential else 0
    keep = budget.hold(streams * needs.paused_pass(model, windows), wanted)
    return Layout(places, keep, room, budget, hold_next_block(model, budget), experts)


def _expert_place(model: Outline, windows: Tensor, budget: Budget) -> torch.device | None:
    """Experts read scattered rows, which is slow from a file, so any free memory may hold them."""
    if not mixtures(model.skeleton):
        return None
    allowance, budget.allowance = budget.allowance, math.inf
    place = budget.place(needs.hidden(model, windows))
    budget.allowance = allowance
    return place


def hold_next_block(model: Outline, budget: Budget) -> bool:
    """Set aside room, if there is any, to read a block while a GPU works on the one before."""
    count = needs.block(model)
    fits = model.runtime.device.type == "cuda" and 2 * count <= budget.host
    if not (fits and budget.hold(count, 1)):
        return False
    budget.reserve(2 * count, "Reading ahead", "cpu")  # as it is read, and pinned
    return True


def memory(
    config: RunConfig,
    model: Outline,
    method: Method,
    calibration: Calibration,
    tests: list[Tensor],
    choice: Choice,
) -> dict[str, int]:
    """The peak of `memory_bytes` and of `gpu_memory_bytes`. Refuses a run that would not fit.

    `memory_is_tight` says that the run cannot afford the allocator's usual waste.
    """
    start = Budget.measure(config, model.runtime, fresh=True)
    windows = calibration.windows[team.share(len(calibration.windows))]
    ends = [lay_out(model, windows, method, start, choice.packs_tables(model)).left]

    def step(count: int, purpose: str, *activations: int) -> None:
        budget = replace(start)
        ends.append(budget)
        budget.reserve(count, purpose)
        for each in activations:
            budget.place(each)

    step(needs.surveying(model), "Checking the model")
    if method.guidance:
        step(needs.differentiating(model, windows), "Measuring gradients")
    if method.distillation:  # for each scale a knob, its gradient and Adam's two moments
        scales = 0
        for name, scheme in choice.schemes.items():
            outputs, inputs = model.shapes[name]
            scales += outputs * scheme.group_count(inputs)
        step(needs.differentiating(model, windows) + 16 * scales, "Distilling")
    if config.bpw:
        step(needs.measuring_widths(model, windows), "Measuring widths")
    for each in tests:
        step(needs.scoring(model, each), "Scoring", *[needs.hidden(model, each)] * 2)
    loaded = needs.shell(model) + needs.block(model) + choice.stored_bits(model) // 4
    for count, wanted in [  # steps that go another way if they do not fit
        (self_sampled.memory_needed(model), len(calibration.own)),
        (needs.distilling(model), method.distillation),
        (loaded, config.eval.prompts),
    ]:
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
