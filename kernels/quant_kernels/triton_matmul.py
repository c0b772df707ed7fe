"""The packed product's Triton kernels. Codes are unpacked in registers, never in memory.

`words` is int32 [steps · BITS, WIDE]: each step of 32 inputs (see columns.py) is BITS rows, and
WIDE is the number of outputs, padded so that no tile needs a mask. Three bits are two planes: rows
0 and 1 hold the low two bits, and row 2 has the top bit of code 16r + j at bit 2j + r. `grids` is
float16 [groups, 2, WIDE], scales and then zeros, and a group is GROUP inputs. x is [M, K].
"""

import triton
import triton.language as tl


@triton.jit
def vector_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    grids_ptr: tl.tensor,
    y_ptr: tl.tensor,  # [M, N]
    N: tl.constexpr,
    K: tl.constexpr,
    WIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One row of x, without tensor cores: y = Σ_steps scale · (Σ x·code − zero · Σ x).

    A field masked out of a word, read as a float32, is the subnormal code · 2^(shift − 149). So a
    weight costs one mask and one multiply-add, with no shift and no conversion.
    """
    LOW: tl.constexpr = 2 if BITS == 3 else BITS
    row = tl.program_id(1)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.full((BLOCK_K // 32, BLOCK_N), 0.0, tl.float32)
    for first in range(0, K // 32, BLOCK_K // 32):
        step = first + tl.arange(0, BLOCK_K // 32)[:, None]
        if K % BLOCK_K:  # steps past the end read the last one again, and count for nothing
            counts = step < K // 32
            step = tl.minimum(step, K // 32 - 1)
        products = tl.full((BLOCK_K // 32, BLOCK_N), 0.0, tl.float32)
        inputs = tl.full((BLOCK_K // 32, 1), 0.0, tl.float32)
        rows = words_ptr + step * (BITS * WIDE) + n
        if BITS == 3:
            tops = tl.load(rows + 2 * WIDE, eviction_policy="evict_first")
        for r in tl.static_range(LOW):
            words = tl.load(rows + r * WIDE, eviction_policy="evict_first")
            for half in tl.static_range(2):
                for j in tl.static_range(16 // LOW):
                    at = row * K + step * 32 + ((2 * r + half) * (16 // LOW) + j)
                    x = tl.load(x_ptr + at, eviction_policy="evict_last").to(tl.float32)
                    field = (words >> (16 * half)) & (((1 << LOW) - 1) << (j * LOW))
                    if BITS == 3:
                        field |= (tops >> (16 * half + r) << 2) & (4 << (j * LOW))
                    tiny = field.to(tl.float32, bitcast=True)
                    products = tl.fma(tiny, x * 2.0 ** (80 - j * LOW), products)
                    inputs += x
        grid = grids_ptr + step // (GROUP // 32) * (2 * WIDE) + n
        scales, zeros = tl.load(grid).to(tl.float32), tl.load(grid + WIDE).to(tl.float32)
        part = scales * (products * 2.0**69 - zeros * inputs)
        total += tl.where(counts, part, 0.0) if K % BLOCK_K else part
    # This is tl.sum, which the interpreter can call only under TRITON_INTERPRET.
    y = tl.reduce(total, 0, tl.standard._sum_combine)[None, :]
    tl.store(y_ptr + row * N + n, y.to(y_ptr.dtype.element_ty), n < N)


@triton.jit(do_not_specialize=["M", "bucket"])
def tile_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    grids_ptr: tl.tensor,
    y_ptr: tl.tensor,  # [SPLITS, M, N]: each split sums its own share of the inputs
    M: tl.tensor,
    bucket: tl.tensor,  # batches that share it share their tuning
    N: tl.constexpr,
    K: tl.constexpr,
    WIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,  # divides GROUP
) -> None:
    """Tiles for tensor cores. Neighbouring programs share weights, which so stay in the cache."""
    LOW: tl.constexpr = 2 if BITS == 3 else BITS
    STEPS: tl.constexpr = BLOCK_K // 32
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row = tl.arange(0, STEPS * LOW)[:, None]
    j = tl.arange(0, 32 // LOW)[None, :, None]
    total = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    for tile in range(tl.program_id(2), K // BLOCK_K, SPLITS):
        x = tl.load(x_ptr + m * K + tile * BLOCK_K + tl.arange(0, BLOCK_K)[None, :], m < M, 0.0)
        steps = words_ptr + (tile * STEPS + row // LOW) * (BITS * WIDE) + n
        codes = (tl.load(steps + row % LOW * WIDE)[:, None, :] >> (j * LOW)) & ((1 << LOW) - 1)
        if BITS == 3:
            tops = tl.load(steps + 2 * WIDE) >> (row % 2)
            codes |= ((tops[:, None, :] >> (2 * j)) & 1) << 2
        # The bits 0x6400 | code, read as a float16, are 1024 + code.
        levels = (tl.reshape(codes, (BLOCK_K, BLOCK_N)) | 0x6400).to(tl.int16)
        grid = grids_ptr + tile // (GROUP // BLOCK_K) * (2 * WIDE) + n
        levels = levels.to(tl.float16, bitcast=True) - 1024 - tl.load(grid + WIDE)
        if x.dtype == tl.float16:
            weights = levels * tl.load(grid)
        else:
            weights = (levels.to(tl.float32) * tl.load(grid).to(tl.float32)).to(x.dtype)
        total = tl.dot(x, weights, total, input_precision="ieee")
    y = y_ptr + (tl.program_id(2) * M + m) * N + n
    tl.store(y, total.to(y_ptr.dtype.element_ty), (m < M) & (n < N))
