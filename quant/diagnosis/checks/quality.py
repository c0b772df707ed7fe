"""Judge a model whose files are intact. If it is still poor, its grid is too coarse."""

from collections import Counter

from quant.diagnosis.checkpoint import Checkpoint
from quant.diagnosis.findings import Findings, ProbeScore, Remedy
from quant.model.lazy import LazyModel
from quant.solver import Scheme

_WORST = 5  # matrices that a finding lists


def judge_quality(
    checkpoint: Checkpoint, model: LazyModel, score: ProbeScore, findings: Findings
) -> None:
    evidence = _evidence(score, model.vocab_size)
    if evidence is None:
        return
    schemes = list(model.packed.schemes.values()) if model.packed else []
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
    if usual.group_size == -1 or usual.group_size > 32:
        settings.append("groupsize=32")
    if not checkpoint.was_solved_with("refinement"):
        settings.append("method=plus")
    if worst:
        rules = ",".join(f"{name}:8" for name in worst[:3])
        settings.append(f"overrides=[{rules}]")
    return settings
