"""Peak memory and time on generated Llamas, each run in a process of its own.

    python benchmarks/large_models.py SCRATCH [budget] [tight] [growth] [wide]

`budget` needs 7 GiB of disk under SCRATCH. With no parts named, all run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from quant import solver
from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.memory import allocator
from quant.methods import build_method
from quant.model.generated import generate
from quant.pipeline.block.solving import WIDE

GIB, LENGTH = 2**30, 1024


def run(label: str, model: Path, windows: int, *settings: str) -> None:
    """Quantize, score and sample, and print a row."""
    scratch = model.parent / "run"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    rng = np.random.default_rng(0)
    for name, count in {"calibration": windows, "test": 1}.items():
        np.save(scratch / name, rng.integers(1000, size=(count, LENGTH)))
    paths = f"model={model}", f"out={scratch}/out", f"dataset.path={scratch}/calibration.npy"
    scored = f"eval.datasets=[{scratch}/test.npy]", "eval.prompts=['1 2']", "eval.max_new_tokens=2"
    command = [sys.executable, "-m", "quant.run", "json=true", *paths, *scored, *settings]
    environment = os.environ | {"QUANT_CACHE_DIR": str(scratch / "cache")}
    results = json.loads(subprocess.check_output(command, env=environment))
    size, plan = sum(file.stat().st_size for file in model.iterdir()), results["plan"]
    peak, expected = results["peak_memory_bytes"] / GIB, plan["memory_bytes"] / GIB
    print(
        f"{label}: {size / GIB:.2f} GiB, {windows * LENGTH:,} tokens, {' '.join(settings)}: "
        f"peak {peak:.2f} GiB (forecast {expected:.2f}), "
        f"{results['seconds']['quantize']:.0f} s (forecast {plan['seconds']['quantize']:.0f})",
        flush=True,
    )


def budget(scratch: Path) -> None:
    model = generate(scratch / "large", 2048, 42, 32000)
    run("42 blocks", model, 2, "method=gptq", "max_memory=2GiB")
    shutil.rmtree(model)


def tight(scratch: Path) -> None:
    """Blocks of the same shape with `plus`, and more activations than the budget holds."""
    model = generate(scratch / "large", 2048, 2, 32000)
    run("2 blocks", model, 12, "method=plus", "max_memory=2GiB")
    shutil.rmtree(model)


def growth(scratch: Path) -> None:
    for blocks, windows in [(2, 32), (20, 32), (2, 320)]:
        model = generate(scratch / "small", 256, blocks, 4096)
        run(f"{blocks} blocks", model, windows, "method=plus")
        shutil.rmtree(model)


def solve_wide(name: str, outputs: int = 4096, inputs: int = 16384) -> str:
    """The peak of summing and solving one matrix, beyond what holds its weights and one batch."""
    method = build_method(compose("run", RunConfig, {"method": name}))
    weight, y = (torch.randn(count, inputs).bfloat16() for count in (outputs, LENGTH))
    gap = torch.randn(LENGTH, outputs) if method.target else None
    allocator.release()
    allocator.reset_peak()
    before, start = allocator.resident_bytes(), time.perf_counter()
    statistics = solver.Statistics(inputs, y.device)
    statistics.add(y, None, gap)
    with allocator.return_freed_memory(inputs >= WIDE):
        solver.solve(
            [(weight, solver.Scheme(4, 128, False))], statistics, method, torch.arange(inputs)
        )
    hessians = (allocator.peak_resident_bytes() - before) / (4 * inputs**2)
    seconds = time.perf_counter() - start
    return f"{name}, {outputs} x {inputs}: {hessians:.2f} Hessians, {seconds:.0f} s"


def wide(_: Path) -> None:
    for name in ("gptq", "plus"):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(solve_wide, name).result(), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (budget, tight, growth, wide)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="*", choices=[*parts, []])
    args = parser.parse_args()
    for name in args.parts or parts:
        parts[name](args.scratch)


if __name__ == "__main__":
    main()
