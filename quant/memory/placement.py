"""Where the sequential pass keeps its activations under a memory budget."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from quant.data.calibration import LEAST_TOKENS
from quant.memory import estimates
from quant.memory.budget import Budget
from quant.model import ModelSpec
from quant.model.experts import find_experts
from quant.solver import Method

Places = list[torch.device | None]  # for the quantized model, then the float one; None is a file


@dataclass(frozen=True)
class Placement:
    activations: Places
    expert_inputs: Places  # of a MoE layer
    paused_batches: int  # how many forward passes may stay paused between stages
    solver_bytes: float  # the GPU memory that is left for the solver
    reads_ahead: bool  # whether the next block waits on the GPU


def place_activations(
    model: ModelSpec, windows: Tensor, method: Method, budget: Budget, with_head: bool = False
) -> Placement:
    """Spend `budget` on the sequential pass over `windows`. Refuses if it falls short."""
    runtime, copies = model.runtime, 1 + method.follows_float_model
    peaks = estimates.sequential_bytes(model, windows, method, budget.gpu, with_head)
    room = budget.gpu - estimates.block_bytes(model, method)
    room -= estimates.forward_bytes(model, windows, method)
    budget.reserve(peaks["cuda"], "Quantizing", "cuda")
    budget.reserve(peaks["cpu"], "Quantizing", "cpu")
    if not windows.numel():
        return Placement([], [], 0, room, hold_next_block(model, budget))
    places = [budget.place(estimates.hidden_bytes(model, windows)) for _ in range(copies)]
    experts = [_expert_place(model, windows, budget) for _ in range(copies)]
    length = windows.shape[1]
    batches = -(-len(windows) // runtime.batch_size(length)) + 1  # and one of first tokens
    if budget.allowance < math.inf and runtime.device.type == "cpu":
        batches = min(batches, LEAST_TOKENS // runtime.batch_size(length) // length + 2)
    wanted = batches if method.true_sequential else 0
    paused = budget.hold(copies * estimates.paused_bytes(model, windows), wanted)
    return Placement(places, experts, paused, room, hold_next_block(model, budget))


def _expert_place(model: ModelSpec, windows: Tensor, budget: Budget) -> torch.device | None:
    """Experts read scattered rows, which is slow from a file, so any free memory may hold them."""
    if not find_experts(model.skeleton):
        return None
    allowance, budget.allowance = budget.allowance, math.inf
    place = budget.place(estimates.hidden_bytes(model, windows))
    budget.allowance = allowance
    return place


def hold_next_block(model: ModelSpec, budget: Budget) -> bool:
    """Set aside room, if there is any, to read a block while a GPU works on the one before."""
    count = estimates.float_block_bytes(model)
    fits = model.runtime.device.type == "cuda" and 2 * count <= budget.host
    if not (fits and budget.hold(count, 1)):
        return False
    budget.reserve(2 * count, "Reading ahead", "cpu")  # as it is read, and pinned
    return True
