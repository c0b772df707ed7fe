"""A run's short verdict on its own checkpoint. `quant.doctor` gives the long one."""

import math
from typing import Any

import torch

from quant.model import LazyModel
from quant.model.lazy import linear_layer
from quant.results import Health, Score
from quant.utils.devices import Runtime
from quant_eval.diagnosis import relative_error
from quant_kernels import dense

_BATCHES = (1, 9, 70)  # one batch size for each code path of the kernels
_TOLERANCE = 0.04  # the kernels may round activations to int8 or to bfloat16


def assess(model: LazyModel, scores: dict[str, Score]) -> Health:
    """Judge a checkpoint by its kernels and by its `scores` on each dataset."""
    if fault := kernel_fault(model, model.runtime):
        return Health(verdict="broken", detail=fault[1])
    compared = {name: score for name, score in scores.items() if score.has_baseline}
    if not compared:
        detail = "The file loads and its kernels agree, but no text was scored."
        return Health(verdict="unmeasured", detail=detail)
    for name, score in compared.items():
        if score.perplexity is None or math.isnan(score.perplexity):
            detail = f"On {name} its logits are NaN, and the float model's are not."
            return Health(verdict="broken", detail=detail)
    kl = {name: math.inf if score.kl is None else score.kl for name, score in compared.items()}
    worst = max(compared, key=lambda name: (compared[name].is_poor, kl[name]))
    score, ratio = compared[worst], compared[worst].ratio
    detail = f"On {worst}, {ratio:,.2f} times the float perplexity, and a KL of {kl[worst]:.3f}."
    return Health(verdict="poor" if score.is_poor else "healthy", detail=detail)


def kernel_fault(model: LazyModel, runtime: Runtime) -> tuple[str, str] | None:
    """The first matrix on which the back end disagrees with plain torch, and the evidence.

    One matrix of each shape and scheme is multiplied with random inputs.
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
        weight = packed.read([name])[name]
        layer = linear_layer(weight, None, backend)
        x = torch.randn(max(_BATCHES), weight.inputs, generator=generator).to(runtime.dtype)
        expected = torch.cat(
            [dense.linear(x.float(), rows) for rows in layer.dequantized_runs()], 1
        )
        layer.to(runtime.device)
        for batch in _BATCHES:
            found = layer(x[:batch].to(runtime.device))
            error = relative_error(found.float().cpu(), expected[:batch])
            if math.isnan(error) or error > _TOLERANCE:
                return name, f"At batch {batch}, the {backend} kernel is {error:.0%} off on {name}."
    return None
