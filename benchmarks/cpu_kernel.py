"""The packed product beside torch's bfloat16, at batch 1 and with the weights out of cache.

python benchmarks/cpu_kernel.py [--size 4096] [--threads 1]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from quant_kernels import WIDTHS, PackedLinear, PackedWeight, choose_backend

CYCLED_BYTES = 2**29  # far more than any cache holds
GROUP = 128


def milliseconds(layers: list[Callable[[torch.Tensor], torch.Tensor]], x: torch.Tensor) -> float:
    """The median time of a call, over rounds that go through all of `layers`."""
    rounds = []
    for _ in range(8):
        start = time.perf_counter()
        for layer in layers:
            layer(x)
        rounds.append((time.perf_counter() - start) / len(layers))
    return 1000 * statistics.median(rounds[1:])  # the first round lays the weights out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    size, x = args.size, torch.randn(1, args.size).bfloat16()
    print(f"{size} x {size}, {args.threads} threads, {choose_backend('cpu', x.device).detail}")

    weight = torch.randn(size, size).bfloat16()
    copies = [weight.clone() for _ in range(-(-CYCLED_BYTES // weight.nbytes))]
    baseline = milliseconds([partial(torch.nn.functional.linear, weight=w) for w in copies], x)
    print(f"bfloat16  {baseline:6.3f} ms  {weight.nbytes / baseline / 1e6:5.1f} GB/s")
    for bits in WIDTHS:
        codes = torch.randint(2**bits, (size, size), dtype=torch.uint8)
        groups = torch.arange(size) // GROUP
        scales = torch.rand(size, int(groups[-1]) + 1)
        packed = PackedWeight.from_codes(codes, scales, codes[:, ::GROUP], groups, bits)
        layer, stored = (
            PackedLinear(packed, backend="cpu"),
            packed.qweight.nbytes + 2 * packed.scales.nbytes,
        )
        took = milliseconds([copy.deepcopy(layer) for _ in range(-(-CYCLED_BYTES // stored))], x)
        speed = f"{stored / took / 1e6:5.1f} GB/s  {baseline / took:4.1f}x"
        print(f"{bits} bits    {took:6.3f} ms  {speed}")


if __name__ == "__main__":
    main()
