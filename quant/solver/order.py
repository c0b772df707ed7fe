"""The order in which columns are rounded."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class Order(Protocol):
    def permutation(self, hessian: Tensor) -> Tensor:
        """The columns [n], first to last, for a damped H [n, n]."""


@dataclass(frozen=True)
class ActOrder:
    """The most active inputs first, while the most columns remain to absorb their errors."""

    def permutation(self, hessian: Tensor) -> Tensor:
        return hessian.diagonal().argsort(descending=True, stable=True)
