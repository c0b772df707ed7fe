"""GPTQ's column loop in Triton: one launch for a block, its groups' trials included."""

from typing import Any

import triton
import triton.language as tl

from quant_kernels.sweep import Block, Grids, Trials
from quant_kernels.table import Levels, float_format, search_arrays
from quant_kernels.triton_launch import launch

# A program is one warp, which needs no barrier between columns. Its rows, and its trials at once:
PLAIN, WITH_TRIALS = {"ROWS": 1, "TRIALS": 1}, {"ROWS": 1, "TRIALS": 32}
_INTERPRETED = {"ROWS": 128, "TRIALS": 64}  # the interpreter's time goes by operations, not sizes
NEAR = 16
_SIZES = ["rows", "columns", "length", "trials", "top", "stride", "grids_stride", "groups_stride"]


@triton.jit
def _nearest_level(
    x: tl.tensor, table_ptr: tl.tensor, DEPTH: tl.constexpr, FLOAT: tl.constexpr
) -> tl.tensor:
    """As table.h does it: by arithmetic in a float format, and else by bisection."""
    if FLOAT is not None:
        x = tl.minimum(tl.maximum(x, -FLOAT[1]), FLOAT[1])
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        large = tl.maximum(power, FLOAT[0]) * FLOAT[2]
        level = (x + large) - large
    else:
        code = tl.where(x > tl.load(table_ptr + (1 << DEPTH - 1) - 1), 1 << DEPTH - 1, 0)
        for bit in tl.static_range(DEPTH - 2, -1, -1):
            code += tl.where(x > tl.load(table_ptr + code + ((1 << bit) - 1)), 1 << bit, 0)
        level = tl.load(table_ptr + (1 << DEPTH) + code)
    return level


@triton.jit(do_not_specialize=[*_SIZES, "feedback_stride", "feedback_row", "pivots_stride"])
def sweep_kernel(
    target_ptr: tl.tensor,  # the tensors are those of sweep.py's Block, Grids and Trials
    carry_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    residuals_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    feedback_ptr: tl.tensor,  # with trials, readable for 2 · WINDOW values past its end
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    trial_scales_ptr: tl.tensor,
    trial_zeros_ptr: tl.tensor,
    pivots_ptr: tl.tensor,
    table_ptr: tl.tensor,  # [2, 2^DEPTH]: the bounds between levels, and the levels
    rows: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,  # of a group; without trials, `columns`
    trials: tl.tensor,
    top: tl.tensor,
    stride: tl.tensor,  # these four are from one matrix of a batch to the next
    grids_stride: tl.tensor,
    groups_stride: tl.tensor,
    pivots_stride: tl.tensor,
    feedback_stride: tl.tensor,
    feedback_row: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    TRIALS: tl.constexpr,
    NEAR: tl.constexpr,
    WINDOW: tl.constexpr,  # `length`, rounded up to a multiple of NEAR; 0 without trials
    DEPTH: tl.constexpr,  # 0 without a table
    FLOAT: tl.constexpr,  # a float format's least normal value, largest and widening, or None
) -> None:
    """The sweep itself spreads a row's columns over the threads. A trial has a thread to itself.

    That thread holds the feedback to the group's later columns in two tuples. `near` has the next
    NEAR columns and moves up by one for each, and `far` has the others, in place. So the loop over
    columns is not unrolled, and yet no register is indexed at run time.
    """
    WHOLE: tl.constexpr = 2.0**23  # adding it rounds to a whole number, ties to even, as torch does
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = row < rows
    row = tl.minimum(row, rows - 1)
    column = tl.arange(0, COLUMNS)[None, :]
    at = matrix * stride + row
    grids = matrix * grids_stride + row
    feedback = feedback_ptr + matrix * feedback_stride
    carry = tl.load(carry_ptr + at + column * rows, column < columns, 0.0)
    if DEPTH:  # the sweep itself has a thread for each bound, and counts those below a value
        bounds = tl.load(table_ptr + tl.arange(0, 1 << DEPTH)[None, :])
    first = columns * 0
    while first < columns:
        if WINDOW:
            # The trials read the carry by columns, so it passes through memory.
            is_ahead = (column >= first) & (column < columns)
            tl.store(residuals_ptr + at + column * rows, carry, inside & is_ahead)
            tl.debug_barrier()
            own = first // length * rows
            candidates = matrix * trials * grids_stride + own + row
            least = tl.full((ROWS, 1), float("inf"), tl.float32)
            best = tl.full((ROWS, 1), 0, tl.int32)
            done = trials * 0
            while done < trials:
                trial = tl.minimum(done + tl.arange(0, TRIALS)[None, :], trials - 1)
                tried_scale = tl.load(trial_scales_ptr + candidates + trial * grids_stride)
                tried_zero = tl.load(trial_zeros_ptr + candidates + trial * grids_stride)
                inverse = 1.0 / tried_scale
                cost = tl.full((ROWS, TRIALS), 0.0, tl.float32)
                far = (cost,)
                for _ in tl.static_range(WINDOW):
                    far += (cost,)  # type: ignore[assignment]
                k = first
                for stop in tl.static_range(NEAR, WINDOW + 1, NEAR):
                    near, far = far[:NEAR], far[NEAR:]
                    while k < first + tl.minimum(stop, length):
                        aim = tl.load(target_ptr + at + k * rows)
                        u = aim + tl.load(residuals_ptr + at + k * rows) + near[0]
                        step = u * inverse + tried_zero
                        if DEPTH:
                            step = _nearest_level(step, table_ptr, DEPTH, FLOAT)
                        else:
                            step = (tl.minimum(tl.maximum(step, 0.0), top) + WHOLE) - WHOLE
                        value = tried_scale * (step - tried_zero)
                        pivot = tl.load(pivots_ptr + matrix * pivots_stride + k)
                        cost += pivot * (u - value) * (u - value)
                        line, miss, fed = feedback + k * feedback_row, aim - value, ()
                        for i in tl.static_range(1, NEAR):
                            fed += (near[i] + miss * tl.load(line + k + i),)  # type: ignore[assignment]
                        near, fed = fed + near[NEAR - 1 :], ()
                        for i in tl.static_range(WINDOW - stop):
                            fed += (far[i] + miss * tl.load(line + first + (stop + i)),)  # type: ignore[assignment]
                        far = fed + far[WINDOW - stop :]
                        k += 1
                # These are tl.min and tl.sum, which the interpreter can call only if set globally.
                lowest = tl.reduce(cost, 1, tl.standard._elementwise_min)[:, None]
                winners = tl.where(cost == lowest, trial, trials - 1)
                winner = tl.reduce(winners, 1, tl.standard._elementwise_min)[:, None]
                best = tl.where(lowest < least, winner, best)
                least = tl.minimum(lowest, least)
                done += TRIALS
            scale = tl.load(trial_scales_ptr + candidates + best * grids_stride)
            zero = tl.load(trial_zeros_ptr + candidates + best * grids_stride)
            tl.store(scales_ptr + grids + own, scale, inside)
            tl.store(zeros_ptr + grids + own, zero, inside)
            tl.debug_barrier()
        j = first
        first += length
        while j < first:
            if not WINDOW:
                group = tl.load(groups_ptr + matrix * groups_stride + j)
                scale = tl.load(scales_ptr + grids + group * rows)
                zero = tl.load(zeros_ptr + grids + group * rows)
            target = tl.load(target_ptr + at + j * rows)
            here = tl.reduce(tl.where(column == j, carry, 0.0), 1, tl.standard._sum_combine)
            wanted = target + here[:, None]
            level = tl.div_rn(wanted, scale) + zero
            if DEPTH:
                is_above = (level > bounds).to(tl.int32)
                code = tl.reduce(is_above, 1, tl.standard._sum_combine)[:, None]
                level = tl.load(table_ptr + (1 << DEPTH) + code)
            else:
                code = (tl.minimum(tl.maximum(level, 0.0), top) + WHOLE) - WHOLE
                level = code
            rounded = scale * (level - zero)
            tl.store(codes_ptr + at + j * rows, code.to(tl.uint8), inside)
            tl.store(errors_ptr + at + j * rows, target - rounded, inside)
            tl.store(residuals_ptr + at + j * rows, wanted - rounded, inside)
            is_later = (column > j) & (column < columns)
            shares = tl.load(feedback + j * feedback_row + column, is_later, 0.0)
            carry += shares * (target - rounded)
            j += 1


def table_constants(levels: Levels) -> dict[str, Any]:
    found = float_format(levels)
    return {
        "DEPTH": (len(levels) - 1).bit_length() if levels else 0,
        "FLOAT": found and (found.least_normal, found.largest, found.widening),
    }


def sweep(block: Block, grids: Grids, trials: Trials | None, top: int, levels: Levels = ()) -> None:
    *batch, columns, rows = block.target.shape
    feedback, (scales, zeros, groups) = block.feedback, grids
    scales, zeros = scales.contiguous(), zeros.contiguous()
    tried: tuple = (None, None, None)
    count, length, window = 0, columns, 0
    if trials:
        tried = trials.scales.contiguous(), trials.zeros.contiguous(), trials.pivots
        count, length = trials.scales.shape[-3], columns // scales.shape[-2]
        window = -(-length // NEAR) * NEAR
        padded = feedback.new_zeros(feedback.numel() + 2 * window)
        feedback = padded[: -2 * window].view(feedback.shape).copy_(feedback)
    elif feedback.stride(-1) != 1:
        feedback = feedback.contiguous()
    tiles = (WITH_TRIALS if trials else PLAIN) if block.target.is_cuda else _INTERPRETED
    batched = block.target, groups, tried[2], feedback
    stride, *strides = (x.stride(0) if batch and x is not None else 0 for x in batched)
    grid = triton.cdiv(rows, tiles["ROWS"]), *(batch or [1])
    table = search_arrays(levels, block.target.device) if levels else None
    tensors = *block[:5], feedback, scales, zeros, groups, *tried, table
    sizes = rows, columns, length, count, float(top)
    steps = stride, scales.shape[-2] * rows, *strides, feedback.stride(-2)
    constants: dict[str, Any] = tiles | {
        "COLUMNS": 128,
        "NEAR": NEAR,
        "WINDOW": window,
        "num_warps": 1,
    }
    constants |= table_constants(levels)
    launch(sweep_kernel, grid, block.target.device, *tensors, *sizes, *steps, **constants)
