"""A KV cache that grows in place, where transformers' own is copied whole at every token."""

from typing import Any

from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer


class _GrowingLayer(DynamicLayer):
    """Keys and values [batch, heads, tokens, head_dim] that are the start of longer buffers."""

    def __init__(self, layer: DynamicLayer, capacity: int) -> None:
        self.__dict__.update(vars(layer))
        held = layer.keys, layer.values
        self._buffers = [x.new_empty(*x.shape[:2], capacity, x.shape[3]) for x in held]
        self._write(0, *held)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._write(self.get_seq_length(), key_states, value_states)

    def _write(self, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        count = keys.shape[2]
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer.narrow(2, start, count).copy_(new)
        self.keys, self.values = (buffer[:, :, : start + count] for buffer in self._buffers)
        return self.keys, self.values


def grow_caches_in_place(model: nn.Module, capacity: int) -> None:
    """Make room for `capacity` tokens in the plain layers of each cache that `model` returns."""

    def make_room(_: nn.Module, args: Any, output: Any) -> None:
        layers = getattr(output.get("cache"), "layers", [])
        for index, layer in enumerate(layers):
            if type(layer) is DynamicLayer and layer.get_seq_length() and layer.keys.ndim == 4:
                layers[index] = _GrowingLayer(layer, capacity)

    model.register_forward_hook(make_room)
