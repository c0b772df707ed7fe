"""A run's short verdict on its own checkpoint. `quant.doctor` gives the long one."""

import math
from typing import Any

import torch

from quant.devices import Runtime
from quant.source.model import Source
from quant.summary import POOR
from quant_eval.diagnosis import relative_error
from quant_kernels import PackedLinear, dense

_BATCHES = (1, 9, 70)  # one for each path of the kernels
_TOLERANCE = 0.04  # they may round activations to int8 or to bfloat16


def is_poor(score: dict[str, Any]) -> bool:
    """A KL of log 2 is what doubles a perplexity, on text that the reference itself would write."""
    return score["kl"] > math.log(POOR) or score["perplexity"] > POOR * score["float_perplexity"]


def kernel_fault(model: Source, runtime: Runtime) -> tuple[str, str] | None:
    """The first matrix on which the back end disagrees with plain torch, and the evidence.

    One matrix of each shape and size is tried.
    """
    if model.packed is None or runtime.backend.name == "reference":
        return None
    generator, kinds = torch.Generator().manual_seed(0), dict[Any, str]()
    for name in (name for name in model.block_shapes if name in model.packed.names):
        kinds.setdefault((model.shapes[name], model.packed.schemes[name]), name)
    for name in kinds.values():
        weight = model.packed.read([name])[name]
        layer = PackedLinear(weight, backend=runtime.backend.name).to(runtime.device)
        x = torch.randn(max(_BATCHES), weight.inputs, generator=generator).to(runtime.dtype)
        expected = torch.cat(
            [dense.linear(x.float(), run.dequantize()) for run in weight.row_runs()], 1
        )
        for batch in _BATCHES:
            error = relative_error(
                layer(x[:batch].to(runtime.device)).float().cpu(), expected[:batch]
            )
            if not error <= _TOLERANCE:
                backend = runtime.backend.name
                return name, f"At batch {batch}, the {backend} kernel is {error:.0%} off on {name}."
    return None


def assess(model: Source, scores: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """`verdict` is healthy, poor, broken, or unmeasured if no text was scored."""
    compared = {
        k: v for k, v in scores.items() if math.isfinite(v.get("float_perplexity") or math.nan)
    }
    failed = [
        k for k, v in compared.items() if v["perplexity"] is None or math.isnan(v["perplexity"])
    ]
    if fault := kernel_fault(model, model.runtime):
        verdict, detail = "broken", fault[1]
    elif failed:
        verdict, detail = (
            "broken",
            f"On {failed[0]} its logits are NaN, and the float model's are not.",
        )
    elif not compared:
        verdict, detail = (
            "unmeasured",
            "The file loads and its kernels agree, but no text was scored.",
        )
    else:
        name = max(compared, key=lambda name: compared[name]["kl"])
        ratio = compared[name]["perplexity"] / compared[name]["float_perplexity"]
        verdict = "poor" if any(map(is_poor, compared.values())) else "healthy"
        detail = (
            f"On {name}, {ratio:,.2f} times the float perplexity, and a KL of "
            f"{compared[name]['kl']:.3f}."
        )
    return {"verdict": verdict, "detail": detail}
