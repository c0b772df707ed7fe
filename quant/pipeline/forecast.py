"""How a run will spend its memory, and its peak, worked out before it starts."""

from dataclasses import replace

from torch import Tensor

from quant.config import RunConfig
from quant.data import self_sampled
from quant.data.calibration import Calibration
from quant.memory import estimates
from quant.memory.allocator import resident_bytes
from quant.memory.budget import GPU_SLACK, HEADROOM, LIBRARIES, Budget
from quant.memory.placement import place_activations
from quant.model.spec import ModelSpec
from quant.pipeline.schemes import Choice
from quant.solver import Method
from quant.utils import distributed

WASTE, MOST_WASTE = 0.42, 2**30  # what the allocator holds beyond what is in use


def memory(
    config: RunConfig,
    model: ModelSpec,
    method: Method,
    calibration: Calibration,
    tests: list[Tensor],
    choice: Choice,
) -> dict[str, int]:
    """The peak of `memory_bytes` and of `gpu_memory_bytes`. Refuses a run that would not fit.

    `memory_is_tight` says that the run cannot afford the allocator's usual waste.
    """
    start = Budget.measure(config, model.runtime, fresh=True)
    windows = calibration.windows[distributed.shard(len(calibration.windows))]
    ends = [place_activations(model, windows, method, start, choice.packs_tables(model)).left]

    def step(count: int, purpose: str, *activations: int) -> None:
        budget = replace(start)
        ends.append(budget)
        budget.reserve(count, purpose)
        for each in activations:
            budget.place(each)

    step(estimates.surveying(model), "Checking the model")
    if method.guidance:
        step(estimates.differentiating(model, windows), "Measuring gradients")
    if method.distillation:  # for each scale a knob, its gradient and Adam's two moments
        scales = 0
        for name, scheme in choice.schemes.items():
            outputs, inputs = model.shapes[name]
            scales += outputs * scheme.group_count(inputs)
        step(estimates.differentiating(model, windows) + 16 * scales, "Distilling")
    if config.bpw:
        step(estimates.measuring_widths(model, windows), "Measuring widths")
    for each in tests:
        step(estimates.scoring(model, each), "Scoring", *[estimates.hidden(model, each)] * 2)
    loaded = estimates.shell(model) + estimates.block(model) + choice.stored_bits(model) // 4
    for count, wanted in [  # steps that go another way if they do not fit
        (self_sampled.memory_needed(model), len(calibration.own)),
        (estimates.distilling(model), method.distillation),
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
