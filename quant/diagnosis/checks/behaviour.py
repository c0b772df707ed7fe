"""Run a short text through the checkpoint and its reference, one block at a time."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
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
from quant.diagnosis.findings import Findings, ProbeScore, Remedy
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
    model: LazyModel,
    reference: LazyModel | None,
    factors: Factors,
    in_float16: bool,
    findings: Findings,
) -> ProbeScore:
    """The scores, with each packed matrix's error on the inputs that the reference gives it.

    If `in_float16`, an activation that would overflow float16 is a finding.
    """
    models = [model, reference] if reference else [model]
    windows = _probe_windows(models[-1].tokenizer, model)
    device = model.runtime.device
    activations = [
        ModelEnds(each, "front").embed(windows, BatchStore(device, device, model.folder))
        for each in models
    ]
    hooks = _Hooks(factors, in_float16, findings)
    for index, prefix in enumerate(progress(model.block_names, "Behaviour")):
        blocks = [each.block(index) for each in models]
        with hooks.attached(prefix, *blocks):
            for each, block in zip(activations, blocks, strict=True):
                each.advance(block, index)

    ends = [ModelEnds(each, "back") for each in models]
    hidden = [torch.cat(list(each.hidden))[:, :-1] for each in activations]
    scorer = Scorer()
    for number, window in enumerate(windows):
        wanted: Iterable[Any] = (
            ends[1].logit_chunks(hidden[1][number]) if reference else repeat(None)
        )
        scorer.add_window(window[1:], ends[0].logit_chunks(hidden[0][number]), wanted)
    errors = {name: fmean(batches) for name, batches in hooks.errors.items()}
    return ProbeScore(**scorer.result(), layer_errors=errors)


def _probe_windows(tokenizer: Tokenizer, model: LazyModel) -> Tensor:
    """Token ids [windows, length] of plain English, which fit the model whatever the tokenizer."""
    manual = " ".join(map(str, python_manual().documents()))
    text = " ".join(manual[:20_000].split())
    length = min(_LENGTH, model.context or _LENGTH)
    tokens = torch.tensor(encode(tokenizer, text)[: _WINDOWS * length])
    return tokens.view(-1, length) % model.vocab_size


@dataclass
class _Hooks:
    """Forward hooks that report the first output out of range, and each packed layer's error."""

    factors: Factors
    in_float16: bool
    findings: Findings
    errors: dict[str, list[float]] = field(default_factory=dict)  # ‖ΔY‖² / ‖Y‖², for each batch

    def attached(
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
            if not self.findings.has("not_finite"):
                evidence = f"The output of {name} is not finite, even in float32."
                self.findings.add("not_finite", name, evidence)
        elif self.in_float16 and peak > _HALF_MAX and not self.findings.has("float16_overflow"):
            evidence = f"The output of {name} reaches {peak:.3g}; float16 ends at {_HALF_MAX:.0f}."
            self.findings.add("float16_overflow", name, evidence, Remedy.WIDER_DTYPE)

    def _measure(
        self, name: str, layer: PackedLinear, original: Any, inputs: Any, _output: Tensor
    ) -> None:
        x = inputs[0][..., 1:, :]  # the first token's massive activations would dominate
        x = x.reshape(-1, layer.in_features)
        if len(x):
            weight = self.factors.undone(name, layer.packed.dequantize().cpu()).to(x)
            error = relative_error(dense.linear(x, weight), dense.linear(x, original.weight))
            self.errors.setdefault(name, []).append(error**2)
