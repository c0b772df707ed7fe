"""The GPTQ safetensors format: four tensors for each matrix, and a `quantization_config`.

Version 1 stores each zero point minus one, and readers disagree on a zero point of 0. So by default
it is written only for symmetric grids; if it is asked for, the solver avoids that zero point.
"""

import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from quant.formats.base import Contents
from quant.formats.exl2 import half_bias, rope_keys
from quant.formats.gptq_reading import GptqReading
from quant.formats.side_files import json_bytes
from quant.model.spec import ModelSpec
from quant.solver import Scheme, Storage
from quant_kernels import PackedWeight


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


@dataclass(frozen=True)
class Gptq(GptqReading):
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
        meta: dict[str, Any] = {"quantizer": [f"quant:{version('quant')}"]}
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
