"""A quantized folder's tensors, presented as the float weights that they stand for."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from quant.errors import Refusal
from quant.source.shards import Shards

_SCALES = ("weight_scale_inv", "weight_scale")  # both multiply, whatever their names say


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


class FromFloat8(Shards):
    """Weights in 8-bit floats, with one scale for the matrix, for each row or for each tile."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._plain = Shards(folder)
        self._tile = settings.get("weight_block_size")
        self.files, self.stored, self._scales = self._plain.files, dict(self._plain.stored), {}
        for name, stored in self._plain.stored.items():
            if is_float8(stored.dtype):
                module = name.removesuffix(".weight")
                found = [key for kind in _SCALES if (key := f"{module}.{kind}") in self.stored]
                if len(stored.shape) != 2 or not found:
                    raise Refusal(f"Cannot find the scales of {name}. Name the float original.")
                self._scales[name] = found[0]
                self.stored[name] = replace(stored, dtype=torch.bfloat16, nbytes=2 * stored.nbytes)
                for key in (found[0], f"{module}.input_scale"):
                    self.stored.pop(key, None)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        tensors = self._plain.read(names)
        for name in tensors.keys() & self._scales.keys():
            [scales] = self._plain.read([self._scales[name]]).values()
            scales = scales.float().reshape(len(scales) if scales.dim() else 1, -1)
            weight = tensors[name].float()
            for axis, count in enumerate(weight.shape):
                even = -(-count // scales.shape[axis])
                side = self._tile[axis] if self._tile and scales.numel() > 1 else even
                if -(-count // side) != scales.shape[axis]:
                    raise Refusal(f"The scales of {name} do not fit it. Copy the model again.")
                scales = scales.index_select(axis, torch.arange(count) // side)
            tensors[name] = weight.mul_(scales).bfloat16()
        return tensors


class FromPacked(Shards):
    """The weights of a checkpoint that `open_model` has checked, in its other tensors' type."""

    def __init__(self, source: Any, dtype: torch.dtype) -> None:
        self._source, self._plain, self._dtype = source, source.weights.shards, dtype
        self.files = self._plain.files
        self.stored = {k: v for k, v in self._plain.stored.items() if k not in source.packed.keys}
        like = next(iter(self._plain.stored.values()))
        for name in source.packed.names:
            weight = source.skeleton.get_parameter(f"{name}.weight")
            shape, nbytes = tuple(weight.shape), weight.numel() * dtype.itemsize
            self.stored[f"{name}.weight"] = replace(like, shape=shape, dtype=dtype, nbytes=nbytes)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        names = set(names)
        tensors = self._plain.read(names & self._plain.stored.keys())
        for key in names - tensors.keys():
            name = key.removesuffix(".weight")
            weight = self._source.packed.read([name])[name].dequantize().to(self._dtype)
            turned = isinstance(self._source.skeleton.get_submodule(name), Conv1D)
            tensors[key] = (weight.T if turned else weight).contiguous()
        return tensors
