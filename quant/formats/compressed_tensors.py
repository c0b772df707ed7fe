"""compressed-tensors' `pack-quantized`: GPTQ version 2's tensors, transposed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from quant.errors import Refusal
from quant.formats import vllm
from quant.formats.base import (
    Contents,
    Format,
    Layout,
    Shape,
    Unsound,
    checked_scheme,
    dividing_size,
)
from quant.formats.gptq import TRANSFORMERS_COMMAND
from quant.solver import Scheme, Storage
from quant.source.outline import Outline
from quant.source.shards import Stored
from quant_kernels import PackedWeight
from quant_kernels.packing import word_count


class CompressedTensors(Format):
    targets = ("compressed_tensors",)
    method = "compressed-tensors"
    parts = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")
    indices = optional = ("weight_shape", "weight_g_idx")
    any_float = ("weight_scale",)

    @property
    def widths(self) -> tuple[int, ...]:
        return (2, 3, 4, 5, 6, 8)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        """Runtimes hold the scales in the model's type."""
        return Scheme(bits, group_size, symmetric, Storage(bfloat16=self.dtype == torch.bfloat16))

    def fused_name(self, name: str) -> str:
        return vllm.fused_name(name)

    def obstacle(self, model: Outline, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            return None
        if name == model.embedding_name:
            return "runtimes read no packed embedding in this format. Leave embedding_bits unset."
        if not isinstance(model.skeleton.get_submodule(name), nn.Linear):
            return "compressed-tensors packs only Linear layers, not Conv1D. Use target=gptq."
        if scheme.group_size > 0 and (inputs := model.shapes[name][1]) % scheme.group_size:
            return (
                f"compressed-tensors needs groups that divide its {inputs} inputs. "
                f"Use groupsize={dividing_size(inputs, (128, 64, 32, 16, 8))}."
            )
        return None

    def layout(self, shape: Shape, scheme: Scheme) -> Layout:
        outputs, inputs = shape
        groups = scheme.group_count(inputs)
        zeros = {"weight_zero_point": ((word_count(outputs, scheme.bits), groups), torch.int32)}
        return {
            "weight_packed": ((outputs, word_count(inputs, scheme.bits)), torch.int32),
            "weight_scale": ((outputs, groups), torch.float16),
            "weight_shape": ((2,), torch.int64),
            **({} if scheme.symmetric else zeros),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        scales = weight.scales.T
        if self.dtype == torch.bfloat16 and torch.equal(scales.bfloat16().float(), scales.float()):
            scales = scales.bfloat16()
        return {
            "weight_packed": weight.qweight.T,
            "weight_scale": scales,
            "weight_shape": torch.tensor([weight.outputs, weight.inputs]),
            **({} if scheme.symmetric else {"weight_zero_point": weight.qzeros.T}),
        }

    def decode(self, parts: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        scales, g_idx = parts["weight_scale"], parts.get("weight_g_idx", scheme.groups(shape[1]))
        words, zeros = (
            parts["weight_packed"].T.contiguous(),
            torch.full(scales.shape, scheme.middle),
        )
        weight = PackedWeight(words, zeros, scales, g_idx.int().flatten(), scheme.bits)
        weight = weight.with_grids(scales.float(), zeros, None)
        if scheme.symmetric:
            return weight
        qzeros = parts["weight_zero_point"].T.contiguous()
        return PackedWeight(words, qzeros, weight.scales, weight.g_idx, scheme.bits)

    def settings(self, contents: Contents) -> dict[str, Any]:
        source, members = contents.source, defaultdict(list)
        for name, scheme in contents.schemes.items():
            members[scheme].append(name)
        groups = {
            f"group_{number}": {
                "targets": ["Linear"] if len(members) == 1 else names,
                "weights": {
                    "num_bits": scheme.bits,
                    "type": "int",
                    "symmetric": scheme.symmetric,
                    "strategy": "channel" if scheme.group_size == -1 else "group",
                    "group_size": None if scheme.group_size == -1 else scheme.group_size,
                },
            }
            for number, (scheme, names) in enumerate(members.items())
        }
        linears = (k for k, each in source.skeleton.named_modules() if isinstance(each, nn.Linear))
        return {
            "quant_method": self.method,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [name for name in linears if name not in contents.schemes],
        }

    def command(self, folder: Path) -> str:
        return f"pip install compressed-tensors\n{TRANSFORMERS_COMMAND}\n# or: vllm serve ."

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        if (kind := settings.get("format")) != "pack-quantized":
            raise Refusal(
                f"{folder} is already quantized, as compressed-tensors' {kind}, and only "
                "pack-quantized is run here. Name its float original."
            )
        return cls(cls.targets[0])

    def stored_scheme(
        self, settings: dict[str, Any], name: str, parts: Mapping[str, Stored], shape: Shape
    ) -> Scheme:
        try:
            _, group = min(_matches(settings["config_groups"], name), key=lambda pair: pair[0])
            weights, rounds_inputs = group["weights"], group.get("input_activations")
            size = -1 if weights.get("strategy") == "channel" else weights["group_size"]
            found = weights["num_bits"], size, weights.get("symmetric", True)
        except (KeyError, TypeError, AttributeError, ValueError, re.error) as error:
            raise Unsound("no group in its config gives settings for {name}") from error
        if rounds_inputs or settings.get("transform_config") or weights.get("type", "int") != "int":
            raise Unsound(
                "it rounds or transforms activations, or has float codes: none is run here"
            )
        return checked_scheme(*found, self.widths)


def _matches(groups: Mapping[str, Any], name: str) -> Iterator[tuple[int, Any]]:
    """The groups that name a module, each with its rank: by name, by pattern, and then by class."""
    for group in groups.values():
        for target in group["targets"]:
            if target == name:
                yield 0, group
            elif target.startswith("re:") and re.match(target[3:], name):
                yield 1, group
            elif target == ("Embedding" if "embed" in name else "Linear"):
                yield 2, group
