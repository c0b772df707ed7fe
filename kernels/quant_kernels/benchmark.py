"""Timing the quantized matmul beside its baselines, out of cache; and the trellis's search."""

import importlib.util
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant_kernels import dense, native, viterbi
from quant_kernels.backends import Backend, Product
from quant_kernels.cpu import Arena
from quant_kernels.packing import PackedWeight, word_count
from quant_kernels.trellis import RING, TILE, TrellisWeight, state_values

GROUP = 128
CYCLED_BYTES = 2**28  # several times what any cache holds
_MOST_COPIES, _ROUNDS = 128, 5
_ROUND_SECONDS = 0.04
_GPU_RINGS, _THREAD_RINGS = 256, 8  # in one search: 4,096 rows on a GPU, and 128 for each thread
Row = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    name: str
    weight_bytes: int
    is_ours: bool
    product: Product
    dtype: torch.dtype  # of its activations


def _grid_bytes(outputs: int, inputs: int, bits: int) -> int:
    return outputs * inputs * bits // 8 + 4 * outputs * -(-inputs // GROUP)


def _random(outputs: int, inputs: int, bits: int, device: torch.device) -> PackedWeight:
    words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, device=device)
    groups = torch.arange(inputs, dtype=torch.int32, device=device) // GROUP
    scales = torch.rand(-(-inputs // GROUP), outputs, device=device).half() / 64
    zeros = words((len(scales), word_count(outputs, bits)))
    return PackedWeight(words((word_count(inputs, bits), outputs)), zeros, scales, groups, bits)


def _random_trellis(outputs: int, inputs: int, bits: int, device: torch.device) -> TrellisWeight:
    tiles = [-(-side // TILE) for side in (inputs, outputs)]
    words = torch.randint(-(2**15), 2**15, (*tiles, 16 * bits), dtype=torch.int16, device=device)
    suh, svh = (torch.randn(TILE * count, device=device).half() / 8 for count in tiles)
    return TrellisWeight(words, suh, svh, outputs, inputs)


def _torch_int4(weight: PackedWeight) -> Product:
    codes = weight.codes().T.contiguous()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    grids = torch.stack([weight.scales, weight.scales], dim=2).bfloat16()
    multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
    return partial(lambda words, grids, x: multiply(x, words, GROUP, grids), packed, grids)


def _gemlite(weight: PackedWeight) -> Product:
    from gemlite import DType, GemLiteLinear

    layer = GemLiteLinear(weight.bits, GROUP, weight.inputs, weight.outputs, DType.FP16, DType.FP16)
    grids = (each.T.half().reshape(-1, 1) for each in (weight.scales, weight.zeros()))
    layer.pack(weight.codes().T.contiguous(), *grids, bias=None)
    return layer


def _contenders(
    shape: tuple[int, int],
    bit_widths: Sequence[int],
    trellis_bit_widths: Sequence[int],
    backend: Backend,
    device: torch.device,
) -> Iterator[Contender]:
    half = torch.float16 if device.type == "cuda" else torch.bfloat16
    # A processor without bfloat16 instructions is quicker in float32, so that is timed too.
    for dtype in [half] + [torch.float32] * (device.type == "cpu"):
        weight, name = torch.randn(shape, device=device).to(dtype), str(dtype).split(".")[1]
        product = partial(dense.linear, weight=weight)
        yield Contender(name, weight.nbytes, False, product, dtype)
    if device.type == "cpu" and shape[0] % 16 == shape[1] % GROUP == 0:
        int4 = _torch_int4(_random(*shape, 4, device))
        yield Contender("torch int4", _grid_bytes(*shape, 4), False, int4, half)
    for bits in bit_widths:
        packed, size = _random(*shape, bits, device), _grid_bytes(*shape, bits)
        if device.type == "cuda" and bits != 3 and importlib.util.find_spec("gemlite"):
            yield Contender(f"GemLite {bits} bits", size, False, _gemlite(packed), half)
        yield Contender(f"quant {bits} bits", size, True, backend.prepare(packed), half)
    for bits in trellis_bit_widths:
        rings = _random_trellis(*shape, bits, device)
        size = sum(each.nbytes for each in rings.tensors().values())
        yield Contender(f"trellis {bits} bits", size, True, backend.prepare(rings), half)


def copies_of(product: Product, size: int) -> list[Product]:
    """To be used in turn, so that none stays in cache. One has `size` bytes."""
    return [product, *(deepcopy(product) for _ in range(min(CYCLED_BYTES // size, _MOST_COPIES)))]


def _gpu_timer(products: Sequence[Callable[[Tensor], Any]], x: Tensor) -> Callable[[], float]:
    """Through a CUDA graph, which leaves out the cost of launching."""
    products[0](x)  # compiles and tunes
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for product in products:
            product(x)

    def seconds() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / len(products)

    return seconds


def timer_of(products: Sequence[Callable[[Tensor], Any]], x: Tensor) -> Callable[[], float]:
    """A function that times one round of calls, and gives the seconds of each."""
    if x.is_cuda:
        return _gpu_timer(products, x)
    turns = cycle(products)

    def seconds() -> float:
        start, calls = time.perf_counter(), 0
        while (taken := time.perf_counter() - start) < _ROUND_SECONDS or not calls:
            next(turns)(x)
            calls += 1
        return taken / calls

    return seconds


def medians(timers: Sequence[Callable[[], float]]) -> list[float]:
    """Interleave the timers' rounds, so that changes in the machine's speed affect all alike."""
    rounds = [[timer() for timer in timers] for _ in range(1 + _ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _readers(device: torch.device) -> list[Callable[[], float]]:
    """Timers of reading `CYCLED_BYTES`: by torch, and by a loop that only fetches cache lines."""
    if device.type == "cuda":
        return [timer_of([torch.sum], torch.ones(CYCLED_BYTES // 4, device=device))]
    x = Arena().take(CYCLED_BYTES).view(torch.float32).fill_(1)
    readers: list[Callable[[Tensor], Any]] = [torch.sum]
    if native.library():
        readers.append(lambda x: native.run("quant_read", x, x.nbytes))
    return [timer_of([reader], x) for reader in readers]


@torch.no_grad()
def measure(
    shape: tuple[int, int],
    batches: Sequence[int],
    bit_widths: Sequence[int],
    backend: Backend,
    device: torch.device,
    trellis_bit_widths: Sequence[int] = (),
) -> Iterator[Row]:
    """A row for each batch and contender, on a matrix (outputs, inputs)."""
    contenders = list(_contenders(shape, bit_widths, trellis_bit_widths, backend, device))
    sizes, readers = [each.weight_bytes for each in contenders], _readers(device)
    copies = [copies_of(each.product, each.weight_bytes) for each in contenders]
    for batch in batches:
        x = torch.randn(batch, shape[1], device=device)
        timers = [timer_of(own, x.to(c.dtype)) for c, own in zip(contenders, copies, strict=True)]
        times = medians([*timers, *readers])
        bandwidth = CYCLED_BYTES / min(times[len(timers) :])
        baselines = {c.name: t for c, t in zip(contenders, times, strict=False) if not c.is_ours}
        for each, size, seconds in zip(contenders, sizes, times, strict=False):
            yield {
                "shape": list(shape),
                "batch": batch,
                "name": each.name,
                "seconds": seconds,
                "bytes_per_second": size / seconds,
                "bandwidth": bandwidth,
                "speedups": {k: t / seconds for k, t in baselines.items() if each.is_ours},
            }


def measure_search(bits: int, backend: Backend, device: torch.device) -> Row:
    """The time that the Viterbi search takes for each weight."""
    rings = _GPU_RINGS if device.type == "cuda" else _THREAD_RINGS * torch.get_num_threads()
    samples, values = torch.randn(rings, RING, device=device), state_values(device)

    def seconds() -> float:
        start = time.perf_counter()
        viterbi.search(samples, values, bits, backend.name).cpu()
        return time.perf_counter() - start

    return {"bits": bits, "seconds_per_weight": medians([seconds])[0] / samples.numel()}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, threads: {torch.get_num_threads()}"


def table(rows: Sequence[Row]) -> str:
    lines = [
        f"{'matrix':>13} {'batch':>5}  {'':15} {'µs':>9} {'GB/s':>7} {'of memory':>9}  speed-up"
    ]
    for row in rows:
        speed, shape = row["bytes_per_second"], "{} x {}".format(*row["shape"])
        ratios = ", ".join(f"{ratio:.2f}x {name}" for name, ratio in row["speedups"].items())
        lines.append(
            f"{shape:>13} {row['batch']:5}  {row['name']:15} {1e6 * row['seconds']:9.1f} "
            f"{speed / 1e9:7.1f} {speed / row['bandwidth']:9.0%}  {ratios}".rstrip()
        )
    return "\n".join(lines)
