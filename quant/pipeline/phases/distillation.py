"""Tuning all blocks' scales at once, on the KL divergence from the float model."""

from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor, nn

from quant.blockwise import BatchStore, ModelEnds, Tape
from quant.memory import Budget, estimates
from quant.model import ModelSpec
from quant.pipeline import Revision, Run, Workload, duration, entries
from quant.pipeline.block.tuning import all_reduce_gradients, shuffled, tunable, tuned
from quant.solver import Distillation, Solution
from quant.solver.tuning import Trainable
from quant.utils.console import progress


def resident_bytes(model: ModelSpec) -> int:
    """To keep every block's codes in memory, as bytes and in float32, and to work on one."""
    weights = sum(m * n for m, n in model.block_shapes.values())
    return 5 * weights + 8 * estimates.float_block_bytes(model)


class Distill(Revision):
    """Blocks stay in memory if they fit there, and are otherwise read again for each step."""

    name = "distillation"

    def applies(self, work: Workload) -> bool:
        settings = work.method.distillation  # with `bpw`, the bit-widths are not known yet
        return bool(settings and (work.config.bpw or work.schemes.call_for(settings)))

    def memory(self, work: Workload, budget: Budget) -> None:
        source, scales = work.source, 0
        for name, scheme in work.schemes.by_name.items():
            outputs, inputs = source.shapes[name]
            scales += outputs * scheme.group_count(inputs)
        # For each scale a parameter, its gradient and Adam's two moments.
        least = estimates.backward_bytes(source, work.rank_windows) + 16 * scales
        budget.reserve(least, "Distilling")
        budget.reserve_if_it_fits(resident_bytes(source), instead_of=least)

    def seconds(self, work: Workload) -> float:
        passes = work.method.distillation.passes if work.method.distillation else 0
        return 6 * passes * duration.forward_seconds(work.source, work.rank_windows)

    def revise(self, run: Run) -> Iterator[dict[str, Solution]]:
        settings = run.plan.method.distillation
        teacher = run.activations and run.activations.original
        if earlier := _from_journal_version_1(run):
            yield from earlier
        elif settings and run.schemes.call_for(settings) and teacher:
            yield from _distill(run, settings, teacher.hidden)


def _from_journal_version_1(run: Run) -> Iterator[dict[str, Solution]] | None:
    """That version kept the distilled scales and factors in the entry of the embeddings."""
    count = len(run.source.block_names)
    last = run.journal.read_finished(count).tensors
    if all(run.source.in_block(key, None) for key in last):
        return None

    def block(index: int) -> dict[str, Solution]:
        own = {key: each for key, each in last.items() if run.source.in_block(key, index)}
        errors = {layer.name: layer.error for layer in run.records[index].layers}
        tensors = run.journal.read_finished(index).tensors | own
        return entries.to_solutions(tensors, run.schemes.by_name, errors)

    return map(block, range(count))


def _distill(
    run: Run, settings: Distillation, teacher: BatchStore
) -> Iterator[dict[str, Solution]]:
    """`teacher` holds the float model's last hidden states."""
    source, group = run.source, run.group
    ends, device, count = ModelEnds(source), source.runtime.device, len(source.block_names)
    batches = run.windows.split(source.runtime.batch_size(run.plan.seqlen))
    trainable: dict[str, Trainable] = {}

    def load(index: int) -> nn.Module:
        return tunable(run.solved_block(index), run.solutions(index), trainable, with_codes=False)

    budget = Budget.measure(run.plan.config, source.runtime)
    place = budget.place((count + 1) * estimates.hidden_bytes(source, batches[0]))
    if all(group.all_gather(budget.reserve_if_it_fits(resident_bytes(source)))):
        load = cache(load)
    else:
        note = "The model does not fit in memory, so distillation reads each block at each step."
        run.fallbacks.add("memory", note)
    for index in range(count):
        load(index)

    steps = shuffled(list(range(len(batches))), settings.passes, 0, group)
    optimizer, schedule = settings.optimizer(trainable, len(steps))
    for batch in progress(steps, "Distilling"):
        tape = Tape(ends, batches[batch], partial(BatchStore, place, device, run.journal.scratch))
        tape.forward(map(load, range(count)))
        wanted = [chunk for window in teacher[batch] for chunk in window.split(ends.chunk_length)]
        tape.seed_gradient(partial(_kl_gradient, ends, iter(wanted)))
        for index in reversed(range(count)):
            list(tape.backward(load(index)))
        if all(gradient.isfinite().all() for gradient in all_reduce_gradients(optimizer, group)):
            optimizer.step()
        else:
            run.fallbacks.add("tuning", "A step of distillation overflowed, and was left out.")
        optimizer.zero_grad()
        schedule.step()
    for index in range(count):
        yield tuned(run.block(index), load(index))


def _kl_gradient(ends: ModelEnds, teacher: Iterator[Tensor], logits: Tensor) -> Tensor:
    """The gradient of KL(p ‖ q) at the student's logits is q − p."""
    with torch.no_grad():
        p = ends.logits(next(teacher)[None])[0].float().softmax(-1)
        return logits.float().softmax(-1).sub_(p)
