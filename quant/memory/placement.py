"""Where the sequential pass keeps its activations under a memory budget."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quant.data.calibration import LEAST_TOKENS
from quant.memory import estimates
from quant.memory.budget import Budget
from quant.model.experts import find_experts
from quant.model.spec import ModelSpec
from quant.solver import Method


@dataclass(frozen=True)
class ActivationPlacement:
    """How the walk spends its budget."""

    places: list[torch.device | None]  # of each stream's hidden states; None is a file
    keep: int  # the batches of each stream that stay paused between stages
    room: float  # for the solver on a GPU
    left: Budget
    reads_ahead: bool = False  # whether the next block waits on the GPU
    expert_places: tuple[torch.device | None, ...] = (None, None)  # of each stream's MoE inputs


def place_activations(
    model: ModelSpec, windows: Tensor, method: Method, budget: Budget, with_tables: bool = False
) -> ActivationPlacement:
    """Spend a copy of `budget` on the walk over `windows`. Refuses if it falls short."""
    budget, runtime = replace(budget), model.runtime
    streams = 1 + method.follows_float_model
    peaks = estimates.quantizing(model, windows, method, budget.gpu, with_tables)
    room = (
        budget.gpu
        - estimates.block_bytes(model, method)
        - estimates.forward_bytes(model, windows, method)
    )
    budget.reserve(peaks["cuda"], "Quantizing", "cuda")
    budget.reserve(peaks["cpu"], "Quantizing", "cpu")
    if not windows.numel():
        return ActivationPlacement([], 0, room, budget, hold_next_block(model, budget))
    places = [budget.place(estimates.hidden(model, windows)) for _ in range(streams)]
    experts = tuple(_expert_place(model, windows, budget) for _ in range(streams))
    length = windows.shape[1]
    batches = -(-len(windows) // runtime.batch_size(length)) + 1  # and the openings
    if budget.allowance < math.inf and runtime.device.type == "cpu":
        batches = min(batches, LEAST_TOKENS // runtime.batch_size(length) // length + 2)
    wanted = batches if method.true_sequential else 0
    keep = budget.hold(streams * estimates.paused_pass(model, windows), wanted)
    return ActivationPlacement(places, keep, room, budget, hold_next_block(model, budget), experts)


def _expert_place(model: ModelSpec, windows: Tensor, budget: Budget) -> torch.device | None:
    """Experts read scattered rows, which is slow from a file, so any free memory may hold them."""
    if not find_experts(model.skeleton):
        return None
    allowance, budget.allowance = budget.allowance, math.inf
    place = budget.place(estimates.hidden(model, windows))
    budget.allowance = allowance
    return place


def hold_next_block(model: ModelSpec, budget: Budget) -> bool:
    """Set aside room, if there is any, to read a block while a GPU works on the one before."""
    count = estimates.block(model)
    fits = model.runtime.device.type == "cuda" and 2 * count <= budget.host
    if not (fits and budget.hold(count, 1)):
        return False
    budget.reserve(2 * count, "Reading ahead", "cpu")  # as it is read, and pinned
    return True
