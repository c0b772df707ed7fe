"""The inputs and Hessians of some of a float model's layers, with one block in memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quant.blockwise import BatchStore, ModelEnds
from quant.config import RunConfig
from quant.data import self_sampled
from quant.data.calibration import load_calibration
from quant.errors import Refusal, did_you_mean, some
from quant.formats import open_float
from quant.memory import Budget, estimates
from quant.model import LazyModel
from quant.model.block_inputs import refusing_failures
from quant.model.experts import find_experts
from quant.model.skeleton import Dense
from quant.pipeline.schemes import matching
from quant.solver import Statistics
from quant.utils.console import Fallbacks, size
from quant_kernels.precision import float32_products

_KEYS = (
    *("nsamples", "seqlen", "seed", "dataset"),
    *("device", "dtype", "revision", "dequantize", "max_memory", "max_gpu_memory"),
)


@dataclass(frozen=True)
class CapturedLayer:
    """A layer of the float model, and what it was given. Its tensors are in host memory."""

    name: str
    layer: nn.Linear  # also where the model has a `Conv1D`, or an expert in a fused parameter
    tokens: int  # that reached it: for an expert, those that were routed to it
    hessian: Tensor = field(repr=False)  # XᵀX in float32 [in_features, in_features], undamped
    inputs: Tensor | None = field(repr=False)  # X [tokens, in_features], unless they were not kept


class _Tap:
    """Accumulates what one matrix is given."""

    def __init__(self, name: str, matrix: Any, keep_inputs: bool) -> None:
        self._name, self._matrix = name, matrix
        self._statistics = Statistics(matrix.weight.shape[1], matrix.weight.device)
        self._kept = [matrix.weight[:0].cpu()] if keep_inputs else None

    def add(self, x: Tensor) -> None:
        self._statistics.add(rows := x.reshape(-1, x.shape[-1]))
        if self._kept is not None:
            self._kept.append(rows.to("cpu", copy=True))

    def result(self) -> CapturedLayer:
        weight, bias, statistics = self._matrix.weight, self._matrix.bias, self._statistics
        layer = nn.Linear(weight.shape[1], len(weight), bias is not None, "meta")
        layer.weight = nn.Parameter(weight.to("cpu", copy=True), requires_grad=False)
        if bias is not None:
            layer.bias = nn.Parameter(bias.to("cpu", copy=True), requires_grad=False)
        inputs = None if self._kept is None else torch.cat(self._kept)
        self._kept = None  # or every layer's inputs would be held twice
        hessian = statistics.hessian().cpu()
        return CapturedLayer(self._name, layer, statistics.tokens, hessian, inputs)


def check_keys(keys: Iterable[str]) -> None:
    """Refuse the settings that only a quantization would read."""
    for key in keys:
        if (first := key.partition(".")[0]) not in _KEYS:
            hint = did_you_mean(first, _KEYS) or f"Its settings are {', '.join(_KEYS)}."
            raise Refusal(f"{first} does not apply to capturing a layer. {hint}")


@torch.no_grad()
@float32_products()
def capture(
    config: RunConfig, patterns: list[str], keep_inputs: bool, only_one: bool, scratch: Path
) -> dict[str, CapturedLayer]:
    """The matrices that match, by full name. The pass ends at the last block that has one."""
    runtime = config.device, config.dtype, config.backend
    source = open_float(config.pinned(config.model), *runtime, config.dequantize)
    names = _names(source, patterns, only_one)
    budget = Budget.measure(config, source.runtime)
    windows = _windows(config, source, budget)
    _reserve(source, names, windows.numel() if keep_inputs else 0, budget)
    place = budget.place(estimates.hidden_bytes(source, windows))
    found: dict[str, CapturedLayer] = {}
    with refusing_failures(source):
        store = BatchStore(place, source.runtime.device, scratch)
        activations = ModelEnds(source, "front").embed(windows, store)
        for index, prefix in enumerate(source.block_names):
            if len(found) == len(names):
                break
            block = source.block(index)
            own = [name for name in names if source.in_block(name, index)]
            taps = [_attach(name, block, prefix, keep_inputs) for name in own]
            activations.advance(block, index)
            found |= {name: tap.result() for name, tap in zip(own, taps, strict=True)}
            del block, taps
    if source.head_name in names:
        ends = ModelEnds(source, "back")
        tap = _Tap(source.head_name, Dense(ends.model.get_output_embeddings()), keep_inputs)
        for hidden in activations.hidden:
            tap.add(ends.head_inputs(hidden))
        found[source.head_name] = tap.result()
    return found


def _attach(name: str, block: nn.Module, prefix: str, keep_inputs: bool) -> _Tap:
    matrix = block.get_submodule(name.removeprefix(f"{prefix}."))
    tap = _Tap(name, matrix, keep_inputs)
    matrix.register_forward_pre_hook(lambda _, arguments: tap.add(arguments[0]))
    return tap


def _names(source: LazyModel, patterns: list[str], only_one: bool) -> list[str]:
    choices = [*source.block_shapes, *({source.head_name} & source.shapes.keys())]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise Refusal(f"Name the layers as text, like {some(choices, 3)}.")
    names = {name for pattern in patterns for name in matching(pattern, choices, "the names")}
    ordered = [name for name in choices if name in names]
    if only_one and len(ordered) > 1:
        raise Refusal(
            f"`{patterns[0]}` matches {some(ordered, 3)}. Name one, or use quant.capture_layers."
        )
    return ordered


def _windows(config: RunConfig, source: LazyModel, budget: Budget) -> Tensor:
    """The windows that a run with these settings calibrates on."""
    widest = max(inputs for _, inputs in source.block_shapes.values())
    calibration = load_calibration(config, source, widest, Fallbacks())
    if not len(wanted := calibration.generated):
        return calibration.given
    if reason := self_sampled.obstacle(source, wanted.numel(), budget.on_device):
        raise Refusal(f"dataset=self {reason}. Pass a dataset's name, a file or texts.")
    return self_sampled.self_sampled_windows(source, calibration.given, len(wanted), config.seed)


def _reserve(source: LazyModel, names: list[str], kept_tokens: int, budget: Budget) -> None:
    """Refuse results that would not fit in host memory. Experts' inputs are not foreseen."""
    itemsize = source.runtime.dtype.itemsize
    total = kept_tokens * itemsize * max(source.shapes[n][1] for n in names)  # to join the batches
    experts = tuple(f"{name}." for name in find_experts(source.skeleton))
    for name in names:
        outputs, inputs = source.shapes[name]
        rows = outputs + (0 if name.startswith(experts) else kept_tokens)
        total += inputs * (4 * inputs + rows * itemsize)
    if total > budget.host:
        raise Refusal(
            f"These layers and their inputs take {size(total)}, and {size(max(budget.host, 0))} of "
            "memory is free. Name fewer layers, lower nsamples, or pass keep_inputs=False."
        )
    budget.reserve(total, "Capturing layers", "cpu")
