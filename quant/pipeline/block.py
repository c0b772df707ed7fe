"""Quantizing one block: for each stage, gather statistics, solve, and put the result in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quant import solver
from quant.console import Fallbacks
from quant.errors import Refusal, some
from quant.pipeline.guides import Guide, read_guide
from quant.pipeline.passes import Passes
from quant.pipeline.plan import Plan
from quant.pipeline.probes import Stage
from quant.pipeline.replay import Stream
from quant.pipeline.tune import tune_block


@dataclass(frozen=True)
class Streams:
    """The calibration windows as they enter a block."""

    quantized: Stream  # through the quantized blocks before it
    original: Stream | None  # through the float blocks, where the method compares the two
    keep: int  # the batches of each that may stay paused between stages
    first_weight: float  # the factor on the errors of a window's first token


def quantize_block(
    plan: Plan, index: int, streams: Streams | None, fallbacks: Fallbacks
) -> dict[str, solver.Solution]:
    """The solution for each of the block's matrices, by full name. Moves `streams` past it."""
    source, method, layout = plan.source, plan.method, plan.blocks[index]
    block, prefix, guide = source.block(index), source.block_names[index], read_guide(plan, index)
    own = original = None
    if streams:
        keep = streams.keep if method.true_sequential else 0
        own = Passes(block, index, layout, streams.quantized, keep)
        if streams.original:
            original = Passes(source.block(index), index, layout, streams.original, keep, past=True)

    def replace_weights(solved: dict[str, solver.Solution]) -> None:
        for name, solution in solved.items():
            _weight(block, name.removeprefix(f"{prefix}.")).copy_(solution.weight())

    stages = [s for s in layout.stages if any(f"{prefix}.{name}" in plan.schemes for name in s)]
    solutions: dict[str, solver.Solution] = {}
    for together in [[stage] for stage in stages] if method.true_sequential else [stages]:
        compared = original if method.target else None
        gathered = (
            _gather(together, own, compared, guide, streams.first_weight) if own and streams else {}
        )
        for stage in together:
            names = [name for name in stage if f"{prefix}.{name}" in plan.schemes]
            weights = {f"{prefix}.{name}": _weight(block, name).float() for name in names}
            if own and stage not in gathered:
                fallbacks.add("rtn", f"No token reached {some(weights)}: rounded to nearest.")
            fold, fishers = plan.fold(index, stage), [guide.fisher(name) for name in names]
            ties = fold.channels if fold else None
            solved = solve_stage(plan, weights, gathered.pop(stage, None), fallbacks, ties, fishers)
            replace_weights(solved)
            solutions |= solved

    if original:
        original.finish()
    if own and original and method.tuning and solutions:
        own.restart()
        wanted = original.stream.hidden
        solutions = tune_block(plan, method.tuning, index, solutions, own.stream, wanted, guide)
        replace_weights(solutions)
    if own:
        own.finish()
    return solutions


def _weight(block: nn.Module, name: str) -> Any:
    return block.get_submodule(name).weight


def _gather(
    stages: list[Stage], own: Passes, original: Passes | None, guide: Guide, first_weight: float
) -> dict[Stage, solver.Statistics]:
    """The statistics of each stage that a token reaches, summed in the order of the batches."""
    found: dict[Stage, solver.Statistics] = {}
    for batch, tokens in enumerate(own.stream.token_spans()):
        for stage in stages:
            if (y := own.inputs(batch, stage[0])) is None:
                continue
            if stage not in found:
                found[stage] = solver.Statistics(y.shape[1], y.device)
            if len(y) != tokens.stop - tokens.start:  # an expert: the float model routes otherwise
                found[stage].add(y)
                continue
            x = original.inputs(batch, stage[0]) if original else None
            x = x if x is not None and x.shape == y.shape else None
            weighting, gap = guide.method.weighting, None
            base = torch.ones(len(y), device=y.device) if weighting else None
            if stage[0] in own.layout.writers and (weighting or guide.method.follows_residual):
                before, layer = own.residual(batch), own.block.get_submodule(stage[0])
                after = before + layer.forward(y)
                if original and x is not None and guide.method.follows_residual:
                    x, gap = None, original.residual(batch).sub_(after)
                if weighting:  # by the larger: some layers make or cancel huge activations
                    base = weighting.weights(torch.maximum(before.abs_(), after.abs_()))
            if base is not None:
                base[:: own.stream.hidden.shape(batch)[1]] *= first_weight
            if not own.stream.holds_openings(batch):
                base = guide.token_weights(stage, tokens, base)
            found[stage].add(y, x, gap, base)
        for passes in filter(None, (own, original)):
            passes.release(batch)
    return found


def solve_stage(
    plan: Plan,
    weights: dict[str, Tensor],
    statistics: solver.Statistics | None,
    fallbacks: Fallbacks,
    ties: Tensor | None = None,
    fishers: Sequence[Tensor | None] = (),
) -> dict[str, solver.Solution]:
    """`solver.solve` on the named matrices, with every retry and fallback put on record."""
    method, names = plan.method, some(weights)
    matrices = [(weight, plan.schemes[name]) for name, weight in weights.items()]
    solutions = None
    if statistics:
        if not statistics.hessian().isfinite().all():
            raise Refusal(
                f"The inputs of {names} hold a NaN or an infinity, which no damping can mend. "
                "If the model runs in float16, use dtype=float32."
            )
        if method.rounding and (dead := int((statistics.hessian().diagonal() == 0).sum())):
            fallbacks.add("dead", f"{dead} inputs of {names} were always 0: rounded to nearest.")
        try:
            solutions = solver.solve(
                matrices, statistics, method, ties, fishers, plan.source.runtime.backend.name
            )
        except solver.SingularHessian as error:
            fallbacks.add("rtn", f"The Hessian of {names} is {error}: rounded to nearest.")
    solutions = solutions or [solver.nearest(*matrix, method.grid) for matrix in matrices]
    if solutions[0].attempts > 1:
        fallbacks.add("damping", f"The Hessian of {names} needed damping {solutions[0].damping:g}.")
    if not all(solution.quantized.scales.isfinite().all() for solution in solutions):
        raise Refusal(f"The weights of {names} are too large for float16 scales. Skip them.")
    return dict(zip(weights, solutions, strict=True))
