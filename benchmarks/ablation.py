"""What each of five small parts adds to `plus`, by a fractional factorial design.

    python benchmarks/ablation.py SCRATCH [--models ID...] [--bits 3 2]

Each run switches every part on or off, and least squares tells their effects apart. So 12 runs
measure an effect more closely than the 18 would that leave out one part at a time, as
`experiment=ablation` does. An effect is the mean over the other parts being on and off.

Finished runs are kept in SCRATCH, and several processes may share it.
"""

import argparse
import json
import shutil
import time
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

import quant


def ours(name: str, **arguments: Any) -> dict[str, Any]:
    return {"_target_": f"quant.solver.{name}", **arguments}


PARTS = {  # by slot: on, and off
    "order": (ours("MinPivot"), ours("ActOrder")),
    "rounding": (ours("TrialSweep"), ours("Sweep")),
    "weighting": (ours("TokenWeighting"), None),
    "refinement": (ours("Descent", rounds=4, refit=False), None),
    "gain": (ours("Unbiased"), None),
}
DESIGN = {  # by seed. Each part is on in two of a seed's runs.
    0: ("-+++-", "----+", "++---", "+-+++"),
    1: ("--+-+", "-+-++", "+++--", "+--+-"),
    2: ("-----", "+++-+", "--++-", "++-++"),
}
SETTINGS: dict[str, Any] = {
    "nsamples": 12,
    "seqlen": 512,
    "eval": {"datasets": ["wikitext2:validation"], "windows": 12, "seqlen": 512, "prompts": []},
}


def record_of(scratch: Path, model: str, bits: int, seed: int, switches: str) -> Path:
    return scratch / f"{Path(model).name}_{bits}_{seed}_{switches}.json"


def measure(record: Path, model: str, bits: int, seed: int, switches: str) -> None:
    slots = zip(PARTS.items(), switches, strict=True)
    method = {slot: on if switch == "+" else off for (slot, (on, off)), switch in slots}
    out, start = record.with_suffix(""), time.process_time()
    results = quant.quantize(model, "c4", wbits=bits, seed=seed, method=method, out=out, **SETTINGS)
    [scores] = results["eval"].values()
    record.write_text(json.dumps(scores | {"seconds": time.process_time() - start}))
    shutil.rmtree(out)


def effects(scratch: Path, model: str, bits: int, figure: str) -> list[str]:
    """Each part's factor on a figure, as a percentage with its standard error."""
    runs = [(seed, switches) for seed in DESIGN for switches in DESIGN[seed]]
    records = [json.loads(record_of(scratch, model, bits, *run).read_text()) for run in runs]
    x = np.array(
        [[*(s == "+" for s in on), *(seed == k for k in DESIGN)] for seed, on in runs], float
    )
    fit, [squares], *_ = np.linalg.lstsq(x, np.log([record[figure] for record in records]))
    errors = np.sqrt(squares / (len(x) - len(fit)) * np.linalg.inv(x.T @ x).diagonal())
    return [f"{np.expm1(fit[k]):+.1%} ± {errors[k]:.1%}" for k in range(len(PARTS))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    models = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"]
    parser.add_argument("--models", nargs="+", default=models)
    parser.add_argument("--bits", type=int, nargs="+", default=[3, 2])
    args = parser.parse_args()
    args.scratch.mkdir(parents=True, exist_ok=True)
    cases = list(product(args.models, args.bits))
    runs = [(*case, seed, on) for case in cases for seed in DESIGN for on in DESIGN[seed]]
    for timeout, run in product((0, -1), runs):  # the second time round, wait for the others
        record = record_of(args.scratch, *run)
        with suppress(Timeout), FileLock(record.with_suffix(".lock"), timeout):
            if not record.exists():
                measure(record, *run)
    print(f"| Model | Bits | Figure | {' | '.join(PARTS)} |")
    for (model, bits), figure in product(cases, ("kl", "perplexity", "seconds")):
        row = " | ".join(effects(args.scratch, model, bits, figure))
        print(f"| {Path(model).name} | {bits} | {figure} | {row} |")


if __name__ == "__main__":
    main()
