"""A short text through the checkpoint and its reference, one block at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from quant.blockwise.activations import BatchStore
from quant.blockwise.replay import ModelEnds
from quant.data.named import python_manual
from quant.diagnosis.checks.rescaling import Factors
from quant.diagnosis.findings import AGAIN, Findings
from quant.model.lazy import LazyModel
from quant.model.tokenizer import Tokenizer, encode
from quant.utils.console import progress
from quant_eval.diagnosis import relative_error
from quant_eval.perplexity import Scorer
from quant_kernels import PackedLinear, dense

_WINDOWS = 2
_LENGTH = 256
_HALF_MAX = torch.finfo(torch.half).max


@torch.no_grad()
def check_behaviour(
    model: LazyModel, reference: LazyModel | None, factors: Factors, in_half: bool, chart: Findings
) -> dict[str, Any]:
    """The scores, with each packed matrix's error on the inputs that the reference gives it.

    If `in_half`, an activation that would overflow float16 is a finding.
    """
    sources = [model, reference] if reference else [model]
    windows = _probe_windows(sources[-1].tokenizer, model)
    device = model.runtime.device
    streams = [
        ModelEnds(source, "front").embed(windows, BatchStore(device, device, model.folder))
        for source in sources
    ]
    watcher = _Watcher(factors, in_half, chart)
    for index, prefix in enumerate(progress(model.block_names, "Behaviour")):
        blocks = [source.block(index) for source in sources]
        with watcher.watching(prefix, *blocks):
            for stream, block in zip(streams, blocks, strict=True):
                stream.advance(block, index)

    shells = [ModelEnds(source, "back") for source in sources]
    hidden = [torch.cat(list(stream.hidden))[:, :-1] for stream in streams]
    scorer = Scorer()
    for number, window in enumerate(windows):
        wanted: Iterable[Any] = shells[1].logits(hidden[1][number]) if reference else repeat(None)
        scorer.add_window(window[1:], shells[0].logits(hidden[0][number]), wanted)
    errors = {name: fmean(batches) for name, batches in watcher.errors.items()}
    return scorer.result() | {"layer_errors": errors}


def _probe_windows(tokenizer: Tokenizer, model: LazyModel) -> Tensor:
    """Token ids [windows, length] of plain English, which fit the model whatever the tokenizer."""
    manual = " ".join(map(str, python_manual().documents()))
    text = " ".join(manual[:20_000].split())
    length = min(_LENGTH, model.context or _LENGTH)
    tokens = torch.tensor(encode(tokenizer, text)[: _WINDOWS * length])
    return tokens.view(-1, length) % model.vocab_size


class _Watcher:
    """Hooks that chart the first output out of range, and measure each packed matrix."""

    def __init__(self, factors: Factors, in_half: bool, chart: Findings) -> None:
        self.factors = factors
        self.in_half = in_half
        self.chart = chart
        self.errors: dict[str, list[float]] = defaultdict(list)  # ‖ΔY‖² / ‖Y‖², for each batch

    def watching(
        self, prefix: str, block: nn.Module, original: nn.Module | None = None
    ) -> ExitStack:
        """A context in which the block of that name, and the reference's, are hooked."""
        hooks = ExitStack()
        for local, module in block.named_modules():
            name = f"{prefix}.{local}" if local else prefix
            hooks.enter_context(module.register_forward_hook(partial(self._check_range, name)))
            if original is not None and isinstance(module, PackedLinear):
                measure = partial(self._measure, name, module)
                hooks.enter_context(original.get_submodule(local).register_forward_hook(measure))
        return hooks

    def _check_range(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, tuple):
            output = output[0]
        if not (isinstance(output, Tensor) and output.numel() and output.is_floating_point()):
            return
        peak = float(output.abs().max())
        if not math.isfinite(peak):
            if not self.chart.has("not_finite"):
                evidence = f"The output of {name} is not finite, even in float32."
                self.chart.add("not_finite", name, evidence, AGAIN)
        elif self.in_half and peak > _HALF_MAX and not self.chart.has("float16_overflow"):
            evidence = f"The output of {name} reaches {peak:.3g}; float16 ends at {_HALF_MAX:.0f}."
            remedy = "Run it with dtype=bfloat16 or dtype=float32."
            self.chart.add("float16_overflow", name, evidence, remedy)

    def _measure(
        self, name: str, layer: PackedLinear, original: Any, inputs: Any, _output: Tensor
    ) -> None:
        x = inputs[0][..., 1:, :]  # the huge values of a window's first token would decide all
        x = x.reshape(-1, layer.in_features)
        if len(x):
            weight = self.factors.undone(name, layer.packed.dequantize().cpu()).to(x)
            error = relative_error(dense.linear(x, weight), dense.linear(x, original.weight))
            self.errors[name].append(error**2)
