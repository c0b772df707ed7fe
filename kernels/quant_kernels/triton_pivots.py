"""A panel of pivoted Cholesky in one Triton launch, so that a GPU never waits for the host."""

import triton
import triton.language as tl

TILES = {"ROWS": 8, "BLOCK": 2048, "num_warps": 16}  # of the panel, that are read at a time


@triton.jit(do_not_specialize=["n", "count"])
def pivot_kernel(
    matrix_ptr: tl.tensor,  # the tensors are those of `pivots.least_pivots`
    panel_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    diagonal_ptr: tl.tensor,  # [n], which is overwritten. ∞ marks a column that is taken.
    n: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program does all the steps, since each needs the whole result of the one before."""
    k = count * 0
    while k < count:
        least = tl.full((BLOCK,), float("inf"), tl.float32)
        where = tl.full((BLOCK,), 0, tl.int32)
        start = n * 0
        while start < n:
            at = start + tl.arange(0, BLOCK)
            values = tl.load(diagonal_ptr + at, at < n, float("inf"))
            where = tl.where(values < least, at, where)
            least = tl.minimum(values, least)
            start += BLOCK
        # These are tl.min and tl.sum, which the interpreter can call only if set globally.
        pivot = tl.reduce(least, 0, tl.standard._elementwise_min)
        j = tl.reduce(tl.where(least == pivot, where, n), 0, tl.standard._elementwise_min)
        tl.store(chosen_ptr + k, j.to(tl.int64))

        start = n * 0
        while start < n:
            column = start + tl.arange(0, BLOCK)
            inside = column < n
            known = tl.full((ROWS, BLOCK), 0.0, tl.float32)
            first = k * 0
            while first < k:
                row = first + tl.arange(0, ROWS)[:, None]
                earlier = tl.load(panel_ptr + row * n + column[None, :], (row < k) & inside, 0.0)
                known += earlier * tl.load(panel_ptr + row * n + j, row < k, 0.0)
                first += ROWS
            new = tl.load(matrix_ptr + j.to(tl.int64) * n + column, inside, 0.0)
            new = (new - tl.reduce(known, 0, tl.standard._sum_combine)) * tl.rsqrt(pivot)
            tl.store(panel_ptr + k * n + column, new, inside)
            before = tl.load(diagonal_ptr + column, inside, 0.0)
            after = before - new * new
            after = tl.where(after == after, after, 0.0)  # a singular matrix still gives an order
            after = tl.where((column == j) | (before == float("inf")), float("inf"), after)
            tl.store(diagonal_ptr + column, after, inside)
            start += BLOCK
        tl.debug_barrier()
        k += 1
