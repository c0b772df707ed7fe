"""The Triton kernels of y = ((x · suh) H · V) H · svh. V is decoded in registers, never in memory.

`words` is the stored trellis as int32 [K/16, N/2, BITS]. Each BITS words are a *run*: 32 positions
of a ring, which are outputs a and a + 8 of its tile at all 16 inputs. Matrices that read the same x
may be side by side along N. These *members* have their own `suh`, and all but the last end at ENDS.

The transformed x is [members, M, DEPTH], where DEPTH is K padded with zeros to whole iterations.
"""

import triton
import triton.language as tl

from quant_kernels import trellis

MUL1, STEP = tl.constexpr(trellis.MUL1), tl.constexpr(trellis.STEP)
CENTER = tl.constexpr(-trellis.SHIFT / trellis.STEP - 1024)  # a value is (byte sum − this) · STEP
TILE_DEPTH = tl.constexpr(64)  # inputs in an iteration of `tile_kernel`


@triton.jit
def _hadamard(x: tl.tensor, LENGTH: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """The transform of x [LENGTH] in blocks of SIZE, times √SIZE."""
    is_second = tl.arange(0, 2)[None, :, None] == 1
    for level in tl.static_range(7):
        if 2 << level <= SIZE:
            pairs = tl.reshape(x, (LENGTH >> (level + 1), 2, 1 << level))
            sums = tl.reduce(pairs, 1, tl.standard._sum_combine)[:, None, :]
            x = tl.reshape(tl.where(is_second, sums - 2 * pairs, sums), (LENGTH,))
    return x


@triton.jit
def _member(output: tl.tensor, ENDS: tl.constexpr) -> tl.tensor:
    member = tl.full((), 0, tl.int64)
    for i in tl.static_range(len(ENDS)):
        member += (output >= ENDS[i]).to(tl.int64)
    return member


@triton.jit
def _byte_sums(
    words_ptr: tl.tensor, run: tl.tensor, BITS: tl.constexpr, HAS_PTX: tl.constexpr
) -> tl.tuple:
    """The 32 byte sums of the hashed states of each `run`, for output a and then a + 8, by input.

    The first states begin in the word before the run, which for a ring's first run is its last.
    """
    first = words_ptr + run * BITS
    words = (tl.load(first + tl.where(run % 8 == 0, 8 * BITS - 1, -1)).to(tl.uint32),)
    for i in tl.static_range(BITS):
        words += (tl.load(first + i).to(tl.uint32),)  # type: ignore[assignment]
    sums = ()
    for i in tl.static_range(32):  # 16c + 8d + 2b + e, which `trellis.to_rings` puts at:
        sums += (_byte_sum(words, i // 2 % 4 * 8 + i // 8 * 2 + i % 2, BITS, HAS_PTX),)  # type: ignore[assignment]
    return sums


@triton.jit
def _byte_sum(
    words: tl.tuple, POSITION: tl.constexpr, BITS: tl.constexpr, HAS_PTX: tl.constexpr
) -> tl.tensor:
    WORD: tl.constexpr = ((POSITION + 1) * BITS + 31) // 32  # in which the state ends
    AFTER: tl.constexpr = 32 * WORD - (POSITION + 1) * BITS  # bits of that word
    state = words[WORD] >> AFTER
    if AFTER > 16:
        state |= words[WORD - 1] << (32 - AFTER)
    hashed = (state & 0xFFFF) * MUL1
    if HAS_PTX:
        text: tl.constexpr = "dp4a.u32.u32 $0, $1, 0x01010101, 0;"
        total = tl.inline_asm_elementwise(text, "=r,r", [hashed], tl.uint32, True, 1)
    else:
        halves = (hashed & 0xFF00FF) + (hashed >> 8 & 0xFF00FF)
        total = (halves & 0xFFFF) + (halves >> 16)
    return total


@triton.jit
def _stacked(parts: tl.tuple, LEVELS: tl.constexpr) -> tl.tensor:
    """2^LEVELS tensors along as many new axes of 2, within each thread."""
    for _ in tl.static_range(LEVELS):
        joined = ()
        for i in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)  # type: ignore[assignment]
        parts = joined
    return parts[0]


@triton.jit
def input_kernel(
    x_ptr: tl.tensor,  # [M, INPUTS]
    suh_ptr: tl.tensor,  # [members, K]
    rotated_ptr: tl.tensor,
    peaks_ptr: tl.tensor,  # float32 [members, M]
    INPUTS: tl.constexpr,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    SIZE: tl.constexpr,  # of a Hadamard block
    PEAK: tl.constexpr,
    IS_PAIRED: tl.constexpr,  # whether it is for `tile_kernel`, in whose order it then is
    BLOCK: tl.constexpr,
) -> None:
    """BLOCK values of (x · suh) H √SIZE, for a row of x · suh that is scaled to a peak of PEAK.

    So they are within SIZE · PEAK, and neither overflow nor vanish in float16, whatever x is.
    """
    row, member = tl.program_id(0).to(tl.int64), tl.program_id(2)
    x_ptr += row * INPUTS
    suh_ptr += member * K
    peaks = tl.full((BLOCK,), 1e-30, tl.float32)
    for first in tl.range(0, INPUTS, BLOCK, loop_unroll_factor=4):
        peaks = tl.maximum(peaks, tl.abs(_scaled(x_ptr, suh_ptr, first, INPUTS, BLOCK)))
    peak = tl.reduce(peaks, 0, tl.standard._elementwise_max)
    x = _scaled(x_ptr, suh_ptr, tl.program_id(1) * BLOCK, INPUTS, BLOCK) / peak * PEAK
    x = _hadamard(x, BLOCK, SIZE).to(rotated_ptr.dtype.element_ty)
    if IS_PAIRED:
        x = tl.reshape(x, (BLOCK // TILE_DEPTH, TILE_DEPTH // 16, 8, 2))
        x = tl.reshape(tl.permute(x, (0, 2, 1, 3)), (BLOCK,))
    row += member * tl.num_programs(0)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(rotated_ptr + row * DEPTH + k, x, k < DEPTH)
    tl.store(peaks_ptr + row, peak, tl.program_id(1) == 0)


@triton.jit
def _scaled(
    x_ptr: tl.tensor,
    suh_ptr: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    k = first + tl.arange(0, BLOCK)
    x, suh = tl.load(x_ptr + k, k < INPUTS, 0.0), tl.load(suh_ptr + k, k < INPUTS, 0.0)
    return x.to(tl.float32) * suh.to(tl.float32)


@triton.jit
def vector_kernel(
    rotated_ptr: tl.tensor,  # float32, and large, as it meets subnormals
    words_ptr: tl.tensor,
    parts_ptr: tl.tensor,  # float32 [SPLITS, M, N]: each split sums its own share of the inputs
    N: tl.constexpr,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    ENDS: tl.constexpr,
    BITS: tl.constexpr,
    SPLITS: tl.constexpr,
    PEAK: tl.constexpr,
    HAS_PTX: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One row times V, without tensor cores. Neighbouring threads take neighbouring runs.

    A byte sum, read as a float32, is the subnormal sum · 2^−149. So a weight costs a shift, a mask,
    the hash's product, the sum of its bytes and one multiply-add, with no conversion.
    """
    RUNS: tl.constexpr = BLOCK_N // 2
    RINGS: tl.constexpr = BLOCK_K // 16
    row, rows, split = tl.program_id(0), tl.num_programs(0), tl.program_id(2)
    rotated_ptr += (_member(tl.program_id(1) * BLOCK_N, ENDS) * rows + row) * DEPTH
    pairs_ptr = rotated_ptr.to(tl.pointer_type(tl.int64))
    lane = tl.arange(0, RINGS * RUNS)
    run = tl.minimum(tl.program_id(1) * RUNS + lane % RUNS, N // 2 - 1)
    upper = tl.full((RINGS * RUNS,), 0.0, tl.float32)
    lower, inputs = upper, upper
    for turn in range(DEPTH // BLOCK_K // SPLITS):
        ring = (turn * SPLITS + split) * RINGS + lane // RUNS
        sums = _byte_sums(words_ptr, tl.minimum(ring, K // 16 - 1) * (N // 2) + run, BITS, HAS_PTX)
        for i in tl.static_range(16):
            pair = tl.load(pairs_ptr + ring * 8 + i // 2)  # repeats are merged
            x = (pair >> (i % 2 * 32)).to(tl.int32).to(tl.float32, bitcast=True)
            upper = tl.fma(sums[i].to(tl.float32, bitcast=True), x, upper)
            lower = tl.fma(sums[16 + i].to(tl.float32, bitcast=True), x, lower)
            inputs += x
    offset = inputs * (CENTER * 2.0**-100)
    both = tl.join(upper * 2.0**49 - offset, lower * 2.0**49 - offset) * (STEP * 2.0**100 / PEAK)
    y = tl.reduce(tl.reshape(both, (RINGS, RUNS, 2)), 0, tl.standard._sum_combine)
    run = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    n = run // 8 * 16 + run % 8 + tl.arange(0, 2)[None, :] * 8
    tl.store(parts_ptr + (split * rows + row) * N + n, y, n < N)


@triton.jit(do_not_specialize=["M"])
def tile_kernel(
    rotated_ptr: tl.tensor,
    words_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    ENDS: tl.constexpr,
    BITS: tl.constexpr,
    SPLITS: tl.constexpr,
    PEAK: tl.constexpr,
    HAS_PTX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The same on tensor cores, with V as the left operand, which they take from registers.

    A thread holds whole runs. The four threads that share a row of the operand take four rings,
    two inputs at a time, and x is in that order. A byte sum is a subnormal float16 too. Less
    CENTER to the nearest quarter, it is exact in float16.
    """
    RINGS: tl.constexpr = TILE_DEPTH // 16
    IS_HALF: tl.constexpr = rotated_ptr.dtype.element_ty == tl.float16
    m, split = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(2)
    rows = rotated_ptr + (_member(tl.program_id(1) * BLOCK_N, ENDS) * M + m[:, None]) * DEPTH
    run = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[:, None]
    run = tl.minimum(run, N // 2 - 1)
    total = tl.full((BLOCK_N, BLOCK_M), 0.0, tl.float32)
    for turn in range(DEPTH // TILE_DEPTH // SPLITS):
        tile = turn * SPLITS + split
        k = tile * TILE_DEPTH + tl.arange(0, TILE_DEPTH)
        x = tl.load(rows + k[None, :], m[:, None] < M, 0.0)
        ring = tl.minimum(tile * RINGS + tl.arange(0, RINGS)[None, :], K // 16 - 1)
        sums = _stacked(_byte_sums(words_ptr, ring * (N // 2) + run, BITS, HAS_PTX), 5)
        sums = tl.reshape(sums, (BLOCK_N // 16, 8, RINGS, 2, 8, 2))
        sums = tl.reshape(tl.permute(sums, (0, 3, 1, 4, 2, 5)), (BLOCK_N, TILE_DEPTH))
        if IS_HALF:
            tiny = sums.to(tl.uint16).to(tl.float16, bitcast=True)
            shift = tl.full((1, 1), -CENTER * 2.0**-9, tl.float16)
            levels = tl.fma(tiny, tl.full((1, 1), 2.0**15, tl.float16), shift)
        else:
            levels = (sums.to(tl.float32) - CENTER) * 2.0**-9
        total = tl.dot(levels, tl.trans(x), total, input_precision="ieee")
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    parts = parts_ptr + (split * M + m[None, :]) * N + n
    tl.store(parts, total * (STEP * 2.0**9 / PEAK), (m[None, :] < M) & (n < N))


@triton.jit
def output_kernel(
    parts_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    svh_ptr: tl.tensor,
    y_ptr: tl.tensor,  # [M, OUTPUTS]
    OUTPUTS: tl.constexpr,
    N: tl.constexpr,
    ENDS: tl.constexpr,
    SPLITS: tl.constexpr,
    SIZE: tl.constexpr,
    NORM: tl.constexpr,  # which makes both transforms orthonormal
    BLOCK: tl.constexpr,
) -> None:
    """Adds the splits up in a fixed order, transforms them, and undoes the row's scaling."""
    row, rows = tl.program_id(0), tl.num_programs(0)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    peak = tl.load(peaks_ptr + _member(tl.program_id(1) * BLOCK, ENDS) * rows + row)
    scales = tl.load(svh_ptr + n, n < N, 0.0).to(tl.float32) * NORM
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts_ptr + (split * rows + row) * N + n, n < N, 0.0)
    y = _hadamard(total, BLOCK, SIZE) * scales * peak
    tl.store(y_ptr + row * OUTPUTS + n, y.to(y_ptr.dtype.element_ty), n < OUTPUTS)
