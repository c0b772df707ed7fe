"""GPTQ's column loop in Triton. A program keeps its rows' whole block in registers."""

import triton
import triton.language as tl

BLOCK_ROWS = 32


@triton.jit
def sweep_kernel(
    target_ptr: tl.tensor,  # the tensors are those of `sweep.sweep_block`
    carry_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    feedback_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    TOP: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[None, :]
    column = tl.arange(0, BLOCK_COLUMNS)[:, None]
    inside = row < rows
    carry = tl.load(carry_ptr + column * rows + row, inside & (column < COLUMNS), other=0.0)
    for j in range(COLUMNS):
        at = j * rows + row
        target = tl.load(target_ptr + at, inside, other=0.0)
        scale = tl.load(scales_ptr + at, inside, other=1.0)
        zero = tl.load(zeros_ptr + at, inside, other=0.0)
        # This is tl.sum, which the interpreter can call only under TRITON_INTERPRET.
        own = tl.reduce(tl.where(column == j, carry, 0.0), 0, tl.standard._sum_combine)
        level = tl.div_rn(target + own[None, :], scale) + zero
        level = tl.minimum(tl.maximum(level, 0.0), TOP)
        nearest = tl.floor(level + 0.5)
        is_odd_tie = (nearest - level == 0.5) & (nearest.to(tl.int32) % 2 != 0)
        nearest = tl.where(is_odd_tie, nearest - 1.0, nearest)  # ties go to even, as in torch
        error = target - scale * (nearest - zero)
        tl.store(codes_ptr + at, nearest.to(tl.uint8), inside)
        tl.store(errors_ptr + at, error, inside)
        carry += tl.load(feedback_ptr + j * COLUMNS + column, column < COLUMNS, other=0.0) * error
