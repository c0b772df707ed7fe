"""How long a run will take, from a count of its operations.

Elementwise work is counted too, as the operations of a matrix product that take as long. The
figures for a CPU are measured, and those for a GPU follow from its memory's bandwidth.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from quant.memory import Budget, estimates, place_activations
from quant.model import ModelSpec
from quant.pipeline.plan import Workload
from quant.solver import Method
from quant.solver.batch import batch_size
from quant.solver.curvature import WINDOW
from quant.solver.strips import WEIGHTS_AT_ONCE
from quant.utils.devices import Runtime, product_speed
from quant_kernels.trellis import TILE

EFFICIENCY = 0.85  # the share of a square product's speed that those of other shapes reach
RESTARTS = 3.3  # forward passes through a block for a batch that is not kept paused
ACTIVATION = {"cpu": 500, "cuda": 2400}  # for each value in a pass: norms, gates and additions
WEIGHT = 2800  # for each weight: fitting its grid, rounding it and packing it
ENTRY = 1200  # for each entry of H, each time that it is mirrored, permuted or copied
SEARCH = {"cpu": 3.5e5, "reference": 5e7}  # for each weight of a trellis: a Viterbi step
TF32 = 1 / 6  # what a product costs a GPU in refinement and gain, as a share of float32's
COLUMN_SECONDS, PIVOT_SECONDS = 1e-6, 30e-6  # assumed for a GPU's sequential steps
RING_SECONDS, MULTIPROCESSORS = 0.8e-3, 132  # and for its Viterbi search, as on an H100
DISK_SPEED = 2e9  # bytes a second


class Speeds(NamedTuple):
    """Of a matrix product, in FLOP/s."""

    forward: float  # in the model's dtype
    solver: float  # in float32

    @classmethod
    def measure(cls, runtime: Runtime) -> "Speeds":
        forward = product_speed(runtime.device, runtime.dtype, runtime.int16_products)
        return cls(forward, product_speed(runtime.device, torch.float32, False))


def forward_seconds(model: ModelSpec, windows: Tensor, with_head: bool = False) -> float:
    """One forward pass over `windows` [windows, length]."""
    each = _forward_operations(model, windows.shape[1])
    if with_head:
        activation = ACTIVATION[model.runtime.device.type]
        each += model.vocab_size * (2 * model.hidden_size + activation / 2)
    return windows.numel() * each / Speeds.measure(model.runtime).forward / EFFICIENCY


def sequential_seconds(
    work: Workload, budget: Budget | None = None, speeds: Speeds | None = None
) -> float:
    """The sequential pass on one rank; by default, with this machine's memory and speeds."""
    model, method, windows, ranks = work.source, work.method, work.rank_windows, work.world_size
    budget = budget or Budget.measure(work.config, model.runtime, fresh=True)
    speeds = speeds or Speeds.measure(model.runtime)
    is_gpu, experts = model.runtime.device.type == "cuda", estimates.expert_count(model)
    solving = waiting = 0.0
    for name in filter(work.schemes.by_name.__contains__, model.block_shapes):
        m, n = model.block_shapes[name]
        length = work.schemes.by_name[name].group_length(n)
        own = 1 if method.transform else _hessian_share(model, n)
        solving += own * _on_hessian(n, method)
        solving += m * n * _on_weight(n, length, method, is_gpu) / ranks
        if is_gpu and method.rounding and not method.transform:
            together = min(experts, batch_size((m, n), method)) if ".experts." in name else 1
            waiting += _column_seconds((m, n), length, method, ranks) / together
            waiting += own * n * PIVOT_SECONDS * method.order_copies_hessian
    waiting += search_seconds(work, model.block_shapes, speeds)
    paused = place_activations(model, windows, method, budget).paused_batches
    computing = _on_tokens(model, windows, method, paused) / speeds.forward
    computing += solving / speeds.solver
    reading = len(model.block_names) * estimates.float_block_bytes(model) / DISK_SPEED
    return reading + computing / EFFICIENCY + waiting


def search_seconds(work: Workload, names: Iterable[str], speeds: Speeds | None = None) -> float:
    """The Viterbi search for those of the named matrices that get trellis codes."""
    method, runtime, total = work.method, work.source.runtime, 0.0
    if not method.transform:
        return total
    speeds = speeds or Speeds.measure(runtime)
    for m, n in (work.source.shapes[name] for name in names if name in work.schemes.by_name):
        rows = m / work.world_size
        if runtime.backend.name == "triton":  # a launch for each 16 columns, of each set of rows
            sets = getattr(method.guidance, "row_sets", 1)
            rounds = max(1.5, math.ceil(rows / TILE / sets / MULTIPROCESSORS))
            total += n / TILE * sets * rounds * RING_SECONDS
        else:
            total += rows * n * SEARCH[runtime.backend.name] / speeds.solver
    return total


def _matrices(model: ModelSpec) -> Iterator[tuple[int, int, float]]:
    """Each one's outputs and inputs, and the share of the tokens that it sees."""
    chosen = getattr(model.skeleton.config.get_text_config(), "num_experts_per_tok", None) or 1
    routed = min(chosen / estimates.expert_count(model), 1)
    for name, (m, n) in model.block_shapes.items():
        yield m, n, routed if ".experts." in name else 1


def _hessian_share(model: ModelSpec, inputs: int) -> float:
    """A matrix's share of the work on its Hessian: q, k and v have one, as do gate and up."""
    return 0.5 if inputs == model.hidden_size else 1


def _forward_operations(model: ModelSpec, length: int) -> float:
    """One token's operations in all blocks, in a window of that length."""
    activation = ACTIVATION[model.runtime.device.type]
    total = 3.0 * length * model.hidden_size * len(model.block_names)  # attention, which is slower
    for m, n, reached in _matrices(model):
        total += reached * (2 * m * n + activation * (m + n))
    return total


def _on_tokens(model: ModelSpec, windows: Tensor, method: Method, paused_batches: int) -> float:
    """The operations of the forward passes over `windows`, and of accumulating the Hessians."""
    length, hessians = windows.shape[1], 0.0
    for m, n, reached in _matrices(model):
        each = n * (n + (2 * min(m, n) if method.target else 0))
        is_compared = m == model.hidden_size and (method.weighting or method.follows_residual)
        hessians += reached * (_hessian_share(model, n) * each + bool(is_compared) * 2 * m * n)

    paused_windows = paused_batches * model.runtime.batch_size(max(length, 1))
    paused = min(1, paused_windows / max(len(windows), 1))
    again = RESTARTS if method.true_sequential else 2
    passes = (1 + method.follows_float_model) * (paused + (1 - paused) * again)
    passes += 3.5 * method.tuning.passes + 1 if method.tuning else 0
    return windows.numel() * (passes * _forward_operations(model, length) + hessians)


def _on_hessian(n: int, method: Method) -> float:
    """The operations on a Hessian [n, n]. Dividing by it is counted with the rows."""
    if method.rounding is None:
        return 0
    factorings = 1 + bool(method.target) + 2 * method.order_copies_hessian
    windowed = bool(method.scaling) * 2 * n * min(n, WINDOW) ** 2 / 3
    return factorings * (n**3 / 3 + ENTRY * n * n) + windowed


def _on_weight(n: int, length: int, method: Method, is_gpu: bool) -> float:
    """The solver's operations for each weight of a row of n, in groups of that length."""
    total = float(WEIGHT)
    if method.searches_grids and not method.transform:
        # Short groups have more candidates, and long ones longer trials.
        each = 3600 / length + (length + 10 if method.takes_whole_groups(length) else 140)
        total += method.grid_candidates * each
    if method.rounding is None:
        return total
    rounds = method.refinement_rounds
    refits = rounds * method.refits_scales
    total += rounds * (4000 if is_gpu else 1000) + refits * 4700 + bool(method.gain) * 1700
    exact = 1 + 2 * bool(method.target)  # products with a triangle of H's size
    rough = bool(rounds or method.gain) + 3 * refits + bool(method.gain) + 2 * rounds * is_gpu
    return total + n * (exact + rough * (TF32 if is_gpu else 1))


def _column_seconds(shape: tuple[int, int], length: int, method: Method, ranks: int) -> float:
    """The seconds that a GPU spends going through a matrix column by column."""
    m, n = shape
    sweeps = 1 + method.refinement_rounds + 2 * method.takes_whole_groups(length)
    return n * COLUMN_SECONDS * sweeps * math.ceil(m * n / WEIGHTS_AT_ONCE["cuda"] / ranks)
