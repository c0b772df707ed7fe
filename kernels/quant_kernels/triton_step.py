"""The Triton kernels that lie between a decoder's products. They compute in float32.

A block's cache is [positions, 2, SHARED, WIDTH]: keys and then values, for heads of WIDTH numbers.
The position is read from the device, so that one CUDA graph serves every step. BLOCK and PADDED
are powers of two. `tl.reduce` stands for `tl.sum` and `tl.max`, which the interpreter cannot call.
"""

import triton
import triton.language as tl


@triton.jit
def norm_kernel(
    stream_ptr: tl.tensor,  # float32 [tokens, WIDTH]: the residual stream
    update_ptr: tl.tensor,  # [tokens, WIDTH], or None
    gains_ptr: tl.tensor,
    y_ptr: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """stream += update, and y = RMSNorm(stream), for one token."""
    column = tl.arange(0, PADDED)
    at, live = tl.program_id(0) * WIDTH + column, column < WIDTH
    x, gains = tl.load(stream_ptr + at, live, 0.0), tl.load(gains_ptr + column, live, 0.0)
    if update_ptr is not None:
        x += tl.load(update_ptr + at, live, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.reduce(x * x, 0, tl.standard._sum_combine) / WIDTH + EPSILON)
    if update_ptr is not None:  # after the sum, by when every thread has read its numbers
        tl.store(stream_ptr + at, x, live)
    tl.store(y_ptr + at, (x * scale * gains).to(y_ptr.dtype.element_ty), live)


@triton.jit
def rotary_kernel(
    qkv_ptr: tl.tensor,  # [tokens, HEADS + 2 · SHARED, WIDTH]
    gains_ptr: tl.tensor,  # float32 [2, WIDTH] of the norms on q and k, or None
    turns_ptr: tl.tensor,  # float32 [positions, 2, WIDTH]: cosines and sines
    position_ptr: tl.tensor,  # of the first token
    q_ptr: tl.tensor,  # [tokens, HEADS, WIDTH]
    cache_ptr: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    SHARED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One head of one token: a query or key is normed and turned; a key or value is cached."""
    token, head = tl.program_id(0), tl.program_id(1)
    position = tl.load(position_ptr) + token
    own = tl.arange(0, PADDED)
    other, live = (own + WIDTH // 2) % WIDTH, own < WIDTH  # each number turns with another
    row = qkv_ptr + (token * (HEADS + 2 * SHARED) + head) * WIDTH
    x = tl.load(row + own, live, 0.0).to(tl.float32)
    if head < HEADS + SHARED:
        partner = tl.load(row + other).to(tl.float32)
        if gains_ptr is not None:
            scale = tl.rsqrt(tl.reduce(x * x, 0, tl.standard._sum_combine) / WIDTH + EPSILON)
            gains = gains_ptr + tl.where(head < HEADS, 0, WIDTH)
            x *= scale * tl.load(gains + own, live, 0.0)
            partner *= scale * tl.load(gains + other)
        turns = turns_ptr + position * (2 * WIDTH) + own
        cosines, sines = tl.load(turns, live, 0.0), tl.load(turns + WIDTH, live, 0.0)
        x = x * cosines + tl.where(own < WIDTH // 2, -partner, partner) * sines
    y = x.to(q_ptr.dtype.element_ty)
    if head < HEADS:
        tl.store(q_ptr + (token * HEADS + head) * WIDTH + own, y, live)
    else:
        tl.store(cache_ptr + (position * (2 * SHARED) + head - HEADS) * WIDTH + own, y, live)


@triton.jit
def attention_kernel(
    q_ptr: tl.tensor,  # [HEADS, WIDTH]
    cache_ptr: tl.tensor,
    position_ptr: tl.tensor,
    sums_ptr: tl.tensor,  # float32 [HEADS, SPLITS, WIDTH]: of values, times their weights
    weights_ptr: tl.tensor,  # float32 [HEADS, SPLITS, 2]: the largest score, and Σ exp(score − it)
    WINDOW: tl.constexpr,  # the positions that a token sees, or 0 for all
    HEADS: tl.constexpr,
    SHARED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One head's attention to one split of the cache: every SPLITS-th run of BLOCK positions."""
    head, split = tl.program_id(0), tl.program_id(1)
    end = tl.load(position_ptr) + 1
    first = split * BLOCK
    if WINDOW:
        first += tl.maximum(end - WINDOW, 0)
    column = tl.arange(0, PADDED)
    q = tl.load(q_ptr + head * WIDTH + column, column < WIDTH, 0.0).to(tl.float32) * WIDTH**-0.5
    keys = cache_ptr + head // (HEADS // SHARED) * WIDTH + column[None, :]
    # Each row of the tile keeps a softmax of its own, so that warps meet only after the loop.
    peaks = tl.full((BLOCK,), -1e30, tl.float32)
    weights = tl.full((BLOCK,), 0.0, tl.float32)
    sums = tl.full((BLOCK, PADDED), 0.0, tl.float32)
    while first < end:
        position = first + tl.arange(0, BLOCK)
        at = keys + position[:, None] * (2 * SHARED * WIDTH)
        live = (position < end)[:, None] & (column < WIDTH)[None, :]
        k, v = tl.load(at, live, 0.0), tl.load(at + SHARED * WIDTH, live, 0.0)
        scores = tl.reduce(k.to(tl.float32) * q[None, :], 1, tl.standard._sum_combine)
        scores = tl.where(position < end, scores, float("-inf"))
        higher = tl.maximum(peaks, scores)
        old, new = tl.exp(peaks - higher), tl.exp(scores - higher)
        sums = sums * old[:, None] + v.to(tl.float32) * new[:, None]
        peaks, weights = higher, weights * old + new
        first += SPLITS * BLOCK
    peak = tl.reduce(peaks, 0, tl.standard._elementwise_max)
    shares, part = tl.exp(peaks - peak), head * SPLITS + split
    total = tl.reduce(sums * shares[:, None], 0, tl.standard._sum_combine)
    tl.store(sums_ptr + part * WIDTH + column, total, column < WIDTH)
    tl.store(weights_ptr + 2 * part, peak)
    tl.store(weights_ptr + 2 * part + 1, tl.reduce(weights * shares, 0, tl.standard._sum_combine))


@triton.jit
def merge_kernel(
    sums_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    y_ptr: tl.tensor,  # [HEADS, WIDTH]
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One head's result, from the splits of `attention_kernel`."""
    head, column = tl.program_id(0), tl.arange(0, PADDED)
    part = head * SPLITS + tl.arange(0, SPLITS)
    peaks, weights = tl.load(weights_ptr + 2 * part), tl.load(weights_ptr + 2 * part + 1)
    sums = tl.load(sums_ptr + part[:, None] * WIDTH + column[None, :], column[None, :] < WIDTH, 0.0)
    shares = tl.exp(peaks - tl.reduce(peaks, 0, tl.standard._elementwise_max))
    y = tl.reduce(sums * shares[:, None], 0, tl.standard._sum_combine)
    y /= tl.reduce(weights * shares, 0, tl.standard._sum_combine)
    tl.store(y_ptr + head * WIDTH + column, y.to(y_ptr.dtype.element_ty), column < WIDTH)


@triton.jit
def gate_kernel(
    x_ptr: tl.tensor,  # [tokens, 2, WIDTH]: gate and up
    y_ptr: tl.tensor,  # [tokens, WIDTH]
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """y = SiLU(gate) · up."""
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, live = x_ptr + token * (2 * WIDTH) + column, column < WIDTH
    gate, up = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + WIDTH, live, 0.0).to(tl.float32)
    y = gate / (1 + tl.exp(-gate)) * up
    tl.store(y_ptr + token * WIDTH + column, y.to(y_ptr.dtype.element_ty), live)
