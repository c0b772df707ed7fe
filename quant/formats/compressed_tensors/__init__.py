"""compressed-tensors: integer weights of any grid, and the package's presets for FP4, FP8 and W8A8.

`presets` has the targets, `layouts` the tensors of a matrix, and `groups` their settings.
`activations` has the rounding of their inputs, and of the KV cache.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from quant.errors import Refusal
from quant.formats import vllm
from quant.formats.base import (
    Contents,
    Format,
    Headers,
    InvalidCheckpoint,
    Shape,
    StoredScales,
    TensorGroup,
    TensorSpecs,
)
from quant.formats.compressed_tensors import activations, groups, layouts
from quant.formats.compressed_tensors.presets import ANY_GROUP_SIZE, PRESETS, WEIGHT_TYPES
from quant.model import ModelSpec
from quant.model.quantization import Settings
from quant.model.quantizers import Quantizers
from quant.solver import Scheme
from quant.solver.float_levels import E4M3
from quant.solver.storage import E4M3Scales, PowersOfTwo, Tiles
from quant_kernels import PackedWeight

# By a config's `format`, the targets that it may be. The first stands for any that is no preset.
_TARGETS_BY_FORMAT = {
    "pack-quantized": ("compressed_tensors", "w4a8"),
    "int-quantized": ("w8a8",),
    "float-quantized": ("fp8_dynamic", "fp8_block"),
    "naive-quantized": ("w8a8", "fp8_dynamic", "fp8_block"),
    "nvfp4-pack-quantized": ("nvfp4a16", "nvfp4"),
    "mxfp4-pack-quantized": ("mxfp4a16",),
    "mixed-precision": ("compressed_tensors",),
}


class CompressedTensors(Format):
    targets = ("compressed_tensors", *PRESETS)
    method = "compressed-tensors"
    indices = optional = ("weight_shape", "weight_g_idx")
    suffixes = (
        *("weight_packed", "weight_scale", "weight_zero_point", "weight_global_scale"),
        *indices,
    )
    any_float = ("weight_scale", "weight_global_scale")
    fused_name = staticmethod(vllm.fused_name)
    stores_cache = staticmethod(activations.stores_cache)

    @property
    def bit_widths(self) -> tuple[int, ...]:
        return (PRESETS[self.name].bits,) if self.name in PRESETS else groups.INTEGER_BITS

    @property
    def weight_type(self) -> str | None:
        return WEIGHT_TYPES.get(self.name)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        """Runtimes hold the scales in the model's dtype, unless they have a type of their own."""
        scheme = PRESETS.get(self.name) or Scheme(bits, group_size, symmetric)
        if self.name in ANY_GROUP_SIZE:
            scheme = replace(scheme, group_size=group_size)
        if self.dtype == torch.bfloat16 and not scheme.storage.is_coarse:
            return replace(scheme, storage=replace(scheme.storage, bfloat16=True))
        return scheme

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            return None
        if name == model.embedding_name:
            return "runtimes read no packed embedding in this format. Leave embedding_bits unset."
        if not isinstance(model.skeleton.get_submodule(name), nn.Linear):
            return "compressed-tensors packs only Linear layers, not Conv1D. Use target=gptq."
        (outputs, inputs), size = model.shapes[name], scheme.group_size
        if isinstance(tiles := scheme.storage, Tiles) and (outputs % tiles.rows or inputs % size):
            return (
                f"blocks of {tiles.rows} × {size} do not divide its {outputs} × {inputs} weights. "
                "Use target=fp8_dynamic, or skip it."
            )
        if size > 0 and inputs % size:
            if scheme.storage.is_coarse:
                return f"{self.name}'s groups of {size} do not divide its {inputs} inputs. Skip it."
            return (
                f"compressed-tensors needs groups that divide its {inputs} inputs. "
                f"Use groupsize={vllm.dividing_size(inputs, (128, 64, 32, 16, 8))}."
            )
        return None

    def _layout(self, scheme: Scheme) -> layouts.Layout:
        if isinstance(scheme.storage, E4M3Scales):
            return layouts.Nvfp4()
        if isinstance(scheme.storage, PowersOfTwo):
            return layouts.Mxfp4()
        if scheme.codebook == E4M3:
            return layouts.Fp8()
        return layouts.Integers() if self.name == "w8a8" else layouts.PackedIntegers()

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        return self._layout(scheme).tensor_specs(shape, scheme, self.dtype or torch.float32)

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        return {**self._layout(scheme).encode(weight, scheme, self.dtype or torch.float32)}

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        return self._layout(scheme).decode(tensors, shape, scheme)

    def tensors(self, contents: Contents) -> Iterator[dict[str, Tensor]]:
        def blocks() -> Iterator[TensorGroup]:
            yield from (_share_global_scales(block, contents) for block in contents.blocks())
            if scales := activations.scale_tensors(contents.quantizers, contents.schemes):
                yield {**scales}

        return super().tensors(replace(contents, blocks=blocks))

    def settings(self, contents: Contents) -> dict[str, Any]:
        members = defaultdict(list)
        for name, scheme in contents.schemes.items():
            members[scheme].append(name)
        source, by_name = contents.source, {}
        formats = {self._layout(scheme).name for scheme in members}
        for number, (scheme, names) in enumerate(members.items()):
            head = [name for name in names if name == source.head_name]  # no Linear, in vLLM
            targets = ["Linear", *head] if len(members) == 1 else names
            group: dict[str, Any] = {"targets": targets, "weights": groups.weight_settings(scheme)}
            if scheme.activations:
                group["input_activations"] = activations.settings_of(scheme.activations)
            if self.name in PRESETS or len(formats) > 1:
                group["format"] = self._layout(scheme).name
            by_name[f"group_{number}"] = group
        cache = contents.quantizers.cache_scheme
        return {
            "quant_method": self.method,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": by_name,
            "ignore": float_layers(source, contents.schemes),
            **({"kv_cache_scheme": activations.settings_of(cache)} if cache else {}),
        }

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        if (kind := str(settings.get("format"))) not in _TARGETS_BY_FORMAT:
            raise Refusal(
                f"{folder} is already quantized, as compressed-tensors' {kind}, and only "
                f"{', '.join(_TARGETS_BY_FORMAT)} are run here. Name its float original."
            )
        names = _TARGETS_BY_FORMAT[kind]
        try:
            found = list(map(_scheme_of, settings["config_groups"].values()))
        except (*_MALFORMED, InvalidCheckpoint):  # which `stored_scheme` reports, with the module
            return cls(names[0])
        for name in filter(PRESETS.__contains__, names):
            if all(cls(name).grid(each.bits, each.group_size, True) == each for each in found):
                return cls(name)
        return cls(names[0])

    def packed_keys(self, keys: Collection[str]) -> set[str]:
        """Bytes that are not packed further go by the name of a float weight."""
        found = super().packed_keys(keys)
        scaled = (key.removesuffix("_scale") for key in found if key.endswith(".weight_scale"))
        return found | {key for key in scaled if key in keys and f"{key}_packed" not in keys}

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        try:
            scheme = _scheme_of(groups.group_of(settings["config_groups"], name))
        except _MALFORMED as error:
            raise InvalidCheckpoint(f"no group in its config gives settings for {name}") from error
        if settings.get("transform_config"):
            raise InvalidCheckpoint("it transforms activations, which is not run here")
        if isinstance(self._layout(scheme), layouts.Integers) and not scheme.symmetric:
            raise InvalidCheckpoint("its int8 weights have zero points, which are not run here")
        return scheme

    def stored_quantizers(
        self, settings: Settings, schemes: Mapping[str, Scheme], scales: StoredScales
    ) -> Quantizers:
        return activations.read_quantizers(settings, schemes, scales)


_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, re.error)  # from a config's values


def _scheme_of(group: Mapping[str, Any]) -> Scheme:
    if group.get("output_activations"):
        raise InvalidCheckpoint("it rounds the matrices' outputs, which is not run here")
    inputs = activations.scheme_of(group.get("input_activations"), "input_activations")
    return replace(groups.weight_scheme(group["weights"]), activations=inputs)


def _share_global_scales(block: TensorGroup, contents: Contents) -> TensorGroup:
    """Give one global scale to the NVFP4 matrices that vLLM may fuse, unless they came with one.

    Those are a module's matrices that take its input, as q, k and v do, or an expert's gate and up.
    """
    fused: dict[tuple[str, int], dict[str, PackedWeight]] = defaultdict(dict)
    for name, weight in block.items():
        is_new = isinstance(weight, PackedWeight) and weight.units is None
        if is_new and isinstance(contents.schemes[name].storage, E4M3Scales):
            assert isinstance(weight, PackedWeight)
            is_alone = vllm.splits_inputs(contents.source, name)
            fused[name if is_alone else name.rpartition(".")[0], weight.inputs][name] = weight
    for members in fused.values():
        block.update(zip(members, layouts.with_global_scale([*members.values()]), strict=True))
    return block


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
