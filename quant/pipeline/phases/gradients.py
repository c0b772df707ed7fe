"""One backward pass through the float model, for the `GradientStats` of each block."""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor

from quant.blockwise import InputsAndGradient, check_gradients, fisher_gradients
from quant.memory import Budget, estimates
from quant.pipeline import Disk, Phase, Run, Workload, duration
from quant.pipeline.block import GradientStats
from quant.pipeline.block.hessians import all_reduced
from quant.pipeline.journal import Entry
from quant.solver import Statistics

MAX_ROWS = 2  # times the hidden size: taller matrices feed an elementwise gate, so S is diagonal
_KIND = "guide"  # the entries' name in the journal


class Gradients(Phase):
    name = "gradients"

    def applies(self, work: Workload) -> bool:
        return work.method.guidance is not None

    def memory(self, work: Workload, budget: Budget) -> None:
        needed = estimates.backward_bytes(work.source, work.rank_windows)
        budget.reserve(needed, "Measuring gradients")

    def disk(self, work: Workload) -> Disk:
        source = work.source
        sides = [m for m, _ in source.block_shapes.values() if m <= MAX_ROWS * source.hidden_size]
        inputs = len(source.block_names) * estimates.hidden_bytes(source, work.calibration.windows)
        inputs += 2 * estimates.own_inputs_bytes(source, work.calibration.windows)
        return Disk(kept=sum(4 * m * m for m in sides), scratch=inputs)

    def seconds(self, work: Workload) -> float:
        return 3.5 * duration.forward_seconds(work.source, work.rank_windows)

    def run(self, run: Run) -> None:
        source, journal, guidance = run.source, run.journal, run.plan.method.guidance
        if guidance is None or journal.holds_all(len(source.block_names), _KIND):
            return
        for index, batches in fisher_gradients(source, run.windows, journal.scratch, "Gradients"):
            tensors = _measure_block(run, index, batches, guidance.power)
            check_gradients(source, index, tensors.values())
            journal.write(index, Entry(tensors, {}), _KIND)


def _measure_block(
    run: Run, index: int, batches: Iterable[dict[str, InputsAndGradient]], power: float
) -> dict[str, Tensor]:
    """The tensors of a block's `GradientStats`, from all ranks' windows."""
    experts = {name for stage in run.plan.structures[index].moe_layers for name in stage}
    norms: dict[str, list[Tensor]] = {}
    fishers: dict[str, Statistics] = {}
    diagonals: dict[str, Tensor] = {}  # which matter only if a transform mixes the rows
    for batch in batches:
        for name in [name for name in batch if name not in experts]:
            gradient = batch[name].gradient
            norm = gradient.float().norm(dim=1)
            norms.setdefault(name, []).append(norm)
            weights = norm.clamp(min=1e-12) ** (power - 1)
            if gradient.shape[1] <= MAX_ROWS * run.source.hidden_size:
                if name not in fishers:
                    fishers[name] = Statistics(gradient.shape[1], gradient.device)
                fishers[name].add(gradient, weights=weights)
            elif run.plan.method.transform:
                squares = (gradient * weights[:, None]).square_().sum(0)
                diagonals[name] = diagonals.get(name, 0) + squares

    tensors = {}
    shards = run.group.all_gather({name: torch.cat(parts) for name, parts in norms.items()})
    for name in shards[0]:
        joined = torch.cat([shard[name] for shard in shards if name in shard])
        # A matrix that sees only some tokens will see others once quantized: no weights for it.
        if len(joined) == run.calibration.windows.numel():
            tensors[f"norms.{name}"] = joined
    for name, diagonal in chain(*(shard.items() for shard in run.group.all_gather(diagonals))):
        tensors[f"fisher.{name}"] = tensors.get(f"fisher.{name}", 0) + diagonal
    for name, statistics in all_reduced(fishers, run.group, run.source.runtime.device).items():
        tensors[f"fisher.{name}"] = statistics.hessian()
    return tensors


def read_gradients(run: Run, index: int) -> GradientStats:
    """A block's statistics, with the norms of this rank's tokens."""
    guidance, device = run.plan.method.guidance, run.source.runtime.device
    tensors = run.journal.read_finished(index, _KIND).tensors if guidance else {}
    count, length = run.calibration.windows.shape
    for name in [name for name in tensors if name.startswith("norms.")]:
        tensors[name] = tensors[name].view(count, length)[run.group.shard(count)].flatten()
    return GradientStats(guidance, {name: each.to(device) for name, each in tensors.items()})
