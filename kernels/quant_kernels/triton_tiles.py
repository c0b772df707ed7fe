"""The three paths of the Triton matmul, and the tiles that the autotuner may try on each."""

import math
from functools import cache
from typing import Any

import torch
import triton

from quant_kernels.triton_matmul import tile_kernel, vector_kernel

MAX_BLOCK_N = 128  # outputs are padded to a multiple of it

# The first of each list suits every matrix. BLOCK_N, BLOCK_K, AHEAD, warps and registers. Given no
# count, the assembler saves registers by asking for each word only when it needs it, and waiting.
_VECTOR = [(32, 512, 0, 4, 72), (32, 512, 1, 4, 72), (16, 2048, 1, 8, 80), (32, 4096, 0, 32, 64)]
# BLOCK_M, BLOCK_N, warps and stages:
_TENSOR_CORES = {
    "split": [(16, 128, 4, 4), (32, 128, 4, 3), (64, 64, 4, 3)],
    "prefill": [(64, 128, 8, 3)],
}
_TILES = {  # by `matmul_hardware`
    "plain": {"split": [(16, 32, 4, 1)], "prefill": [(32, 64, 8, 1)]},
    "sm_80": _TENSOR_CORES,
    # Its tensor cores read x from shared memory, which leaves registers for a larger tile.
    "sm_90": _TENSOR_CORES | {"prefill": [*_TENSOR_CORES["prefill"], (128, 128, 8, 3)]},
}


def matmul_hardware(generation: int, is_float32: bool) -> str:
    """What multiplies a tile: tensor cores from sm_80 on, and for 16-bit floats only."""
    if generation < 8 or is_float32:
        return "plain"
    return "sm_90" if generation == 9 else "sm_80"


def path_for(batch: int) -> str:
    if batch == 1:
        return "vector"
    return "split" if batch <= 64 else "prefill"


def tile_depth(group: int, hardware: str) -> int:
    """The tiled paths' BLOCK_K: as many inputs as have one grid, and fit in registers."""
    return math.gcd(group, 32 if hardware == "plain" else 128)


def kernel_of(path: str) -> Any:
    return vector_kernel if path == "vector" else tile_kernel


def configurations(path: str, hardware: str) -> list[triton.Config]:
    if path == "vector":
        has_ptx = not torch.version.hip
        return [
            triton.Config(
                {"BLOCK_N": n, "BLOCK_K": k, "AHEAD": ahead if has_ptx else 0},
                num_warps=warps,
                num_stages=1,
                maxnreg=registers if has_ptx else None,
            )
            for n, k, ahead, warps, registers in _VECTOR
        ]
    return [
        triton.Config({"BLOCK_M": m, "BLOCK_N": n}, num_warps=warps, num_stages=stages)
        for m, n, warps, stages in _TILES[hardware][path]
    ]


def prune(configs: list[triton.Config], arguments: dict[str, Any], **constants: Any) -> list[Any]:
    """Drop the tiles that would be mostly padding."""

    def suits(sizes: dict[str, int]) -> bool:
        if "BLOCK_M" in sizes:
            return sizes["BLOCK_M"] <= arguments["bucket"]
        return (1 + sizes["AHEAD"]) * sizes["BLOCK_K"] <= constants["K"]

    return [configs[0], *(config for config in configs[1:] if suits(config.kwargs))]


@cache
def tuned(path: str, hardware: str, device_name: str) -> Any:
    """The path's kernel, which times its tiles once for each shape and saves the winner.

    `device_name` only keys the cache, so that each model of GPU has its own winners. The tuner adds
    the tensors' types to its key, so a table has its own too.
    """
    shape = ["N", "K", "GROUP", "BITS"]
    shape += [] if path == "vector" else ["MANTISSA", "SPLITS", "bucket"]
    pruning = {"early_config_prune": prune}
    configs = configurations(path, hardware)
    return triton.autotune(configs, shape, pruning, cache_results=True)(kernel_of(path))
