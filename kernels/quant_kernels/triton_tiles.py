"""The three paths of the Triton product, and the tiles that the autotuner may try on each."""

import math
from functools import cache
from typing import Any

import triton

from quant_kernels.triton_matmul import tile_kernel, vector_kernel

PATHS = ("vector", "split", "prefill")
WIDEST = 128  # of any tile: outputs are padded to a multiple of it

# The first of each list suits every matrix. BLOCK_N, BLOCK_K and warps:
_VECTOR = [(32, 512, 4), (32, 1024, 4), (16, 2048, 8), (32, 4096, 16)]
# BLOCK_M, BLOCK_N, warps and stages:
_TENSOR_CORES = {
    "split": [(16, 128, 4, 4), (32, 128, 4, 3), (64, 64, 4, 3)],
    "prefill": [(64, 128, 8, 3), (128, 128, 8, 3)],
}
_PLAIN = {"split": [(16, 32, 4, 2)], "prefill": [(32, 64, 8, 2)]}


def path_for(batch: int) -> str:
    if batch == 1:
        return "vector"
    return "split" if batch <= 64 else "prefill"


def tile_depth(group: int, tensor_cores: bool) -> int:
    """The tiled paths' BLOCK_K: as many inputs as have one grid, and fit in registers."""
    return math.gcd(group, 128 if tensor_cores else 32)


def kernel_of(path: str) -> Any:
    return vector_kernel if path == "vector" else tile_kernel


def configurations(path: str, tensor_cores: bool) -> list[triton.Config]:
    """Triton uses tensor cores from sm_80 on, and for 16-bit floats only."""
    if path == "vector":
        return [
            triton.Config({"BLOCK_N": n, "BLOCK_K": k}, num_warps=warps, num_stages=1)
            for n, k, warps in _VECTOR
        ]
    return [
        triton.Config({"BLOCK_M": m, "BLOCK_N": n}, num_warps=warps, num_stages=stages)
        for m, n, warps, stages in (_TENSOR_CORES if tensor_cores else _PLAIN)[path]
    ]


def prune(configs: list[triton.Config], arguments: dict[str, Any], **constants: Any) -> list[Any]:
    """Without tiles that would be mostly padding."""

    def suits(sizes: dict[str, int]) -> bool:
        if "BLOCK_M" in sizes:
            return sizes["BLOCK_M"] <= arguments["bucket"]
        return sizes["BLOCK_K"] <= constants["K"]

    return [configs[0], *(config for config in configs[1:] if suits(config.kwargs))]


@cache
def tuned(path: str, tensor_cores: bool, device_name: str) -> Any:
    """The path's kernel, which times its tiles once for each shape and saves the winner."""
    shape = ["N", "K", "GROUP", "BITS", *([] if path == "vector" else ["SPLITS", "bucket"])]
    pruning = {"early_config_prune": prune}
    configs = configurations(path, tensor_cores)
    return triton.autotune(configs, shape, pruning, cache_results=True)(kernel_of(path))
