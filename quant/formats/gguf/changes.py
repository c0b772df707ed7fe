"""The ways in which a file's tensors differ from transformers', each with its inverse.

A packed matrix is uint8 [rows, bytes]. Rows move whole, so it needs no unpacking.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

# From the language model's config, a tensor, and whether it goes back to transformers' form
How = Callable[[PreTrainedConfig, Tensor, bool], Tensor]


@dataclass(frozen=True)
class Change:
    pattern: str  # for transformers' names of tensors; a packed one ends in its type
    how: How

    def applies_to(self, key: str) -> bool:
        return bool(re.search(self.pattern, key))


def head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def transposed(config: PreTrainedConfig, tensor: Tensor, back: bool) -> Tensor:
    return tensor.T


def interleaved(config: PreTrainedConfig, tensor: Tensor, back: bool) -> Tensor:
    """In a head of q or k, llama.cpp's Llama rotates neighbouring rows together, and transformers
    row i with row i + head_dim / 2."""
    halves = (head_dim(config) // 2, 2) if back else (2, head_dim(config) // 2)
    return tensor.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)


def plus_one(config: PreTrainedConfig, tensor: Tensor, back: bool) -> Tensor:
    """A norm's gain. transformers adds the 1 in float32 too, so the gain is the very same."""
    return tensor.float() + (-1 if back else 1)


def decay_rate(config: PreTrainedConfig, tensor: Tensor, back: bool) -> Tensor:
    """The file has -exp(A_log). The way back is exact but for float32's last digit."""
    return ((-tensor.double()).log() if back else -tensor.double().exp()).float()


def squeezed(config: PreTrainedConfig, tensor: Tensor, back: bool) -> Tensor:
    """The last side but one has length 1, and the file leaves it out."""
    if back and tensor.shape[:-1] == (1,):  # as llama.cpp's converter writes a matrix of one row
        return tensor
    return tensor.unsqueeze(-2) if back else tensor.squeeze(-2)


def _tiled(config: PreTrainedConfig, tensor: Tensor, back: bool, side: int = 0) -> Tensor:
    """Linear attention has r value heads to each of its k key heads. Value head j belongs to key
    head j // r in transformers, and to key head j % k in llama.cpp."""
    keys = config.linear_num_key_heads
    shared = config.linear_num_value_heads // keys
    if 1 in (keys, shared):
        return tensor
    heads = tensor.unflatten(side, (shared, keys, -1) if back else (keys, shared, -1))
    return heads.transpose(side, side + 1).flatten(side, side + 2)


def tiled_rows(config: PreTrainedConfig, tensor: Tensor, back: bool) -> Tensor:
    return _tiled(config, tensor, back)


def tiled_after_keys(config: PreTrainedConfig, tensor: Tensor, back: bool) -> Tensor:
    """The rows of the queries and the keys come first, and stay."""
    first = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([tensor[:first], _tiled(config, tensor[first:], back)])


def tiled_columns(config: PreTrainedConfig, tensor: Tensor, back: bool) -> Tensor:
    """Of a packed matrix, only if each head's inputs are whole blocks: see `movable_inputs`."""
    return _tiled(config, tensor, back, side=1)
