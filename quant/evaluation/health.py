"""A run's short verdict on its own checkpoint. `quant.doctor` gives the long one."""

import math
from typing import Any

import torch

from quant.model.lazy import LazyModel
from quant.results import Score
from quant.utils.devices import Runtime
from quant_eval.diagnosis import relative_error
from quant_kernels import PackedLinear, PackedWeight, dense

_BATCHES = (1, 9, 70)  # one for each path of the kernels
_TOLERANCE = 0.04  # they may round activations to int8 or to bfloat16


def assess(model: LazyModel, scores: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """`verdict` is healthy, poor, broken, or unmeasured if no text was scored. `detail` says why.

    `scores` are by dataset. In those read back from JSON, a figure that is not finite is None.
    """
    if fault := kernel_fault(model, model.runtime):
        _, evidence = fault
        return {"verdict": "broken", "detail": evidence}

    compared = {name: score for name, score in scores.items() if _has_baseline(score)}
    if not compared:
        detail = "The file loads and its kernels agree, but no text was scored."
        return {"verdict": "unmeasured", "detail": detail}
    for name, score in compared.items():
        if score["perplexity"] is None or math.isnan(score["perplexity"]):
            detail = f"On {name} its logits are NaN, and the float model's are not."
            return {"verdict": "broken", "detail": detail}

    def kl(name: str) -> float:
        return math.inf if compared[name]["kl"] is None else compared[name]["kl"]

    poor = [name for name, score in compared.items() if Score(**score).is_poor]
    worst = max(poor or compared, key=kl)
    ratio = compared[worst]["perplexity"] / compared[worst]["float_perplexity"]
    detail = f"On {worst}, {ratio:,.2f} times the float perplexity, and a KL of {kl(worst):.3f}."
    return {"verdict": "poor" if poor else "healthy", "detail": detail}


def _has_baseline(score: dict[str, Any]) -> bool:
    baseline = score.get("float_perplexity")
    return baseline is not None and math.isfinite(baseline)


def kernel_fault(model: LazyModel, runtime: Runtime) -> tuple[str, str] | None:
    """The first matrix on which the back end disagrees with plain torch, and the evidence.

    One matrix of each shape and scheme is tried.
    """
    packed = model.packed
    backend = runtime.backend.name
    if packed is None or backend == "reference":
        return None
    first_of_kind: dict[Any, str] = {}
    for name, shape in model.block_shapes.items():
        if name in packed.names:
            first_of_kind.setdefault((shape, packed.schemes[name]), name)
    generator = torch.Generator().manual_seed(0)
    for name in first_of_kind.values():
        errors = _kernel_errors(packed.read([name])[name], runtime, generator)
        for batch, error in errors.items():
            if math.isnan(error) or error > _TOLERANCE:
                return name, f"At batch {batch}, the {backend} kernel is {error:.0%} off on {name}."
    return None


def _kernel_errors(
    weight: PackedWeight, runtime: Runtime, generator: torch.Generator
) -> dict[int, float]:
    """By batch size, the relative error of the back end's product with random inputs."""
    layer = PackedLinear(weight, backend=runtime.backend.name).to(runtime.device)
    x = torch.randn(max(_BATCHES), weight.inputs, generator=generator).to(runtime.dtype)
    pieces = [dense.linear(x.float(), rows.dequantize()) for rows in weight.row_runs()]
    expected = torch.cat(pieces, dim=1)
    errors = {}
    for batch in _BATCHES:
        found = layer(x[:batch].to(runtime.device))
        errors[batch] = relative_error(found.float().cpu(), expected[:batch])
    return errors
