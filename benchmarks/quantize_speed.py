"""The time to quantize, beside GPTQModel and beside an earlier release.

    python benchmarks/quantize_speed.py SCRATCH PART... [--earlier FOLDER]

`peer`, `threads` and `trellis` quantize SmolLM2-135M on `--calibration`. `large` is one block of
Llama-3-8B's shape, `matrix` is one_matrix.py, and `c4` and `self` are whole commands from
empty caches. `pip install --no-deps --target FOLDER CLONE` makes an earlier release's FOLDER.

Each run is a process of its own, held to as many cores as it has threads (Linux only).
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

from quant.gpu_check.runs import LLAMA
from quant.model.generated import generate

MODEL = "HuggingFaceTB/SmolLM2-135M"
METHODS = "gptq", "plus"
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Program:
    """A Python, and the folder that it takes `quant` from if that is not the installed one."""

    scratch: Path
    python: str = sys.executable
    release: Path | None = None

    def output(self, threads: int, *arguments: object) -> str:
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
        settings = {"OMP_NUM_THREADS": threads, "QUANT_CACHE_DIR": self.scratch / "run" / "cache"}
        settings |= {"PYTHONPATH": self.release} if self.release else {}
        environment = os.environ | {name: str(value) for name, value in settings.items()}
        words = ["taskset", "-c", cores, self.python, "-P", *map(str, arguments)]
        return subprocess.check_output(words, env=environment, text=True)

    def run(self, threads: int, *settings: str) -> dict[str, Any]:
        """The results of `quant.run`, with an empty cache."""
        shutil.rmtree(self.scratch / "run", ignore_errors=True)
        given = "json=true", f"out={self.scratch}/run/out", *settings
        return json.loads(self.output(threads, "-m", "quant.run", *given))

    def quantize(self, threads: int, *settings: str) -> float:
        results = self.run(threads, "eval=none", *settings)
        seconds, forecast = (each["seconds"]["quantize"] for each in (results, results["plan"]))
        print(f"  {self.release or 'now'}: {seconds:.1f} s (forecast {forecast:.1f})", flush=True)
        return seconds


def compare(label: str, args: argparse.Namespace, seconds: Callable[[Program], float]) -> None:
    now = seconds(Program(args.scratch))
    line = f"{label}: {now:.1f} s"
    if args.earlier:
        before = seconds(Program(args.scratch, release=args.earlier.resolve()))
        line += f"; earlier {before:.1f} s, which is {before / now:.2f}x"
    print(line, flush=True)


@cache
def first_blocks(scratch: Path, blocks: int) -> Path:
    folder = scratch / "model"
    AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=blocks).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return folder


def small(args: argparse.Namespace, method: str, threads: int) -> float:
    model = first_blocks(args.scratch, args.blocks)
    settings = f"model={model}", f"dataset.path={args.calibration}", f"method={method}"
    return Program(args.scratch).quantize(threads, "groupsize=64", *settings)


def peer(args: argparse.Namespace) -> None:
    ours = {method: small(args, method, 1) for method in METHODS}
    script = HERE / "peer_gptqmodel.py", first_blocks(args.scratch, args.blocks), args.calibration
    log = Program(args.scratch, args.peer_python).output(1, *script)
    seconds = float(re.findall(r"^seconds: ([\d.]+)", log, re.MULTILINE)[-1])
    ratios = ", ".join(f"{seconds / own:.2f}x {method}'s" for method, own in ours.items())
    print(f"GPTQModel: {seconds:.1f} s, which is {ratios}", flush=True)


def trellis(args: argparse.Namespace) -> None:
    """Against `plus` on a grid, in the earlier release if one is given."""
    model = first_blocks(args.scratch, args.blocks)
    settings = f"model={model}", f"dataset.path={args.calibration}", "wbits=3"
    release = args.earlier and args.earlier.resolve()
    own = Program(args.scratch).quantize(1, "target=trellis", *settings)
    grid = Program(args.scratch, release=release).quantize(1, "groupsize=64", *settings)
    print(f"trellis: {own:.1f} s, which is {own / grid:.2f}x the grid's {grid:.1f} s", flush=True)


def threads(args: argparse.Namespace) -> None:
    for method in METHODS:
        one, two = (small(args, method, count) for count in (1, 2))
        print(f"{method}: two threads are {one / two:.2f}x one", flush=True)


def large(args: argparse.Namespace) -> None:
    model = generate(args.scratch / "large", blocks=1, **LLAMA | {"vocab_size": 1000})
    tokens = args.scratch / "tokens.npy"
    np.save(tokens, np.random.default_rng(0).integers(1000, size=(4, 1024)))
    for method in METHODS:
        settings = f"model={model}", f"dataset.path={tokens}", f"method={method}", "groupsize=128"
        compare(f"a large block, {method}", args, lambda each, s=settings: each.quantize(1, *s))


def matrix(args: argparse.Namespace) -> None:
    def seconds(size: int, program: Program) -> float:
        return float(program.output(1, HERE / "one_matrix.py", "--groups", size).split()[-1])

    for size in (128, 32, 16):
        compare(f"one matrix, groups of {size}", args, partial(seconds, size))


def command(dataset: str, args: argparse.Namespace) -> None:
    def seconds(program: Program) -> float:
        start = time.perf_counter()
        results = program.run(2, "wbits=4", f"dataset={dataset}")
        taken, plan = time.perf_counter() - start, results["plan"]
        [scores], peak = results["eval"].values(), results["peak_memory_bytes"]
        print(
            f"  {program.release or 'now'}: perplexity {scores['perplexity']:.3f} against "
            f"{scores['float_perplexity']:.3f}; {peak / 2**30:.2f} GiB (forecast "
            f"{plan['memory_bytes'] / 2**30:.2f}); seconds {results['seconds']} "
            f"(forecast {plan['seconds']})",
            flush=True,
        )
        return taken

    compare(f"dataset={dataset}", args, seconds)


def main() -> None:
    parts = {part.__name__: part for part in (peer, threads, trellis, large, matrix)}
    parts |= {dataset: partial(command, dataset) for dataset in ("c4", "self")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--earlier", type=Path, help="a folder with an earlier release")
    parser.add_argument("--calibration", type=Path, help="token ids, as a .npy file")
    parser.add_argument("--blocks", type=int, default=30, help=f"the first so many of {MODEL}")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has GPTQModel")
    args = parser.parse_args()
    if {"peer", "threads", "trellis"} & set(args.parts) and not args.calibration:
        parser.error("peer, threads and trellis need --calibration")
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
