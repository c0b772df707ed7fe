"""Test the Triton kernels on this GPU, and then time the matmul. Needs only torch and Triton.

PYTHONPATH=kernels python -m quant_kernels.gpu_check
"""

import sys
import time
from collections.abc import Callable, Iterator
from itertools import cycle, product
from typing import Any

import torch

from quant_kernels import WIDTHS, benchmark, checks, choose_backend

SECONDS = 130  # after which no further timing starts: most of the time goes to compiling
# Outputs and inputs: Llama-3-8B's gate and up, down, q with k and v, and o; then a 70B's gate.
SHAPES = (28672, 4096), (4096, 14336), (6144, 4096), (4096, 4096), (28672, 8192)
# A shape, its batches and its bit-widths, with the most telling first.
TIMINGS = [
    *((shape, (1,), (4,)) for shape in SHAPES),
    (SHAPES[0], (1,), (2, 3)),
    (SHAPES[0], (16, 512), (4,)),
]
_LARGE = [(batch, 1024, 4224, 128, False) for batch in (1, 48, 300)]  # every tile suits these
Case = tuple[tuple[int, int, int, int, bool], int, torch.dtype]


def cases() -> list[Case]:
    """Each path at each bit-width, and each awkward shape, with the dtypes alternating.

    Every case is a compilation of its own, and the test suite has the full product of them.
    """
    small = [(batch, 128, 256, 128, False) for batch in (1, 3, 70)]
    pairs = [*product(small, WIDTHS), *zip(checks.SHAPES, cycle(WIDTHS))]
    mixed = [(*pair, dtype) for pair, dtype in zip(pairs, cycle(checks.TOLERANCES))]
    return mixed + [(shape, 4, torch.float16) for shape in _LARGE]


def errors(device: str, cases: list[Case]) -> Iterator[tuple[str, float]]:
    """Each check's name, and its error as a fraction of what is allowed."""
    for shape, bits, dtype in cases:
        error = checks.product_error(shape, bits, "triton", device, dtype)
        yield f"{shape}, {bits} bits, {dtype}", error / checks.TOLERANCES[dtype]
    blocks = [(1, 128), (4, 32), (8, 16), (3, 12)] if device == "cuda" else [(2, 12)]
    for name, share in checks.solver_mismatches("triton", device, blocks).items():
        yield name, share / checks.MISMATCHES
    # On a GPU the text is long enough for each split of the cache to take several iterations.
    error = checks.decoder_error(device, torch.half, 8 if device == "cpu" else 2500, 3)
    yield "the decoder", error / checks.DECODER_TOLERANCE
    if device != "cpu":
        error = checks.decoder_error(device, torch.half, 65, 3)
        yield "the decoder, with one token in the last tile", error / checks.DECODER_TOLERANCE
        error = checks.compiled_error(1, "triton", device, mode="reduce-overhead")
        yield "torch.compile and CUDA graphs", error / checks.TOLERANCES[torch.half]


def run(device: torch.device | str, say: Callable[[str], object] = print) -> dict[str, Any]:
    """Check and time the kernels, and `say` each result as it comes. The record suits JSON.

    `failed` names the checks that failed, `timings` holds the rows of `benchmark.measure` with
    their speed-ups, and `not_timed` lists what there was no time for.
    """
    device, start = torch.device(device), time.perf_counter()
    torch.manual_seed(0)
    passed = {}
    for name, share in errors(str(device), cases()):
        passed[name] = share <= 1
        say(f"{'ok' if passed[name] else 'FAILED':6} {name}")
    checked = time.perf_counter()
    backend = choose_backend("triton", device)
    rows, not_timed = [], []
    for shape, batches, bit_widths in TIMINGS:
        if time.perf_counter() - start > SECONDS:
            not_timed.append({"shape": shape, "batches": batches, "bits": bit_widths})
            say(f"No time is left for {shape} at batches {batches} and {bit_widths} bits.")
            continue
        found = list(benchmark.measure(shape, batches, bit_widths, backend, device))
        say(benchmark.table(found))
        rows += found
    return {
        "hardware": benchmark.hardware(device),
        "checks": len(passed),
        "failed": [name for name, is_ok in passed.items() if not is_ok],
        "timings": rows,
        "not_timed": not_timed,
        "seconds": {"checks": checked - start, "timings": time.perf_counter() - checked},
    }


def main() -> int:
    if not torch.cuda.is_available():
        print("torch sees no GPU. On a CPU, run the tests and `python -m quant.bench`.")
        return 1
    found = run("cuda")
    print(f"{len(found['failed'])} of {found['checks']} checks failed on {found['hardware']}")
    return int(bool(found["failed"]))


if __name__ == "__main__":
    sys.exit(main())
