"""Causal attention on a CPU with bfloat16 instructions."""

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import native

_PANEL = 32


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
    """[batch, length, heads, width] from inputs [batch, heads, length, width], or None if the
    kernel does not cover them. Keys and values may have fewer heads, which queries share."""
    tensors, library = (query, key, value), native.bfloat16_library()
    batch, heads, length, width = query.shape
    if (
        library is None
        or not all(x.is_cpu and x.dtype == torch.bfloat16 and not x.requires_grad for x in tensors)
        or not key.shape == value.shape == (batch, key.shape[1], length, width)
        or width % _PANEL
        or heads % key.shape[1]
        or not scale > 0
    ):
        return None
    padding = -length % _PANEL  # positions at the end, which no real one attends to
    padded = [(F.pad(x, (0, 0, 0, padding)) if padding else x).contiguous() for x in tensors]
    out = query.new_empty(batch, length + padding, heads, width)
    pointers = (x.data_ptr() for x in (*padded, out))
    sizes = batch, heads, key.shape[1], length + padding, width
    if not library.quant_attention(*pointers, *sizes, scale, torch.get_num_threads()):
        raise MemoryError("no memory for attention's keys and values")
    return out[:, :length].contiguous()
