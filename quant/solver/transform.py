"""Incoherence processing, as in QuIP#: a change of basis in which the weights look like Gaussians.

T̃ = H · diag(1 / v) · T · diag(1 / u) · H, with H block-diagonal of Hadamard blocks. The inputs take
the inverse change, so H̃ = H · diag(u) · (Y Yᵀ) · diag(u) · H. EXL3 calls u `suh` and v `svh`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from quant.solver.strips import row_spans
from quant_kernels.trellis import hadamard, hadamard_size

SPREAD = 256.0  # the most that a scale may differ from the typical one, by either factor

Squares = Callable[[Tensor, int], Tensor]  # see `Transform.scales`


class Transform(Protocol):
    def scales(
        self, squares: Squares, input_costs: Tensor, output_costs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """u [n] and v [m], with their signs, for which T̃ has a variance of 1 throughout.

        `squares(u, 1)` is the mean of (T / u)² in each row, and `squares(v, 0)` that of (T / v)² in
        each column. The costs [n] and [m] are the diagonals of the damped Hessian and of the
        outputs' Fisher matrix, or ones where those are not known.
        """


@dataclass(frozen=True)
class RandomHadamard:
    """Random signs, and scales that balance the size of the weights against the cost of errors.

    A Hadamard block spreads the rounding error evenly, so input j gets an error in proportion to
    u_j. For columns of RMS r and cost d, L is about Σ d u² · Σ r² / u², which by the Cauchy-Schwarz
    inequality is least at u = r · (r² d)^(−1/4). The same holds for rows. Error feedback evens out
    the inputs' costs, so for them a smaller power does better. A power of 0 gives plain RMS scales.
    """

    input_power: float = 0.125
    output_power: float = 0.2
    seed: int = 0

    def __post_init__(self) -> None:
        powers = self.input_power, self.output_power
        if not all(isinstance(power, int | float) and 0 <= power <= 0.5 for power in powers):
            raise ValueError("input_power and output_power must be numbers from 0 to 0.5")
        if not isinstance(self.seed, int):
            raise ValueError("seed must be an integer")

    def scales(
        self, squares: Squares, input_costs: Tensor, output_costs: Tensor
    ) -> tuple[Tensor, Tensor]:
        # A first guess at u, so that an outlier column does not decide the rows' scales.
        u = _balanced(squares(torch.ones_like(output_costs), 0), input_costs, self.input_power)
        rows = _balanced(squares(u, 1), output_costs, self.output_power)
        energies = squares(rows, 0)
        u = _to_unit_variance(_balanced(energies, input_costs, self.input_power), energies)
        u /= u.median()  # so that v carries the size of the weights
        v = _to_unit_variance(rows, squares(u, 1))
        generator = torch.Generator().manual_seed(self.seed)
        signs = torch.randint(2, (len(u) + len(v),), generator=generator).to(u) * 2 - 1
        return u * signs[: len(u)], v * signs[len(u) :]


def _balanced(energies: Tensor, costs: Tensor, power: float) -> Tensor:
    """r · (r² d)^(−power) for mean squares r², divided by its median and kept near that."""
    energies, costs = (x / x.mean().clamp(min=1e-30) for x in (energies, costs))
    scales = (energies + 1e-8) ** (0.5 - power) * (costs + 1e-8) ** -power
    typical = torch.where(energies > 0, scales, torch.nan).nanmedian().nan_to_num(1.0)
    return (scales / typical).clamp(1 / SPREAD, SPREAD)


def _to_unit_variance(scales: Tensor, energies: Tensor) -> Tensor:
    """`scales` times a factor for each Hadamard block, so that its energies over them average 1."""
    size = hadamard_size(len(scales))
    variances = (energies / scales.square()).view(-1, size).mean(1, keepdim=True)
    least = (variances.mean() / SPREAD**2).clamp(min=1e-14)
    return (scales.view(-1, size) * variances.clamp(min=least).sqrt()).flatten()


def transformed_hessian(hessian: Tensor, u: Tensor, overwrite: bool) -> Tensor:
    """H̃ [n, n], padded with inputs that are always 0 to the length of `u`."""
    padding = len(u) - len(hessian)
    work = hessian if overwrite and not padding else F.pad(hessian, (0, padding, 0, padding))
    size = hadamard_size(len(u))
    for span in row_spans(work, multiple=size):
        work[span] = hadamard(hadamard(work[span] * u * u[span, None]), -2, size)
    return work
