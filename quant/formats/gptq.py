"""The GPTQ safetensors format: four tensors for each matrix, and a `quantization_config`.

Version 1 stores each zero point less one, and readers disagree on a zero point of 0. So by default
it is written only for symmetric grids; if it is asked for, the solver avoids that zero point.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.files import read_json
from quant.formats.base import Contents, Format, Layout, Shape, Unsound, checked_scheme
from quant.formats.folder import json_bytes
from quant.solver import Scheme, Storage
from quant.source.shards import Stored
from quant_kernels import PackedWeight, pack
from quant_kernels.packing import word_count

TRANSFORMERS_COMMAND = (
    "python -c \"from transformers import pipeline; print(pipeline('text-generation', '.')('Hi'))\""
)


def shifted_zeros(weight: PackedWeight, offset: int) -> PackedWeight:
    """Each zero point plus `offset`, wrapping within its own field."""
    zeros = (weight.zeros().int() + offset) % 2**weight.bits
    return replace(weight, qzeros=pack(zeros.T, weight.bits).T.contiguous())


@dataclass(frozen=True)
class Gptq(Format):
    borrows: bool = False  # GPTQModel takes 1 from whole words, so a 0 borrows from its neighbour

    targets = ("gptq",)
    method = "gptq"
    parts = ("qweight", "qzeros", "scales", "g_idx")
    indices = optional = ("g_idx",)
    any_float = ("scales",)
    reorders = True

    def _is_v1(self, scheme: Scheme) -> bool:
        return scheme.symmetric if self.version == "auto" else self.version == 1

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        least = int(self.version == 1 and not symmetric)
        return Scheme(bits, group_size, symmetric, Storage(least_zero=least))

    def layout(self, shape: Shape, scheme: Scheme) -> Layout:
        outputs, inputs = shape
        groups = scheme.group_count(inputs)
        return {
            "qweight": ((word_count(inputs, scheme.bits), outputs), torch.int32),
            "qzeros": ((groups, word_count(outputs, scheme.bits)), torch.int32),
            "scales": ((groups, outputs), torch.float16),
            "g_idx": ((inputs,), torch.int32),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        return (shifted_zeros(weight, -1) if self._is_v1(scheme) else weight).tensors() | {
            "scales": weight.scales.half()
        }

    def decode(self, parts: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        scales, g_idx = parts["scales"], parts.get("g_idx", scheme.groups(shape[1]).int())
        scales = scales if scales.dtype == torch.float16 else scales.float()
        weight = PackedWeight(parts["qweight"], parts["qzeros"], scales, g_idx, scheme.bits)
        if not self._is_v1(scheme):
            return weight
        if self.borrows and scheme.bits != 3:
            ones = sum(1 << shift for shift in range(0, 32, scheme.bits))
            return replace(weight, qzeros=weight.qzeros + ones)
        return shifted_zeros(weight, 1)

    def settings(self, contents: Contents) -> dict[str, Any]:
        source, scheme = contents.source, contents.default
        towers = filter(source.in_tower, source.shapes)
        schemes = dict.fromkeys([*source.block_shapes, *towers]) | contents.schemes
        rules: dict[str, Any] = {}
        for module, own in schemes.items():
            for name in dict.fromkeys([module, self.fused_name(module)]):
                if own is None:
                    rules[f"-:{re.escape(name)}$"] = {}
                elif own != scheme:
                    rules[f"+:{re.escape(name)}$"] = {
                        "bits": own.bits,
                        "group_size": own.group_size,
                    }
        extras: dict[str, Any] = {"dynamic": rules} if rules else {}
        if None in schemes.values():  # transformers reads no rules, but matches these names' ends
            extras["modules_in_block_to_quantize"] = [[k] for k, own in schemes.items() if own]
        if source.towers:  # or transformers would look for the blocks elsewhere
            extras["block_name_to_quantize"] = source.block_names[0].removesuffix(".0")
        kind = "gptq" if self._is_v1(scheme) else "gptq_v2"
        tables = {"packed_embedding": True} if source.embedding_name in schemes else {}
        return {
            "quant_method": "gptq",
            "bits": scheme.bits,
            "group_size": scheme.group_size,
            "desc_act": contents.reordered,
            "sym": scheme.symmetric,
            "checkpoint_format": kind,
            "format": kind,
            "lm_head": source.head_name in schemes,
            **extras,
            "pack_dtype": "int32",
            "meta": {"quantizer": [f"quant:{version('quant')}"], **tables, **contents.details},
        }

    def documents(self, contents: Contents) -> dict[str, bytes]:
        return {"quantize_config.json": json_bytes(self.settings(contents))}

    def command(self, folder: Path) -> str:
        settings = read_json(folder / "quantize_config.json")
        rules = [rule for rule in settings.get("dynamic", {}) if rule.startswith("+:")]
        if settings["meta"].get("packed_embedding"):
            return "# Other tools read no packed embedding."
        if rules or settings["lm_head"]:  # transformers reads neither
            script = "from gptqmodel import GPTQModel; print(GPTQModel.load('.').generate('Hi'))"
            return f'pip install gptqmodel\npython -c "{script}"'
        return f"pip install optimum gptqmodel\n{TRANSFORMERS_COMMAND}"

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        kind = settings.get("checkpoint_format", settings.get("format", "gptq"))
        if kind not in ("gptq", "gptq_v2"):
            raise Refusal(f"Cannot load {folder}: its format is {kind}, not gptq or gptq_v2.")
        meta = settings.get("meta")
        borrows = isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer"))
        return cls("gptq", version=1 if kind == "gptq" else 2, borrows=borrows)

    def stored_scheme(
        self, settings: dict[str, Any], name: str, parts: Mapping[str, Stored], shape: Shape
    ) -> Scheme:
        """The config's settings for one module, after the first `dynamic` rule that matches."""
        try:
            for rule, overrides in (settings.get("dynamic") or {}).items():
                if re.match(rule.removeprefix("+:").removeprefix("-:"), name):
                    settings = settings | overrides
                    break
        except (re.error, AttributeError, TypeError) as error:
            raise Unsound("the `dynamic` rules in its config are malformed") from error
        if settings.get("desc_act") and "g_idx" not in parts and settings.get("group_size") != -1:
            raise Unsound("{name}.g_idx is missing")
        bits, size, symmetric = (settings.get(key) for key in ("bits", "group_size", "sym"))
        return checked_scheme(bits, size, symmetric, self.widths)
