"""The Triton kernels that lie between a decoder's matmuls. They compute in float32.

A block's KV cache is [positions, 2, KV_HEADS, SIZE]: keys and then values. SIZE is head_dim.
The position is read from the device, so that one CUDA graph serves every step. BLOCK and PADDED
are powers of two. `tl.reduce` stands for `tl.sum` and `tl.max`, which the interpreter cannot call.
"""

import triton
import triton.language as tl


@triton.jit
def norm_kernel(
    residual_ptr: tl.tensor,  # float32 [tokens, SIZE]: the residual stream
    update_ptr: tl.tensor,  # [tokens, SIZE], or None
    gamma_ptr: tl.tensor,
    y_ptr: tl.tensor,
    EPSILON: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """residual += update, and y = RMSNorm(residual), for one token."""
    column = tl.arange(0, PADDED)
    at, live = tl.program_id(0) * SIZE + column, column < SIZE
    x, gamma = tl.load(residual_ptr + at, live, 0.0), tl.load(gamma_ptr + column, live, 0.0)
    if update_ptr is not None:
        x += tl.load(update_ptr + at, live, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.reduce(x * x, 0, tl.standard._sum_combine) / SIZE + EPSILON)
    if update_ptr is not None:  # after the sum, by when every thread has read its numbers
        tl.store(residual_ptr + at, x, live)
    tl.store(y_ptr + at, (x * scale * gamma).to(y_ptr.dtype.element_ty), live)


@triton.jit
def rotary_kernel(
    qkv_ptr: tl.tensor,  # [tokens, HEADS + 2 · KV_HEADS, SIZE]
    gamma_ptr: tl.tensor,  # float32 [2, SIZE] of the norms on q and k, or None
    rope_ptr: tl.tensor,  # float32 [positions, 2, SIZE]: cosines and sines
    position_ptr: tl.tensor,  # of the first token
    q_ptr: tl.tensor,  # [tokens, HEADS, SIZE]
    cache_ptr: tl.tensor,
    EPSILON: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """One head of one token: a query or key gets its norm and RoPE; a key or value is cached."""
    token, head = tl.program_id(0), tl.program_id(1)
    position = tl.load(position_ptr) + token
    own = tl.arange(0, PADDED)
    other, live = (own + SIZE // 2) % SIZE, own < SIZE  # RoPE rotates pairs of values
    row = qkv_ptr + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE
    x = tl.load(row + own, live, 0.0).to(tl.float32)
    if head < HEADS + KV_HEADS:
        partner = tl.load(row + other).to(tl.float32)
        if gamma_ptr is not None:
            scale = tl.rsqrt(tl.reduce(x * x, 0, tl.standard._sum_combine) / SIZE + EPSILON)
            gamma = gamma_ptr + tl.where(head < HEADS, 0, SIZE)
            x *= scale * tl.load(gamma + own, live, 0.0)
            partner *= scale * tl.load(gamma + other)
        rope = rope_ptr + position * (2 * SIZE) + own
        cosines, sines = tl.load(rope, live, 0.0), tl.load(rope + SIZE, live, 0.0)
        x = x * cosines + tl.where(own < SIZE // 2, -partner, partner) * sines
    y = x.to(q_ptr.dtype.element_ty)
    if head < HEADS:
        tl.store(q_ptr + (token * HEADS + head) * SIZE + own, y, live)
    else:
        tl.store(cache_ptr + (position * (2 * KV_HEADS) + head - HEADS) * SIZE + own, y, live)


@triton.jit
def attention_kernel(
    q_ptr: tl.tensor,  # [HEADS, SIZE]
    cache_ptr: tl.tensor,
    position_ptr: tl.tensor,
    sums_ptr: tl.tensor,  # float32 [HEADS, SPLITS, SIZE]: of values, times their weights
    weights_ptr: tl.tensor,  # float32 [HEADS, SPLITS, 2]: the largest score, and Σ exp(score − it)
    WINDOW: tl.constexpr,  # the size of the sliding window, or 0 for none
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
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
    q = tl.load(q_ptr + head * SIZE + column, column < SIZE, 0.0).to(tl.float32) * SIZE**-0.5
    keys = cache_ptr + head // (HEADS // KV_HEADS) * SIZE + column[None, :]
    # Each row of the tile keeps a softmax of its own, so that warps meet only after the loop.
    peaks = tl.full((BLOCK,), -1e30, tl.float32)
    weights = tl.full((BLOCK,), 0.0, tl.float32)
    sums = tl.full((BLOCK, PADDED), 0.0, tl.float32)
    while first < end:
        position = first + tl.arange(0, BLOCK)
        at = keys + position[:, None] * (2 * KV_HEADS * SIZE)
        live = (position < end)[:, None] & (column < SIZE)[None, :]
        k, v = tl.load(at, live, 0.0), tl.load(at + KV_HEADS * SIZE, live, 0.0)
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
    tl.store(sums_ptr + part * SIZE + column, total, column < SIZE)
    tl.store(weights_ptr + 2 * part, peak)
    tl.store(weights_ptr + 2 * part + 1, tl.reduce(weights * shares, 0, tl.standard._sum_combine))


@triton.jit
def merge_kernel(
    sums_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    y_ptr: tl.tensor,  # [HEADS, SIZE]
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One head's result, from the splits of `attention_kernel`."""
    head, column = tl.program_id(0), tl.arange(0, PADDED)
    part = head * SPLITS + tl.arange(0, SPLITS)
    peaks, weights = tl.load(weights_ptr + 2 * part), tl.load(weights_ptr + 2 * part + 1)
    sums = tl.load(sums_ptr + part[:, None] * SIZE + column[None, :], column[None, :] < SIZE, 0.0)
    shares = tl.exp(peaks - tl.reduce(peaks, 0, tl.standard._elementwise_max))
    y = tl.reduce(sums * shares[:, None], 0, tl.standard._sum_combine)
    y /= tl.reduce(weights * shares, 0, tl.standard._sum_combine)
    tl.store(y_ptr + head * SIZE + column, y.to(y_ptr.dtype.element_ty), column < SIZE)


@triton.jit
def gate_kernel(
    x_ptr: tl.tensor,  # [tokens, 2, SIZE]: gate and up
    y_ptr: tl.tensor,  # [tokens, SIZE]
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """y = SiLU(gate) · up."""
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, live = x_ptr + token * (2 * SIZE) + column, column < SIZE
    gate, up = tl.load(at, live, 0.0).to(tl.float32), tl.load(at + SIZE, live, 0.0).to(tl.float32)
    y = gate / (1 + tl.exp(-gate)) * up
    tl.store(y_ptr + token * SIZE + column, y.to(y_ptr.dtype.element_ty), live)
