"""Test the Triton kernels on this GPU, and then time them. Needs only torch and Triton.

PYTHONPATH=kernels python -m quant_kernels.gpu_check
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, product
from typing import Any

import torch

from quant_kernels import WIDTHS, benchmark, benchmark_tables, checks, choose_backend
from quant_kernels.triton_launch import processors

SECONDS = 130  # after which no further timing starts: most of the time goes to compiling
# Outputs and inputs: Llama-3-8B's gate and up, down, q with k and v, and o; then a 70B's gate.
SHAPES = (28672, 4096), (4096, 14336), (6144, 4096), (4096, 4096), (28672, 8192)
# A shape, its batches and its bit-widths, with the most telling first.
TIMINGS = [
    *((shape, (1,), (4,)) for shape in SHAPES),
    (SHAPES[0], (1,), (2, 3)),
    (SHAPES[0], (16, 512), (4,)),
]
TRELLIS_SECONDS, TRELLIS_BITS = 60, 3
TRELLIS_TIMINGS = [(SHAPES[0], (1, 16, 512), (TRELLIS_BITS,)), (SHAPES[1], (1,), (TRELLIS_BITS,))]
TIMED_TABLES = "iq4", "fp8"
_LARGE = [(batch, 1024, 4224, 128, False) for batch in (1, 48, 300)]  # every tile suits these
Case = tuple[tuple[int, int, int, int, bool], int, torch.dtype]
Timing = tuple[tuple[int, int], tuple[int, ...], tuple[int, ...]]
Say = Callable[[str], object]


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


def table_errors(device: str) -> Iterator[tuple[str, float]]:
    """The same for tables of levels. The interpreter gets only the first of each kind of check."""
    some = slice(1 if device == "cpu" else None)
    paths = [(batch, 128, 256, 128, False) for batch in (3, 1, 70)]
    pairs = [
        *product(("16 levels", "FP4", "FP8"), paths),
        *zip(cycle(checks.TABLES), checks.SHAPES),
    ]
    dtypes = torch.bfloat16, torch.float32, torch.float16, torch.bfloat16
    for (name, shape), dtype in zip(pairs[some], cycle(dtypes)):
        error = checks.table_error(shape, checks.TABLES[name], "triton", device, dtype)
        yield f"{shape}, {name}, {dtype}", error / checks.TOLERANCES[dtype]
    for name, length in [("FP4", 4 if device == "cpu" else 16), ("16 integers", 32), ("FP8", 32)][
        some
    ]:
        shares = checks.solver_mismatches("triton", device, [(2, length)], 70, checks.TABLES[name])
        for check, share in shares.items():
            yield f"{check}, {name}", share / checks.MISMATCHES


def trellis_errors(device: str) -> Iterator[tuple[str, float]]:
    """The same for the trellis's kernels. The interpreter gets only the small cases."""
    is_gpu, half, bfloat = device != "cpu", torch.float16, torch.bfloat16
    shapes = [*checks.TRELLIS_SHAPES, *[(*shape[:3], 16) for shape in _LARGE]]
    settings = zip(
        shapes,
        (8, 5, 7, 6, 3, 2, 4),
        (half, bfloat, torch.float32, *[half, bfloat] * 2),
        strict=True,
    )
    for shape, bits, dtype in list(settings)[slice(None) if is_gpu else slice(1, 3)]:
        error = checks.trellis_error(shape, bits, "triton", device, dtype)
        yield f"{shape}, a trellis of {bits} bits, {dtype}", error / checks.TOLERANCES[dtype]
    sizes = (processors(torch.device(device)) + 28,) if is_gpu else (1, 16, 11)
    for bits in (TRELLIS_BITS, 6):  # with more rings than programs, and with either kind of tile
        excess = checks.search_excess("triton", device, bits, *sizes)
        yield f"the search at {bits} bits", excess / checks.SEARCH_EXCESS
    if is_gpu:
        error = checks.decoder_error(device, half, 8, 3, is_trellis=True)
        yield "the decoder on a trellis", error / checks.DECODER_TOLERANCE


def run(device: torch.device | str, say: Say = print) -> dict[str, Any]:
    """Check and time the kernels, and `say` each result as it comes. The record suits JSON.

    `failed` names the checks that failed, `timings` holds the rows of `benchmark.measure` with
    their speed-ups, and `not_timed` lists what there was no time for.
    """
    return _run(torch.device(device), say, errors(str(device), cases()), TIMINGS, SECONDS, False)


def run_tables(device: torch.device | str, say: Say = print) -> dict[str, Any]:
    """The same for tables. On a GPU, `tables` has the rows of `benchmark_tables.measure`."""
    device = torch.device(device)
    found = _run(device, say, table_errors(str(device)), (), 0, False)
    if device.type == "cuda":
        settings = SHAPES[3], (1, 512), choose_backend("triton", device), device
        found["tables"] = [benchmark_tables.measure(name, *settings) for name in TIMED_TABLES]
        say(benchmark_tables.table(found["tables"]))
    return found


def run_trellis(device: torch.device | str, say: Say = print) -> dict[str, Any]:
    """The same for the trellis. On a GPU, `search` is the row of `benchmark.measure_search`."""
    device = torch.device(device)
    found = _run(device, say, trellis_errors(str(device)), TRELLIS_TIMINGS, TRELLIS_SECONDS, True)
    if device.type == "cuda":
        backend = choose_backend("triton", device)
        found["search"] = benchmark.measure_search(TRELLIS_BITS, backend, device)
        say(f"The search takes {1e9 * found['search']['seconds_per_weight']:.1f} ns per weight.")
    return found


def _run(
    device: torch.device,
    say: Say,
    shares: Iterator[tuple[str, float]],
    timings: Sequence[Timing],
    seconds: float,
    is_trellis: bool,
) -> dict[str, Any]:
    start = time.perf_counter()
    torch.manual_seed(0)
    passed = {}
    for name, share in shares:
        passed[name] = share <= 1
        say(f"{'ok' if passed[name] else 'FAILED':6} {name}")
    checked = time.perf_counter()
    backend = choose_backend("triton", device)
    rows, not_timed = [], []
    for shape, batches, bit_widths in timings:
        if time.perf_counter() - start > seconds:
            not_timed.append({"shape": shape, "batches": batches, "bits": bit_widths})
            say(f"No time is left for {shape} at batches {batches} and {bit_widths} bits.")
            continue
        plain, trellis = ((), bit_widths) if is_trellis else (bit_widths, ())
        found = list(benchmark.measure(shape, batches, plain, backend, device, trellis))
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
    found = run("cuda"), run_tables("cuda"), run_trellis("cuda")
    failed, count = (
        sum(len(each["failed"]) for each in found),
        sum(each["checks"] for each in found),
    )
    print(f"{failed} of {count} checks failed on {found[0]['hardware']}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
