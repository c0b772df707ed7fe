"""GPTQ's column loop over one block of columns: the only step of the solver that is sequential.

`feedback` is [columns, columns] and strictly upper triangular. `target` and `carry` are
[columns, rows], the transpose of a weight matrix, so that a column is contiguous; `carry` is the
feedback from earlier blocks. Column j is rounded at

    u_j = target_j + carry_j + Σ_{k<j} error_k · feedback_kj,   error_k = target_k − rounded_k.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from quant_kernels import native
from quant_kernels.backends import choose_backend

BLOCK = 128  # the most columns in one call
_TRIAL_ELEMENTS = 2**24  # swept at once, where trials are run as extra rows
_INTERPRETED_TRIALS = 8  # Triton's interpreter would take hours over a whole search's
_TENSORS = ("target", "carry", "scales", "zeros", "feedback", "errors", "codes", "pivots")


class _Sweep(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _TENSORS),
        *((name, ctypes.c_int64) for name in ("columns", "rows", "top", "trials")),
    )


def _checked(
    target: Tensor, carry: Tensor, scales: Tensor, zeros: Tensor, feedback: Tensor
) -> list[Tensor]:
    columns, rows = target.shape
    fits = carry.shape == target.shape and scales.shape == zeros.shape == (len(scales), rows)
    if columns > BLOCK or feedback.shape != (columns, columns) or not fits:
        raise ValueError(f"The shapes do not make one block of at most {BLOCK} columns.")
    return [tensor.float().contiguous() for tensor in (target, carry, scales, zeros, feedback)]


def _run(backend: str, tensors: list[Any], top: int, trials: int) -> None:
    """Run the `cpu` or the `triton` kernel on the `_TENSORS`. With no trials, it sweeps."""
    columns, rows = tensors[0].shape
    if backend == "cpu":
        library, kernels = native.kernels()
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        block = _Sweep(*pointers, columns, rows, top, trials)
        library.quant_sweep(kernels, ctypes.byref(block), torch.get_num_threads())
        return
    from quant_kernels.triton_launch import launch
    from quant_kernels.triton_sweep import BLOCK_ROWS, WARPS, sweep_kernel

    programs = -(-rows // BLOCK_ROWS), max(trials, 1)
    padded = max(32, 1 << (columns - 1).bit_length())
    sizes = {"BLOCK_COLUMNS": padded, "BLOCK_ROWS": BLOCK_ROWS, "num_warps": WARPS}
    launch(sweep_kernel, programs, tensors[0].device, *tensors, rows, columns, float(top), **sizes)


def sweep_block(
    target: Tensor,
    carry: Tensor,
    scales: Tensor,
    zeros: Tensor,
    feedback: Tensor,
    top: int,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """uint8 codes in [0, top] and float32 errors, on `scales` and `zeros`: all [columns, rows]."""
    tensors = _checked(target, carry, scales.expand_as(target), zeros.expand_as(target), feedback)
    target, carry, scales, zeros, feedback = tensors
    errors, codes = torch.empty_like(target), torch.empty_like(target, dtype=torch.uint8)
    backend = choose_backend(backend, target.device).name
    if backend != "reference":
        _run(backend, [*tensors, errors, codes, None], top, trials=0)
        return codes, errors
    for j in range(len(target)):
        wanted = target[j] + carry[j] + feedback[:j, j] @ errors[:j]
        codes[j] = (wanted / scales[j] + zeros[j]).round().clamp(0, top)
        errors[j] = target[j] - scales[j] * (codes[j] - zeros[j])
    return codes, errors


def trial_costs(
    target: Tensor,
    carry: Tensor,
    scales: Tensor,
    zeros: Tensor,
    feedback: Tensor,
    pivots: Tensor,
    top: int,
    backend: str = "auto",
) -> Tensor:
    """Σ_j pivots_j · (u_j − rounded_j)² of a sweep on each of the grids [trials, rows]."""
    tensors = _checked(target, carry, scales, zeros, feedback)
    pivots = pivots.float().expand(len(target)).contiguous()
    backend = choose_backend(backend, target.device).name
    if backend == "triton" and target.is_cpu and len(scales) > _INTERPRETED_TRIALS:
        backend = "reference"
    if backend != "reference":
        result = torch.empty_like(tensors[2])
        _run(backend, [*tensors, result, None, pivots], top, len(scales))
        return result
    costs = []
    count = max(1, _TRIAL_ELEMENTS // target.numel())
    for some_scales, some_zeros in zip(scales.split(count), zeros.split(count), strict=True):
        targets, carries = target.repeat(1, len(some_scales)), carry.repeat(1, len(some_scales))
        grids = some_scales.flatten(), some_zeros.flatten()
        _, errors = sweep_block(targets, carries, *grids, feedback, top, backend)
        costs.append(pivots @ (errors + carries + feedback.T @ errors).square())
    return torch.cat(costs).view_as(scales)
