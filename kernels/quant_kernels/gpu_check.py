"""Test the Triton kernels on this GPU, and then time the product. Needs only torch and Triton.

PYTHONPATH=kernels python -m quant_kernels.gpu_check
"""

import sys
from collections.abc import Iterator
from itertools import product

import torch

from quant_kernels import WIDTHS, benchmark, checks, choose_backend

_LARGE = [(batch, 1024, 2048, 128, False) for batch in (1, 48, 300)]  # every tile suits these


def errors(
    device: str, shapes: list[tuple[int, int, int, int, bool]]
) -> Iterator[tuple[str, float]]:
    """Each check's name, and its error as a share of what is allowed."""
    for shape, bits, (dtype, limit) in product(shapes, WIDTHS, checks.TOLERANCES.items()):
        error = checks.product_error(shape, bits, "triton", device, dtype)
        yield f"{shape}, {bits} bits, {dtype}", error / limit
    for name, share in checks.solver_mismatches("triton", device).items():
        yield name, share / checks.MISMATCHES
    for batch in (1, 16, 100) if device == "cuda" else ():
        error = checks.compiled_error(batch, "triton", device, mode="reduce-overhead")
        yield f"torch.compile and CUDA graphs, batch {batch}", error / checks.TOLERANCES[torch.half]


def main() -> int:
    if not torch.cuda.is_available():
        print("torch sees no GPU. On a CPU, run the tests and `python -m quant.bench`.")
        return 1
    torch.manual_seed(0)
    device, failed = torch.device("cuda"), 0
    for name, share in errors("cuda", [*checks.SHAPES, *_LARGE]):
        failed += not share <= 1
        print("ok    " if share <= 1 else "FAILED", name, flush=True)
    print(f"{failed} checks failed on {benchmark.hardware(device)}")
    backend = choose_backend("triton", device)
    for shape in (*benchmark.SHAPES_7B, (28672, 8192)):
        rows = benchmark.measure(shape, (1, 16, 512), (2, 3, 4), backend, device)
        print(benchmark.table(list(rows)), flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
