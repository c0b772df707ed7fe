"""How long a run will take, from a count of its operations."""

import torch
from torch import Tensor

from quant import team
from quant.config import RunConfig
from quant.data import self_sampled
from quant.data.calibration import Calibration
from quant.devices import product_speed
from quant.pipeline import needs, widths
from quant.pipeline.forecast import Layout, lay_out
from quant.pipeline.memory import Budget
from quant.pipeline.schemes import Choice
from quant.solver import Method
from quant.solver.strips import elements_at_once
from quant.source.experts import mixtures
from quant.source.outline import Outline

EFFICIENCY = 0.6  # the share of a plain matrix product's speed that a whole block reaches
SOLVER_EFFICIENCY = 0.35  # the same for the solver, in float32
RESTARTS = 3.3  # forward passes through a block for a batch that is not kept paused
ELEMENTWISE = 2000  # what the work on one weight by itself costs, in operations of a product
COLUMN_SECONDS, PIVOT_SECONDS = 5e-6, 30e-6  # assumed for a GPU's sequential steps
DISK_SPEED = 2e9  # bytes a second


def _operations(
    model: Outline, windows: Tensor, method: Method, layout: Layout, processes: int
) -> tuple[float, float]:
    """One process's floating-point operations: on its `windows`, in the model's type, and in the
    solver, in float32."""
    length, config = windows.shape[1], model.skeleton.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or 1
    experts = max((each.num_experts for each in mixtures(model.skeleton).values()), default=1)
    forward = 2.0 * length * model.width * len(model.block_names)  # attention, for one token
    sums = solver = 0.0
    for name, (m, n) in model.block_shapes.items():
        reached = min(chosen / experts, 1) if ".experts." in name else 1
        own = 0.6 if n == model.width else 1  # q, k and v share their sums, as do gate and up
        forward += reached * 2 * m * n
        sums += reached * own * n * (n + (2 * min(m, n) if method.target else 0))
        factoring, per_row = _solver_operations(n, method)
        solver += own * factoring + m * per_row / processes

    paused = min(1, layout.keep * model.runtime.batch_size(max(length, 1)) / max(len(windows), 1))
    again = RESTARTS if method.true_sequential else 2
    passes = (1 + method.follows_float_model) * (paused + (1 - paused) * again)
    passes += 3.5 if method.guidance else 0
    passes += 3.5 * method.tuning.passes + 1 if method.tuning else 0
    passes += 6 * method.distillation.passes if method.distillation else 0
    return windows.numel() * (passes * forward + sums), solver


def _solver_operations(n: int, method: Method) -> tuple[float, float]:
    """For a Hessian [n, n], and for each row that is solved on it."""
    each_weight = ELEMENTWISE * (3 if method.searches_grids else 1)
    if method.rounding is None:
        return 0, each_weight * n
    factorings = 1 + bool(method.scaling) + bool(method.target) + 2 * method.order_copies_hessian
    products = 3 + 4 * bool(method.target) + 12 * bool(method.refinement) + 2 * bool(method.gain)
    return factorings * n**3 / 3, products * n * n + each_weight * n


def _waiting(model: Outline, method: Method, processes: int) -> float:
    """The seconds that a GPU spends going column by column."""
    if model.runtime.device.type != "cuda" or method.rounding is None:
        return 0
    sweeps = 1 + 2 * bool(method.refinement) + 4 * method.searches_grids
    pivots = 0.6 * PIVOT_SECONDS * method.order_copies_hessian
    at_once = elements_at_once("cuda") * processes
    return sum(
        n * (pivots + sweeps * -(-m * n // at_once) * COLUMN_SECONDS)
        for m, n in model.block_shapes.values()
    )


def walk_seconds(
    model: Outline,
    windows: Tensor,
    method: Method,
    layout: Layout,
    processes: int,
    speeds: list[float],
) -> float:
    """`speeds` are those of a matrix product in the model's type and in float32, in FLOP/s."""
    on_tokens, solver = _operations(model, windows, method, layout, processes)
    reading = len(model.block_names) * needs.block(model) / DISK_SPEED
    computing = on_tokens / (EFFICIENCY * speeds[0]) + solver / (SOLVER_EFFICIENCY * speeds[1])
    return reading + computing + _waiting(model, method, processes)


def seconds(
    config: RunConfig,
    model: Outline,
    method: Method,
    calibration: Calibration,
    tests: list[Tensor],
    choice: Choice,
) -> dict[str, float]:
    """Rough times to `quantize` and to `evaluate`, from the speed of a matrix product here."""
    runtime, windows = model.runtime, calibration.windows[team.share(len(calibration.windows))]
    speeds = [product_speed(runtime.device, dtype) for dtype in (runtime.dtype, torch.float32)]
    layout = lay_out(model, windows, method, Budget.measure(config, runtime, fresh=True))
    weights = sum(m * n for m, n in model.block_shapes.values()) + model.vocabulary * model.width
    quantizing = walk_seconds(model, windows, method, layout, team.size(), speeds)
    quantizing += self_sampled.seconds_needed(model, calibration.own.numel())
    if config.bpw:  # about a walk with the quick method for each width
        measured = widths.measured_windows(model, calibration.windows)
        quick = walk_seconds(model, measured, widths.QUICK, layout, 1, speeds)
        quantizing += len(choice.target.widths) * quick
    return {
        "quantize": quantizing,
        "evaluate": sum(6 * weights * each.numel() for each in tests) / (EFFICIENCY * speeds[0]),
    }
