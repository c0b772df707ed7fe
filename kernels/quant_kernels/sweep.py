"""GPTQ's column loop over one block of columns: the only step of the solver that is sequential."""

import ctypes

import torch
from torch import Tensor

from quant_kernels import native
from quant_kernels.backends import choose_backend

BLOCK = 128  # the most columns in one call
_TENSORS = ("target", "carry", "scales", "zeros", "feedback", "errors", "codes")


class _Sweep(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _TENSORS),
        *((name, ctypes.c_int64) for name in ("columns", "rows", "top")),
    )


def sweep_block(
    target: Tensor,
    carry: Tensor,
    scales: Tensor,
    zeros: Tensor,
    feedback: Tensor,
    top: int,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Round each column j in turn, at target_j + carry_j + Σ_{k<j} error_k · feedback_kj.

    `feedback` is [columns, columns] and strictly upper triangular. The other tensors are
    [columns, rows], the transpose of a weight matrix, so that a column is contiguous. `carry` is
    the feedback from earlier blocks. Returns uint8 codes in [0, top], and float32 errors: the
    target minus its rounded value.
    """
    columns, rows = target.shape
    if columns > BLOCK or feedback.shape != (columns, columns):
        raise ValueError(f"A block is at most {BLOCK} columns, with a square feedback matrix.")
    given = [*torch.broadcast_tensors(target, carry, scales, zeros), feedback]
    tensors = [tensor.float().contiguous() for tensor in given]
    errors = torch.empty_like(tensors[0])
    codes = torch.empty_like(errors, dtype=torch.uint8)
    tensors += [errors, codes]

    backend = choose_backend(backend, target.device).name
    if backend == "cpu":
        library, kernels = native.kernels()
        block = _Sweep(*(tensor.data_ptr() for tensor in tensors), columns, rows, top)
        library.quant_sweep(kernels, ctypes.byref(block), torch.get_num_threads())
    elif backend == "triton":
        from quant_kernels.triton_launch import launch
        from quant_kernels.triton_sweep import BLOCK_ROWS, sweep_kernel

        sizes = {"COLUMNS": columns, "TOP": top, "BLOCK_COLUMNS": BLOCK, "BLOCK_ROWS": BLOCK_ROWS}
        launch(sweep_kernel, (-(-rows // BLOCK_ROWS),), target.device, *tensors, rows, **sizes)
    else:
        for j in range(columns):
            wanted = target[j] + carry[j] + feedback[:j, j] @ errors[:j]
            codes[j] = ((wanted / scales[j]).round() + zeros[j]).clamp(0, top)
            errors[j] = target[j] - scales[j] * (codes[j] - zeros[j])
    return codes, errors
