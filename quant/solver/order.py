"""The order in which columns are rounded: act-order (`desc_act`), or by least pivot."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from quant.solver.strips import runs
from quant_kernels.gemm import add_product
from quant_kernels.pivots import PANEL, least_pivots
from quant_kernels.trellis import TILE

_COPIED = {"cpu": 2**22, "cuda": 2**26}  # elements of H that `MinPivot` moves at a time


class Order(Protocol):
    copies: bool = False  # whether it makes a copy of H, which the memory estimate must know

    def permutation(self, hessian: Tensor, backend: str) -> Tensor:
        """The columns [n], first to last, for a damped H [n, n]. `backend` is for any kernels."""


@dataclass(frozen=True)
class ActOrder(Order):
    """The most active inputs first, while the most columns remain to absorb their errors."""

    def permutation(self, hessian: Tensor, backend: str) -> Tensor:
        return hessian.diagonal().argsort(descending=True, stable=True)


@dataclass(frozen=True)
class MinPivot(Order):
    """Fill the order from its end, always with the column whose pivot D_j would be least."""

    copies = True

    def permutation(self, hessian: Tensor, backend: str) -> Tensor:
        rest = hessian.clone(memory_format=torch.contiguous_format)
        columns = torch.arange(len(hessian), device=hessian.device)
        chosen = []
        while len(columns):
            taken, panel = least_pivots(rest, min(PANEL, len(rest)), backend)
            chosen.append(columns[taken])
            is_taken = torch.zeros_like(columns).index_fill_(0, taken, 1)
            left = is_taken.argsort(stable=True)[: -len(taken)]
            rest = _remainder(rest, left, panel[:, left])
            columns = columns[left]
        return torch.cat(chosen).flip(0)


def _remainder(matrix: Tensor, left: Tensor, kept: Tensor) -> Tensor:
    """matrix[left, left] − keptᵀ·kept, written over `matrix`. No row lands on an unread one."""
    rest = matrix.view(-1)[: len(left) ** 2].view(len(left), len(left))
    for span in runs(0, len(left), max(1, _COPIED[matrix.device.type] // len(matrix))):
        rows = matrix.index_select(0, left[span])
        torch.gather(rows, 1, left.expand(len(rows), -1), out=rest[span])
    add_product(rest, kept.T, kept, -1)
    return rest


def by_whole_groups(columns: Tensor, groups: Tensor) -> Tensor:
    """The order `columns` [..., n], changed only so that each group's columns follow one another.

    Groups go by the mean position of their columns. `groups` [n] is the group of each input.
    """
    positions = columns.argsort().double()
    totals = torch.zeros_like(positions).index_add_(-1, groups, positions)
    sizes = torch.zeros_like(positions).index_add_(-1, groups, torch.ones_like(positions))
    ranks = (totals / sizes).argsort(stable=True).argsort()  # numbers of no group are NaN, and last
    return columns.gather(-1, ranks.gather(-1, groups[columns]).argsort(stable=True))


@dataclass(frozen=True)
class TileOrder(Order):
    """Act-order for whole tiles: the 16 inputs of each stay together, and in their own order."""

    def permutation(self, hessian: Tensor, backend: str) -> Tensor:
        tiles = hessian.diagonal().view(-1, TILE).sum(1).argsort(descending=True, stable=True)
        return (TILE * tiles[:, None] + torch.arange(TILE, device=tiles.device)).flatten()
