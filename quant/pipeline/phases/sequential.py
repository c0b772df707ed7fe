"""The sequential pass: each block in turn is loaded, quantized, journaled and dropped."""

from contextlib import closing
from dataclasses import replace

from quant.blockwise import Activations, BatchStore, ModelEnds
from quant.memory import Budget, Placement, estimates, place_activations
from quant.pipeline import Disk, Phase, Run, Workload, duration, entries
from quant.pipeline.block import BlockActivations
from quant.pipeline.block.quantize import quantize_block
from quant.pipeline.journal import BackgroundWriter, Entry
from quant.pipeline.phases.gradients import read_gradients
from quant.utils.console import progress


class Sequential(Phase):
    """Leaves an entry for each block, and in `run.activations` the last block's outputs."""

    name = "sequential"

    def memory(self, work: Workload, budget: Budget) -> None:
        with_head = work.schemes.packs_embedding_or_head(work.source)
        place_activations(work.source, work.rank_windows, work.method, budget, with_head)

    def disk(self, work: Workload) -> Disk:
        sizes = estimates.hidden_bytes, estimates.own_inputs_bytes
        waiting = 2 * sum(size(work.source, work.calibration.windows) for size in sizes)
        return Disk(kept=work.schemes.stored_bits(work.source) // 8 + waiting)

    def seconds(self, work: Workload) -> float:
        return duration.sequential_seconds(work)

    def run(self, run: Run) -> None:
        source, journal = run.source, run.journal
        budget = Budget.measure(run.plan.config, source.runtime)
        with_head = run.schemes.packs_embedding_or_head(source)
        placement = place_activations(source, run.windows, run.plan.method, budget, with_head)
        run.activations = _embed(run, placement) if run.calibration.windows.numel() else None
        is_resumed = True  # an entry holds only if all those before it do
        with (
            source.reading_ahead(placement.reads_ahead),
            closing(BackgroundWriter(journal, source.runtime.device)) as writer,
        ):
            for index in progress(range(len(source.block_names)), "Quantizing"):
                if is_resumed and (entry := journal.read(index)):
                    run.log(index, entry.record, is_resumed)
                    _replay(run, index)
                    continue
                if is_resumed:
                    journal.forget(first_block=index)
                    is_resumed = False
                writer.write(index, entry := _quantize(run, index))
                run.log(index, entry.record, is_resumed)


def _embed(run: Run, placement: Placement) -> BlockActivations:
    """This rank's windows at the first block, wherever the memory budget lets them be."""
    method, device = run.plan.method, run.source.runtime.device
    first_tokens, first_token_weight = None, 1.0
    if method.weighting:
        first_tokens, first_token_weight = method.weighting.openings(run.calibration.windows)
        first_tokens = first_tokens[run.group.shard(len(first_tokens))]
    ends = ModelEnds(run.source, "front")

    def embed(number: int) -> Activations:
        if (place := placement.activations[number]) != device:
            where = place or "a file"
            run.fallbacks.add("memory", f"Calibration activations wait in {where}, to save memory.")
        made = ends.embed(run.windows, BatchStore(place, device, run.journal.scratch), first_tokens)
        return replace(made, expert_place=placement.expert_inputs[number])

    quantized, original = embed(0), embed(1) if method.follows_float_model else None
    paused, room = placement.paused_batches, placement.solver_bytes
    return BlockActivations(quantized, original, paused, first_token_weight, room)


def _quantize(run: Run, index: int) -> Entry:
    block, schemes = run.block(index), run.schemes.by_name
    solutions = quantize_block(block, run.activations, read_gradients(run, index), run.solver)
    layers = entries.to_layers(solutions, schemes, [*map(block.full_name, block.structure.writers)])
    tensors = entries.to_tensors(solutions, schemes)
    for name, peaks in block.rounding.peaks.items():
        tensors[f"{block.full_name(name)}.{entries.PEAKS}"] = peaks.clone()
    return Entry(tensors, run.new_record(layers))


def _replay(run: Run, index: int) -> None:
    """Move the activations through a finished block, exactly as quantizing it did."""
    if not (activations := run.activations):
        return
    block = run.solved_block(index)
    module = block.load()
    if activations.original:
        activations.original.advance(module, index)
    block.rounding.round_caches(module)
    block.set_weights(module, run.solutions(index), run.source.runtime.dtype)
    activations.quantized.advance(module, index)
