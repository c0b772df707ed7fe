"""The small float types as codebooks. A file holds a sign bit and a magnitude, and we a rank."""

import torch
from torch import Tensor

from quant_kernels import Codebook


def _mirrored(magnitudes: list[float]) -> Codebook:
    """Both zeros are levels, so that every bit pattern has a code."""
    return Codebook((*(-each for each in reversed(magnitudes)), *magnitudes))


E2M1 = _mirrored([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])  # FP4
# FP8. Its last magnitude is NaN, in whose place the largest one stands twice.
E4M3 = _mirrored([*torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist(), 448.0])


def to_bit_patterns(codes: Tensor, bits: int) -> Tensor:
    """The uint8 codes of `E2M1` or `E4M3`, as that type's own bits."""
    sign = 2 ** (bits - 1)
    if bits == 8:
        codes = codes.clamp(1, 254)  # never NaN
    return torch.where(codes < sign, codes ^ (2 * sign - 1), codes ^ sign)


def from_bit_patterns(patterns: Tensor, bits: int) -> Tensor:
    """The inverse of `to_bit_patterns`."""
    sign = 2 ** (bits - 1)
    return torch.where(patterns < sign, patterns ^ sign, patterns ^ (2 * sign - 1))
