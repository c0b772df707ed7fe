"""The order in which columns are rounded."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from quant.solver.strips import strips
from quant_kernels.dense import linear
from quant_kernels.pivots import PANEL, least_pivots


class Order(Protocol):
    def permutation(self, hessian: Tensor, backend: str) -> Tensor:
        """The columns [n], first to last, for a damped H [n, n]. `backend` is for any kernels."""


@dataclass(frozen=True)
class ActOrder:
    """The most active inputs first, while the most columns remain to absorb their errors."""

    def permutation(self, hessian: Tensor, backend: str) -> Tensor:
        return hessian.diagonal().argsort(descending=True, stable=True)


@dataclass(frozen=True)
class MinPivot:
    """Fill the order from its end, always with the column whose pivot D_j would be least."""

    copies = True  # H, which the memory plan must know

    def permutation(self, hessian: Tensor, backend: str) -> Tensor:
        rest, columns = hessian.clone(), torch.arange(len(hessian), device=hessian.device)
        chosen = []
        while len(columns):
            taken, panel = least_pivots(rest, min(PANEL, len(rest)), backend)
            chosen.append(columns[taken])
            left = torch.ones_like(columns).index_fill_(0, taken, 0).nonzero()[:, 0]
            rest = _remainder(rest, left, panel[:, left].T.contiguous())
            columns = columns[left]
        return torch.cat(chosen).flip(0)


def _remainder(matrix: Tensor, left: Tensor, kept: Tensor) -> Tensor:
    """matrix[left, left] − kept·keptᵀ, written over `matrix`. No row lands on an unread one."""
    rest = matrix.view(-1)[: len(left) ** 2].view(len(left), len(left))
    for span in strips(len(left)):
        rows = matrix.index_select(0, left[span])
        rest[span] = rows.gather(1, left.expand(len(rows), -1)).sub_(linear(kept[span], kept))
    return rest


def by_whole_groups(columns: Tensor, groups: Tensor) -> Tensor:
    """The order `columns` [n], changed only so that each group's columns follow one another.

    Groups go by the mean position of their columns. `groups` [n] is the group of each input.
    """
    positions = columns.argsort().double()
    count = int(groups.max()) + 1
    means = positions.new_zeros(count).index_add_(0, groups, positions) / groups.bincount()
    ranks = means.argsort(stable=True).argsort()
    return columns[ranks[groups[columns]].argsort(stable=True)]
