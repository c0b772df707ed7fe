"""compressed-tensors' `pack-quantized`: GPTQ version 2's tensors, transposed."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from quant.errors import Refusal
from quant.formats import vllm
from quant.formats.base import Contents, Format, Headers, InvalidCheckpoint, Shape, TensorSpecs
from quant.model import ModelSpec
from quant.model.quantization import Settings
from quant.solver import Scheme, Storage
from quant_kernels import PackedWeight
from quant_kernels.packing import word_count


class CompressedTensors(Format):
    targets = ("compressed_tensors",)
    method = "compressed-tensors"
    indices = optional = ("weight_shape", "weight_g_idx")
    suffixes = ("weight_packed", "weight_scale", "weight_zero_point", *indices)
    any_float = ("weight_scale",)
    bit_widths = (2, 3, 4, 5, 6, 8)
    fused_name = staticmethod(vllm.fused_name)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        """Runtimes hold the scales in the model's dtype."""
        return Scheme(bits, group_size, symmetric, Storage(bfloat16=self.dtype == torch.bfloat16))

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            return None
        if name == model.embedding_name:
            return "runtimes read no packed embedding in this format. Leave embedding_bits unset."
        if not isinstance(model.skeleton.get_submodule(name), nn.Linear):
            return "compressed-tensors packs only Linear layers, not Conv1D. Use target=gptq."
        inputs = model.shapes[name][1]
        if scheme.group_size > 0 and inputs % scheme.group_size:
            return (
                f"compressed-tensors needs groups that divide its {inputs} inputs. "
                f"Use groupsize={vllm.dividing_size(inputs, (128, 64, 32, 16, 8))}."
            )
        return None

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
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

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        scales = weight.scales.T
        if self.dtype == torch.bfloat16 and torch.equal(scales.bfloat16().float(), scales.float()):
            scales = scales.bfloat16()
        tensors = {
            "weight_packed": weight.qweight.T,
            "weight_scale": scales,
            "weight_shape": torch.tensor([weight.outputs, weight.inputs]),
        }
        if not scheme.symmetric:
            tensors["weight_zero_point"] = weight.qzeros.T
        return tensors

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        g_idx = tensors.get("weight_g_idx", scheme.groups(shape[1])).flatten()
        words, scales = tensors["weight_packed"].T, tensors["weight_scale"]
        weight = self.symmetric_weight(words, scales, g_idx, scheme)
        if scheme.symmetric:
            return weight
        return replace(weight, qzeros=tensors["weight_zero_point"].T.contiguous())

    def settings(self, contents: Contents) -> dict[str, Any]:
        members = defaultdict(list)
        for name, scheme in contents.schemes.items():
            members[scheme].append(name)
        source, groups = contents.source, {}
        for number, (scheme, names) in enumerate(members.items()):
            head = [name for name in names if name == source.head_name]  # no Linear, in vLLM
            targets = ["Linear", *head] if len(members) == 1 else names
            groups[f"group_{number}"] = {"targets": targets, "weights": _weight_settings(scheme)}
        return {
            "quant_method": self.method,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": float_layers(source, contents.schemes),
        }

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        if (kind := settings.get("format")) != "pack-quantized":
            raise Refusal(
                f"{folder} is already quantized, as compressed-tensors' {kind}, and only "
                "pack-quantized is run here. Name its float original."
            )
        return cls(cls.targets[0])

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        try:
            group = _group_of(settings["config_groups"], name)
            weights = group["weights"]
            bits = weights["num_bits"]
            size = -1 if weights.get("strategy") == "channel" else weights["group_size"]
        except (KeyError, TypeError, AttributeError, re.error) as error:
            raise InvalidCheckpoint(f"no group in its config gives settings for {name}") from error
        if group.get("input_activations") or settings.get("transform_config"):
            raise InvalidCheckpoint("it rounds or transforms activations, which is not run here")
        if weights.get("type", "int") != "int":
            raise InvalidCheckpoint("it has float codes, which are not run here")
        return self.checked_scheme(bits, size, weights.get("symmetric", True))


def float_layers(model: ModelSpec, packed: Collection[str]) -> list[str]:
    """The layers that stay in float. A router is among them, since vLLM builds it as a Linear."""
    return [
        name
        for name, module in model.skeleton.named_modules()
        if name not in packed
        and not isinstance(module, nn.Embedding)
        and isinstance(weight := getattr(module, "weight", None), Tensor)
        and weight.dim() == 2
    ]


def _weight_settings(scheme: Scheme) -> dict[str, Any]:
    is_whole_row = scheme.group_size == -1
    return {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": scheme.symmetric,
        "strategy": "channel" if is_whole_row else "group",
        "group_size": None if is_whole_row else scheme.group_size,
    }


def _group_of(groups: Mapping[str, Any], name: str) -> Any:
    """A module's group, or a `KeyError`.

    As in the package, its name goes first, then the patterns in sorted order, and then its class.
    """
    by_target = {target: group for group in groups.values() for target in group["targets"]}
    patterns = [
        target
        for target in sorted(by_target)
        if target.startswith("re:") and re.match(target.removeprefix("re:"), name)
    ]
    # The name only hints at the class: NeoX's `embed_out` is a Linear, and `wte` an Embedding.
    classes = ["Embedding", "Linear"] if "embed" in name else ["Linear", "Embedding"]
    for target in (name, *patterns, *classes):
        if target in by_target:
            return by_target[target]
    raise KeyError(name)
