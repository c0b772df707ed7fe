"""A format from outside the package, in one file: a byte for each code, under a key of its own."""

import torch

from quant.formats import Format, register_format
from quant.solver import Scheme
from quant_kernels import PackedWeight


@register_format
class Bytes(Format):
    targets = ("bytes",)
    method = "bytes"
    suffixes = ("codes", "steps")
    config_key = "byte_settings"
    bit_widths = (3,)

    def grid(self, bits, group_size, symmetric):
        return Scheme(bits, 32, symmetric=True)

    def tensor_specs(self, shape, scheme):
        groups = scheme.group_count(shape[1])
        return {"codes": (shape, torch.uint8), "steps": ((shape[0], groups), torch.float16)}

    def encode(self, weight, scheme):
        return {"codes": weight.codes().T, "steps": weight.scales.T}

    def decode(self, tensors, shape, scheme):
        steps, groups = tensors["steps"].float(), scheme.groups(shape[1])
        zeros = torch.full_like(steps, scheme.middle)
        return PackedWeight.from_codes(tensors["codes"], steps, zeros, groups, scheme.bits)

    def stored_scheme(self, settings, name, headers, shape):
        return self.grid(3, 32, True)
