"""Working on a large matrix a strip at a time, so that no copy of all of it is made."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

WIDTH = 384  # of a strip of a square matrix
_ELEMENTS = {"cpu": 2**22, "cuda": 2**24}  # of a weight matrix, that are solved at once


class Workers(Protocol):
    """Processes that all hold the same matrices, and share the work on their rows."""

    def size(self) -> int: ...

    def map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """`work` on each item, done by one worker and known to all."""


class Alone:
    def size(self) -> int:
        return 1

    def map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return [work(item) for item in items]


def runs(start: int, stop: int, length: int) -> list[slice]:
    """From `start` to `stop` in slices of `length`. The last may be short."""
    return [slice(first, min(first + length, stop)) for first in range(start, stop, length)]


def strips(count: int) -> list[slice]:
    return runs(0, count, WIDTH)


def elements_at_once(device_type: str) -> int:
    return _ELEMENTS[device_type]


def row_spans(matrix: Tensor, workers: int = 1, device: torch.device | None = None) -> list[slice]:
    """Even runs of the rows of [m, n]: few enough rows in each, and as many for every worker.

    `device` is where they will be worked on, if that is not where they are.
    """
    rows, limit = len(matrix), _ELEMENTS[(device or matrix.device).type]
    count = min(rows, workers * -(-matrix.numel() // (workers * limit)))
    return [slice(*ends) for ends in pairwise(rows * k // count for k in range(count + 1))]


def mirror_upper(matrix: Tensor) -> None:
    """Make [n, n] symmetric in place, from its upper triangle."""
    for span in strips(len(matrix)):
        matrix[span, : span.start] = matrix[: span.start, span].T.clone()
        corner = matrix[span, span]
        corner.copy_(corner.triu() + corner.triu(1).T)


def permute(matrix: Tensor, order: Tensor) -> None:
    """Put the rows and the columns of [n, n] in that order, in place."""
    if bool((order.diff() == 1).all()):
        return
    for span in strips(len(matrix)):
        matrix[span] = matrix[span].gather(1, order.expand(span.stop - span.start, -1))
    for span in strips(len(matrix)):
        matrix[:, span] = matrix[order, span]
