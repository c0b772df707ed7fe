"""Causal attention on an x86 CPU: in float32, and in bfloat16 where it has the instructions."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import native

_MULTIPLES = {torch.bfloat16: 32, torch.float32: 8}  # what lengths and head sizes are multiples of
_MAX_HEAD_DIM = 256


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor | None:
    """Return [batch, length, heads, head_dim] for inputs [batch, heads, length, head_dim], or
    None if no kernel covers them. Keys and values may have fewer heads, as in GQA."""
    tensors = query, key, value
    batch, heads, length, head_dim = query.shape
    if (
        not all(x.is_cpu and x.dtype == query.dtype for x in tensors)
        or not _has_kernel(tensors)
        or not key.shape == value.shape == (batch, key.shape[1], length, head_dim)
        or head_dim % _MULTIPLES[query.dtype]
        or heads % key.shape[1]
        or not scale > 0
    ):
        return None
    padding = -length % _MULTIPLES[query.dtype]  # at the end, where no real position attends
    query, key, value = (F.pad(x, (0, 0, 0, padding)) if padding else x for x in tensors)
    key, value = key.contiguous(), value.contiguous()
    if query.dtype == torch.float32:
        out = _in_float32(query, key, value, scale)
    else:
        out = _Attention.apply(query.contiguous(), key, value, scale)
    return out[:, :length].contiguous()


def _has_kernel(tensors: tuple[Tensor, ...]) -> bool:
    query = tensors[0]
    if query.dtype == torch.bfloat16:
        return native.bfloat16_library() is not None
    return (
        query.dtype == torch.float32
        and query.shape[2] > 1  # a lone query would fill one lane of a vector
        and query.shape[3] <= _MAX_HEAD_DIM
        and native.beats_torch(*tensors)
    )


def _in_float32(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    batch, heads, length, head_dim = query.shape
    query = query if query.stride(3) == 1 else query.contiguous()
    out = query.new_empty(batch, length, heads, head_dim)
    tensors, strides = (query, key, value, out), (ctypes.c_int64 * 4)(*query.stride())
    sizes = _sizes(query, key)
    native.run("quant_attention_float32", native.kernels(), *tensors, strides, *sizes, scale)
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        batch, heads, length, head_dim = query.shape
        out = query.new_empty(batch, length, heads, head_dim)
        logsumexp = torch.empty(batch, heads, length, dtype=torch.float32)
        native.run("quant_attention", query, key, value, out, logsumexp, *_sizes(query, key), scale)
        ctx.save_for_backward(query, key, value, out, logsumexp)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, out, logsumexp = ctx.saved_tensors
        deltas = (gradient.float() * out).sum(-1).transpose(1, 2).contiguous()
        gradients = torch.empty(3, *query.shape, dtype=torch.float32)
        tensors = query, key, value, gradient.transpose(1, 2).contiguous(), logsumexp, deltas
        native.run("quant_attention_backward", *tensors, gradients, *_sizes(query, key), ctx.scale)
        of_key, of_value = gradients[1:].unflatten(2, (key.shape[1], -1)).sum(3).bfloat16()
        return gradients[0].bfloat16(), of_key, of_value, None


def _sizes(query: Tensor, key: Tensor) -> tuple[int, ...]:
    """The batch, heads, KV heads, length and head_dim."""
    return *query.shape[:2], *key.shape[1:]
