"""The trellis matmul on a GPU, in three launches: transform x, multiply, and transform back."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from quant_kernels import triton_trellis as kernels
from quant_kernels.trellis import HADAMARD, TrellisWeight, hadamard_size
from quant_kernels.triton_launch import launch, processors
from quant_kernels.triton_tiles import matmul_hardware

_SUMS_AT_ONCE = 2**26  # bounds the float32 scratch memory, and keeps its indices within int32
_MOST_SPLITS = 16
INPUT = {"BLOCK": 4096, "num_warps": 16}
VECTOR = {"BLOCK_N": 64, "BLOCK_K": 128, "PEAK": 2.0**100, "num_warps": 4}
# BLOCK_M, BLOCK_N and warps, by `matmul_hardware`. A batch takes the first that holds it.
TILES = {
    "plain": [(16, 64, 4)],
    "sm_80": [(16, 128, 4), (64, 128, 4)],
    "sm_90": [(16, 128, 4), (64, 128, 4), (128, 128, 8)],
}


def tile_options(rows: int, outputs: int, warps: int) -> dict[str, Any]:
    return {"BLOCK_M": rows, "BLOCK_N": outputs, "PEAK": 2.0**8, "num_warps": warps}


def _splits(device: torch.device, programs: int, iterations: int) -> int:
    """The split-K factor, a power of two: up to eight programs for each multiprocessor."""
    wanted = min(8 * processors(device) // programs, iterations // 2, _MOST_SPLITS)
    return 1 << max(wanted, 1).bit_length() - 1


def _multiply(
    x: Tensor, words: Tensor, suh: Tensor, svh: Tensor, ends: Sequence[int], outputs: int
) -> Tensor:
    generation = torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else 0
    if x.dtype == torch.bfloat16 and generation < 8:  # nor can the interpreter convert it
        return _multiply(x.float(), words, suh, svh, ends, outputs).bfloat16()
    hardware = matmul_hardware(generation or 8, x.dtype == torch.float32)
    y, length = x.new_empty(len(x), outputs), max(1, _SUMS_AT_ONCE // max(len(svh), suh.numel()))
    x = x.contiguous()
    for first in range(0, len(x), length):
        rows = slice(first, first + length)
        _multiply_rows(x[rows], words, suh, svh, tuple(ends), y[rows], hardware)
    return y


def _multiply_rows(
    x: Tensor,
    words: Tensor,
    suh: Tensor,
    svh: Tensor,
    ends: tuple[int, ...],
    y: Tensor,
    hardware: str,
) -> None:
    device, (batch, inputs), (members, k), n = x.device, x.shape, suh.shape, len(svh)
    is_tiled = batch > (4 if hardware == "plain" else 1)
    if is_tiled:
        tile = next((each for each in TILES[hardware] if batch <= each[0]), TILES[hardware][-1])
        kernel, options = kernels.tile_kernel, tile_options(*tile) | {"M": batch}
    else:
        kernel, options = kernels.vector_kernel, VECTOR
    grid = cdiv(batch, options.get("BLOCK_M", 1)), cdiv(n, options["BLOCK_N"])
    step = options.get("BLOCK_K", kernels.TILE_DEPTH.value)
    splits = _splits(device, grid[0] * grid[1], k // step) if batch <= 128 else 1
    depth = cdiv(k, splits * step) * splits * step

    kind = torch.half if is_tiled and hardware != "plain" else torch.float32
    rotated = x.new_empty(members, batch, depth, dtype=kind)
    peaks = x.new_empty(members, batch, dtype=torch.float32)
    sizes = inputs, k, depth, hadamard_size(k), options["PEAK"], is_tiled
    programs = batch, cdiv(depth, INPUT["BLOCK"]), members
    launch(kernels.input_kernel, programs, device, x, suh, rotated, peaks, *sizes, **INPUT)

    parts = peaks.new_empty(splits, batch, n)
    shared = {"N": n, "ENDS": ends, "SPLITS": splits}
    options = options | shared | {"K": k, "DEPTH": depth, "BITS": words.shape[2] // 8}
    options["HAS_PTX"] = x.is_cuda and not torch.version.hip
    launch(kernel, (*grid, splits), device, rotated, words, parts, **options)

    shared |= {"SIZE": hadamard_size(n), "NORM": (hadamard_size(n) * hadamard_size(k)) ** -0.5}
    programs, tensors = (batch, cdiv(n, HADAMARD), 1), (parts, peaks, svh, y, y.shape[1])
    launch(kernels.output_kernel, programs, device, *tensors, **shared, BLOCK=HADAMARD, num_warps=1)


_operator = torch.library.custom_op("quant::triton_trellis_matmul", _multiply, mutates_args=())
_operator.register_fake(lambda x, words, suh, svh, ends, outputs: x.new_empty(x.shape[0], outputs))


def can_join(first: TrellisWeight, second: TrellisWeight) -> bool:
    """Whether one product can hold both, if they read the same x."""
    is_whole = first.outputs % HADAMARD == len(second.svh) % HADAMARD == 0
    is_alike = (first.bits, len(first.suh)) == (second.bits, len(second.suh))
    return is_whole and is_alike and first.has_kernels and second.has_kernels


class TritonTrellisProduct:
    """x [M, K] to x·Wᵀ [M, N], accumulated in float32. One matrix is read where it is stored.

    Several, each of which `can_join` the next, are copied side by side, as their outputs will be.
    """

    def __init__(self, *weights: TrellisWeight) -> None:
        rings = [each.trellis for each in weights]
        joined = rings[0].contiguous() if len(rings) == 1 else torch.cat(rings, dim=1)
        self._words = joined.view(torch.int32)
        self._suh = torch.stack([each.suh for each in weights])
        self._svh = torch.cat([each.svh for each in weights])
        *self._ends, self._outputs = accumulate(each.outputs for each in weights)

    def __call__(self, x: Tensor) -> Tensor:
        multiply = _operator if torch.compiler.is_compiling() else _multiply  # saves a dispatch
        return multiply(x, self._words, self._suh, self._svh, self._ends, self._outputs)
