"""Summing what each process has counted on its own windows."""

from typing import TypeVar

import torch

from quant.solver import Statistics
from quant.utils import distributed

K = TypeVar("K")


def pooled(
    found: dict[K, Statistics], device: torch.device, place: torch.device | None = None
) -> dict[K, Statistics]:
    """The statistics of all processes' tokens. One that has seen none for a key holds the sums
    at `place`, by default on the `device` through which they travel."""
    if distributed.world_size() == 1:
        return found
    own = {k: (s.tokens, {name: v.shape for name, v in s.sums.items()}) for k, s in found.items()}
    layouts, totals = distributed.all_gather(own), {}
    for key in {key: None for layout in layouts for key in layout}:
        parts = [layout[key] for layout in layouts if key in layout]
        shapes = {name: shape for _, each in parts for name, shape in each.items()}
        total = totals[key] = found.get(key) or Statistics(shapes["inputs"][0], place or device)
        total.tokens = sum(tokens for tokens, _ in parts)
        for name, shape in shapes.items():
            if name not in total.sums:
                total.sums[name] = torch.zeros(shape, device=total.device)
            # Through the host, if it lies there: the processes may have placed it differently.
            for strip in total.sums[name].view(-1).split(2**26):
                distributed.all_reduce(travelling := strip.to(device))
                strip.copy_(travelling)
    return totals
