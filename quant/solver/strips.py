"""Working on a large matrix a strip at a time, so that no copy of all of it is made."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

from quant_kernels.gemm import add_product

STRIP_SIZE, GPU_STRIP_SIZE = 384, 1024  # the rows in a strip of a square matrix
WEIGHTS_AT_ONCE = {"cpu": 2**22, "cuda": 2**26}  # the weights that are solved at once


class Workers(Protocol):
    """A process group whose ranks all hold the same matrices, and share the work on their rows."""

    def size(self) -> int: ...

    def map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Run `work` on each item on one rank, and give all ranks all the results."""


class SingleProcess:
    def size(self) -> int:
        return 1

    def map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return [work(item) for item in items]


def runs(start: int, stop: int, length: int) -> list[slice]:
    """Split the range from `start` to `stop` into slices of `length`. The last may be short."""
    return [slice(first, min(first + length, stop)) for first in range(start, stop, length)]


def strips(matrix: Tensor) -> list[slice]:
    """Split the rows of [..., n, n]. A GPU is limited by launches, so its strips are larger."""
    size = GPU_STRIP_SIZE if matrix.is_cuda and matrix.dim() == 2 else STRIP_SIZE
    return runs(0, matrix.shape[-1], size)


def row_spans(
    matrix: Tensor, workers: int = 1, device: torch.device | None = None, multiple: int = 1
) -> list[slice]:
    """Split the rows of [..., m, n] into even spans that are small enough, as many for each rank.

    `device` is where they will be worked on, if that is not where they are. Each span's length
    is a multiple of `multiple`, as m must be.
    """
    rows, limit = matrix.shape[-2] // multiple, WEIGHTS_AT_ONCE[(device or matrix.device).type]
    count = min(rows, workers * -(-matrix.numel() // (workers * limit)))
    return [
        slice(*ends) for ends in pairwise(rows * k // count * multiple for k in range(count + 1))
    ]


def times(weight: Tensor, matrix: Tensor) -> Tensor:
    """W [..., m, n] of any type and device, times a float32 [..., n, k]."""
    product = matrix.new_zeros(*weight.shape[:-1], matrix.shape[-1])
    for rows in row_spans(weight, device=matrix.device):
        add_product(product[..., rows, :], weight[..., rows, :].to(matrix), matrix)
    return product


def take_rows(matrix: Tensor, rows: Tensor) -> Tensor:
    """A copy of the `rows` [..., k] of `matrix` [..., n, m], as [..., k, m]."""
    if rows.dim() == 1:
        return matrix.index_select(-2, rows)
    return matrix.gather(-2, rows[..., None].expand(*rows.shape, matrix.shape[-1]))


def mirror_upper(matrix: Tensor) -> None:
    """Make [..., n, n] symmetric in place, from its upper triangle."""
    for span in strips(matrix):
        # A packed copy first: the columns of a wide matrix would evict one another from the cache.
        matrix[..., span, : span.start] = matrix[..., : span.start, span].contiguous().mT
        corner = matrix[..., span, span]
        corner.copy_(corner.triu() + corner.triu(1).mT)


def permute(matrix: Tensor, order: Tensor) -> None:
    """Put the rows and the columns of [..., n, n] in that order [..., n], in place."""
    if bool((order.diff() == 1).all()):
        return
    for span in strips(matrix):
        rows = matrix[..., span, :]
        rows.copy_(rows.gather(-1, order[..., None, :].expand_as(rows)))
    for span in strips(matrix):
        matrix[..., span] = take_rows(matrix[..., span], order)
