"""A grid from outside the package: it spans all but the tails of each group's weights.

With this file in the current folder, or anywhere on the Python path:

python -m quant.run wbits=3 method.grid._target_=quantile_grid.QuantileGrid method.grid.tail=0.02

method/quantile.yaml makes a method of it, which docs/research.md compares with `plus`.
"""

from dataclasses import dataclass

from torch import Tensor

from quant.solver import MinMaxGrid, Scheme


@dataclass(frozen=True)
class QuantileGrid:
    tail: float = 0.01  # the share of a group that may be clipped, at each end

    def fit(self, weights: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """Scales and zeros [rows, groups] for weights [rows, groups, length]."""
        low = weights.quantile(self.tail, dim=-1, keepdim=True)
        high = weights.quantile(1 - self.tail, dim=-1, keepdim=True)
        return MinMaxGrid().fit(weights.clamp(low, high), importance, scheme)
