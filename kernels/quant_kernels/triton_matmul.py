"""The quantized matmul's Triton kernels. Codes are unpacked in registers, never in memory.

`words` is int32 [steps · BITS, STRIDE]: each step of 32 inputs (see columns.py) is BITS rows, and
STRIDE is the number of outputs, padded so that no tile needs a mask. Three bits are two planes:
rows 0 and 1 hold the low two bits, and row 2 has the top bit of code 16r + j at bit 2j + r. `grids`
is int32 [groups, STRIDE], a float16 scale in the low half and a zero point in the high one, so
that they are fetched ahead with the words. A group is GROUP inputs. x is [M, K].

With a table, a grid is the bits of a float32 scale, and `levels` is 256 of them in float32, in
float16 and in bfloat16, which stay in the L1 cache. Without one it is None.
"""

import triton
import triton.language as tl


@triton.jit
def _prefetch(
    tile_ptr: tl.tensor,
    first: tl.tensor,
    ROWS: tl.constexpr,
    END: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Ask the L2 cache for ROWS rows of a tile, short of row END: one request for 32 bytes."""
    at = tl.arange(0, ROWS * BLOCK_N // 8)
    row = first + at // (BLOCK_N // 8)
    addresses = (tile_ptr + row * STRIDE + at % (BLOCK_N // 8) * 8).to(tl.int64)
    text: tl.constexpr = (
        "{ .reg .pred p; setp.lt.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    )
    tl.inline_asm_elementwise(text, "=r,l,r", [addresses, row - END], tl.int32, False, 1)


@triton.jit
def vector_kernel(
    x_ptr: tl.tensor,  # aligned to 8 bytes, which are read at once
    words_ptr: tl.tensor,
    grids_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    y_ptr: tl.tensor,  # [M, N]
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    AHEAD: tl.constexpr,  # iterations by which weights are fetched into the L2 cache; it needs PTX
) -> None:
    """One row of x, without tensor cores: y = Σ_steps scale · (Σ x·code − zero · Σ x).

    A field masked out of a word, read as a float32, is the subnormal code · 2^(shift − 149). So a
    weight costs one mask and one multiply-add, with no conversion. A word's upper half is shifted
    down once, by 12: at bit 0 the compiler would spend two instructions on a field.
    """
    LOW: tl.constexpr = 2 if BITS == 3 else BITS
    STEPS: tl.constexpr = BLOCK_K // 32  # in an iteration, as are, to a power of two:
    ROWS: tl.constexpr = STEPS * (4 if BITS == 3 else BITS)
    GROUPS: tl.constexpr = 1 if GROUP >= BLOCK_K else BLOCK_K // (GROUP & -GROUP)
    KIND: tl.constexpr = x_ptr.dtype.element_ty
    X_BITS: tl.constexpr = KIND.primitive_bitwidth
    row = tl.program_id(1)
    runs_ptr = (x_ptr + row * K).to(tl.pointer_type(tl.int64))
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.full((STEPS, BLOCK_N), 0.0, tl.float32)
    for first in range(0, K // 32, STEPS):
        step = first + tl.arange(0, STEPS)[:, None]
        if K % BLOCK_K:  # steps past the end read the last one again, and count for nothing
            counts = step < K // 32
            step = tl.minimum(step, K // 32 - 1)
        if AHEAD:
            later, tile = first + AHEAD * STEPS, tl.program_id(0) * BLOCK_N
            _prefetch(words_ptr + tile, later * BITS, ROWS, K // 32 * BITS, STRIDE, BLOCK_N)
            _prefetch(grids_ptr + tile, later // (GROUP // 32), GROUPS, K // GROUP, STRIDE, BLOCK_N)
        grid = tl.load(grids_ptr + step // (GROUP // 32) * STRIDE + n)
        scales = grid.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        zeros = (grid >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        if levels_ptr is not None:
            scales = grid.to(tl.float32, bitcast=True)
        # This is so that the grid is asked for with the words, not after them.
        products = (zeros if levels_ptr is None else scales) * 0.0
        inputs = tl.full((STEPS, 1), 0.0, tl.float32)
        rows = words_ptr + step * (BITS * STRIDE) + n
        if BITS == 3:
            tops = tl.load(rows + 2 * STRIDE, eviction_policy="evict_first")
        for r in tl.static_range(LOW):
            words = tl.load(rows + r * STRIDE, eviction_policy="evict_first")
            for half in tl.static_range(2):
                for j in tl.static_range(16 // LOW):
                    bit = ((2 * r + half) * (16 // LOW) + j) * X_BITS
                    run = tl.load(runs_ptr + step * (X_BITS // 2) + bit // 64)  # repeats are merged
                    x = (run >> (bit % 64)).to(tl.int32 if X_BITS == 32 else tl.int16)
                    x = x.to(KIND, bitcast=True).to(tl.float32)
                    codes = words >> (12 * half)
                    if BITS == 3:  # all even fields get their top bits at once, as do all odd ones
                        low = 0x333333 << (j % 2 * 2)
                        codes = codes & low | (tops >> (12 * half + r) << 2) & ~low
                    field = codes & (((1 << BITS) - 1) << (4 * half + j * LOW))
                    if levels_ptr is not None:
                        level = tl.load(levels_ptr + (field >> (4 * half + j * LOW)))
                        products = tl.fma(level, x, products)
                    else:
                        tiny = field.to(tl.float32, bitcast=True)
                        products = tl.fma(tiny, x * 2.0 ** (80 - 4 * half - j * LOW), products)
                        inputs += x
        if levels_ptr is not None:
            part = scales * products
        else:
            part = scales * (products * 2.0**69 - zeros * inputs)
        total += tl.where(counts, part, 0.0) if K % BLOCK_K else part
    # This is tl.sum, which the interpreter can call only under TRITON_INTERPRET.
    y = tl.reduce(total, 0, tl.standard._sum_combine)[None, :]
    tl.store(y_ptr + row * N + n, y.to(y_ptr.dtype.element_ty), n < N)


@triton.jit
def _look_up_pairs(
    levels_ptr: tl.tensor, fields: tl.tensor, KIND: tl.constexpr, HAS_PTX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The levels, as KIND, of the codes in the low and the high half of each word."""
    if KIND.is_fp32():
        table_ptr = levels_ptr
    else:
        table_ptr = (levels_ptr + (384 if KIND.is_bf16() else 256)).to(tl.pointer_type(KIND))
    if HAS_PTX and not KIND.is_fp32():  # with `tl.load`, the tile would spill
        text: tl.constexpr = (
            "{ .reg .b16 low, high; .reg .b32 code; .reg .b64 at; mov.b32 {low, high}, $2; "
            "cvt.u32.u16 code, low; mad.wide.u32 at, code, 2, $3; ld.global.nc.b16 $0, [at]; "
            "cvt.u32.u16 code, high; mad.wide.u32 at, code, 2, $3; ld.global.nc.b16 $1, [at]; }"
        )
        half = table_ptr.dtype.element_ty
        low, high = tl.inline_asm_elementwise(
            text, "=h,=h,r,l", [fields, table_ptr.to(tl.int64)], (half, half), True, 1
        )
    else:
        low, high = tl.load(table_ptr + (fields & 0xFFFF)), tl.load(table_ptr + (fields >> 16))
    return low, high


@triton.jit(do_not_specialize=["M", "bucket"])
def tile_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    grids_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    y_ptr: tl.tensor,  # [SPLITS, M, N]: each split sums its own share of the inputs
    M: tl.tensor,
    bucket: tl.tensor,  # batches that share it share their tuning
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,  # its bits, if the codes are a float format's own; else 0
    SPLITS: tl.constexpr,
    IS_PAIRED: tl.constexpr,  # whether x comes in the order of `triton_product._paired`
    HAS_PTX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,  # divides GROUP
) -> None:
    """yᵀ = Σ_tiles scale · (code − zero) xᵀ, on tensor cores.

    The weights are the left operand, which tensor cores take straight from registers. One mask
    leaves a code in each half of a word, and read as 16-bit floats those are subnormals. One
    multiply-add makes both (code − zero) · UNIT. x is reordered to meet the codes in those pairs.

    Triton keeps the tile in registers only while it is built from loads and constants alone. So
    shifts are unrolled joins or masked loads, and never a range.
    """
    LOW: tl.constexpr = 2 if BITS == 3 else BITS
    STEPS: tl.constexpr = BLOCK_K // 32
    PAIRS: tl.constexpr = 16 // LOW  # in a word
    IS_BFLOAT: tl.constexpr = x_ptr.dtype.element_ty == tl.bfloat16
    RAISE: tl.constexpr = 2.0**127 if IS_BFLOAT else 2.0**15
    UNIT: tl.constexpr = 2.0**-6 if IS_BFLOAT else 2.0**-9  # RAISE times the least subnormal

    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row = tl.arange(0, STEPS * LOW)[None, :]
    total = tl.full((BLOCK_N, BLOCK_M), 0.0, tl.float32)
    split = tl.program_id(2)
    for turn in range((K // BLOCK_K + SPLITS - 1) // SPLITS):
        tile = turn * SPLITS + split
        live = M
        if K // BLOCK_K % SPLITS:  # an iteration past the end reads the last tile again, with x = 0
            live = tl.where(tile < K // BLOCK_K, M, 0)
            tile = tl.minimum(tile, K // BLOCK_K - 1)
        k = tile * BLOCK_K + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + m[:, None] * K + k[None, :], m[:, None] < live, 0.0)
        if not IS_PAIRED:
            x = tl.reshape(x, (BLOCK_M, STEPS * LOW, 2, PAIRS))
            x = tl.reshape(tl.permute(x, (0, 3, 1, 2)), (BLOCK_M, BLOCK_K))

        steps = words_ptr + (tile * STEPS + row // LOW) * (BITS * STRIDE) + n[:, None]
        words = tl.load(steps + row % LOW * STRIDE)
        if BITS == 3:
            tops = tl.load(steps + 2 * STRIDE, row % 2 == 0, 0)
            tops |= tl.load(steps + 2 * STRIDE, row % 2 == 1, 0) >> 1
        for level in tl.static_range(3):
            if 8 >> level >= LOW:
                words = tl.join(words, words >> (8 >> level))
                if BITS == 3:
                    tops = tl.join(tops, tops >> (8 >> level))
        fields = words & (((1 << LOW) - 1) * 0x10001)
        if BITS == 3:
            fields |= (tops << 2) & 0x40004
        half = x.dtype if IS_BFLOAT else tl.float16
        if MANTISSA:  # as 16-bit floats they are then their levels, over RAISE
            sizes = fields & (((1 << BITS - 1) - 1) * 0x10001)
            fields = sizes << ((7 if IS_BFLOAT else 10) - MANTISSA) | (fields ^ sizes) << (
                16 - BITS
            )
        if levels_ptr is not None and not MANTISSA:
            low, high = _look_up_pairs(levels_ptr, fields, x.dtype, HAS_PTX)
        elif HAS_PTX:  # the same, but LLVM cannot take the pairs apart
            low, high = tl.inline_asm_elementwise(
                "mov.b32 {$0, $1}, $2;", "=h,=h,r", [fields], (half, half), True, 1
            )
        else:
            low = fields.to(tl.int16).to(half, bitcast=True)
            high = (fields >> 16).to(tl.int16).to(half, bitcast=True)
        codes = tl.reshape(tl.join(low, high), (BLOCK_N, STEPS * LOW, PAIRS, 2))
        codes = tl.reshape(tl.permute(codes, (0, 2, 1, 3)), (BLOCK_N, BLOCK_K))

        grid = tl.load(grids_ptr + tile // (GROUP // BLOCK_K) * STRIDE + n)[:, None]
        if levels_ptr is not None:
            scales = grid.to(tl.float32, bitcast=True) * UNIT
            levels = codes
            if MANTISSA:
                levels = tl.fma(codes, tl.full((1, 1), RAISE, half), tl.full((1, 1), 0, half))
        else:
            scales = grid.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
            zeros = (grid >> 16).to(tl.int16).to(tl.float16, bitcast=True)
            levels = tl.fma(codes, tl.full((1, 1), RAISE, half), (zeros * -UNIT).to(half))
        total += tl.dot(levels.to(x.dtype), tl.trans(x), input_precision="ieee") * scales
    y = y_ptr + (split * M + m[None, :]) * N + n[:, None]
    inside = (m[None, :] < M) & (n[:, None] < N)
    tl.store(y, (total * (1 / UNIT)).to(y_ptr.dtype.element_ty), inside)


@triton.jit
def sum_kernel(
    parts_ptr: tl.tensor,  # float32 [SPLITS, count]
    y_ptr: tl.tensor,
    count: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds the splits up in a fixed order, so the result does not depend on their timing."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(parts_ptr + at, at < count)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts_ptr + split * count + at, at < count)
    tl.store(y_ptr + at, total.to(y_ptr.dtype.element_ty), at < count)
