"""The tensors of one matrix in each of the package's formats. N is its outputs and K its inputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from quant.formats.base import Format, InvalidCheckpoint, Shape, TensorSpecs
from quant.solver import Scheme
from quant.solver.float_levels import from_bit_patterns, to_bit_patterns
from quant.solver.storage import Tiles
from quant_kernels import PackedWeight, pack
from quant_kernels.packing import word_count

_FP8 = torch.float8_e4m3fn
Tensors = Mapping[str, Tensor]  # by suffix


class Layout(Protocol):
    """`Format`'s methods for one matrix. `dtype` is the model's, in which runtimes hold scales."""

    name: ClassVar[str]  # the config's `format`

    def tensor_specs(self, shape: Shape, scheme: Scheme, dtype: torch.dtype) -> TensorSpecs: ...

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> Tensors: ...

    def decode(self, tensors: Tensors, shape: Shape, scheme: Scheme) -> PackedWeight: ...


class PackedIntegers(Layout):
    """GPTQ version 2's tensors, transposed."""

    name = "pack-quantized"

    def tensor_specs(self, shape: Shape, scheme: Scheme, dtype: torch.dtype) -> TensorSpecs:
        outputs, inputs = shape
        groups = scheme.group_count(inputs)
        specs: TensorSpecs = {
            "weight_packed": ((outputs, word_count(inputs, scheme.bits)), torch.int32),
            "weight_scale": ((outputs, groups), torch.float16),
            "weight_shape": ((2,), torch.int64),
        }
        if not scheme.symmetric:
            specs["weight_zero_point"] = (word_count(outputs, scheme.bits), groups), torch.int32
        return specs

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> Tensors:
        scales = weight.scales.T
        tensors = {
            "weight_packed": weight.qweight.T,
            "weight_scale": _if_exact(scales, dtype) if dtype == torch.bfloat16 else scales,
            "weight_shape": torch.tensor([weight.outputs, weight.inputs]),
        }
        if not scheme.symmetric:
            tensors["weight_zero_point"] = weight.qzeros.T
        return tensors

    def decode(self, tensors: Tensors, shape: Shape, scheme: Scheme) -> PackedWeight:
        g_idx = tensors.get("weight_g_idx", scheme.groups(shape[1])).flatten()
        words, scales = tensors["weight_packed"].T, tensors["weight_scale"]
        weight = Format.symmetric_weight(words, scales, g_idx, scheme)
        if scheme.symmetric:
            return weight
        return replace(weight, qzeros=tensors["weight_zero_point"].T.contiguous())


class Integers(Layout):
    """`weight` is int8 [N, K], whatever the bit-width is, with a zero point of 0."""

    name = "int-quantized"

    def tensor_specs(self, shape: Shape, scheme: Scheme, dtype: torch.dtype) -> TensorSpecs:
        scales = shape[0], scheme.group_count(shape[1])
        return {"weight": (shape, torch.int8), "weight_scale": (scales, dtype)}

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> Tensors:
        steps = (weight.codes().T - scheme.middle).view(torch.int8)  # uint8 wraps round
        return {"weight": steps, "weight_scale": _if_exact(weight.scales.T, dtype)}

    def decode(self, tensors: Tensors, shape: Shape, scheme: Scheme) -> PackedWeight:
        codes = tensors["weight"].view(torch.uint8) + scheme.middle
        if int(codes.max()) > scheme.top:
            raise InvalidCheckpoint(f"its weights have more than its config's {scheme.bits} bits")
        return _from_codes(codes, tensors["weight_scale"], scheme)


class Fp8(Layout):
    """`weight` is E4M3 [N, K], with a scale for each row, group or tile."""

    name = "float-quantized"

    def tensor_specs(self, shape: Shape, scheme: Scheme, dtype: torch.dtype) -> TensorSpecs:
        scales = -(-shape[0] // _tile_rows(scheme)), scheme.group_count(shape[1])
        return {"weight": (shape, _FP8), "weight_scale": (scales, dtype)}

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> Tensors:
        scales = weight.scales.T[:: _tile_rows(scheme)].clone(memory_format=torch.contiguous_format)
        return {
            "weight": to_bit_patterns(weight.codes().T, 8).view(_FP8),
            "weight_scale": _if_exact(scales, dtype),
        }

    def decode(self, tensors: Tensors, shape: Shape, scheme: Scheme) -> PackedWeight:
        if tensors["weight"].isnan().any():
            raise InvalidCheckpoint("an FP8 weight is not a number", "not_finite")
        codes = from_bit_patterns(tensors["weight"].view(torch.uint8), 8)
        scales = tensors["weight_scale"].repeat_interleave(_tile_rows(scheme), 0)[: shape[0]]
        return _from_codes(codes, scales, scheme)


class Mxfp4(Layout):
    """Two E2M1 weights in a byte, the even input's low, and a scale's exponent plus 127."""

    name = "mxfp4-pack-quantized"

    def tensor_specs(self, shape: Shape, scheme: Scheme, dtype: torch.dtype) -> TensorSpecs:
        return _fp4_specs(shape, scheme, torch.uint8)

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> Tensors:
        exponents = weight.scales.T.float().to(torch.float8_e8m0fnu).view(torch.uint8)
        return {"weight_packed": _fp4_bytes(weight), "weight_scale": exponents}

    def decode(self, tensors: Tensors, shape: Shape, scheme: Scheme) -> PackedWeight:
        scales = tensors["weight_scale"].view(torch.float8_e8m0fnu)
        return _from_codes(_fp4_codes(tensors["weight_packed"]), scales, scheme)


class Nvfp4(Layout):
    """MXFP4's bytes, and E4M3 scales that a global scale divides. `weight.units` holds that."""

    name = "nvfp4-pack-quantized"

    def tensor_specs(self, shape: Shape, scheme: Scheme, dtype: torch.dtype) -> TensorSpecs:
        return _fp4_specs(shape, scheme, _FP8) | {"weight_global_scale": ((1,), torch.float32)}

    def encode(self, weight: PackedWeight, scheme: Scheme, dtype: torch.dtype) -> Tensors:
        if weight.units is None:
            [weight] = with_global_scale([weight])
        assert weight.units is not None
        divisor = torch.full((1,), float(weight.units[0, 0, 0]))
        return {
            "weight_packed": _fp4_bytes(weight),
            "weight_scale": (weight.scales.T.float() * divisor).to(_FP8),
            "weight_global_scale": divisor,
        }

    def decode(self, tensors: Tensors, shape: Shape, scheme: Scheme) -> PackedWeight:
        divisor = tensors["weight_global_scale"].float()
        if not 0 < float(divisor) < torch.inf:
            raise InvalidCheckpoint(f"a weight_global_scale is {float(divisor)}", "not_finite")
        scales = tensors["weight_scale"].float() / divisor
        weight = _from_codes(_fp4_codes(tensors["weight_packed"]), scales, scheme)
        return replace(weight, units=divisor.expand(*scales.shape, 2))


def with_global_scale(weights: list[PackedWeight]) -> list[PackedWeight]:
    """NVFP4 matrices under one global scale: the largest power of two that E4M3 has room for.

    That changes only the scales' exponents, and every weight is then exact in bfloat16.
    """
    largest = max(weight.scales.max().float() for weight in weights)
    divisor = (torch.finfo(_FP8).max / largest).log2().floor().exp2()
    return [replace(each, units=divisor.expand(*each.scales.T.shape, 2)) for each in weights]


def _if_exact(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, unless that would round them."""
    return scales.to(dtype) if torch.equal(scales.to(dtype).float(), scales.float()) else scales


def _tile_rows(scheme: Scheme) -> int:
    return scheme.storage.rows if isinstance(scheme.storage, Tiles) else 1


def _from_codes(codes: Tensor, scales: Tensor, scheme: Scheme) -> PackedWeight:
    """From codes [N, K] and scales [N, groups]."""
    words, groups = pack(codes.T.contiguous(), scheme.bits), scheme.groups(codes.shape[1])
    return Format.symmetric_weight(words, scales, groups, scheme)


def _fp4_specs(shape: Shape, scheme: Scheme, scale_dtype: torch.dtype) -> TensorSpecs:
    outputs, inputs = shape
    return {
        "weight_packed": ((outputs, inputs // 2), torch.uint8),
        "weight_scale": ((outputs, scheme.group_count(inputs)), scale_dtype),
    }


def _fp4_bytes(weight: PackedWeight) -> Tensor:
    patterns = to_bit_patterns(weight.codes(), 4)
    return (patterns[0::2] | patterns[1::2] << 4).T


def _fp4_codes(packed: Tensor) -> Tensor:
    return from_bit_patterns(torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1), 4)
