"""A codebook from outside the package: QLoRA's 4-bit NormalFloat, with a format that stores it.

With this file in the current folder, or anywhere on the Python path:

python -m quant.run plugins=nf4 target=nf4

From Python, `import nf4` before `quant.quantize(..., target="nf4")` or `quant.load`. The files have
a layout of their own, which is not that of bitsandbytes.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quant.formats import Format, Shape, TensorSpecs, register_format
from quant.solver import Codebook, Scheme
from quant_kernels import PackedWeight

GROUP_SIZE = 64
TAIL = (1 / 30 + 1 / 32) / 2  # the probability beyond the outermost level on each side


def normal_float_levels() -> list[float]:
    """Evenly spaced quantiles of a Gaussian, 7 below 0 and 8 above, scaled to reach ±1."""
    below = torch.linspace(TAIL, 0.5, 8, dtype=torch.float64)
    above = torch.linspace(0.5, 1 - TAIL, 9, dtype=torch.float64)[1:]
    levels = torch.special.ndtri(torch.cat([below, above]))
    return (levels / levels[-1]).float().tolist()


SCHEME = Scheme(4, GROUP_SIZE, symmetric=True, codebook=Codebook(tuple(normal_float_levels())))


@register_format
class NF4(Format):
    """Eight codes to an int32 word, and a float16 scale for each group."""

    targets = ("nf4",)
    method = "nf4"
    suffixes = ("codes", "scales")
    bit_widths = (4,)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        return SCHEME

    def stored_scheme(self, settings: Any, name: str, headers: Any, shape: Shape) -> Scheme:
        return SCHEME

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        outputs, inputs = shape
        return {
            "codes": ((-(-inputs // 8), outputs), torch.int32),
            "scales": ((scheme.group_count(inputs), outputs), torch.float16),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        return {"codes": weight.qweight, "scales": weight.scales}

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        scales, groups = tensors["scales"], scheme.groups(shape[1]).int()
        zeros = torch.zeros(scales.shape)
        return PackedWeight(tensors["codes"], zeros, scales, groups, 4, codebook=scheme.codebook)
