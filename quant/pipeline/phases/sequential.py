"""The walk over the blocks: each is loaded, quantized, journaled and dropped."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import torch

from quant import methods
from quant.blockwise.activations import BatchStore
from quant.blockwise.replay import Activations, ModelEnds
from quant.memory.budget import Budget
from quant.memory.placement import ActivationPlacement, place_activations
from quant.pipeline import entries
from quant.pipeline.journal import Entry, Journal
from quant.pipeline.phases.block import Streams, quantize_block
from quant.pipeline.phases.block_tuning import distill
from quant.pipeline.phases.embeddings import quantize_outer
from quant.pipeline.phases.gradients import measure_guides
from quant.pipeline.plan import Plan
from quant.utils import distributed
from quant.utils.console import Fallbacks, progress
from quant.utils.transfers import Background


def walk(
    plan: Plan, fallbacks: Fallbacks, first_note: int, start: float
) -> Iterator[tuple[dict[str, Any], bool]]:
    """Journal every block, and then what lies outside the blocks as one entry more.

    Yields each entry's record, and whether it was there already. Each of the `fallbacks` from
    `first_note` on goes into the next record, and so does the time since `start`.
    """
    measure_guides(plan)
    source = plan.source
    budget, with_tables = (
        Budget.measure(plan.config, source.runtime),
        plan.choice.packs_tables(source),
    )
    layout = place_activations(source, plan.own_windows, plan.method, budget, with_tables)
    streams = _start(plan, layout, fallbacks)
    with (
        source.reading_ahead(layout.reads_ahead),
        closing(_Writer(plan.journal, source.runtime.device)) as writer,
    ):
        yield from _entries(plan, streams, writer, fallbacks, first_note, start)


class _Writer:
    """Writes the journal's entries in order; from a GPU, while it works on the next block.

    An entry appears whole or not at all, so a kill costs at most one block more. Several processes
    must agree on each entry, and wait for it.
    """

    def __init__(self, journal: Journal, device: torch.device) -> None:
        self._journal = journal
        self._background = (
            Background(device) if device.type == "cuda" and distributed.world_size() == 1 else None
        )
        self._writing: Future[None] | None = None

    def write(self, index: int, entry: Entry) -> None:
        self.wait()
        if self._background:
            self._writing = self._background.submit(partial(self._journal.write, index, entry))
        else:
            self._journal.write(index, entry)

    def wait(self) -> None:
        """Until the last entry is on the disk. Raises what kept it from getting there."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self.wait()


def _entries(
    plan: Plan,
    streams: Streams | None,
    writer: _Writer,
    fallbacks: Fallbacks,
    first_note: int,
    start: float,
) -> Iterator[tuple[dict[str, Any], bool]]:
    count = len(plan.blocks)
    is_resuming = True  # an entry holds only if all those before it do
    journaled = []  # the fallbacks that are in a record already
    for index in chain(progress(range(count), "Quantizing"), [count]):
        entry = plan.journal.read(index) if is_resuming else None
        if entry is None:
            if is_resuming:
                plan.journal.forget(index)
                is_resuming = False
            if index < count:
                entry = _block_entry(plan, index, streams, fallbacks)
            else:
                writer.wait()  # distillation reads the blocks' entries
                entry = _last_entry(plan, streams, fallbacks)
            for note in chain.from_iterable(distributed.all_gather(fallbacks.records[first_note:])):
                fallbacks.add(**note)
            notes = [note for note in fallbacks.records[first_note:] if note not in journaled]
            entry.record.update(fallbacks=notes, seconds=time.perf_counter() - start)
            writer.write(index, entry)
        elif streams and index < count:
            streams.quantized.advance(entries.restored_block(plan, index), index)
            if streams.original:
                streams.original.advance(plan.source.block(index), index)
        journaled += entry.record["fallbacks"]
        yield entry.record, is_resuming
        start = time.perf_counter()


def _start(plan: Plan, layout: ActivationPlacement, fallbacks: Fallbacks) -> Streams | None:
    """This process's windows at the first block, wherever the memory budget lets them be."""
    if not plan.calibration.windows.numel():
        return None
    source, method, device = plan.source, plan.method, plan.source.runtime.device
    openings, first_weight = None, 1.0
    if method.weighting:
        openings, first_weight = method.weighting.openings(plan.calibration.windows)
        openings = openings[distributed.shard(len(openings))]
    shell = ModelEnds(source, "front")

    def stream(number: int) -> Activations:
        place = layout.places[number]
        if place != device:
            where = place or "a file"
            fallbacks.add("memory", f"Calibration activations wait in {where}, to save memory.")
        made = shell.embed(
            plan.own_windows, BatchStore(place, device, plan.journal.scratch), openings
        )
        made.expert_place = layout.expert_places[number]
        return made

    quantized, original = stream(0), stream(1) if method.follows_float_model else None
    return Streams(quantized, original, layout.keep, first_weight, layout.room)


def _block_entry(plan: Plan, index: int, streams: Streams | None, fallbacks: Fallbacks) -> Entry:
    solutions = quantize_block(plan, index, streams, fallbacks)
    layers = entries.to_records(plan, index, solutions)
    return Entry(entries.to_tensors(plan, solutions), {"layers": layers})


def _last_entry(plan: Plan, streams: Streams | None, fallbacks: Fallbacks) -> Entry:
    """The embedding and the head, and any grids that distillation changes in the blocks."""
    solutions = quantize_outer(plan, streams.quantized if streams else None, fallbacks)
    tensors = entries.to_tensors(plan, solutions)
    settings = methods.distillation(plan.method, plan.choice)
    if settings and streams and streams.original:
        for tuned in distill(plan, settings, streams.original.hidden, fallbacks):
            tensors |= entries.grid_tensors(plan, tuned)
    return Entry(tensors, {"layers": entries.to_records(plan, len(plan.blocks), solutions)})
