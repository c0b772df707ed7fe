"""The time to sum and solve one random matrix on one thread, at several group sizes.

    python benchmarks/one_matrix.py [--shape 1024 8192] [--tokens 2048] [--groups 128 32 16]

It uses only what every release has, so `quantize_speed.py` can run it on an earlier one too.
"""

import argparse
import time

import torch

from quant import solver
from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.methods import build_method


def seconds(name: str, outputs: int, inputs: int, tokens: int, group_size: int) -> float:
    """As for a `down_proj`: its inputs are scaled, and its target is corrected."""
    method = build_method(compose("run", RunConfig, {"method": name}))
    torch.manual_seed(0)
    weight, gap = torch.randn(outputs, inputs) / 50, torch.randn(tokens, outputs) / 10
    y = torch.randn(tokens, inputs) * torch.randn(inputs).mul(0.5).exp()
    start = time.perf_counter()
    statistics = solver.Statistics(inputs, y.device)
    statistics.add(y, None, gap if method.target else None)
    scheme = solver.Scheme(4, group_size, False)
    solver.solve([(weight, scheme)], statistics, method, torch.arange(inputs))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="plus")
    parser.add_argument("--shape", type=int, nargs=2, default=[1024, 8192])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--groups", type=int, nargs="+", default=[128, 32, 16])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for size in args.groups:
        print(f"{size}: {seconds(args.method, *args.shape, args.tokens, size):.2f}", flush=True)


if __name__ == "__main__":
    main()
