"""A GPU's time and memory for each block of a random 7B Llama, beside the forecast.

python benchmarks/gpu_block.py SCRATCH [--windows 128]
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import torch
from large_models import GIB, generate

import quant

BLOCKS, LENGTH = 2, 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--windows", type=int, default=128, help=f"of {LENGTH:,} tokens")
    parser.add_argument("--methods", nargs="+", default=["gptq", "plus"])
    args = parser.parse_args()
    model = generate(args.scratch / "model", 4096, BLOCKS, 1000, inner=11008, head_width=128)
    tokens = np.random.default_rng(0).integers(1000, size=(args.windows, LENGTH))
    for method in args.methods:
        shutil.rmtree(out := args.scratch / "run", ignore_errors=True)
        torch.cuda.reset_peak_memory_stats()
        results = quant.quantize(model, tokens, method=method, device="cuda", eval="none", out=out)
        plan = results["plan"]
        print(
            f"{method}: {results['seconds']['quantize'] / BLOCKS:.1f} s a block "
            f"(forecast {plan['seconds']['quantize'] / BLOCKS:.1f}), "
            f"{torch.cuda.max_memory_allocated() / GIB:.1f} GiB "
            f"(forecast {plan['gpu_memory_bytes'] / GIB:.1f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
