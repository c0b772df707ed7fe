"""Run a short text through the checkpoint and its reference, and judge the scores."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from quant.blockwise import BatchStore, ModelEnds
from quant.data.named import python_manual
from quant.diagnosis.checkpoint import Checkpoint
from quant.diagnosis.checks.rescaling import Factors
from quant.diagnosis.findings import Findings, ProbeScore, Remedy
from quant.model import LazyModel
from quant.model.tokenizer import Tokenizer, encode
from quant.solver import Scheme, Trellis
from quant.utils.console import progress
from quant.utils.files import cache_folder
from quant_eval.diagnosis import relative_error
from quant_eval.perplexity import Scorer
from quant_kernels import QuantizedLinear, dense

_WINDOWS = 2
_LENGTH = 256
_HALF_MAX = torch.finfo(torch.half).max
_WORST = 5  # matrices that a finding lists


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
        ModelEnds(each, "front").embed(windows, BatchStore(device, device, cache_folder()))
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
        wanted: Any = ends[1].logit_chunks(hidden[1][number]) if reference else repeat(None)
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
            if original is not None and isinstance(module, QuantizedLinear):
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
        self, name: str, layer: QuantizedLinear, original: Any, inputs: Any, _output: Tensor
    ) -> None:
        x = inputs[0][..., 1:, :]  # the first token's massive activations would dominate
        x = x.reshape(-1, layer.in_features)
        if len(x):
            weight = self.factors.undone(name, layer.packed.dequantize().cpu()).to(x)
            error = relative_error(dense.linear(x, weight), dense.linear(x, original.weight))
            self.errors.setdefault(name, []).append(error**2)


def judge_quality(
    checkpoint: Checkpoint, model: LazyModel, score: ProbeScore, findings: Findings
) -> None:
    """Judge a model whose files are intact. If it is still poor, its grid is too coarse."""
    evidence = _evidence(score, model.vocab_size)
    if evidence is None:
        return
    schemes = [
        *checkpoint.decoded.values(),
        *(model.packed.schemes if model.packed else {}).values(),
    ]
    has_reference = score.kl is not None
    is_low_bit = any(scheme.bits <= 3 for scheme in schemes)
    if not (is_low_bit or (schemes and has_reference)):
        findings.add("unexplained", None, evidence, Remedy.ADD_REFERENCE)
        return
    errors = score.layer_errors
    worst = sorted(errors, key=errors.__getitem__, reverse=True)[:_WORST]
    if worst:
        costs = ", ".join(f"{name} ({errors[name]:.0%})" for name in worst)
        evidence += f" The largest errors, as shares of their outputs' energy, are in {costs}."
    changes = " or ".join(_finer_settings(checkpoint, schemes, worst)) or "more bits in overrides"
    finding = findings.add("too_coarse", None, evidence, Remedy.FINER_GRID)
    finding.modules, finding.detail = worst, changes


def _evidence(score: ProbeScore, vocab_size: int) -> str | None:
    """Why the model counts as poor, if it does."""
    assert score.perplexity is not None
    if score.kl is None:
        # Trained models stay far below this, and chance is the vocabulary's size.
        if vocab_size < 1000 or score.perplexity < vocab_size**0.55:
            return None
        return f"Its perplexity on plain English is {score.perplexity:,.0f}, for no known reason."
    if not score.is_poor:
        return None
    return (
        f"Its perplexity is {score.perplexity:,.1f} against the reference's "
        f"{score.float_perplexity:,.1f}, and KL is {score.kl:.2f}, but the file is intact."
    )


def _finer_settings(checkpoint: Checkpoint, schemes: list[Scheme], worst: list[str]) -> list[str]:
    """Settings of `quant.run`, any one of which would give a better model."""
    [(usual, _)] = Counter(schemes).most_common(1)
    settings = []
    if usual.bits < 8:
        settings.append(f"wbits={usual.bits + 1 if usual.bits < 4 else 8}")
    is_trellis = isinstance(usual.codebook, Trellis)
    if not is_trellis and (usual.group_size == -1 or usual.group_size > 32):
        settings.append("groupsize=32")
    if not checkpoint.was_solved_with("target" if is_trellis else "refinement"):
        settings.append("method=plus")
    if worst:
        rules = ",".join(f"{name}:8" for name in worst[:3])
        settings.append(f"overrides=[{rules}]")
    return settings
