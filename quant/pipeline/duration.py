"""How long a run will take, from a count of its operations.

Work on single values is counted too, as the operations of a matrix product that take as long. The
figures for a CPU are measured, and those for a GPU follow from its memory's bandwidth.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from quant.config import RunConfig
from quant.data import self_sampled
from quant.data.calibration import Calibration
from quant.memory import estimates
from quant.memory.budget import Budget
from quant.memory.placement import ActivationPlacement, place_activations
from quant.model.experts import find_experts
from quant.model.spec import ModelSpec
from quant.pipeline.phases import mixed_precision
from quant.pipeline.schemes import Choice
from quant.solver import Method, Scheme
from quant.solver.batch import batch_size
from quant.solver.curvature import WINDOW
from quant.solver.strips import elements_at_once
from quant.utils import distributed
from quant.utils.devices import product_speed

EFFICIENCY = 0.85  # the share of a square product's speed that those of other shapes reach
RESTARTS = 3.3  # forward passes through a block for a batch that is not kept paused
ACTIVATION = {"cpu": 500, "cuda": 2400}  # for each value in a pass: norms, gates and additions
WEIGHT = 2800  # for each weight: fitting its grid, rounding it and packing it
ENTRY = 1200  # for each entry of H, each time that it is mirrored, permuted or copied
TF32 = 1 / 6  # what a product costs a GPU in refinement and gain, as a share of float32's
COLUMN_SECONDS, PIVOT_SECONDS = 1e-6, 30e-6  # assumed for a GPU's sequential steps
DISK_SPEED = 2e9  # bytes a second


class Speeds(NamedTuple):
    """Of a matrix product, in FLOP/s."""

    passes: float  # in the model's type
    solver: float  # in float32


def _experts(model: ModelSpec) -> int:
    return max((each.num_experts for each in find_experts(model.skeleton).values()), default=1)


def _matrices(model: ModelSpec) -> Iterator[tuple[int, int, float]]:
    """Each one's outputs and inputs, and the share of the tokens that it sees."""
    chosen = getattr(model.skeleton.config.get_text_config(), "num_experts_per_tok", None) or 1
    routed = min(chosen / _experts(model), 1)
    for name, (m, n) in model.block_shapes.items():
        yield m, n, routed if ".experts." in name else 1


def _own_share(model: ModelSpec, inputs: int) -> float:
    """Of the work on its Hessian: q, k and v share theirs, as do gate and up."""
    return 0.5 if inputs == model.hidden_size else 1


def _forward(model: ModelSpec, length: int) -> float:
    """One token's operations in all blocks, in a window of that length."""
    activation = ACTIVATION[model.runtime.device.type]
    total = 3.0 * length * model.hidden_size * len(model.block_names)  # attention, which is slower
    for m, n, reached in _matrices(model):
        total += reached * (2 * m * n + activation * (m + n))
    return total


def _on_tokens(
    model: ModelSpec, windows: Tensor, method: Method, layout: ActivationPlacement
) -> float:
    """The operations of the passes over `windows`, and of the sums."""
    length, sums = windows.shape[1], 0.0
    for m, n, reached in _matrices(model):
        each = n * (n + (2 * min(m, n) if method.target else 0))
        is_compared = m == model.hidden_size and (method.weighting or method.follows_residual)
        sums += reached * (_own_share(model, n) * each + bool(is_compared) * 2 * m * n)

    paused = min(1, layout.keep * model.runtime.batch_size(max(length, 1)) / max(len(windows), 1))
    again = RESTARTS if method.true_sequential else 2
    passes = (1 + method.follows_float_model) * (paused + (1 - paused) * again)
    passes += 3.5 if method.guidance else 0
    passes += 3.5 * method.tuning.passes + 1 if method.tuning else 0
    passes += 6 * method.distillation.passes if method.distillation else 0
    return windows.numel() * (passes * _forward(model, length) + sums)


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
    if method.searches_grids:  # short groups have more candidates, and long ones longer trials
        each = 3600 / length + (length + 10 if _has_trials(method, length) else 140)
        total += 2 * getattr(method.grid, "steps", 32) * each
    if method.rounding is None:
        return total
    rounds = _rounds(method)
    refits = rounds * bool(getattr(method.refinement, "refit", False))
    total += rounds * (4000 if is_gpu else 1000) + refits * 4700 + bool(method.gain) * 1700
    exact = 1 + 2 * bool(method.target)  # products with a triangle of H's size
    rough = bool(rounds or method.gain) + 3 * refits + bool(method.gain) + 2 * rounds * is_gpu
    return total + n * (exact + rough * (TF32 if is_gpu else 1))


def _has_trials(method: Method, length: int) -> bool:
    asks = getattr(method.rounding, "takes_whole_groups", None)
    return bool(asks and asks(method.grid, length))


def _rounds(method: Method) -> int:
    return getattr(method.refinement, "rounds", 1) if method.refinement else 0


def _waiting(shape: tuple[int, int], length: int, method: Method, processes: int) -> float:
    """The seconds that a GPU spends going through a matrix column by column."""
    m, n = shape
    sweeps = 1 + _rounds(method) + 2 * _has_trials(method, length)
    return n * COLUMN_SECONDS * sweeps * math.ceil(m * n / elements_at_once("cuda") / processes)


def walk_seconds(
    model: ModelSpec,
    windows: Tensor,
    method: Method,
    schemes: Mapping[str, Scheme],
    layout: ActivationPlacement,
    processes: int,
    speeds: Speeds,
) -> float:
    """For one process, with its own `windows`. A matrix that is not in `schemes` is skipped."""
    is_gpu, experts = model.runtime.device.type == "cuda", _experts(model)
    solver = waiting = 0.0
    for name in filter(schemes.__contains__, model.block_shapes):
        m, n = model.block_shapes[name]
        length, own = schemes[name].group_length(n), _own_share(model, n)
        solver += own * _on_hessian(n, method)
        solver += m * n * _on_weight(n, length, method, is_gpu) / processes
        if is_gpu and method.rounding:
            together = min(experts, batch_size((m, n), method)) if ".experts." in name else 1
            waiting += _waiting((m, n), length, method, processes) / together
            waiting += own * n * PIVOT_SECONDS * method.order_copies_hessian
    computing = _on_tokens(model, windows, method, layout) / speeds.passes + solver / speeds.solver
    reading = len(model.block_names) * estimates.block(model) / DISK_SPEED
    return reading + computing / EFFICIENCY + waiting


def seconds(
    config: RunConfig,
    model: ModelSpec,
    method: Method,
    calibration: Calibration,
    tests: list[Tensor],
    choice: Choice,
) -> dict[str, float]:
    """Rough times to `quantize` and to `evaluate`, from the speed of a matrix product here."""
    runtime, windows = (
        model.runtime,
        calibration.windows[distributed.shard(len(calibration.windows))],
    )
    speeds = Speeds(
        product_speed(runtime.device, runtime.dtype, runtime.int16_products),
        product_speed(runtime.device, torch.float32, False),
    )
    layout = place_activations(model, windows, method, Budget.measure(config, runtime, fresh=True))
    quantizing = walk_seconds(
        model, windows, method, choice.schemes, layout, distributed.world_size(), speeds
    )
    quantizing += self_sampled.seconds_needed(model, calibration.own.numel())
    if config.bpw:  # about a walk with the quick method for each width
        measured = mixed_precision.measured_windows(model, calibration.windows)
        quick = walk_seconds(
            model, measured, mixed_precision.QUICK, choice.schemes, layout, 1, speeds
        )
        quantizing += len(choice.target.bit_widths) * quick
    head = model.vocab_size * (2 * model.hidden_size + ACTIVATION[runtime.device.type] / 2)
    scoring = sum(2 * each.numel() * (_forward(model, each.shape[1]) + head) for each in tests)
    return {"quantize": quantizing, "evaluate": scoring / speeds.passes / EFFICIENCY}
