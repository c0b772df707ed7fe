"""Packed weights, and the kernels that make and multiply them."""

from quant_kernels.backends import Backend, BackendUnavailable, choose_backend
from quant_kernels.codebook import Codebook
from quant_kernels.layer import PackedEmbedding, PackedLinear, QuantizedLinear, TrellisLinear
from quant_kernels.packing import WIDTHS, PackedWeight, pack, unpack
from quant_kernels.trellis import TrellisWeight

__all__ = [
    "WIDTHS",
    "Backend",
    "BackendUnavailable",
    "Codebook",
    "PackedEmbedding",
    "PackedLinear",
    "PackedWeight",
    "QuantizedLinear",
    "TrellisLinear",
    "TrellisWeight",
    "choose_backend",
    "pack",
    "unpack",
]
