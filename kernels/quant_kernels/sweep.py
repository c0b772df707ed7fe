"""GPTQ's column loop over one block of columns: the only step of the solver that is sequential.

`feedback` is [columns, columns] and strictly upper triangular. `target` and `carry` are
[columns, rows], the transpose of a weight matrix, so that a column is contiguous; `carry` is the
feedback from earlier blocks. Column j is rounded at

    u_j = target_j + carry_j + Σ_{k<j} error_k · feedback_kj,   error_k = target_k − rounded_k.
"""

import ctypes

import torch
from torch import Tensor

from quant_kernels import native
from quant_kernels.backends import choose_backend

BLOCK = 128  # the most columns in one call
_TRIAL_ELEMENTS = 2**24  # swept at once, where trials are run as extra rows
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


def _run_native(tensors: list[Tensor | None], shape: torch.Size, top: int, trials: int) -> None:
    library, kernels = native.kernels()
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    block = _Sweep(*pointers, *shape, top, trials)
    library.quant_sweep(kernels, ctypes.byref(block), torch.get_num_threads())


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
    columns, rows = target.shape
    tensors = _checked(target, carry, scales.expand_as(target), zeros.expand_as(target), feedback)
    target, carry, scales, zeros, feedback = tensors
    errors, codes = torch.empty_like(target), torch.empty_like(target, dtype=torch.uint8)
    backend = choose_backend(backend, target.device).name
    if backend == "cpu":
        _run_native([*tensors, errors, codes, None], target.shape, top, 0)
    elif backend == "triton":
        from quant_kernels.triton_launch import launch
        from quant_kernels.triton_sweep import BLOCK_ROWS, sweep_kernel

        sizes = {"COLUMNS": columns, "TOP": top, "BLOCK_COLUMNS": BLOCK, "BLOCK_ROWS": BLOCK_ROWS}
        grid = (-(-rows // BLOCK_ROWS),)
        launch(sweep_kernel, grid, target.device, *tensors, errors, codes, rows, **sizes)
    else:
        for j in range(columns):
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
    if choose_backend(backend, target.device).name == "cpu":
        result = torch.empty_like(tensors[2])
        _run_native([*tensors, result, None, pivots], target.shape, top, len(scales))
        return result
    if target.is_cpu:
        backend = "reference"  # Triton's interpreter would take hours over the extra rows
    costs = []
    count = max(1, _TRIAL_ELEMENTS // target.numel())
    for some_scales, some_zeros in zip(scales.split(count), zeros.split(count), strict=True):
        targets, carries = target.repeat(1, len(some_scales)), carry.repeat(1, len(some_scales))
        grids = some_scales.flatten(), some_zeros.flatten()
        _, errors = sweep_block(targets, carries, *grids, feedback, top, backend)
        costs.append(pivots @ (errors + carries + feedback.T @ errors).square())
    return torch.cat(costs).view_as(scales)
