"""Trainable solutions, and the settings of block tuning and of distillation."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from quant.solver.grid import Scheme
from quant.solver.solution import Solution
from quant.solver.trellis import TrellisQuantized


@dataclass(frozen=True)
class _Schedule:
    """Adam, with a learning rate that falls linearly to 0."""

    passes: float  # over the calibration windows
    scale_rate: float  # on the logarithms of scales and input factors, at 3 bits
    code_rate: float = 0.0  # in levels; 0 leaves the codes alone

    def __post_init__(self) -> None:
        if not (0 < self.passes <= 10**6 and self.scale_rate >= 0 and self.code_rate >= 0):
            raise ValueError("passes must be positive, and rates at least 0")

    def optimizer(
        self, knobs: "dict[str, Trainable]", steps: int
    ) -> tuple[torch.optim.Adam, torch.optim.lr_scheduler.LRScheduler]:
        rates: dict[Tensor, float] = {}  # the matrices of a stage share their factors
        for each in knobs.values():
            rate = self.scale_rate * 2.0 ** (3 - each.bits)  # errors halve with each bit
            rates[each.scales] = rate
            if each.factors is not None:
                rates.setdefault(each.factors, rate)
            if each.codes is not None:
                rates[each.codes] = self.code_rate
        groups = [{"params": [tensor], "lr": rate} for tensor, rate in rates.items()]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15, fused=True)
        return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)


@dataclass(frozen=True)
class BlockTuning(_Schedule):
    """Tune a block's codes and scales so that its output approaches the float model's."""

    passes: float = 1
    scale_rate: float = 2e-3
    code_rate: float = 0.02


@dataclass(frozen=True)
class Distillation(_Schedule):
    """Tune all scales at once, on the KL divergence from the float model.

    It is left out if every matrix has more than `up_to_bits`: from 3 bits on, it gains little.
    """

    passes: float = 0.5
    scale_rate: float = 2e-3
    up_to_bits: int = 2


@dataclass(frozen=True)
class Trainable:
    """The trainable tensors of one matrix. If all are 0, they leave it as it was solved."""

    bits: int
    scales: Tensor  # [m, groups]: the logarithm of a change to each scale
    factors: Tensor | None  # [channels]: the same for the input factors, which a stage shares
    ties: Tensor | None  # [n]: the channel of each input
    codes: Tensor | None  # [m, n]: a change to each code, which is rounded


class TunableMatrix(nn.Module):
    """A solved matrix as a function of its trainable tensors, with a straight-through estimator."""

    def __init__(
        self, solution: Solution, scheme: Scheme, trainable: Trainable, bias: Tensor | None
    ) -> None:
        super().__init__()
        self.solution, self.scheme, self.trainable, self.bias = solution, scheme, trainable, bias
        groups = solution.quantized.groups
        self._in_runs = torch.equal(groups, scheme.groups(len(groups), groups.device))
        self._steps = solution.quantized.steps()

    def _moved_codes(self, changes: Tensor) -> Tensor:
        """The codes [m, n] as floats. Levels ascend, so the next code is the next level."""
        return (changes.detach().round() + self.solution.quantized.codes).clamp_(0, self.scheme.top)

    def _scale_changes(self) -> Tensor:
        return self.scheme.storage.tied(self.trainable.scales).exp()

    def factors(self) -> Tensor | None:
        if self.solution.factors is None or self.trainable.factors is None:
            return self.solution.factors
        return self.solution.factors * self.trainable.factors.exp()[self.trainable.ties]

    def forward(self, x: Tensor) -> Tensor:
        start, steps = self.solution.quantized, self._steps
        if (changes := self.trainable.codes) is not None:  # rounded in value, but not in gradient
            decode = start.codebook.decode
            moves = decode(self._moved_codes(changes)).sub_(decode(start.codes))
            steps = changes + moves.add_(steps).sub_(changes.detach())
        scales = start.scales * self._scale_changes()
        if self._in_runs:  # far quicker than indexing, above all in the backward pass
            padded = (self.scheme.grouped(steps) * scales[..., None]).flatten(1)
            weight = padded[:, : steps.shape[1]]
        else:
            weight = steps * scales[:, start.groups]
        if (factors := self.factors()) is not None:
            weight = weight / factors
        return F.linear(x, weight.to(x.dtype), self.bias)

    @torch.no_grad()
    def tuned(self) -> Solution:
        """The solution that the trainable tensors now stand for, as the format can hold it."""
        start = self.solution.quantized
        codes = start.codes
        if self.trainable.codes is not None:
            codes = self._moved_codes(self.trainable.codes).byte()
        result = replace(start, codes=codes).rescaled(self._scale_changes(), self.scheme)
        return replace(self.solution, quantized=result, factors=self.factors())


class TunableTrellis(nn.Module):
    """The same for a trellis. Only its scales move: one code decides several levels."""

    def __init__(self, solution: Solution, trainable: Trainable, bias: Tensor | None) -> None:
        super().__init__()
        self.solution, self.trainable, self.bias = solution, trainable, bias
        self._weight = solution.weight()

    def forward(self, x: Tensor) -> Tensor:
        assert self.trainable.factors is not None
        weight = self._weight * self.trainable.scales.exp() * self.trainable.factors.exp()
        return F.linear(x, weight.to(x.dtype), self.bias)

    @torch.no_grad()
    def tuned(self) -> Solution:
        start, factors = self.solution.quantized, self.trainable.factors
        assert isinstance(start, TrellisQuantized) and factors is not None
        return replace(
            self.solution, quantized=start.scaled(self.trainable.scales.exp(), factors.exp())
        )
