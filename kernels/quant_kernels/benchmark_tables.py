"""Timing tables of levels, each against the uniform grid of the same bit-width and group size."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from quant_kernels.backends import Backend
from quant_kernels.benchmark import Row, copies_of, medians, timer_of
from quant_kernels.checks import TABLES
from quant_kernels.codebook import UNIFORM, Codebook
from quant_kernels.packing import PackedWeight, word_count
from quant_kernels.sweep import BLOCK, Block, Grids, Trials, sweep_on_grids, sweep_with_trials

# A table of the same kind as each format's, its bit-width and its group size.
SETTINGS = {
    "nf4": (TABLES["16 levels"], 4, 64),
    "iq4": (TABLES["16 integers"], 4, 32),
    "mxfp4": (TABLES["FP4"], 4, 32),
    "nvfp4": (TABLES["FP4"], 4, 16),
    "fp8": (TABLES["FP8"], 8, 128),
}
_TRIALS = 64
Timer = Callable[[], float]


def wall_timer(work: Callable[[], object], device: torch.device) -> Timer:
    """For work that is not captured in a CUDA graph."""

    def seconds() -> float:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    return seconds


def _timers(
    codebook: Codebook,
    bits: int,
    size: int,
    shape: tuple[int, int],
    batches: Sequence[int],
    backend: Backend,
    device: torch.device,
) -> dict[str, Timer]:
    (outputs, inputs), top = shape, 2**bits - 1
    levels = codebook.levels or (-(2 ** (bits - 1)),)
    target, carry, errors, residuals = torch.randn(4, BLOCK, outputs, device=device)
    feedback = torch.randn(BLOCK, BLOCK, device=device) / BLOCK
    block = Block(target, carry, errors, residuals, target.byte(), feedback)
    scales = (2 + torch.rand(_TRIALS, BLOCK // size, outputs, device=device)) / -levels[0]
    zeros = torch.full_like(scales, 0 if codebook.levels else -levels[0])
    grids = Grids(scales[0], zeros[0], torch.arange(BLOCK, device=device) // size)
    trials, how = Trials(scales, zeros, feedback.new_ones(BLOCK)), (top, backend.name, codebook)
    timers = {
        "sweep": wall_timer(partial(sweep_on_grids, block, grids, *how), device),
        "trials": wall_timer(partial(sweep_with_trials, block, trials, *how), device),
    }
    sides = word_count(inputs, bits), outputs
    words = torch.randint(-(2**31), 2**31, sides, dtype=torch.int32, device=device)
    scales = torch.rand(-(-inputs // size), outputs, device=device).half() / 64
    zeros = words.new_zeros(len(scales), word_count(outputs, bits))
    groups = torch.arange(inputs, dtype=torch.int32, device=device) // size
    weight = PackedWeight(words, zeros, scales, groups, bits, codebook=codebook)
    products = copies_of(backend.prepare(weight), words.nbytes)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    for batch in batches:
        x = torch.randn(batch, inputs, device=device, dtype=dtype)
        timers[f"batch {batch}"] = timer_of(products, x)
    return timers


@torch.no_grad()
def measure(
    name: str,
    shape: tuple[int, int],
    batches: Sequence[int],
    backend: Backend,
    device: torch.device,
) -> Row:
    """One of the `SETTINGS` on a matrix (outputs, inputs): its times over the uniform grid's."""
    codebook, *sizes = SETTINGS[name]
    settings = *sizes, shape, batches, backend, device
    own, uniform = (_timers(each, *settings) for each in (codebook, UNIFORM))  # type: ignore[arg-type]
    ratios = {work: ratio(own[work], uniform[work]) for work in own}
    return {"name": name, "shape": list(shape), "ratios": ratios}


def ratio(timer: Timer, baseline: Timer) -> float:
    own, other = medians([timer, baseline])
    return own / other


def table(rows: Sequence[Row]) -> str:
    lines = ["Time with a table of levels, over that with the uniform grid:"]
    for row in rows:
        ratios = ", ".join(f"{work} {value:.2f}x" for work, value in row["ratios"].items())
        lines.append(f"{'{} x {}'.format(*row['shape']):>13}  {row['name']:6} {ratios}")
    return "\n".join(lines)
