"""The packed product in Triton. Codes are unpacked in registers; the matrix is never expanded."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quant_kernels.packing import PackedWeight
from quant_kernels.triton_launch import launch

BLOCK_K = 32  # 32 codes fill whole words at every width


def tiling(batch: int) -> dict[str, int]:
    """Tile sizes for a batch: few rows and many programs for decoding, large tiles for prompts."""
    rows, columns = (16, 32) if batch <= 16 else (64, 64)
    return {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": BLOCK_K}


@triton.jit
def matmul_kernel(
    x_ptr: tl.tensor,  # [M, K]
    words_ptr: tl.tensor,  # int32 [ceil(K·BITS/32), N]
    scales_ptr: tl.tensor,  # float16 [G, N]
    zeros_ptr: tl.tensor,  # uint8 [G, N]
    groups_ptr: tl.tensor,  # int32 [K]
    y_ptr: tl.tensor,  # [M, N]
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    ONE_GROUP_PER_TILE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    for first in range(0, K, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + m * K + inputs[None, :], (m < M) & (inputs[None, :] < K), other=0.0)

        k = inputs[:, None]
        inside = (k < K) & (n < N)
        word = words_ptr + (k * BITS // 32) * N + n
        shift = (k * BITS % 32).to(tl.uint32)
        codes = tl.load(word, inside, other=0).to(tl.uint32, bitcast=True) >> shift
        if BITS == 3:  # two codes in 32 go on in the next word
            rest = tl.load(word + N, inside & (shift > 29), other=0).to(tl.uint32, bitcast=True)
            codes |= rest << ((32 - shift) & 31)
        codes &= (1 << BITS) - 1

        if ONE_GROUP_PER_TILE:
            grid = tl.load(groups_ptr + first) * N + n
        else:
            grid = tl.load(groups_ptr + k, k < K, other=0) * N + n
        scales = tl.load(scales_ptr + grid, n < N, other=0.0).to(tl.float32)
        zeros = tl.load(zeros_ptr + grid, n < N, other=0).to(tl.float32)
        weights = (codes.to(tl.float32) - zeros) * scales
        total = tl.dot(x, weights.to(x.dtype), total, input_precision="ieee")
    tl.store(y_ptr + m * N + n, total.to(y_ptr.dtype.element_ty), (m < M) & (n < N))


class TritonProduct:
    """x [M, K] to x·Wᵀ [M, N], with float32 sums."""

    def __init__(self, weight: PackedWeight) -> None:
        self.weight = weight
        tensors = weight.qweight, weight.scales, weight.zeros(), weight.g_idx
        self.tensors = [tensor.contiguous() for tensor in tensors]
        tile_groups = weight.g_idx[::BLOCK_K].repeat_interleave(BLOCK_K)[: weight.inputs]
        self.one_group_per_tile = torch.equal(tile_groups, weight.g_idx)
        # Neither the interpreter nor a card before Ampere multiplies bfloat16.
        device = weight.qweight.device
        self.has_bfloat16 = (
            device.type == "cuda" and torch.cuda.get_device_capability(device)[0] > 7
        )

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype == torch.bfloat16 and not self.has_bfloat16:
            return self(x.float()).bfloat16()
        batch, outputs = len(x), self.weight.outputs
        y = x.new_empty(batch, outputs)
        tiles = tiling(batch)
        launch(
            matmul_kernel,
            (-(-batch // tiles["BLOCK_M"]), -(-outputs // tiles["BLOCK_N"])),
            x.device,
            x.contiguous(),
            *self.tensors,
            y,
            batch,
            N=outputs,
            K=self.weight.inputs,
            BITS=self.weight.bits,
            ONE_GROUP_PER_TILE=self.one_group_per_tile,
            **tiles,
        )
        return y
