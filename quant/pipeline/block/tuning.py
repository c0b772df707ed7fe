"""Tuning a quantized block by gradient descent, so that its output nears the float block's."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quant.blockwise import OUTPUT, Activations, BatchStore
from quant.pipeline.block import Block, GradientStats
from quant.pipeline.block.solving import StageSolver
from quant.solver import Solution
from quant.solver.activations import Quantizer
from quant.solver.trellis import TrellisQuantized
from quant.solver.tuning import Trainable, TunableMatrix, TunableTrellis
from quant.utils.distributed import ProcessGroup

HELD_OUT = 8  # one batch in this many is left out of the tuning, and judges it


def tune_block(
    block: Block,
    solutions: dict[str, Solution],
    inputs: Activations,
    float_outputs: BatchStore,
    gradients: GradientStats,
    solver: StageSolver,
) -> dict[str, Solution]:
    """Solutions whose block turns `inputs` more nearly into `float_outputs`.

    If the held-out batches say otherwise, `solutions` come back as they were.
    """
    tuning, weighting, group = solver.method.tuning, solver.method.weighting, solver.group
    assert tuning is not None
    trainable: dict[str, Trainable] = {}
    module = tunable(block, solutions, trainable, with_codes=tuning.code_rate > 0)
    metric = gradients.fisher(OUTPUT)
    if metric is not None and metric.dim() == 1:  # several streams are too wide for a whole one
        metric = None
    if metric is not None:
        metric = (metric / metric.diagonal().mean()).to(solver.runtime.dtype)
    spans = inputs.token_spans()

    def loss(batch: int) -> Tensor:
        """The mean over tokens of e S eᵀ, for the weighted error e of the block's output."""
        wanted = float_outputs[batch].flatten(0, -2)
        output = inputs.call(batch, block.index).run(module, inputs.hidden[batch])
        error = output.flatten(0, -2) - wanted
        base = weighting.weights(wanted.float()) if weighting else None
        weights = gradients.token_weights((OUTPUT,), spans[batch], base)
        if weights is not None:
            error = error * (weights / weights.mean()).to(error)[:, None]
        weighted = error if metric is None else error @ metric
        return (weighted.float() * error).sum(1).mean()

    def held_out_loss() -> float:
        return sum(group.all_gather(sum(float(loss(batch)) for batch in held_out)))

    every = [batch for batch in range(len(inputs)) if not inputs.holds_first_tokens(batch)]
    held_out = every[HELD_OUT - 1 :: HELD_OUT] or every[-1:]
    trained = [batch for batch in every if batch not in held_out] or held_out
    steps = shuffled(trained, tuning.passes, block.index, group)
    before = held_out_loss()
    optimizer, schedule = tuning.optimizer(trainable, len(steps))
    for batch in steps:
        with torch.enable_grad():
            loss(batch).backward()
        all_reduce_gradients(optimizer, group)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    after = held_out_loss()
    gain = 1 - after / before if after < before else 0.0
    result = tuned(block, module) if gain else solutions
    return {name: replace(result[name], tuning_gain=gain) for name in solutions}


def tunable(
    block: Block, solutions: dict[str, Solution], trainable: dict[str, Trainable], with_codes: bool
) -> nn.Module:
    """The block with its solved matrices as functions of `trainable`, which gains any it lacks."""
    module = block.load()
    block.rounding.round_caches(module)
    for stage in block.structure.stages:
        fold, factors, ties = block.fold(stage), None, None
        for local in stage:
            if not (solution := solutions.get(name := block.full_name(local))):
                continue
            start, scheme = solution.quantized, block.schemes[local]
            zeros = partial(torch.zeros, device=start.scales.device, requires_grad=True)
            bias: Any = module.get_submodule(local).bias
            if isinstance(start, TrellisQuantized):
                if name not in trainable:
                    m, n = start.shape
                    trainable[name] = Trainable(scheme.bits, zeros(m, 1), zeros(n), None, None)
                module.set_submodule(local, TunableTrellis(solution, trainable[name], bias))
                continue
            if name not in trainable:
                if fold and ties is None:  # a stage shares them
                    ties = fold.channels.to(start.scales.device)
                    factors = zeros(int(fold.channels.max()) + 1)
                scales = zeros(start.scales.shape)
                codes = zeros(start.codes.shape) if with_codes else None
                trainable[name] = Trainable(scheme.bits, scales, factors, ties, codes)
            module.set_submodule(local, TunableMatrix(solution, scheme, trainable[name], bias))
    for local, inputs in block.rounding.inputs.items():
        if solution := solutions.get(block.full_name(local)):
            hook = partial(_round_inputs, block.rounding.quantizer(local, inputs, solution.factors))
            module.get_submodule(local).register_forward_pre_hook(hook)
    return module


def _round_inputs(quantizer: Quantizer, layer: nn.Module, args: tuple[Tensor]) -> Tensor:
    """Under the factors as they have been tuned so far."""
    factors = layer.factors() if isinstance(layer, TunableMatrix) else None
    return replace(quantizer, factors=factors)(args[0])


def tuned(block: Block, module: nn.Module) -> dict[str, Solution]:
    """The solutions that a `tunable` block now stands for."""
    layers = module.named_modules(prefix=block.name)
    return {
        name: layer.tuned()
        for name, layer in layers
        if isinstance(layer, TunableMatrix | TunableTrellis)
    }


def shuffled(batches: list[int], passes: float, seed: int, group: ProcessGroup) -> list[int]:
    """The batch of each step. All ranks take the same number of steps."""
    generator = torch.Generator().manual_seed(seed)
    order = []
    for _ in range(math.ceil(passes)):
        order += [batches[i] for i in torch.randperm(len(batches), generator=generator)]
    return order[: min(group.all_gather(math.ceil(passes * len(batches))))]


def all_reduce_gradients(optimizer: torch.optim.Optimizer, group: ProcessGroup) -> list[Tensor]:
    """Sum the gradients over all ranks, and return them."""
    parameters = [each for own in optimizer.param_groups for each in own["params"]]
    if group.world_size > 1:
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            group.all_reduce(parameter.grad)
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
