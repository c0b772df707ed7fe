"""The time to quantize: beside GPTQModel, on one thread and two, and on a block of a 7B Llama.

    python benchmarks/quantize_speed.py SCRATCH CALIBRATION.npy [peer] [threads] [large]

Each run is a process of its own, held to as many cores as it has threads (Linux only).
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import torch
from large_models import generate
from transformers import AutoModelForCausalLM, AutoTokenizer

from quant.devices import DTYPES, product_speed
from quant.formats import open_model

MODEL = "HuggingFaceTB/SmolLM2-135M"


def output(threads: int, *command: object) -> str:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:threads]))
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    words = ["taskset", "-c", cores, sys.executable, *map(str, command)]
    return subprocess.check_output(words, env=environment, text=True)


def operations(model: Path, windows: int, length: int, method: str) -> float:
    """What no implementation avoids: passes, half of each Hessian, one factoring and one sweep.

    `plus` passes twice and sums a cross term. Its search and refinement are not counted.
    """
    source, tokens, streams = open_model(str(model)), windows * length, 1 + (method == "plus")
    total = streams * tokens * 2 * length * source.width
    for name, (m, n) in source.matrices(0).items():
        total += streams * tokens * 2 * m * n + m * n * n
        if not re.search("[kv]_proj|up_proj", name):  # those share another's inputs
            total += tokens * n * n + (streams - 1) * tokens * 2 * min(m, n) * n + n**3 / 3
    return total * len(source.block_names)


def ours(model: Path, calibration: Path, method: str, threads: int) -> float:
    shutil.rmtree(out := model.with_name("run"), ignore_errors=True)
    settings = f"model={model}", f"dataset.path={calibration}", f"method={method}", f"out={out}"
    results = json.loads(
        output(threads, "-m", "quant.run", "groupsize=64", "eval=none", "json=true", *settings)
    )
    seconds, dtype = results["seconds"]["quantize"], results["environment"]["dtype"]
    peak = threads * product_speed(torch.device("cpu"), DTYPES[dtype])
    share = operations(model, *np.load(calibration).shape, method) / seconds / peak
    print(
        f"{method}, threads {threads}: {seconds:.1f} s, {share:.0%} of the {dtype} peak", flush=True
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("parts", nargs="+", choices=["peer", "threads", "large"])
    parser.add_argument("--blocks", type=int, default=30, help=f"the first so many of {MODEL}")
    parser.add_argument("--windows", type=int, default=8, help="of 1,024 tokens, for `large`")
    parser.add_argument("--rounds", type=int, default=1, help="of our runs; the best counts")
    args = parser.parse_args()
    torch.set_num_threads(1)
    model, methods = args.scratch / "model", ("gptq", "plus")
    if {"peer", "threads"} & set(args.parts):
        first = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=args.blocks)
        first.save_pretrained(model)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
        counts, best = (1, 2) if "threads" in args.parts else (1,), {}
        for _, method, count in product(range(args.rounds), methods, counts):
            seconds = ours(model, args.calibration, method, count)
            best[method, count] = min(seconds, best.get((method, count), seconds))
    for method in methods if "threads" in args.parts else ():
        print(f"{method}: two threads are {best[method, 1] / best[method, 2]:.2f}x one", flush=True)
    if "peer" in args.parts:
        log = output(1, Path(__file__).with_name("peer_gptqmodel.py"), model, args.calibration)
        seconds = float(re.findall(r"^seconds: ([\d.]+)", log, re.MULTILINE)[-1])
        ratios = ", ".join(f"{seconds / best[method, 1]:.2f}x {method}'s" for method in methods)
        print(f"GPTQModel: {seconds:.1f} s, which is {ratios}", flush=True)
    if "large" in args.parts:
        model = generate(args.scratch / "large", 4096, 1, 1000, inner=11008, head_width=128)
        tokens = args.scratch / "tokens.npy"
        np.save(tokens, np.random.default_rng(0).integers(1000, size=(args.windows, 1024)))
        for method in methods:
            ours(model, tokens, method, 2)


if __name__ == "__main__":
    main()
