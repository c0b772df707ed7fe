"""Quantizing one block: for each stage, gather statistics, solve, and put the result in place."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

from torch import Tensor, nn

from quant import solver, team
from quant.console import Fallbacks
from quant.errors import Refusal, some
from quant.pipeline import needs
from quant.pipeline.gathering import Gatherer
from quant.pipeline.guides import read_guide
from quant.pipeline.memory import solving_sparingly
from quant.pipeline.passes import Passes
from quant.pipeline.plan import Plan
from quant.pipeline.pooling import pooled
from quant.pipeline.probes import Stage
from quant.pipeline.replay import Stream
from quant.pipeline.tune import tune_block


@dataclass(frozen=True)
class Streams:
    """This process's calibration windows as they enter a block."""

    quantized: Stream  # through the quantized blocks before it
    original: Stream | None  # through the float blocks, where the method compares the two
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

    def solve(stage: Stage, statistics: solver.Statistics | None) -> None:
        names = [name for name in stage if f"{prefix}.{name}" in plan.schemes]
        weights = {f"{prefix}.{name}": _layer(block, name).weight for name in names}
        if streams and not statistics:
            fallbacks.add("rtn", f"No token reached {some(weights)}: rounded to nearest.")
        fold = plan.fold(index, stage)
        ties = fold.channels if fold else None
        fishers = [guide.fisher(name) for name in names]
        solutions.update(solve_stage(plan, weights, statistics, fallbacks, ties, fishers))

    def replace_weights(*solved: Stage) -> None:
        for name in chain(*solved):
            if solution := solutions.get(f"{prefix}.{name}"):
                _layer(block, name).weight = solution.weight(source.runtime.dtype)

    if streams is None:
        for stage in stages:
            solve(stage, None)
        return solutions

    with ExitStack() as paused:
        original = None
        if streams.original:
            twin = source.twin(block)
            original = Passes(twin, index, layout, streams.original, streams.keep, past=True)
            paused.callback(original.restart)
        own = Passes(block, index, layout, streams.quantized, streams.keep)
        paused.callback(own.restart)
        gatherer = Gatherer(own, original if method.target else None, guide, streams.first_weight)
        for stage, found in _statistics(plan, index, stages, gatherer, streams.room, fallbacks):
            solve(stage, found.pop(stage, None))
            if method.true_sequential:
                replace_weights(stage)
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
    return solutions


def _layer(block: nn.Module, name: str) -> Any:
    return block.get_submodule(name)


def _statistics(
    plan: Plan,
    index: int,
    stages: list[Stage],
    gatherer: Gatherer,
    room: float,
    fallbacks: Fallbacks,
) -> Iterator[tuple[Stage, dict[Stage, solver.Statistics]]]:
    """Each stage in turn, with a dict that holds its statistics if a token reached it.

    A stage is summed only when it is asked for, and so after earlier ones have their new weights.
    """
    source, device, shapes = plan.source, plan.source.runtime.device, plan.source.matrices(index)
    where = {}
    for stage in stages:
        shape = max(shapes[name] for name in stage)
        where[stage] = needs.placement(source, shape, plan.method, room)
        if where[stage].solving != device:
            fallbacks.add("memory", f"Matrices with {shape[1]:,} inputs are solved on the host.")

    for mixture, run in groupby(stages, plan.blocks[index].mixtures.get):
        routing = gatherer.routing(mixture) if mixture else None
        one_by_one = routing or plan.method.true_sequential
        members = list(run)
        turns = [[stage] for stage in members] if one_by_one else [members]
        for together in turns:
            if routing:
                found = routing.stage(together[0], where[together[0]].summing)
            else:
                found = gatherer.stages({stage: where[stage].summing for stage in together})
            found = pooled(found, device, where[together[0]].summing)
            for stage in together:
                if stage in found:
                    found[stage].move(where[stage].solving)
                yield stage, found


def solve_stage(
    plan: Plan,
    weights: dict[str, Tensor],
    statistics: solver.Statistics | None,
    fallbacks: Fallbacks,
    ties: Tensor | None = None,
    fishers: Sequence[Tensor | None] = (),
) -> dict[str, solver.Solution]:
    """`solver.solve` on the named matrices, with every retry and fallback put on record."""
    method, runtime, names = plan.method, plan.source.runtime, some(weights)
    matrices = [(weight, plan.schemes[name]) for name, weight in weights.items()]
    solutions = None
    if statistics:
        if not statistics.hessian().diagonal().isfinite().all():
            raise Refusal(
                f"The inputs of {names} hold a NaN or an infinity, which no damping can mend. "
                "If the model runs in float16, use dtype=float32."
            )
        if method.rounding and (dead := int((statistics.hessian().diagonal() == 0).sum())):
            fallbacks.add("dead", f"{dead} inputs of {names} were always 0: rounded to nearest.")
        backend = runtime.backend.name if statistics.device == runtime.device else "auto"
        try:
            with solving_sparingly(len(statistics.hessian())):
                solutions = solver.solve(
                    matrices, statistics, method, ties, fishers, backend, team.Workers()
                )
        except solver.SingularHessian as error:
            fallbacks.add("rtn", f"The Hessian of {names} is {error}: rounded to nearest.")
    solutions = solutions or [solver.nearest(*matrix, method.grid) for matrix in matrices]
    if solutions[0].attempts > 1:
        fallbacks.add("damping", f"The Hessian of {names} needed damping {solutions[0].damping:g}.")
    if not all(solution.quantized.scales.isfinite().all() for solution in solutions):
        raise Refusal(f"The weights of {names} are too large for float16 scales. Skip them.")
    return {k: each.to(runtime.device) for k, each in zip(weights, solutions, strict=True)}
