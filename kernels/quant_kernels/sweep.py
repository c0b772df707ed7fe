"""GPTQ's column loop over one block of columns: the only step of the solver that is sequential.

Matrices are [columns, rows], the transpose of a weight matrix, so that a column is contiguous.
`carry` is the feedback from earlier blocks, and `feedback` is [columns, columns], of which only
what lies above the diagonal is read. Column j is rounded at

    u_j = target_j + carry_j + Σ_{k<j} error_k · feedback_kj,   error_k = target_k − rounded_k,

and its residual is u_j − rounded_j. Every tensor may have one batch dimension in front.
"""

from ctypes import Structure, byref, c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quant_kernels import native
from quant_kernels.backends import choose_backend
from quant_kernels.codebook import UNIFORM, Codebook
from quant_kernels.table import native_grid

BLOCK = 128  # the most columns in one call


class Block(NamedTuple):
    """Views of a block's columns. The first five have the same strides, and no gaps."""

    target: Tensor
    carry: Tensor
    errors: Tensor  # these three are written
    residuals: Tensor  # it may be `carry` itself
    codes: Tensor  # uint8
    feedback: Tensor


class Grids(NamedTuple):
    scales: Tensor  # [groups, rows]
    zeros: Tensor
    groups: Tensor | None  # int64 [columns]: the group of each; None where trials choose the grids


class Trials(NamedTuple):
    """Candidate grids for a block of whole groups, one after another and of one length."""

    scales: Tensor  # [trials, groups, rows]
    zeros: Tensor
    pivots: Tensor  # [columns]: the cost of a squared residual of 1


def sweep_on_grids(
    block: Block, grids: Grids, top: int, backend: str = "auto", codebook: Codebook = UNIFORM
) -> None:
    """Round each column to a code from 0 to `top`, on its group's grid."""
    _run(block, grids, None, top, backend, codebook)


def sweep_with_trials(
    block: Block, trials: Trials, top: int, backend: str = "auto", codebook: Codebook = UNIFORM
) -> Grids:
    """Sweep each group on all candidates, and then each row on its one of least Σ pivot·residual².

    Returns the grids that were chosen.
    """
    *batch, _, groups, rows = trials.scales.shape
    scales, zeros = block.target.new_empty(2, *batch, groups, rows)
    _run(block, chosen := Grids(scales, zeros, None), trials, top, backend, codebook)
    return chosen


def sweep_block(
    target: Tensor,
    carry: Tensor,
    scales: Tensor,
    zeros: Tensor,
    feedback: Tensor,
    top: int,
    backend: str = "auto",
    codebook: Codebook = UNIFORM,
) -> tuple[Tensor, Tensor]:
    """uint8 codes in [0, top] and float32 errors, on `scales` and `zeros`: all [columns, rows]."""
    given = target, carry, scales.expand_as(target), zeros.expand_as(target)
    target, carry, scales, zeros = (tensor.float().contiguous() for tensor in given)
    errors, residuals = torch.empty_like(target), torch.empty_like(target)
    codes = torch.empty_like(target, dtype=torch.uint8)
    grids = Grids(scales, zeros, torch.arange(len(target), device=target.device))
    block = Block(target, carry, errors, residuals, codes, feedback.float())
    sweep_on_grids(block, grids, top, backend, codebook)
    return codes, errors


def _run(
    block: Block, grids: Grids, trials: Trials | None, top: int, backend: str, codebook: Codebook
) -> None:
    """Check the shapes, which kernels that take addresses cannot do, and run the back end."""
    *batch, columns, rows = block.target.shape
    fits = block.feedback.shape == (*batch, columns, columns) and grids.scales.shape[-1] == rows
    if columns > BLOCK or not fits or any(x.shape != block.target.shape for x in block[:5]):
        raise ValueError(f"The shapes do not make one block of at most {BLOCK} columns.")
    codebook.check_top(top)
    if not block.target.numel():
        return
    backend = choose_backend(backend, block.target.device).for_codebooks(codebook).name
    if backend == "triton":
        from quant_kernels.triton_sweep import sweep

        sweep(block, grids, trials, top, codebook.levels)
    elif batch:
        for index in range(len(block.target)):
            one = (_select(tensors, index) for tensors in (block, grids, trials))
            _run(*one, top, backend, codebook)  # type: ignore[call-arg]
    elif backend == "cpu":
        _in_c(block, grids, trials, *native_grid(codebook.levels, top))
    else:
        _in_torch(block, grids, trials, top, codebook)


def _select(tensors: Any, index: int) -> Any:
    """One matrix's part of a batched `Block`, `Grids` or `Trials`."""
    return tensors and tensors._make(x if x is None else x[index] for x in tensors)


def _in_torch(
    block: Block, grids: Grids, trials: Trials | None, top: int, codebook: Codebook
) -> None:
    """The reference implementation, which states what the kernels do."""
    target, carry, errors, residuals, codes, feedback = block

    def rounded(j: int, wanted: Tensor, scale: Tensor, zero: Tensor) -> tuple[Tensor, ...]:
        code = codebook.encode(wanted / scale + zero, top)
        value = scale * (codebook.decode(code) - zero)
        return code, target[j] - value, wanted - value

    def choose_grid(group: int, columns: range, trials: Trials) -> None:
        scales, zeros = trials.scales[:, group], trials.zeros[:, group]
        before, costs = slice(columns.start), torch.zeros_like(scales)
        tried = scales.new_empty(*scales.shape, len(columns))  # each trial's errors
        for k, j in enumerate(columns):
            wanted = target[j] + carry[j] + feedback[before, j] @ errors[before]
            wanted = wanted + tried[..., :k] @ feedback[columns.start : j, j]
            _, tried[..., k], residual = rounded(j, wanted, scales, zeros)
            costs += trials.pivots[j] * residual.square()
        best = costs.argmin(0, keepdim=True)
        grids.scales[group], grids.zeros[group] = scales.gather(0, best), zeros.gather(0, best)

    if grids.groups is None:
        length = len(target) // len(grids.scales)
        groups = [j // length for j in range(len(target))]
    else:
        groups = grids.groups.tolist()
    for j, group in enumerate(groups):
        if trials and j % length == 0:
            choose_grid(group, range(j, j + length), trials)
        wanted = target[j] + carry[j] + feedback[:j, j] @ errors[:j]
        results = rounded(j, wanted, grids.scales[group], grids.zeros[group])
        codes[j], errors[j], residuals[j] = results


class _Sweep(Structure):
    _fields_ = (
        *((name, c_void_p) for name in (*Block._fields, *Grids._fields)),
        *((name, c_void_p) for name in ("trial_scales", "trial_zeros", "pivots")),
        *((name, c_int64) for name in ("columns", "rows", "feedback_stride", "top")),
        *((name, c_int64) for name in ("trials", "length")),
        ("table", c_void_p),
    )


def _in_c(block: Block, grids: Grids, trials: Trials | None, top: int, table: int | None) -> None:
    columns, rows = block.target.shape
    feedback = block.feedback if block.feedback.stride(1) == 1 else block.feedback.contiguous()
    rest = [x if x is None else x.contiguous() for x in (*grids, *(trials or [None] * 3))]
    pointers = [x if x is None else x.data_ptr() for x in (*block[:5], feedback, *rest)]
    count, length = (len(trials.scales), columns // len(grids.scales)) if trials else (0, columns)
    sizes = columns, rows, feedback.stride(0), top, count, length
    native.run("quant_sweep", native.kernels(), byref(_Sweep(*pointers, *sizes, table)))
