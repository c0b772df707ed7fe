"""How much each calibration token's error counts, judged without gradients."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Weighting(Protocol):
    def weights(self, residual: Tensor) -> Tensor:
        """Factors [tokens] for a layer that adds to `residual` [tokens, hidden_size]."""

    def openings(self, windows: Tensor) -> tuple[Tensor, float]:
        """Further first tokens [count], to run as windows of length 1 besides `windows`
        [windows, length], and the factor on the first token of every window."""


@dataclass(frozen=True)
class TokenWeighting:
    """An error in the residual stream counts relative to that stream, as it does once a norm has
    read it; otherwise the few tokens with huge activations decide the solution.

    A model turns its first token into an attention sink, and fails if that breaks.
    So first tokens in all count as a fraction `sink` of the text. Unless all windows open with the
    same token, up to `samples` more are added: a few dozen do not show how a token becomes a sink.
    """

    sink: float = 0.1
    samples: int = 1024

    def __post_init__(self) -> None:
        if not (self.sink >= 0 and isinstance(self.samples, int) and self.samples >= 0):
            raise ValueError("sink and samples must be at least 0, and samples a count")

    def weights(self, residual: Tensor) -> Tensor:
        return (residual.square().mean(1) + 1e-12).rsqrt()

    def openings(self, windows: Tensor) -> tuple[Tensor, float]:
        tokens, counts = windows.unique(return_counts=True)
        wanted = min(self.samples, windows.numel() // 16) if len(windows[:, 0].unique()) > 1 else 0
        commonest = tokens[counts.argsort(descending=True, stable=True)]
        # Half are the commonest tokens, and half are spread over the rest.
        rest = commonest[wanted // 2 :]
        spread = rest[:: max(1, 2 * len(rest) // max(wanted, 1))]
        extra = torch.cat([commonest[: wanted // 2], spread])[:wanted]
        return extra, (1 + self.sink * windows.numel() / (len(windows) + len(extra))) ** 0.5
