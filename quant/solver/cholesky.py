"""The in-place Cholesky factorization H = (I + A) D (I + A)ᵀ, and products and solves with it.

`lower` [n, n] holds Aᵀ below its diagonal, and nothing else of it is read. `columns` [n, m] is
the transpose of some rows of a weight matrix. All may have one batch dimension in front.
"""

import torch
from torch import Tensor

from quant.solver.strips import mirror_upper, strips
from quant_kernels.gemm import add_product

LEAST_PIVOT = 1e-6  # as a fraction of its diagonal entry: a smaller one is float32 rounding noise


def eliminate(matrix: Tensor) -> Tensor | None:
    """Write Aᵀ below the diagonal of H, and return D [n], or None if H is singular.

    This is a blocked Cholesky factorization from the last column to the first, and what lies
    above the diagonal stays as it is, so that H can be restored.
    """
    least = LEAST_PIVOT * diagonal_of(matrix)
    pivots = torch.empty_like(least)
    for span in reversed(strips(matrix)):
        corner, beside = matrix[..., span, span], matrix[..., span, : span.start]
        flipped, failed = torch.linalg.cholesky_ex(corner.mT.flip(-2, -1))
        upper = flipped.flip(-2, -1)  # (I + A)·√D within the strip
        roots = diagonal_of(upper)
        pivots[..., span] = roots.square() * (failed == 0)[..., None]
        panel = torch.linalg.solve_triangular(upper.mT, beside.mT, upper=False, left=False).mT
        add_product(matrix[..., : span.start, : span.start], panel.mT, panel, -1, lower=True)
        torch.div(panel, roots[..., None], out=beside)
        corner.copy_((upper.mT / roots[..., None]).tril_(-1) + corner.triu())
    return pivots if (pivots > least).all() else None  # the only sync with a GPU


def restore(matrix: Tensor, diagonal: Tensor) -> None:
    """Undo `eliminate`, with H's `diagonal` [n]."""
    mirror_upper(matrix)
    diagonal_of(matrix).copy_(diagonal)


def diagonal_of(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


def multiply(lower: Tensor, columns: Tensor, transposed: bool) -> Tensor:
    """Replace `columns` by (I + A)·columns, or if `transposed` by (I + A)ᵀ·columns."""
    spans = strips(lower)
    for span in reversed(spans) if transposed else spans:  # each reads only what is unchanged
        own, corner = columns[..., span, :], lower[..., span, span].tril(-1)
        add_product(own, corner if transposed else corner.mT, own.clone())
        _add_others(lower, columns, span, transposed, 1)
    return columns


def divide(lower: Tensor, pivots: Tensor, columns: Tensor) -> Tensor:
    """Replace `columns` by H⁻¹·columns."""
    _substitute(lower, columns, transposed=False)
    return _substitute(lower, columns.div_(pivots[..., None]), transposed=True)


def _substitute(lower: Tensor, columns: Tensor, transposed: bool) -> Tensor:
    """The inverse of `multiply`."""
    spans = strips(lower)
    for span in spans if transposed else reversed(spans):  # each reads only what is finished
        _add_others(lower, columns, span, transposed, -1)
        own, corner = columns[..., span, :], lower[..., span, span]
        corner = corner if transposed else corner.mT
        found = torch.linalg.solve_triangular(corner, own, upper=not transposed, unitriangular=True)
        own.copy_(found)
    return columns


def _add_others(lower: Tensor, columns: Tensor, span: slice, transposed: bool, sign: int) -> None:
    """Add to a strip of `columns` what A, or Aᵀ, brings it from the other strips."""
    others = slice(span.start) if transposed else slice(span.stop, None)
    shares = lower[..., span, others] if transposed else lower[..., others, span].mT
    add_product(columns[..., span, :], shares, columns[..., others, :], sign)
