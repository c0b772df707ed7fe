"""`TensorStore`s that present a quantized model's tensors as the float weights they stand for."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quant.errors import Refusal
from quant.formats.reader import Reader
from quant.model import Stored, TensorStore
from quant.model.joined import find_joined
from quant.model.quantization import is_float8
from quant.solver.float_levels import E2M1, from_bit_patterns

_SCALES = ("weight_scale_inv", "weight_scale", "scale")  # all multiply, whatever their names say


def _from_fp4(packed: Tensor) -> Tensor:
    """From bytes [..., n] to float32 [..., 2n]. A byte's low half comes first."""
    values = E2M1.decode(from_bit_patterns(torch.arange(16, dtype=torch.uint8), 4))
    by_byte = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    return nn.functional.embedding(packed.view(torch.uint8).int(), by_byte).flatten(-2)


def _from_scale(stored: Tensor) -> Tensor:
    """A float32 scale. One that is stored as a byte is an exponent (E8M0)."""
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()


class FromMxfp4:
    """GPT-OSS's fused experts, as `_blocks` [experts, outputs, groups, 16] of 32 FP4 weights, and
    their `_scales` [experts, outputs, groups]. bfloat16 holds every such weight exactly."""

    def __init__(self, mxfp4: TensorStore) -> None:
        self._mxfp4 = mxfp4
        self.files = mxfp4.files
        self.stored = dict(mxfp4.stored)
        for key in [key.removesuffix("_blocks") for key in self.stored if key.endswith("_blocks")]:
            blocks, scales = (
                self.stored.pop(f"{key}_blocks"),
                self.stored.pop(f"{key}_scales", None),
            )
            if scales is None or not blocks.dtype == scales.dtype == torch.uint8:
                raise Refusal(f"{key} lacks its MXFP4 blocks or scales. Copy the model again.")
            if len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
                raise Refusal(f"The scales of {key} do not fit it. Copy the model again.")
            experts, outputs, groups = scales.shape
            self.stored[key] = Stored(blocks.file, (experts, 32 * groups, outputs), torch.bfloat16)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        keys = set(names)
        tensors = self._mxfp4.read(keys & self._mxfp4.stored.keys())
        return tensors | {key: self._experts(key) for key in keys - tensors.keys()}

    def _experts(self, key: str) -> Tensor:
        """[experts, inputs, outputs]. Only one expert at a time is held in float32."""
        stored = self._mxfp4.read([f"{key}_blocks", f"{key}_scales"])
        blocks, scales = stored[f"{key}_blocks"], stored[f"{key}_scales"]
        weights = torch.empty(*scales.shape, 32, dtype=torch.bfloat16)
        for weight, block, scale in zip(weights, blocks, scales, strict=True):
            weight.copy_(_from_fp4(block).mul_(_from_scale(scale)[..., None]))
        return weights.flatten(2).mT


class FromFloat8:
    """FP8 weights, with one scale for the matrix, for each row or for each tile.

    Matrices of int8 among them hold two MXFP4 weights in each byte, as DeepSeek-V4's experts do.
    """

    def __init__(self, fp8: TensorStore, settings: dict[str, Any]) -> None:
        self._fp8 = fp8
        self._tile = _tile_shape(settings)
        self._scale_keys: dict[str, str] = {}  # by the weights' keys
        self.files = self._fp8.files
        self.stored = dict(self._fp8.stored)
        for key, stored in self._fp8.stored.items():
            is_fp4 = stored.dtype == torch.int8 and settings.get("quant_method") == "fp8"
            if not (is_float8(stored.dtype) or is_fp4) or key.rpartition(".")[2] in _SCALES:
                continue
            module = key.removesuffix(".weight")
            found = [f"{module}.{end}" for end in _SCALES if f"{module}.{end}" in self.stored]
            if len(stored.shape) != 2 or not found:
                raise Refusal(f"Cannot find the scales of {key}. Name the float original.")
            self._scale_keys[key] = found[0]
            shape = stored.shape[0], stored.shape[1] * (2 if is_fp4 else 1)
            self.stored[key] = replace(stored, shape=shape, dtype=torch.bfloat16)
            del self.stored[found[0]]
            self.stored.pop(f"{module}.input_scale", None)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        tensors = self._fp8.read(names)
        for key in tensors.keys() & self._scale_keys.keys():
            stored = tensors[key]
            weight = _from_fp4(stored) if stored.dtype == torch.int8 else stored.float()
            tensors[key] = weight.mul_(self._scales(key, weight.shape)).bfloat16()
        return tensors

    def _scales(self, key: str, shape: torch.Size) -> Tensor:
        """The scale of each weight: float32 [outputs, inputs]."""
        [scales] = self._fp8.read([self._scale_keys[key]]).values()
        scales = _from_scale(torch.atleast_1d(scales))
        scales = scales.reshape(len(scales), -1)
        for axis, length in enumerate(shape):
            tiles = scales.shape[axis]
            if self._tile and math.ceil(length / self._tile[axis]) == tiles:
                side = self._tile[axis]
            elif length % tiles == 0:
                side = length // tiles
            else:
                raise Refusal(f"The scales of {key} do not fit it. Copy the model again.")
            scales = scales.index_select(axis, torch.arange(length) // side)
        return scales


def _tile_shape(settings: dict[str, Any]) -> list[int] | None:
    """The rows and columns that share a scale, by transformers' or compressed-tensors' key."""
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") if isinstance(group, dict) else None
        if weights and weights.get("block_structure"):
            return weights["block_structure"]
    return settings.get("weight_block_size")


class FromPacked:
    """The matrices of a `reader`, in `dtype` and laid out as the `skeleton` holds them."""

    def __init__(self, reader: Reader, skeleton: nn.Module, dtype: torch.dtype) -> None:
        self._reader = reader
        self._skeleton = skeleton
        self._dtype = dtype
        self.files = reader.store.files
        self.stored = {k: v for k, v in reader.store.stored.items() if k not in reader.keys}
        for name in reader.names:
            shape = tuple(skeleton.get_parameter(f"{name}.weight").shape)
            self.stored[f"{name}.weight"] = Stored(self.files[0], shape, dtype)
        self._parts: dict[str, list[str]] = {}  # the keys of a fused tensor's parts, by its own
        for name, parts in find_joined(skeleton).items():
            self._join(f"{name}.weight", [f"{part}.weight" for part in parts])
            self._join(f"{name}.bias", [f"{reader.on_disk.get(part)}.bias" for part in parts])

    def _join(self, key: str, parts: list[str]) -> None:
        if all(part in self.stored for part in parts):
            headers = [self.stored.pop(part) for part in parts]
            shape = sum(each.shape[0] for each in headers), *headers[0].shape[1:]
            self.stored[key], self._parts[key] = replace(headers[0], shape=shape), parts

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        keys = set(names)
        floats = self._reader.store.stored.keys() - self._reader.keys
        tensors = self._reader.store.read(keys & floats)
        for key in keys & self._parts.keys():
            parts = self.read(self._parts[key])
            tensors[key] = torch.cat([parts[part] for part in self._parts[key]])
        for key in keys - tensors.keys():
            name = key.removesuffix(".weight")
            weight = self._reader.matrix(name).dequantize().to(self._dtype)
            if isinstance(self._skeleton.get_submodule(name), Conv1D):
                weight = weight.T
            tensors[key] = weight.contiguous()
        return tensors
