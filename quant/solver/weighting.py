"""How much each calibration token's error counts, judged without gradients."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Weighting(Protocol):
    def weights(self, residual: Tensor) -> Tensor:
        """Factors [tokens] for a layer that adds to the stream `residual` [tokens, width]."""

    def position_weights(self, length: int) -> Tensor:
        """Factors [length] for a block's first stage, which makes attention's keys and values."""


@dataclass(frozen=True)
class TokenWeighting:
    """An error in the residual stream counts relative to that stream, as it does once a norm has
    read it; otherwise the few tokens with huge activations decide the solution.

    Every token attends to a window's first, so its keys and values count like a share `sink` of the
    whole window.
    """

    sink: float = 0.25

    def __post_init__(self) -> None:
        if not isinstance(self.sink, int | float) or not self.sink >= 0:
            raise ValueError("sink must be a number, at least 0")

    def weights(self, residual: Tensor) -> Tensor:
        return (residual.square().mean(1) + 1e-12).rsqrt()

    def position_weights(self, length: int) -> Tensor:
        weights = torch.ones(length)
        weights[0] = (1 + self.sink * length) ** 0.5
        return weights
