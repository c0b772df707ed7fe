"""A lone layer's weight and statistics, from what the caller gives and after checking it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from quant.errors import Refusal
from quant.solver import Statistics
from quant_kernels import QuantizedLinear
from quant_kernels.dense import is_finite

Inputs = Tensor | Iterable[Tensor]  # [..., in_features], or batches of them
_TOKENS_AT_ONCE = 4096


def weight_and_bias(layer: nn.Module | Tensor) -> tuple[Tensor, Tensor | None]:
    """W [out_features, in_features], which may share the layer's memory, and a copy of the bias."""
    weight: Any = layer
    bias = None
    if isinstance(layer, QuantizedLinear):
        raise Refusal("The layer is already quantized. Pass its float original.")
    if isinstance(layer, nn.Linear | Conv1D):
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        bias = None if layer.bias is None else layer.bias.detach().clone()
    elif not isinstance(layer, Tensor | np.ndarray):
        raise Refusal(f"The layer is a {type(layer).__name__}. Pass an nn.Linear, or its weight.")
    weight = _floats(weight, "The weight")
    if weight.dim() != 2 or not weight.numel():
        raise Refusal(f"The weight is {list(weight.shape)}. Pass [out_features, in_features].")
    if not is_finite(weight):
        raise Refusal("The weight holds a NaN or an infinity. Load the layer again.")
    return weight.contiguous(), bias


def is_hessian(values: Any) -> bool:
    """Whether it is a symmetric matrix, which a layer's inputs never are."""
    if not isinstance(values, Tensor | np.ndarray):
        return False
    values = _floats(values, "The inputs")
    if values.dim() != 2 or not 1 < len(values) == values.shape[1]:
        return False
    return bool((values - values.T).abs().max() <= 1e-2 * values.abs().max() > 0)


def of_inputs(inputs: Inputs, width: int, device: torch.device) -> Statistics:
    """The statistics of inputs [..., `width`]. Batches are read once, and are not kept."""
    statistics = Statistics(width, device, magnitudes=True)
    for rows in rows_of(inputs, width):
        statistics.add(rows.to(device))
    if not statistics.tokens:
        raise Refusal("The inputs hold no tokens. A generator may have been used up already.")
    if not is_finite(statistics.hessian()):
        raise Refusal("The inputs hold a NaN or an infinity. Compute them again, in float32.")
    return statistics


def of_hessian(hessian: Tensor, tokens: int | None, width: int, device: torch.device) -> Statistics:
    """The statistics that a Hessian [`width`, `width`] gives, in a copy of it."""
    hessian = _floats(hessian, "The Hessian")
    if hessian.shape != (width, width):
        raise Refusal(
            f"The Hessian is {list(hessian.shape)}, but the layer has {width} inputs. Pass XᵀX "
            f"[{width}, {width}], for inputs X [tokens, {width}]."
        )
    if not is_finite(hessian):
        raise Refusal("The Hessian holds a NaN or an infinity. Accumulate it in float32.")
    if (width > 1 and not is_hessian(hessian)) or (hessian.diagonal() < 0).any():
        raise Refusal(
            "The Hessian must be symmetric and not all 0, with no negative value on its diagonal. "
            "Pass XᵀX, for inputs X [tokens, in_features]."
        )
    if tokens is not None and not (isinstance(tokens, int) and tokens > 0):
        raise Refusal(f"tokens={tokens} will not do: it must be a positive count.")
    statistics = Statistics(width, device)
    statistics.sums["inputs"].copy_(hessian)
    statistics.tokens = tokens or 0
    return statistics


def rows_of(inputs: Inputs, width: int) -> Iterator[Tensor]:
    """The inputs as runs of rows [tokens, `width`]."""
    is_batches = isinstance(inputs, Iterable) and not isinstance(inputs, Tensor | np.ndarray)
    given: Any
    for given in inputs if is_batches else [inputs]:
        is_wrapped = isinstance(given, list | tuple) and len(given) == 1  # by a hook or DataLoader
        batch = _floats(given[0] if is_wrapped else given, "A batch of inputs")
        if batch.shape[-1:] != (width,):
            raise Refusal(
                f"The inputs are {list(batch.shape)}, but the layer takes [..., {width}]. A weight "
                "must be [out_features, in_features], and inputs must have their features last."
            )
        yield from batch.reshape(-1, width).split(_TOKENS_AT_ONCE)


def _floats(values: Any, what: str) -> Tensor:
    """A tensor in a dtype that the solver takes."""
    if not isinstance(values, Tensor | np.ndarray):
        raise Refusal(f"{what} must be a tensor, not a {type(values).__name__}.")
    tensor = torch.as_tensor(values).detach()
    if tensor.is_meta:
        raise Refusal(f"{what} is on the meta device, and so has no values. Load it first.")
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise Refusal(
            f"{what} must hold floats of 16 bits or more, not {tensor.dtype}. To get a layer's "
            "weight and inputs from a model and token ids, use quant.capture_layer."
        )
    return tensor.float() if tensor.dtype == torch.float64 else tensor
