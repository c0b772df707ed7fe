"""A grid that gives up the extreme weights of a group for finer steps among the others."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant.solver.grid import Scheme, extremes, storable

NARROWEST = {2: 0.4, 3: 0.6, 4: 0.75, 8: 0.95}  # by width: the least share of the range tried


@dataclass(frozen=True)
class SearchGrid:
    """The best of `steps` shrunken ranges, each with the two zero points nearest its centre."""

    steps: int = 32

    def __post_init__(self) -> None:
        if not isinstance(self.steps, int) or not 1 <= self.steps <= 1024:
            raise ValueError("steps must be a whole number from 1 to 1,024")

    def candidates(self, weights: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """Scales and zeros [candidates, ...] for `weights` [..., length]."""
        low, high = extremes(weights, scheme)
        count = 2 * self.steps if scheme.symmetric else self.steps
        shares = torch.linspace(1.05, NARROWEST[scheme.bits], count, device=weights.device)
        scales = storable(shares.view(-1, *[1] * low.dim()) * (high - low) / scheme.top)
        if scheme.symmetric:
            return scales, torch.full_like(scales, scheme.middle)
        below = (scheme.top / 2 - (low + high) / 2 / scales).floor()
        return scales.repeat(2, *[1] * low.dim()), torch.cat([below, below + 1]).clamp(
            0, scheme.top
        )

    def fit(self, weights: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """The candidate with the least Σ_j importance_j · (w_j − nearest level)²."""
        chosen = []
        for rows in weights.split(max(1, 2**16 // weights[0].numel())):  # few enough for the cache
            scales, zeros = self.candidates(rows, scheme)
            costs = torch.empty_like(scales)
            for index, (scale, zero) in enumerate(
                zip(scales[..., None], zeros[..., None], strict=True)
            ):
                levels = (rows / scale).round_().clamp_(-zero, scheme.top - zero)
                costs[index] = levels.mul_(scale).sub_(rows).square_().mul_(importance).sum(-1)
            best = costs.argmin(0, keepdim=True)
            chosen.append(torch.cat([scales.gather(0, best), zeros.gather(0, best)]))
        scales, zeros = torch.cat(chosen, dim=1)
        return scales, zeros
