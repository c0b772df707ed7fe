"""Reading AWQ's GEMM layout, in which AutoRound saves asymmetric 4-bit weights by default.

The grids are GPTQ's. Codes and zero points are both packed along the outputs, and the eight fields
of a word hold the outputs 0, 2, 4, 6, 1, 3, 5, 7.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quant.formats.base import Format, Headers, Shape, TensorSpecs
from quant.formats.gptq import module_settings
from quant.model.quantization import AUTO_ROUND_AWQ, Settings
from quant.solver import Scheme
from quant_kernels import PackedWeight, unpack

_BITS = 4
_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # for each of a word's outputs, the field that holds it


@dataclass(frozen=True)
class AwqReading(Format):
    targets = (AUTO_ROUND_AWQ,)
    method = AUTO_ROUND_AWQ
    suffixes = ("qweight", "qzeros", "scales")
    any_float = ("scales",)
    bit_widths = (_BITS,)

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        outputs, inputs = shape
        groups, words = scheme.group_count(inputs), -(-outputs // len(_FIELDS))
        return {
            "qweight": ((inputs, words), torch.int32),
            "qzeros": ((groups, words), torch.int32),
            "scales": ((groups, outputs), torch.float16),
        }

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        outputs, inputs = shape
        codes, zeros = (_by_output(tensors[name])[:outputs] for name in ("qweight", "qzeros"))
        scales = tensors["scales"].T.float()
        return PackedWeight.from_codes(codes, scales, zeros, scheme.groups(inputs), _BITS)

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        own = module_settings(settings, name)
        return self.checked_scheme(own.get("bits"), own.get("group_size"), own.get("sym"))


def _by_output(words: Tensor) -> Tensor:
    """int32 [rows, N/8] to uint8 [N, rows]."""
    fields = unpack(words.T, _BITS, len(_FIELDS) * words.shape[1])
    return fields.unflatten(0, (-1, len(_FIELDS)))[:, _FIELDS].flatten(0, 1)
