"""One step of pivoted Cholesky in Triton, so that a GPU never waits for the host to choose."""

import triton
import triton.language as tl

BLOCK, SCAN = 64, 4096  # columns that a program updates, and that it searches at a time


@triton.jit(do_not_specialize=["n", "k"])
def pivot_kernel(
    matrix_ptr: tl.tensor,  # the tensors are those of `pivots.least_pivots`
    panel_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    diagonals_ptr: tl.tensor,  # [2, n]: step k reads row k % 2 and writes the other. ∞ is taken.
    n: tl.tensor,
    k: tl.tensor,
    SCANS: tl.constexpr,
    SCAN: tl.constexpr,
    PANEL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Every program finds the same least pivot, and then eliminates it from its own columns."""
    old = diagonals_ptr + k % 2 * n
    least = tl.full((SCAN,), float("inf"), tl.float32)
    where = tl.full((SCAN,), 0, tl.int32)
    for scan in range(SCANS):
        at = scan * SCAN + tl.arange(0, SCAN)
        values = tl.load(old + at, at < n, float("inf"))
        where = tl.where(values < least, at, where)
        least = tl.minimum(values, least)
    # These are tl.min and tl.sum, which the interpreter can call only under TRITON_INTERPRET.
    pivot = tl.reduce(least, 0, tl.standard._elementwise_min)
    j = tl.reduce(tl.where(least == pivot, where, n), 0, tl.standard._elementwise_min)

    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = column < n
    row = tl.arange(0, PANEL)[:, None]
    earlier = tl.load(panel_ptr + row * n + column[None, :], (row < k) & inside[None, :], 0.0)
    at_pivot = tl.load(panel_ptr + row * n + j, row < k, 0.0)
    known = tl.reduce(earlier * at_pivot, 0, tl.standard._sum_combine)
    new = (tl.load(matrix_ptr + j.to(tl.int64) * n + column, inside) - known) * tl.rsqrt(pivot)
    tl.store(panel_ptr + k * n + column, new, inside)

    before = tl.load(old + column, inside)
    after = before - new * new
    after = tl.where(after == after, after, 0.0)  # a singular matrix must still give an order
    after = tl.where((column == j) | (before == float("inf")), float("inf"), after)
    tl.store(diagonals_ptr + (k + 1) % 2 * n + column, after, inside)
    tl.store(chosen_ptr + k, j.to(tl.int64))
