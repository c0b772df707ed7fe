"""The names and arrangement of tensors in mlx-lm, in both directions.

It stacks a block's experts into one tensor, puts a convolution's channels last, and calls a packed
matrix's words `weight`. We call them `words`, to tell them from a float matrix.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quant.formats.base import Format, InvalidCheckpoint, Shape
from quant.formats.mlx.families import family_of
from quant.model import ModelSpec, Stored, TensorStore
from quant.model.experts import find_experts
from quant.model.store import read_raw

SUFFIXES = ("words", "scales", "biases")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

Place = tuple[str, int | None]  # a name in mlx-lm, and for an expert its number in the stack


class Layout:
    """Where each of a model's tensors lies in mlx-lm's files."""

    def __init__(self, model: ModelSpec) -> None:
        self.model, self._family = model, family_of(model)
        self._modules = dict(model.skeleton.named_modules())
        self._experts: dict[str, Place] = {}  # by the name of each expert's matrix
        for name, experts in find_experts(model.skeleton).items():
            stack = name.removesuffix("experts") + self._family.experts
            theirs = ("gate_proj", "up_proj", "down_proj")
            for ours, role in zip((*experts.readers, experts.writer), theirs, strict=False):
                for number in range(experts.num_experts):
                    self._experts[f"{name}.{number}.{ours}"] = f"{stack}.{role}", number

    def place(self, key: str) -> Place:
        """Of a tensor, or of a part of a packed matrix."""
        module, _, suffix = key.rpartition(".")
        module, number = self._experts.get(module, (module, None))
        name = f"{module}.{'weight' if suffix == 'words' else suffix}"
        for pattern, replacement in self._family.renames:
            if re.match(pattern, name):
                return re.sub(pattern, replacement, name), number
        return name, number

    def path(self, module: str) -> str:
        """The name by which the config gives a module settings of its own."""
        return self.place(f"{module}.weight")[0].removesuffix(".weight")

    def stored(self, block: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """A block's tensors as the file holds them. `block` is emptied, so none is held twice."""
        stacks: dict[str, dict[int, Tensor]] = {}
        tensors = {}
        while block:
            key, tensor = block.popitem()
            name, number = self.place(key)
            if number is not None:
                stacks.setdefault(name, {})[number] = tensor
            elif self._is_offset(key):
                tensors[name] = (tensor.float() + 1).to(dtype)
            elif self._is_channels_last(key):
                tensors[name] = tensor.movedim(1, -1)
            else:
                tensors[name] = tensor.T if self._is_transposed(key) else tensor
        while stacks:
            name, members = stacks.popitem()
            tensors[name] = torch.stack([members[number] for number in sorted(members)])
        return dict(sorted(tensors.items()))

    def restored(self, key: str, tensor: Tensor) -> Tensor:
        """A float tensor of the file, as transformers holds it."""
        if self._is_offset(key):
            return tensor.float() - 1
        if self._is_channels_last(key):
            return tensor.movedim(-1, 1)
        return tensor.T if self._is_transposed(key) else tensor

    def _is_offset(self, key: str) -> bool:
        return bool(re.search(self._family.offset_norms, key)) and not self.model.in_tower(key)

    def _is_channels_last(self, key: str) -> bool:
        return isinstance(self._modules.get(key.removesuffix(".weight")), _CONVOLUTIONS)

    def _is_transposed(self, key: str) -> bool:
        return isinstance(self._modules.get(key.removesuffix(".weight")), Conv1D)


class Restored:
    """The `TensorStore` of an MLX checkpoint under our names, with each expert read by itself.

    mlx-lm also packs layers that we run in float, such as routers. Those are read as floats.
    """

    def __init__(self, shards: TensorStore, layout: Layout, format: Format) -> None:
        self.files = shards.files
        self.stored: dict[str, Stored] = {}
        self._raw, self._layout, self._format = shards.stored, layout, format
        self._makers: dict[str, Callable[[], Tensor]] = {}
        self._unused = dict(shards.stored)
        for key, like in layout.model.names.parameters.items():
            self._add_parameter(key, like)
        for key, raw in self._unused.items():  # which may still be found by transformers' rules
            is_words = key.endswith(".weight") and raw.dtype == torch.uint32
            self._add(key.removesuffix("weight") + "words" if is_words else key, raw)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._makers[name]().contiguous() for name in names}

    def _add_parameter(self, key: str, like: Tensor) -> None:
        if (raw := self._take(key)) is None:
            return
        if raw.dtype != torch.uint32:
            is_whole = len(raw.shape) == like.dim()  # or else the reader names the fault
            self._add(key, raw, partial(self._layout.restored, key) if is_whole else None)
            return
        module = key.removesuffix(".weight")
        found = {suffix: self._take(f"{module}.{suffix}") for suffix in SUFFIXES[1:]}
        parts = {"words": raw} | {suffix: part for suffix, part in found.items() if part}
        if module in self._layout.model.shapes:
            for suffix, part in parts.items():
                self._add(f"{module}.{suffix}", part)
        else:
            self._add_dequantized(module, parts, (len(like), like.shape[-1]))

    def _add_dequantized(self, module: str, parts: dict[str, Stored], shape: Shape) -> None:
        scheme = self._format.stored_scheme({}, module, parts, shape)
        specs = self._format.tensor_specs(shape, scheme)
        if any(parts[suffix].shape != sides for suffix, (sides, _) in specs.items()):
            raise InvalidCheckpoint(f"the tensors of {module} do not make a matrix {list(shape)}")

        def make() -> Tensor:
            tensors = {suffix: read_raw(part) for suffix, part in parts.items()}
            return self._format.decode(tensors, shape, scheme).dequantize()

        self.stored[f"{module}.weight"] = replace(parts["words"], shape=shape, dtype=torch.float32)
        self._makers[f"{module}.weight"] = make

    def _take(self, key: str) -> Stored | None:
        """Where a tensor of ours lies, if the files hold it."""
        name, number = self._layout.place(key)
        if name not in self._raw:  # the model may be what is left of a multimodal one
            name = f"language_model.{name}"
        self._unused.pop(name, None)
        if (raw := self._raw.get(name)) is None or number is None:
            return raw
        if len(raw.shape) < 2 or number >= raw.shape[0]:
            raise InvalidCheckpoint(f"{name} holds fewer experts than its config names")
        size = math.prod(raw.shape[1:]) * raw.dtype.itemsize
        return replace(raw, shape=raw.shape[1:], offset=raw.offset + number * size)

    def _add(self, key: str, raw: Stored, change: Callable[[Tensor], Tensor] | None = None) -> None:
        arrange = change or (lambda tensor: tensor)
        like = arrange(torch.empty(raw.shape, dtype=raw.dtype, device="meta"))
        self.stored[key] = replace(raw, shape=tuple(like.shape), dtype=like.dtype)
        self._makers[key] = lambda: arrange(read_raw(raw))
