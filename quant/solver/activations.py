"""How a runtime rounds activations: a matrix's inputs, or the keys and values of a cache.

The arithmetic is that of the compressed-tensors package, in the activations' own dtype.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

_LARGEST_FLOAT = {4: 6.0, 8: 448.0}  # of E2M1 and E4M3


@dataclass(frozen=True)
class ActivationScheme:
    """The grid of activations [..., n], and where its scales come from.

    `dynamic` scales follow the largest value of each token or group. `local` ones do too, and are
    rounded to E4M3 under a calibrated global scale, as in NVFP4. A `static` scale is calibrated,
    and serves the whole tensor.
    """

    bits: int
    floating: bool = False  # E2M1 or E4M3, in place of integers
    group_size: int = -1  # values per scale; -1 for a whole token
    scales: Literal["dynamic", "local", "static"] = "dynamic"
    symmetric: bool = True

    def __post_init__(self) -> None:
        if self.bits not in (_LARGEST_FLOAT if self.floating else range(2, 9)):
            raise ValueError("Activations take integers of 2 to 8 bits, or floats of 4 or 8.")
        if not self.symmetric and (self.floating or self.is_calibrated):
            raise ValueError("Only integers with dynamic scales can have a zero point.")

    def __str__(self) -> str:
        kind = f"FP{self.bits}" if self.floating else f"INT{self.bits}"
        if self.scales == "static":
            return f"{kind} per tensor"
        span = "per token" if self.group_size == -1 else f"in groups of {self.group_size}"
        return f"{'' if self.symmetric else 'asymmetric '}{kind} {span}"

    @property
    def is_calibrated(self) -> bool:
        """Whether `round` needs a `static_scale`."""
        return self.scales != "dynamic"

    @property
    def _range(self) -> tuple[float, float]:
        if self.floating:
            return -_LARGEST_FLOAT[self.bits], _LARGEST_FLOAT[self.bits]
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def static_scale(self, peak: float) -> float:
        """The scale that a checkpoint stores, for magnitudes up to `peak`; 1 if that is 0.

        A `static` one multiplies the codes, and a global one divides the `local` scales.
        """
        lowest, highest = self._range
        if not (step := peak / ((highest - lowest) / 2)):
            return 1.0
        return _LARGEST_FLOAT[8] / step if self.scales == "local" else step

    def round(self, x: Tensor, static_scale: float | None = None) -> Tensor:
        """x [..., n] on the grid, in its own dtype. Gradients pass straight through."""
        if self.is_calibrated and static_scale is None:
            raise ValueError(f"{self} needs its calibrated scale.")
        if not x.numel():
            return x
        count = x.shape[-1]
        length = count if self.group_size == -1 else self.group_size
        groups = F.pad(x.detach(), (0, -count % length)) if count % length else x.detach()
        groups = groups.unflatten(-1, (-1, length))
        scales, zeros = self._grids(groups, static_scale)
        steps = groups / scales
        if zeros is None:
            steps = self._nearest(steps.clamp_(*self._range))
        else:
            steps = steps.add_(zeros).clamp_(*self._range).round_().sub_(zeros)
        rounded = steps.mul_(scales).flatten(-2)[..., :count].to(x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded

    def _grids(self, groups: Tensor, static_scale: float | None) -> tuple[Tensor, Tensor | None]:
        """The scales and any zero points [..., groups, 1] of values [..., groups, length]."""
        lowest, highest = self._range
        if static_scale is not None and self.scales == "static":
            return groups.new_full((1,), static_scale), None
        tiny = torch.finfo(groups.dtype).eps
        if not self.symmetric:
            least = groups.amin(-1, keepdim=True).clamp_(max=0)
            scales = (groups.amax(-1, keepdim=True).clamp_(min=0) - least) / (highest - lowest)
            scales.masked_fill_(scales == 0, tiny)
            return scales, (lowest - least / scales).clamp_(lowest, highest).round_()
        scales = groups.abs().amax(-1, keepdim=True) / ((highest - lowest) / 2)
        if static_scale is not None and self.scales == "local":
            overall = groups.new_full((1,), static_scale, dtype=torch.float32)
            scales = _to_e4m3((scales * overall).clamp_(max=_LARGEST_FLOAT[8]))
            return scales.masked_fill_(scales == 0, 0.125) / overall, None
        return scales.masked_fill_(scales == 0, tiny), None

    def _nearest(self, steps: Tensor) -> Tensor:
        """Ties go to the even code. May overwrite `steps`."""
        if not self.floating:
            return steps.round_()
        if self.bits == 8:
            return _to_e4m3(steps)
        # E2M1's levels are 0.5 apart below 2, 1 apart below 4, and then 2 apart.
        spacing = steps.abs().mul_(0.5).floor_().clamp_(0.5, 2)
        return steps.div_(spacing).round_().mul_(spacing)


@dataclass(frozen=True)
class Quantizer:
    """A scheme with all that it needs to round one tensor."""

    scheme: ActivationScheme
    static_scale: float | None = None
    factors: Tensor | None = None  # c [n], until they are folded: the runtime will round x / c

    def __call__(self, x: Tensor) -> Tensor:
        if self.factors is None:
            return self.scheme.round(x, self.static_scale)
        rounded = self.scheme.round((x / self.factors).to(x.dtype), self.static_scale)
        return (rounded * self.factors).to(x.dtype)


def _to_e4m3(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn).to(values.dtype)


FP8_PER_TOKEN = ActivationScheme(8, floating=True)
FP8_GROUPS = ActivationScheme(8, floating=True, group_size=128)
FP8_STATIC = ActivationScheme(8, floating=True, scales="static")
INT8_PER_TOKEN = ActivationScheme(8)
NVFP4 = ActivationScheme(4, floating=True, group_size=16, scales="local")
