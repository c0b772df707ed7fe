"""Quantizing one block: for each stage, gather statistics, solve, and put the result in place."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

from torch import nn

from quant import solver
from quant.blockwise.capture import InputCapture
from quant.blockwise.replay import Activations
from quant.blockwise.structure import Stage
from quant.errors import some
from quant.memory import estimates
from quant.pipeline.phases.block_tuning import tune_block
from quant.pipeline.phases.gradients import read_guide
from quant.pipeline.phases.hessians import Gatherer
from quant.pipeline.phases.pooling import pooled
from quant.pipeline.phases.solving import Task, solve_stage, solve_stages
from quant.pipeline.plan import Plan
from quant.utils.console import Fallbacks


@dataclass(frozen=True)
class Streams:
    """This process's calibration windows as they enter a block."""

    quantized: Activations  # through the quantized blocks before it
    original: Activations | None  # through the float blocks, where the method compares the two
    keep: int  # the batches of each that may stay paused between stages
    first_weight: float  # the factor on the errors of a window's first token
    room: float  # the bytes that a GPU has for the solver


def quantize_block(
    plan: Plan, index: int, streams: Streams | None, fallbacks: Fallbacks
) -> dict[str, solver.Solution]:
    """The solution for each of the block's matrices, by full name. Moves `streams` past it."""
    source, method, layout = plan.source, plan.method, plan.blocks[index]
    block, prefix = source.block(index), source.block_names[index]
    guide = read_guide(plan, index)
    stages = [s for s in layout.stages if any(f"{prefix}.{name}" in plan.schemes for name in s)]
    solutions: dict[str, solver.Solution] = {}

    def task(stage: Stage, statistics: solver.Statistics | None) -> Task:
        names = [name for name in stage if f"{prefix}.{name}" in plan.schemes]
        weights = {f"{prefix}.{name}": _layer(block, name).weight for name in names}
        if streams and not statistics:
            fallbacks.add("rtn", f"No token reached {some(weights)}: rounded to nearest.")
        fold = plan.fold(index, stage)
        fishers = [guide.fisher(name) for name in names]
        return Task(weights, statistics, fold.channels if fold else None, fishers)

    def replace_weights(*solved: Stage) -> None:
        for name in chain(*solved):
            if solution := solutions.get(f"{prefix}.{name}"):
                _layer(block, name).weight = solution.weight(source.runtime.dtype)

    if streams is None:
        for stage in stages:
            solutions.update(solve_stage(plan, task(stage, None), fallbacks))
        return solutions

    with ExitStack() as paused:
        original = None
        if streams.original:
            twin = source.copy_block(block)
            original = InputCapture(twin, index, layout, streams.original, streams.keep, past=True)
            paused.callback(original.restart)
        own = InputCapture(block, index, layout, streams.quantized, streams.keep)
        paused.callback(own.restart)
        gatherer = Gatherer(own, original if method.target else None, guide, streams.first_weight)
        for batch, found in _statistics(plan, index, stages, gatherer, streams.room, fallbacks):
            tasks = [task(stage, found.pop(stage, None)) for stage in batch]
            solutions.update(solve_stages(plan, tasks, fallbacks))
            del tasks  # and their Hessians
            if method.true_sequential:
                replace_weights(*batch)
        if not method.true_sequential:
            replace_weights(*stages)

        if original:
            original.finish()
        if original and method.tuning and solutions:
            own.restart()
            wanted = original.stream.hidden
            tuned = tune_block(plan, method.tuning, index, solutions, own.stream, wanted, guide)
            solutions.update(tuned)
            replace_weights(*stages)
        own.finish()
    names = (f"{prefix}.{name}" for name in chain(*stages))
    return {name: solutions[name] for name in names if name in solutions}


def _layer(block: nn.Module, name: str) -> Any:
    return block.get_submodule(name)


def _statistics(
    plan: Plan,
    index: int,
    stages: list[Stage],
    gatherer: Gatherer,
    room: float,
    fallbacks: Fallbacks,
) -> Iterator[tuple[list[Stage], dict[Stage, solver.Statistics]]]:
    """Each stage, or batch of experts' stages, with the statistics of those that a token reached.

    A stage is summed only when it is asked for, and so after earlier ones have their new weights.
    """
    source, device, shapes = plan.source, plan.source.runtime.device, plan.source.matrices(index)
    where = {}
    for stage in stages:
        shape = max(shapes[name] for name in stage)
        where[stage] = estimates.placement(source, shape, plan.method, room)
        if where[stage].solving != device:
            fallbacks.add("memory", f"Matrices with {shape[1]:,} inputs are solved on the host.")

    for mixture, run in groupby(stages, plan.blocks[index].mixtures.get):
        routing, members = gatherer.routing(mixture) if mixture else None, list(run)
        if routing:
            turns = _expert_batches(plan, index, members, room)
        else:
            turns = [[stage] for stage in members] if plan.method.true_sequential else [members]
        for together in turns:
            places = {stage: where[stage].summing for stage in together}
            if routing:
                found = {k: v for each in places.items() for k, v in routing.stage(*each).items()}
            else:
                found = gatherer.stages(places)
            found = pooled(found, device, places[together[0]])
            for batch in [together] if routing else [[stage] for stage in together]:
                for stage in filter(found.__contains__, batch):
                    found[stage].move(where[stage].solving)
                yield batch, found


def _expert_batches(plan: Plan, index: int, stages: list[Stage], room: float) -> list[list[Stage]]:
    """A MoE's stages, in batches of the same matrices of several experts. Each expert's first stage
    comes before its second."""
    source, prefix = plan.source, plan.source.block_names[index]
    shapes, seen = source.matrices(index), Counter[str]()
    alike: dict[tuple[Any, ...], list[Stage]] = defaultdict(list)
    for stage in stages:
        expert = stage[0].rpartition(".")[0]
        kind = [(name.removeprefix(expert), plan.schemes.get(f"{prefix}.{name}")) for name in stage]
        alike[seen[expert], plan.fold(index, stage) is None, *kind].append(stage)
        seen[expert] += 1
    batches = []
    for _, own in sorted(alike.items(), key=lambda item: item[0][0]):
        size = estimates.experts_at_once(source, shapes[own[0][0]], plan.method, room)
        batches += [own[start : start + size] for start in range(0, len(own), size)]
    return batches
