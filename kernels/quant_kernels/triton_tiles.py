"""The three paths of the Triton product, and the tiles that the autotuner may try on each."""

from functools import cache
from typing import Any

import triton

from quant_kernels.triton_matmul import tile_kernel, vector_kernel

PATHS = ("vector", "split", "prefill")
WIDEST = 128  # of any tile: outputs are padded to a multiple of it

# BLOCK_M, BLOCK_N, BLOCK_K, warps, stages. The first of each list suits every matrix.
_VECTOR = [(1, 32, 512, 4, 1), (1, 32, 1024, 8, 1), (1, 16, 1024, 4, 1), (1, 64, 512, 8, 1)]
_TENSOR_CORES = {
    "split": [(16, 128, 32, 2, 4), (16, 64, 128, 4, 3), (16, 128, 64, 4, 3), (64, 64, 64, 4, 3)],
    "prefill": [(64, 128, 32, 4, 4), (128, 64, 64, 4, 3), (128, 128, 64, 8, 3)],
}
_PLAIN = {"split": [(16, 32, 32, 4, 2)], "prefill": [(32, 64, 32, 8, 2)]}


def path_for(batch: int) -> str:
    return "vector" if batch <= 2 else "split" if batch <= 64 else "prefill"


def kernel_of(path: str) -> Any:
    return vector_kernel if path == "vector" else tile_kernel


def configurations(path: str, tensor_cores: bool) -> list[triton.Config]:
    """Triton uses tensor cores from sm_80 on, and for 16-bit floats only."""
    found = []
    table = _VECTOR if path == "vector" else (_TENSOR_CORES if tensor_cores else _PLAIN)[path]
    for rows, columns, inputs, warps, stages in table:
        sizes = {"BLOCK_N": columns, "BLOCK_K": inputs}
        sizes |= {} if path == "vector" else {"BLOCK_M": rows}
        found.append(triton.Config(sizes, num_warps=warps, num_stages=stages))
    return found


def prune(configs: list[triton.Config], arguments: dict[str, Any], **constants: Any) -> list[Any]:
    """Without tiles that would span two groups, or be mostly padding."""

    def suits(sizes: dict[str, int]) -> bool:
        if "BLOCK_M" not in sizes:
            return sizes["BLOCK_K"] <= constants["K"]
        is_filled = sizes["BLOCK_M"] <= max(16, arguments["bucket"])
        return is_filled and constants["GROUP"] % sizes["BLOCK_K"] == 0

    return [configs[0], *(config for config in configs[1:] if suits(config.kwargs))]


@cache
def tuned(path: str, tensor_cores: bool, device_name: str) -> Any:
    """The path's kernel, which times its tiles once for each shape and saves the winner."""
    shape = ["N", "K", "GROUP", "BITS", *([] if path == "vector" else ["SPLITS", "bucket"])]
    pruning = {"early_config_prune": prune}
    configs = configurations(path, tensor_cores)
    return triton.autotune(configs, shape, pruning, cache_results=True)(kernel_of(path))
