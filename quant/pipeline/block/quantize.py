"""GPTQ on one block: for each stage, accumulate its Hessian, solve, and put the result in place."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor

from quant.blockwise import InputCapture, Stage
from quant.errors import some
from quant.memory import estimates
from quant.pipeline.block import Block, BlockActivations, GradientStats
from quant.pipeline.block.hessians import Accumulator, Routing, all_reduced
from quant.pipeline.block.rounding import EXPERT_HEADROOM
from quant.pipeline.block.solving import StageSolver, Task
from quant.pipeline.block.tuning import tune_block
from quant.solver import Solution, Statistics
from quant.solver.solve import input_factors

Gather = Callable[[Accumulator], dict[Stage, Statistics]]


def quantize_block(
    block: Block,
    activations: BlockActivations | None,
    gradients: GradientStats,
    solver: StageSolver,
) -> dict[str, Solution]:
    """The solution for each of the block's matrices. Moves `activations` on to the next block."""
    method, dtype, module = solver.method, solver.runtime.dtype, block.load()
    stages = [stage for stage in block.structure.stages if block.schemes.keys() & stage]
    solutions: dict[str, Solution] = {}

    def task(stage: Stage, statistics: Statistics | None) -> Task:
        names = [name for name in stage if name in block.schemes]
        matrices: dict[str, Any] = {
            block.full_name(name): (module.get_submodule(name).weight, block.schemes[name])
            for name in names
        }
        if activations and not statistics:
            solver.fallbacks.add("rtn", f"No token reached {some(matrices)}: rounded to nearest.")
        fold, fishers = block.fold(stage), [gradients.fisher(name) for name in names]
        return Task(matrices, statistics, fold.channels if fold else None, fishers)

    if activations is None:
        for stage in stages:
            solutions |= solver.solve(task(stage, None))
        return solutions

    with ExitStack() as paused:
        original, structure, keep = None, block.structure, activations.paused_batches
        if activations.original:
            copy = block.copy(module)
            original = InputCapture(copy, block.index, structure, activations.original, keep, True)
            paused.callback(original.restart)
        block.rounding.calibrate_caches(module, block.index, activations.quantized, solver.group)
        block.rounding.round_caches(module)
        own = InputCapture(module, block.index, structure, activations.quantized, keep)
        paused.callback(own.restart)
        compared = original if method.target else None
        accumulator = Accumulator(own, compared, method, gradients, activations.first_token_weight)
        for batch, found in _statistics(block, stages, accumulator, activations, solver):
            solved = solver.solve_all([task(stage, found.pop(stage, None)) for stage in batch])
            solutions |= solved
            if method.true_sequential:
                block.set_weights(module, solved, dtype)
        if not method.true_sequential:
            block.set_weights(module, solutions, dtype)

        if original:
            original.finish()
        if original and method.tuning and solutions:
            own.restart()
            outputs = original.activations.hidden
            solutions |= tune_block(block, solutions, own.activations, outputs, gradients, solver)
            block.set_weights(module, solutions, dtype)
        own.finish()
    names = map(block.full_name, chain(*stages))
    return {name: solutions[name] for name in names if name in solutions}


def _statistics(
    block: Block,
    stages: list[Stage],
    accumulator: Accumulator,
    activations: BlockActivations,
    solver: StageSolver,
) -> Iterator[tuple[list[Stage], dict[Stage, Statistics]]]:
    """Each stage, or batch of experts' stages, with the statistics of those that a token reached.

    A stage is accumulated only when it is asked for, and so after earlier ones are quantized.
    """
    method, runtime, room = solver.method, solver.runtime, activations.solver_bytes
    devices = {}
    for stage in stages:
        shape = max(block.shapes[name] for name in stage)
        devices[stage] = estimates.solver_devices(runtime, shape, method, room)
        if devices[stage].solving != runtime.device:
            note = f"Matrices with {shape[1]:,} inputs are solved on the host."
            solver.fallbacks.add("memory", note)

    for moe, consecutive in groupby(stages, block.structure.moe_layers.get):
        routing, members = accumulator.routing(moe) if moe else None, list(consecutive)
        if routing:
            turns = _expert_batches(block, members, solver, room)
        else:
            turns = [[stage] for stage in members] if method.true_sequential else [members]
        for together in turns:
            places = {stage: devices[stage].accumulating for stage in together}
            gather = partial(_gather, places, routing, solver)
            factors = _calibrate(block, together, gather, accumulator, solver)
            found = _gather_rounded(block, together, gather, accumulator, factors)
            for batch in [together] if routing else [[stage] for stage in together]:
                for stage in filter(found.__contains__, batch):
                    found[stage].move(devices[stage].solving)
                yield batch, found


def _gather(
    places: dict[Stage, torch.device],
    routing: Routing | None,
    solver: StageSolver,
    accumulator: Accumulator,
) -> dict[Stage, Statistics]:
    """One pass over all ranks' tokens."""
    if routing:
        found = {k: v for at in places.items() for k, v in routing.stage(*at, accumulator).items()}
    else:
        found = accumulator.stages(places)
    return all_reduced(found, solver.group, solver.runtime.device, next(iter(places.values())))


def _calibrate(
    block: Block, stages: list[Stage], gather: Gather, accumulator: Accumulator, solver: StageSolver
) -> dict[Stage, Tensor]:
    """Settle, on unrounded inputs, what their rounding depends on: the factors, which are returned,
    and the peaks for static scales. It takes a pass of its own, if there is anything to settle."""
    method, rounding, module = solver.method, block.rounding, accumulator.own.block
    rounded = [stage for stage in stages if rounding.inputs.keys() & stage]
    folds = {stage: block.fold(stage) for stage in rounded if method.scales_inputs}
    stored = [block.schemes[name].activations for name in chain(*stages) if name in block.schemes]
    needs_peaks = any(scheme and scheme.is_calibrated for scheme in stored)
    if not (needs_peaks or any(folds.values())):
        return {}
    factors = {}
    for stage, statistics in gather(replace(accumulator, original=None, with_peaks=True)).items():
        names = [name for name in stage if name in block.schemes]
        if needs_peaks:
            headroom = EXPERT_HEADROOM if stage in block.structure.moe_layers else 1
            rounding.peaks.update(dict.fromkeys(names, headroom * statistics.sums["peaks"].cpu()))
        if fold := folds.get(stage):
            matrices: Any = [(module.get_submodule(n).weight, block.schemes[n]) for n in names]
            chosen = input_factors(matrices, statistics, method, fold.channels, solver.group)
            factors[stage] = chosen.to(solver.runtime.device)
    return factors


def _gather_rounded(
    block: Block,
    stages: list[Stage],
    gather: Gather,
    accumulator: Accumulator,
    factors: dict[Stage, Tensor],
) -> dict[Stage, Statistics]:
    """The statistics of the inputs as the runtime will round them, if it does."""
    quantizers = {
        stage: block.rounding.quantizer(name, block.rounding.inputs[name], factors.get(stage))
        for stage in stages
        for name in stage
        if name in block.rounding.inputs
    }
    found = gather(replace(accumulator, quantizers=quantizers))
    for stage, statistics in found.items():
        statistics.factors = factors.get(stage)
    return found


def _expert_batches(
    block: Block, stages: list[Stage], solver: StageSolver, room: float
) -> list[list[Stage]]:
    """A MoE layer's stages, in batches of the same matrices of several experts. Each expert's first
    stage comes before its second."""
    seen = Counter[str]()
    alike: dict[tuple[Any, ...], list[Stage]] = defaultdict(list)
    for stage in stages:
        expert = stage[0].rpartition(".")[0]
        kind = [(name.removeprefix(expert), block.schemes.get(name)) for name in stage]
        alike[seen[expert], block.fold(stage) is None, *kind].append(stage)
        seen[expert] += 1
    batches = []
    for _, own in sorted(alike.items(), key=lambda item: item[0][0]):
        shape = block.shapes[own[0][0]]
        size = estimates.experts_at_once(solver.runtime, shape, solver.method, room)
        batches += [own[start : start + size] for start in range(0, len(own), size)]
    return batches
