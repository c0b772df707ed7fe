"""The GPTQ safetensors format: four tensors for each matrix, and a `quantization_config`.

Version 1 stores each zero point minus one, and readers disagree on a zero point of 0. So by default
it is written only for symmetric grids; if it is asked for, the solver avoids that zero point.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.formats.base import Contents, Format, Headers, InvalidCheckpoint, Shape, TensorSpecs
from quant.formats.exl2 import half_bias, rope_keys
from quant.formats.side_files import json_bytes
from quant.model import ModelSpec
from quant.model.quantization import Settings
from quant.solver import Scheme, Storage
from quant.version import __version__
from quant_kernels import PackedWeight, pack, unpack
from quant_kernels.packing import word_count


def version_settings(number: int) -> dict[str, str]:
    """The config's keys that name a version. Readers differ in which of the two they look at."""
    label = "gptq" if number == 1 else "gptq_v2"
    return {"checkpoint_format": label, "format": label}


def scheme_settings(scheme: Scheme) -> dict[str, Any]:
    """A scheme under the keys of GPTQ's config."""
    return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric}


def exact_rule(name: str, sign: str = "+") -> str:
    """A `dynamic` rule for one module: `+` gives it settings of its own, and `-` skips it."""
    return f"{sign}:{re.escape(name)}$"


def version_label(settings: Mapping[str, Any]) -> Any:
    return settings.get("checkpoint_format", settings.get("format", "gptq"))


def module_settings(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """The config's settings for one module, after the first `dynamic` rule that matches it."""
    try:
        for rule, overrides in (settings.get("dynamic") or {}).items():
            if re.match(rule.removeprefix("+:").removeprefix("-:"), name):
                return settings | overrides
    except (re.error, AttributeError, TypeError) as error:
        raise InvalidCheckpoint("the `dynamic` rules in its config are malformed") from error
    return settings


@dataclass(frozen=True)
class Gptq(Format):
    borrows: bool = False  # GPTQModel subtracts 1 from whole words: a 0 borrows from its neighbour

    targets = ("gptq",)
    method = "gptq"
    suffixes = ("qweight", "qzeros", "scales", "g_idx")
    indices = optional = ("g_idx",)
    any_float = ("scales",)
    reorders = True

    def _version_for(self, scheme: Scheme) -> int:
        if self.version == "auto":
            return 1 if scheme.symmetric else 2
        return int(self.version)

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        outputs, inputs = shape
        groups = scheme.group_count(inputs)
        return {
            "qweight": ((word_count(inputs, scheme.bits), outputs), torch.int32),
            "qzeros": ((groups, word_count(outputs, scheme.bits)), torch.int32),
            "scales": ((groups, outputs), torch.float16),
            "g_idx": ((inputs,), torch.int32),
        }

    def shifted_zeros(self, qzeros: Tensor, bits: int, outputs: int, shift: int) -> Tensor:
        """Packed zero points [groups, words], each plus `shift`, wrapped as their writer does."""
        if self.borrows and bits != 3:
            ones = sum(1 << place for place in range(0, 32, bits))
            return qzeros + shift * ones
        zeros = (unpack(qzeros.T, bits, outputs).int() + shift) % 2**bits
        return pack(zeros, bits).T.contiguous()

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        outputs, inputs = shape
        qzeros, scales = tensors["qzeros"], tensors["scales"]
        if self._version_for(scheme) == 1:
            qzeros = self.shifted_zeros(qzeros, scheme.bits, outputs, 1)
        if scales.dtype != torch.float16:
            scales = scales.float()
        g_idx = tensors.get("g_idx", scheme.groups(inputs).int())
        return PackedWeight(tensors["qweight"], qzeros, scales, g_idx, scheme.bits)

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        label = version_label(settings)
        if label not in ("gptq", "gptq_v2"):
            raise Refusal(f"Cannot load {folder}: its format is {label}, not gptq or gptq_v2.")
        meta = settings.get("meta")
        borrows = isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer"))
        return cls("gptq", version=1 if label == "gptq" else 2, borrows=borrows)

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        own = module_settings(settings, name)
        scheme = self.checked_scheme(own.get("bits"), own.get("group_size"), own.get("sym"))
        if own.get("desc_act") and "g_idx" not in stored and scheme.group_count(shape[1]) > 1:
            raise InvalidCheckpoint(f"{name}.g_idx is missing", "g_idx")
        return scheme

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        least_zero = 1 if self.version == 1 and not symmetric else 0
        return Scheme(bits, group_size, symmetric, Storage(least_zero=least_zero))

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        qzeros = weight.qzeros
        if self._version_for(scheme) == 1:
            qzeros = self.shifted_zeros(qzeros, scheme.bits, weight.outputs, -1)
        return {
            "qweight": weight.qweight,
            "qzeros": qzeros,
            "scales": weight.scales.half(),
            "g_idx": weight.g_idx,
        }

    def settings(self, contents: Contents) -> dict[str, Any]:
        source, default = contents.source, contents.default
        meta: dict[str, Any] = {"quantizer": [f"quant:{__version__}"]}
        if source.embedding_name in contents.schemes:
            meta["packed_embedding"] = True
        return {
            "quant_method": "gptq",
            "bits": default.bits,
            "group_size": default.group_size,
            "desc_act": contents.reordered,
            "sym": default.symmetric,
            **version_settings(self._version_for(default)),
            "lm_head": source.head_name in contents.schemes,
            **self._exceptions(contents),
            "pack_dtype": "int32",
            "meta": meta | contents.details,
        }

    def rule_names(self, model: ModelSpec, name: str) -> list[str]:
        """The names by which the format's runtimes look up a matrix in the `dynamic` rules."""
        return [name]

    def _exceptions(self, contents: Contents) -> dict[str, Any]:
        """The settings for matrices that stay in float, or that differ from the default."""
        source = contents.source
        expected = [*source.block_shapes, *filter(source.in_tower, source.shapes)]
        schemes = dict.fromkeys(expected) | contents.schemes
        rules: dict[str, Any] = {}
        for module, scheme in schemes.items():
            for name in self.rule_names(source, module):
                if scheme is None:
                    rules[exact_rule(name, "-")] = {}
                elif scheme != contents.default:
                    rules[exact_rule(name)] = {"bits": scheme.bits, "group_size": scheme.group_size}
        settings: dict[str, Any] = {}
        if rules:
            settings["dynamic"] = rules
        if None in schemes.values():  # transformers reads no rules, but matches these suffixes
            settings["modules_in_block_to_quantize"] = [[name] for name in schemes if schemes[name]]
        # transformers would look for the blocks under a few usual names only.
        settings["block_name_to_quantize"] = source.block_names[0].removesuffix(".0")
        return settings

    def documents(self, contents: Contents) -> dict[str, bytes]:
        return {"quantize_config.json": json_bytes(self.settings(contents))}

    def config_changes(self, contents: Contents) -> dict[str, Any]:
        return rope_keys(contents.source)

    def stored_bias(self, bias: Tensor) -> Tensor:
        """float16 has all of bfloat16's digits. A float32 bias would be rounded, so it stays."""
        return half_bias(bias) if bias.dtype == torch.bfloat16 else bias
