"""Reading the GPTQ format, as this package and other tools write it. `gptq` adds the writing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.formats.base import Format, InvalidCheckpoint, Shape, TensorSpecs, checked_scheme
from quant.model.store import Stored
from quant.solver import Scheme
from quant_kernels import PackedWeight, pack, unpack
from quant_kernels.packing import word_count


def version_label(settings: Mapping[str, Any]) -> Any:
    return settings.get("checkpoint_format", settings.get("format", "gptq"))


@dataclass(frozen=True)
class GptqReading(Format):
    borrows: bool = (
        False  # GPTQModel subtracts 1 from whole words, so a 0 borrows from its neighbour
    )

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

    def stored_scheme(
        self, settings: dict[str, Any], name: str, headers: Mapping[str, Stored], shape: Shape
    ) -> Scheme:
        own = module_settings(settings, name)
        scheme = checked_scheme(
            own.get("bits"), own.get("group_size"), own.get("sym"), self.bit_widths
        )
        if own.get("desc_act") and "g_idx" not in headers and scheme.group_count(shape[1]) > 1:
            raise InvalidCheckpoint(f"{name}.g_idx is missing", "g_idx")
        return scheme


def module_settings(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """The config's settings for one module, after the first `dynamic` rule that matches it."""
    try:
        for rule, overrides in (settings.get("dynamic") or {}).items():
            if re.match(rule.removeprefix("+:").removeprefix("-:"), name):
                return settings | overrides
    except (re.error, AttributeError, TypeError) as error:
        raise InvalidCheckpoint("the `dynamic` rules in its config are malformed") from error
    return settings
