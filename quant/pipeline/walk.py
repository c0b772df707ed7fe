"""The walk over the blocks: each is loaded, quantized, journaled and dropped."""

import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

from quant import team
from quant.console import Fallbacks, progress
from quant.pipeline import entries, methods
from quant.pipeline.block import Streams, quantize_block
from quant.pipeline.forecast import lay_out
from quant.pipeline.guides import measure_guides
from quant.pipeline.journal import Entry
from quant.pipeline.memory import Budget
from quant.pipeline.outer import quantize_outer
from quant.pipeline.plan import Plan
from quant.pipeline.replay import Shell
from quant.pipeline.store import Store
from quant.pipeline.tune import distill


def walk(
    plan: Plan, fallbacks: Fallbacks, first_note: int
) -> Iterator[tuple[dict[str, Any], bool]]:
    """Journal every block, and then what lies outside the blocks as one entry more.

    Yields each entry's record, and whether it was there already. Each of the `fallbacks` from
    `first_note` on goes into the next record.
    """
    start, count = time.perf_counter(), len(plan.blocks)
    measure_guides(plan)
    streams = _start(plan, fallbacks)
    intact, journaled = True, []  # an entry holds only if all those before it do
    for index in chain(progress(range(count), "Quantizing"), [count]):
        entry = plan.journal.read(index) if intact else None
        if intact and entry is None:
            intact = False
            plan.journal.forget(index)
        if entry is None:
            entry = _work(plan, index, streams, fallbacks)
            for note in chain.from_iterable(team.gather(fallbacks.records[first_note:])):
                fallbacks.add(**note)
            entry.record["fallbacks"] = [
                n for n in fallbacks.records[first_note:] if n not in journaled
            ]
            entry.record["seconds"] = time.perf_counter() - start
            plan.journal.write(index, entry)
        elif streams and index < count:
            streams.quantized.advance(entries.restored_block(plan, index), index)
            if streams.original:
                streams.original.advance(plan.source.block(index), index)
        journaled += entry.record["fallbacks"]
        yield entry.record, intact
        start = time.perf_counter()


def _work(plan: Plan, index: int, streams: Streams | None, fallbacks: Fallbacks) -> Entry:
    if index < len(plan.blocks):
        solutions = quantize_block(plan, index, streams, fallbacks)
        return Entry(
            entries.to_tensors(plan, solutions),
            {"layers": entries.to_records(plan, index, solutions)},
        )
    solutions = quantize_outer(plan, streams.quantized if streams else None, fallbacks)
    tensors = entries.to_tensors(plan, solutions)
    if (
        (settings := methods.distillation(plan.method, plan.choice))
        and streams
        and streams.original
    ):
        for tuned in distill(plan, settings, streams.original.hidden, fallbacks):
            tensors |= entries.grid_tensors(plan, tuned)
    return Entry(tensors, {"layers": entries.to_records(plan, index, solutions)})


def _start(plan: Plan, fallbacks: Fallbacks) -> Streams | None:
    """This process's windows at the first block, wherever the memory budget lets them be."""
    source, method, device = plan.source, plan.method, plan.source.runtime.device
    if not plan.calibration.windows.numel():
        return None
    layout = lay_out(
        source,
        plan.own_windows,
        method,
        Budget.measure(plan.config, source.runtime),
        plan.choice.packs_tables(source),
    )
    openings, first_weight = None, 1.0
    if method.weighting:
        openings, first_weight = method.weighting.openings(plan.calibration.windows)
        openings = openings[team.share(len(openings))]
    shell, streams = Shell(source, "front"), []
    for place in layout.places:
        if place != device:
            fallbacks.add(
                "memory", f"Calibration activations wait in {place or 'a file'}, to save memory."
            )
        streams.append(
            shell.embed(plan.own_windows, Store(place, device, plan.journal.scratch), openings)
        )
    quantized, *original = streams
    return Streams(quantized, next(iter(original), None), layout.keep, first_weight, layout.room)
