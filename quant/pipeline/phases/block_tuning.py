"""Gradient tuning of solved blocks: one block on its output, or all of them on the end loss."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from quant.blockwise.activations import BatchStore
from quant.blockwise.backward import OUTPUT, Tape
from quant.blockwise.replay import Activations, ModelEnds
from quant.memory import estimates
from quant.memory.budget import HEADROOM, Budget
from quant.pipeline import entries
from quant.pipeline.phases.gradients import GradientStats
from quant.pipeline.plan import Plan
from quant.solver import BlockTuning, Distillation, Solution
from quant.solver.tuning import Trainable, TunableMatrix
from quant.utils import distributed
from quant.utils.console import Fallbacks, progress

CHECKED_BATCHES = 8  # one in this many is left out of block tuning, and judges it


def _tunable(
    plan: Plan,
    index: int,
    solutions: dict[str, Solution],
    knobs: dict[str, Trainable],
    with_codes: bool,
) -> nn.Module:
    """A block whose solved matrices follow `knobs`. Knobs that are missing are added, at zero."""
    block, prefix = plan.source.block(index), plan.source.block_names[index]
    zeros = partial(torch.zeros, device=plan.source.runtime.device, requires_grad=True)
    for stage in plan.blocks[index].stages:
        fold = plan.fold(index, stage)
        ties = fold.channels.to(plan.source.runtime.device) if fold else None
        factors = None if ties is None else zeros(int(ties.max()) + 1)
        for local in stage:
            name = f"{prefix}.{local}"
            if solution := solutions.get(name):
                start, scheme = solution.quantized, plan.schemes[name]
                if name not in knobs:
                    codes = zeros(start.codes.shape) if with_codes else None
                    scales = zeros(start.scales.shape)
                    knobs[name] = Trainable(scheme.bits, scales, factors, ties, codes)
                bias: Any = block.get_submodule(local).bias
                block.set_submodule(local, TunableMatrix(solution, scheme, knobs[name], bias))
    return block


def _tuned(block: nn.Module, prefix: str) -> dict[str, Solution]:
    layers = block.named_modules(prefix=prefix)
    return {name: layer.tuned() for name, layer in layers if isinstance(layer, TunableMatrix)}


def _shuffled(batches: list[int], passes: float, seed: int) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    order = []
    for _ in range(math.ceil(passes)):
        order += [batches[i] for i in torch.randperm(len(batches), generator=generator)]
    steps = min(distributed.all_gather(math.ceil(passes * len(batches))))  # processes step together
    return order[:steps]


def _pool_gradients(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """The gradients, summed over all processes."""
    knobs = [knob for group in optimizer.param_groups for knob in group["params"]]
    if distributed.world_size() > 1:
        for knob in knobs:
            if knob.grad is None:
                knob.grad = torch.zeros_like(knob)
            distributed.all_reduce(knob.grad)
    return [knob.grad for knob in knobs if knob.grad is not None]


def tune_block(
    plan: Plan,
    tuning: BlockTuning,
    index: int,
    solutions: dict[str, Solution],
    inputs: Activations,
    wanted: BatchStore,
    guide: GradientStats,
) -> dict[str, Solution]:
    """Solutions whose block turns `inputs` more nearly into `wanted`, the float model's outputs.

    If the batches that were left out say otherwise, `solutions` come back as they were.
    """
    knobs: dict[str, Trainable] = {}
    block = _tunable(plan, index, solutions, knobs, with_codes=tuning.code_rate > 0)
    metric = guide.fisher(OUTPUT)
    if metric is not None:
        metric = (metric / metric.diagonal().mean()).to(plan.source.runtime.dtype)
    spans = inputs.token_spans()

    def loss(batch: int) -> Tensor:
        """The mean over tokens of e S eᵀ, for the weighted error e of the block's output."""
        target = wanted[batch].flatten(0, -2)
        error = inputs.call(batch, index).run(block, inputs.hidden[batch]).flatten(0, -2) - target
        base = plan.method.weighting.weights(target.float()) if plan.method.weighting else None
        weights = guide.token_weights((OUTPUT,), spans[batch], base)
        if weights is not None:
            error = error * (weights / weights.mean()).to(error)[:, None]
        weighted = error if metric is None else error @ metric
        return (weighted.float() * error).sum(1).mean()

    def checked_loss() -> float:
        return sum(distributed.all_gather(sum(float(loss(batch)) for batch in checked)))

    every = [batch for batch in range(len(inputs)) if not inputs.holds_openings(batch)]
    checked = every[CHECKED_BATCHES - 1 :: CHECKED_BATCHES] or every[-1:]
    trained = [batch for batch in every if batch not in checked] or checked
    steps = _shuffled(trained, tuning.passes, seed=index)
    before = checked_loss()
    optimizer, schedule = tuning.optimizer(knobs, len(steps))
    for batch in steps:
        with torch.enable_grad():
            loss(batch).backward()
        _pool_gradients(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    after = checked_loss()
    gain = 1 - after / before if after < before else 0.0
    result = _tuned(block, plan.source.block_names[index]) if gain else solutions
    return {name: replace(result[name], tuning_gain=gain) for name in solutions}


def distill(
    plan: Plan, settings: Distillation, teacher: BatchStore, fallbacks: Fallbacks
) -> Iterator[dict[str, Solution]]:
    """Each journaled block's solutions, with scales tuned on KL through the whole model.

    `teacher` holds the float model's last hidden states. Blocks stay in memory if they fit there,
    and are otherwise read again for each step.
    """
    source, windows = plan.source, plan.own_windows
    shell, device, count = ModelEnds(source), source.runtime.device, len(plan.blocks)
    batches = windows.split(source.runtime.batch_size(windows.shape[1]))
    knobs: dict[str, Trainable] = {}

    def load(index: int) -> nn.Module:
        return _tunable(plan, index, entries.read_solutions(plan, index), knobs, with_codes=False)

    budget = Budget.measure(plan.config, source.runtime)
    place = budget.place((count + 1) * estimates.hidden(source, batches[0]))
    if all(distributed.all_gather(estimates.distilling(source) <= HEADROOM * budget.on_device)):
        load = cache(load)
    else:
        fallbacks.add(
            "memory",
            "The model does not fit in memory, so distillation reads each block at each step.",
        )
    for index in range(count):
        load(index)

    steps = _shuffled(list(range(len(batches))), settings.passes, seed=0)
    optimizer, schedule = settings.optimizer(knobs, len(steps))
    for batch in progress(steps, "Distilling"):
        tape = Tape(shell, batches[batch], partial(BatchStore, place, device, plan.journal.scratch))
        tape.forward(map(load, range(count)))
        wanted = [chunk for window in teacher[batch] for chunk in window.split(shell.chunk_length)]
        tape.turn(partial(_kl_gradient, shell, iter(wanted)))
        for index in reversed(range(count)):
            list(tape.backward(load(index)))
        if all(gradient.isfinite().all() for gradient in _pool_gradients(optimizer)):
            optimizer.step()
        else:
            fallbacks.add("tuning", "A step of distillation overflowed, and was left out.")
        optimizer.zero_grad()
        schedule.step()
    for index in range(count):
        yield _tuned(load(index), source.block_names[index])


def _kl_gradient(shell: ModelEnds, teacher: Iterator[Tensor], logits: Tensor) -> Tensor:
    """The gradient of KL(p ‖ q) at the student's logits is q − p."""
    with torch.no_grad():
        p = shell.leave(next(teacher)[None])[0].float().softmax(-1)
        return logits.float().softmax(-1).sub_(p)
