"""Grid search: clipping the extreme weights of a group gives the others finer steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant.solver.grid import Scheme, extremes
from quant.solver.storage import storable

# By bit-width: the least fraction of the range that is tried.
NARROWEST = {2: 0.4, 3: 0.6, 4: 0.75, 5: 0.85, 6: 0.9, 8: 0.95}
_CACHED_WEIGHTS = 2**16  # so many stay in a CPU's cache from one candidate to the next
_CANDIDATES = 2**26  # the most that a GPU holds at once, so that short groups take no more memory


@dataclass(frozen=True)
class SearchGrid:
    """The best of `steps` shrunken ranges, each with the two zero points nearest its centre.

    A symmetric grid has twice the ranges instead, or where the format allows it both signs.
    Where the format holds only a few scales near the range, those are the candidates.
    """

    steps: int = 32

    supports_codebooks = True

    def __post_init__(self) -> None:
        if not isinstance(self.steps, int) or not 1 <= self.steps <= 1024:
            raise ValueError("steps must be a whole number from 1 to 1,024")

    def candidates(self, weights: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """Scales and zero points [candidates, ...] for `weights` [..., length]."""
        low, high = extremes(weights, scheme)
        if (scales := scheme.storage.neighbours((high - low) / scheme.level_span)) is not None:
            return scales, torch.full_like(scales, scheme.middle)
        count = 2 * self.steps if scheme.symmetric and not scheme.storage.signed else self.steps
        if scheme.bits == 8 and not scheme.codebook.is_uniform:  # FP8's error ignores its scale
            count = -(-count // 8)
        shares = torch.linspace(1.05, NARROWEST[scheme.bits], count, device=weights.device)
        scales = storable(shares.view(-1, *[1] * low.dim()) * (high - low) / scheme.level_span)
        if scheme.symmetric:
            scales = torch.cat([scales, -scales]) if scheme.storage.signed else scales
            return scales, torch.full_like(scales, scheme.middle)
        centred = sum(scheme.level_range) / 2 - (low + high) / 2 / scales
        if scheme.storage.offsets:
            shift = 0.15 * scheme.level_span / scheme.top  # of the mean gap between levels
            zeros = torch.cat([centred - shift, centred + shift])
        else:
            zeros = torch.cat([centred.floor_(), centred + 1])
            zeros = zeros.clamp_(scheme.storage.least_zero, scheme.top)
        return torch.cat([scales, scales]), zeros

    def fit(self, weights: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        """The candidate with the least Σ_j importance_j · (w_j − nearest level)²."""
        chosen, codebook = [], scheme.codebook
        at_once = _CANDIDATES // (2 * self.steps) * weights.shape[-1]
        at_once = _CACHED_WEIGHTS if weights.is_cpu and weights.dim() == 3 else at_once
        for rows in weights.split(max(1, at_once // weights[0].numel())):
            scales, zeros = self.candidates(rows, scheme)
            costs = torch.empty_like(scales)
            for index in range(len(scales)):
                scale, zero = scales[index, ..., None], zeros[index, ..., None]
                levels = codebook.nearest(zero.addcdiv(rows, scale), scheme.top, overwrite=True)
                rounded = levels.sub_(zero).mul_(scale)
                costs[index] = rounded.sub_(rows).square_().mul_(importance).sum(-1)
            best = costs.argmin(0, keepdim=True)
            chosen.append(torch.cat([scales.gather(0, best), zeros.gather(0, best)]))
        scales, zeros = torch.cat(chosen, dim=1)
        return scales, zeros
