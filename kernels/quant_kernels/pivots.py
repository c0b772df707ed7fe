"""The sequential steps of pivoted Cholesky, which the min-pivot order is made of."""

import torch
from torch import Tensor

from quant_kernels.backends import choose_backend

PANEL = 128  # the most steps in one call


def least_pivots(matrix: Tensor, count: int, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Eliminate `count` columns of a symmetric [n, n] in turn, each time that of least pivot.

    Returns those columns [count], and their rows of the Cholesky factor [count, n]. `matrix` is
    left as it is.
    """
    if choose_backend(backend, matrix.device).name == "triton":
        return _in_triton(matrix.contiguous(), count)
    diagonal = matrix.diagonal().clone()
    panel = matrix.new_empty(count, len(matrix))
    is_left = torch.ones_like(diagonal, dtype=torch.bool)
    chosen = []
    for k in range(count):
        j = int(torch.where(is_left, diagonal.nan_to_num(), torch.inf).argmin())
        panel[k] = (matrix[j] - panel[:k, j] @ panel[:k]) * diagonal[j].rsqrt()
        diagonal -= panel[k].square()
        is_left[j] = False
        chosen.append(j)
    return torch.tensor(chosen, device=matrix.device), panel


def _in_triton(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    from quant_kernels.triton_launch import launch
    from quant_kernels.triton_pivots import TILES, pivot_kernel

    panel = matrix.new_empty(count, len(matrix))
    chosen = matrix.new_empty(count, dtype=torch.int64)
    tensors = matrix, panel, chosen, matrix.diagonal().nan_to_num().contiguous()
    launch(pivot_kernel, (1,), matrix.device, *tensors, len(matrix), count, **TILES)
    return chosen, panel
