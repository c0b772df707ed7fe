"""The walk over the blocks: each is loaded, quantized, journaled and dropped."""

import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor

from quant.console import Fallbacks, progress
from quant.pipeline import entries, needs
from quant.pipeline.block import Streams, quantize_block
from quant.pipeline.guides import measure_guides
from quant.pipeline.journal import Entry
from quant.pipeline.memory import HEADROOM, Budget
from quant.pipeline.outer import quantize_outer
from quant.pipeline.plan import Plan
from quant.pipeline.replay import Shell, Stream
from quant.pipeline.store import Store
from quant.pipeline.tune import distill
from quant.solver import Solution

MAX_PAUSED_BYTES = 2**30  # in host memory, so that the peak does not grow with the calibration


def walk(plan: Plan, fallbacks: Fallbacks) -> Iterator[tuple[dict[str, Any], bool]]:
    """Journal every block, and then what lies outside the blocks as one entry more.

    Yields each entry's record, and whether an earlier run had made it.
    """
    start, count = time.perf_counter(), len(plan.blocks)
    measure_guides(plan)
    streams = _start(plan, fallbacks)
    intact = True  # an entry holds only if all those before it do
    for index in chain(progress(range(count), "Quantizing"), [count]):
        entry = plan.journal.read(index) if intact else None
        intact = entry is not None
        if entry is None:
            earlier = len(fallbacks.records)
            solutions, tensors = _work(plan, index, streams, fallbacks)
            record = {
                "layers": entries.to_records(plan, index, solutions),
                "fallbacks": fallbacks.records[earlier:],
                "seconds": time.perf_counter() - start,
            }
            entry = Entry(tensors, record)
            plan.journal.write(index, entry)
        elif streams and index < count:
            streams.quantized.advance(entries.restored_block(plan, index), index)
            if streams.original:
                streams.original.advance(plan.source.block(index), index)
        yield entry.record, intact
        start = time.perf_counter()


def _work(
    plan: Plan, index: int, streams: Streams | None, fallbacks: Fallbacks
) -> tuple[dict[str, Solution], dict[str, Tensor]]:
    """An entry's solutions and its tensors."""
    if index < len(plan.blocks):
        solutions = quantize_block(plan, index, streams, fallbacks)
        return solutions, entries.to_tensors(plan, solutions)
    solutions = quantize_outer(plan, streams.quantized if streams else None, fallbacks)
    tensors = entries.to_tensors(plan, solutions)
    if plan.method.distillation and streams and streams.original:
        for tuned in distill(plan, plan.method.distillation, streams.original.hidden, fallbacks):
            tensors |= entries.scale_tensors(tuned)
    return solutions, tensors


def _start(plan: Plan, fallbacks: Fallbacks) -> Streams | None:
    """The calibration windows at the first block, wherever the memory budget lets them be."""
    source, windows, device = plan.source, plan.calibration.windows, plan.source.runtime.device
    if not windows.numel():
        return None
    budget = Budget.measure(plan.config, device)
    budget.reserve(needs.quantizing(source, windows, plan.method), "Quantizing")
    shell, weighting = Shell(source), plan.method.weighting
    openings, first_weight = weighting.openings(windows) if weighting else (None, 1.0)

    def stream() -> Stream:
        place = budget.place(needs.hidden(source, windows))
        if place != device:
            fallbacks.add(
                "memory", f"Calibration activations wait in {place or 'a file'}, to save memory."
            )
        return shell.embed(windows, Store(place, device, plan.journal.out), openings)

    quantized, original = stream(), stream() if plan.method.follows_float_model else None
    spare = HEADROOM * budget.on_device
    spare = min(spare, MAX_PAUSED_BYTES) if device.type == "cpu" else spare
    keep = int(spare / needs.one_pass(source, windows) / (1 + bool(original)))
    return Streams(quantized, original, keep, first_weight)
