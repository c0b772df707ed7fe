"""The parts of AWQ, SmoothQuant and HQQ. docs/baselines.md compares each with its paper."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from quant.solver.grid import MinMaxGrid, Quantized, Scheme, fit_grid
from quant.solver.nearest import Nearest, on_grids, round_to_nearest
from quant.solver.problem import Problem
from quant.solver.scaling import over_ties
from quant.solver.solution import row_losses
from quant.solver.statistics import Statistics
from quant.solver.strips import row_spans, runs

_LIMIT = 256.0  # on a factor and its inverse, so that the norm that holds it stays within float16


def _centred(factors: Tensor) -> Tensor:
    """`factors` [n], times the constant that puts their least and greatest equally far from 1."""
    factors = factors.clamp(min=float(factors.max()) / _LIMIT**2 + 1e-30)
    return factors / (factors.max().sqrt() * factors.min().sqrt())


def _check_count(name: str, value: int) -> None:
    if not isinstance(value, int) or not 1 <= value <= 1024:
        raise ValueError(f"{name} must be a whole number from 1 to 1,024")


@dataclass(frozen=True)
class AwqScaling:
    """c_j = (mean |y_j|) ^ α, for the best of `steps` exponents α from 0 up to 1.

    The best is that for which rounding W·c to nearest changes the matrices' outputs least.
    """

    steps: int = 20

    def __post_init__(self) -> None:
        _check_count("steps", self.steps)

    def search(
        self, matrices: list[tuple[Tensor, Scheme]], statistics: Statistics, ties: Tensor
    ) -> Tensor:
        hessian = statistics.hessian()
        means = over_ties(statistics.sums["magnitudes"], ties, "mean")
        candidates = [_centred(means ** (step / self.steps)) for step in range(self.steps)]
        losses = hessian.new_zeros(self.steps)
        for weight, scheme in matrices:
            for span in row_spans(weight, device=hessian.device):
                rows = weight[span].to(hessian)
                for step, factors in enumerate(candidates):
                    rounded = round_to_nearest(rows * factors, MinMaxGrid(), scheme).dequantize()
                    losses[step] += row_losses(rows - rounded / factors, hessian).sum()
        return candidates[int(losses.argmin())]


@dataclass(frozen=True)
class ClippedNearest(Nearest):
    """AWQ's weight clipping, and then rounding to nearest.

    Each group is clipped at one of `steps` fractions of its largest weight, from 1 down to above
    `least`. It takes the one that changes its own share of the row's output least.
    """

    steps: int = 10
    least: float = 0.5

    needs_hessian, supports_codebooks = True, True

    def __post_init__(self) -> None:
        _check_count("steps", self.steps)
        if not isinstance(self.least, int | float) or not 0 < self.least <= 1:
            raise ValueError("least must be a number above 0 and at most 1")

    def round(self, problem: Problem) -> Quantized:
        target, scheme, units = problem.target, problem.scheme, problem.units
        assert problem.curvature.undamped is not None
        blocks = _diagonal_blocks(problem.curvature.undamped, scheme)
        importance, groups = problem.curvature.diagonal(), scheme.grouped(target)
        peaks = groups.abs().amax(-1, keepdim=True)

        def clipped_at(fractions: Tensor | float) -> Quantized:
            limits = fractions * peaks
            clipped = groups.clamp(-limits, limits).flatten(-2)[..., : target.shape[-1]]
            scales, zeros = fit_grid(problem.grid, clipped, importance, scheme, units)
            return on_grids(clipped, scales, zeros, scheme, units)

        def losses(fraction: float) -> Tensor:
            errors = scheme.grouped(target - clipped_at(fraction).dequantize()).transpose(-3, -2)
            return (errors @ blocks).mul_(errors).sum(-1).mT

        fractions = [1 - (1 - self.least) * step / self.steps for step in range(self.steps)]
        best = torch.stack([*map(losses, fractions)], dim=-1).argmin(-1, keepdim=True)
        return clipped_at(target.new_tensor(fractions)[best])


def _diagonal_blocks(hessian: Tensor, scheme: Scheme) -> Tensor:
    """Each group's own part of H [..., n, n], as [..., groups, length, length]."""
    length = scheme.group_length(hessian.shape[-1])
    blocks = (hessian[..., span, span] for span in runs(0, hessian.shape[-1], length))
    return torch.stack([F.pad(each, (0, length - each.shape[-1]) * 2) for each in blocks], dim=-3)


@dataclass(frozen=True)
class SmoothScaling:
    """SmoothQuant: c_j = (max |y_j|) ^ `alpha` / (max |W_j|) ^ (1 − `alpha`).

    This moves the inputs' outliers into the weights, so that the inputs can be quantized too.
    """

    alpha: float = 0.5

    def __post_init__(self) -> None:
        if not isinstance(self.alpha, int | float) or not 0 <= self.alpha <= 1:
            raise ValueError("alpha must be a number from 0 to 1")

    def search(
        self, matrices: list[tuple[Tensor, Scheme]], statistics: Statistics, ties: Tensor
    ) -> Tensor:
        inputs = statistics.sums["peaks"]
        weights = torch.stack([weight.abs().amax(0).to(inputs) for weight, _ in matrices]).amax(0)
        inputs, weights = (over_ties(x, ties, "amax").clamp(min=1e-5) for x in (inputs, weights))
        return _centred(inputs**self.alpha / weights ** (1 - self.alpha))


@dataclass(frozen=True)
class HalfQuadraticGrid:
    """HQQ: the min-max scale, with the zero point that makes Σ |w − q| ^ `norm` least.

    Each of `rounds` rounds the weights, sets aside the errors that a sparse prior explains, and
    moves the zero point to the mean of the rest. The threshold for those falls as `beta` grows,
    by the factor `kappa` in each round. No calibration is read.
    """

    rounds: int = 20
    norm: float = 0.7
    beta: float = 10.0
    kappa: float = 1.01

    supports_codebooks = True

    def __post_init__(self) -> None:
        _check_count("rounds", self.rounds)
        numbers = self.norm, self.beta, self.kappa
        if not all(isinstance(x, int | float) and x > 0 for x in numbers) or self.norm > 1:
            raise ValueError("norm, beta and kappa must be numbers above 0, and norm at most 1")

    def fit(self, weights: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
        scales, best = MinMaxGrid().fit(weights, importance, scheme)
        if scheme.symmetric or not scheme.storage.offsets:  # the format holds no such zero point
            return scales, best
        shares = (importance > 0) / (importance > 0).sum(-1, keepdim=True)  # 0 for the padding
        scale, zero, least = scales[..., None], best[..., None], torch.full_like(best, torch.inf)
        for number in range(self.rounds):
            codes = scheme.codebook.encode(weights / scale + zero, scheme.top)
            errors = weights - (scheme.codebook.decode(codes) - zero) * scale
            sizes = errors.abs()
            loss = (sizes * shares).sum(-1)
            best, least = zero[..., 0].where(loss < least, best), loss.minimum(least)
            threshold = sizes.pow(self.norm - 1) / (self.beta * self.kappa**number)
            sparse = (sizes - threshold).relu_().copysign_(errors)
            zero = zero - ((errors - sparse) * shares).sum(-1, keepdim=True) / scale
        return scales, best
