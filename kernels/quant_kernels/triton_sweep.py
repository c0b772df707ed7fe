"""GPTQ's column loop in Triton. A program keeps its rows' whole block in registers."""

import triton
import triton.language as tl

BLOCK_ROWS, WARPS = 16, 1  # one warp needs no barrier between columns


@triton.jit
def sweep_kernel(
    target_ptr: tl.tensor,  # the tensors are those of `sweep.sweep_block`
    carry_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    feedback_ptr: tl.tensor,
    out_ptr: tl.tensor,  # the errors, or the trials' costs
    codes_ptr: tl.tensor,  # None for trials
    pivots_ptr: tl.tensor,  # None but for trials; see `sweep.trial_costs`
    rows: tl.tensor,
    columns: tl.tensor,
    top: tl.tensor,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[None, :]
    column = tl.arange(0, BLOCK_COLUMNS)[:, None]
    trial = tl.program_id(1)
    carry = tl.load(carry_ptr + column * rows + row, (row < rows) & (column < columns), 0.0)
    cost = tl.full((1, BLOCK_ROWS), 0.0, tl.float32)
    for j in range(BLOCK_COLUMNS):
        inside = row < tl.where(j < columns, rows, 0)
        grid = (j if pivots_ptr is None else trial) * rows + row
        scale = tl.load(scales_ptr + grid, inside, 1.0)
        zero = tl.load(zeros_ptr + grid, inside, 0.0)
        target = tl.load(target_ptr + j * rows + row, inside, 0.0)
        # This is tl.sum, which the interpreter can call only under TRITON_INTERPRET.
        own = tl.reduce(tl.where(column == j, carry, 0.0), 0, tl.standard._sum_combine)
        wanted = target + own[None, :]
        level = tl.minimum(tl.maximum(tl.div_rn(wanted, scale) + zero, 0.0), top)
        nearest = tl.floor(level + 0.5)
        is_odd_tie = (nearest - level == 0.5) & (nearest.to(tl.int32) % 2 != 0)
        nearest = tl.where(is_odd_tie, nearest - 1.0, nearest)  # ties go to even, as in torch
        rounded = scale * (nearest - zero)
        if pivots_ptr is None:
            tl.store(codes_ptr + j * rows + row, nearest.to(tl.uint8), inside)
            tl.store(out_ptr + j * rows + row, target - rounded, inside)
        else:
            miss = wanted - rounded
            cost += tl.load(pivots_ptr + j, j < columns, 0.0) * miss * miss
        fed = column < tl.where(j < columns, columns, 0)
        carry += tl.load(feedback_ptr + j * columns + column, fed, 0.0) * (target - rounded)
    if pivots_ptr is not None:
        tl.store(out_ptr + trial * rows + row, cost, row < rows)
