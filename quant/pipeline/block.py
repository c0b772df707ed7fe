"""Quantizing one block: for each stage, gather statistics, solve, and put the result in place."""

from typing import Any

from torch import Tensor

from quant import solver
from quant.console import Fallbacks
from quant.errors import Refusal, some
from quant.formats import gptq
from quant.pipeline.passes import Passes
from quant.pipeline.preflight import Plan
from quant.pipeline.replay import Stream
from quant.pipeline.survey import Stage

Record = dict[str, Any]


def quantize_block(
    plan: Plan, index: int, stream: Stream | None, keep: int, fallbacks: Fallbacks
) -> tuple[dict[str, Tensor], list[Record]]:
    """The block's packed tensors and a record of each matrix. Moves `stream` past the block."""
    source, method, stages = plan.source, plan.method, plan.blocks[index].stages
    block, prefix = source.block(index), source.block_names[index]
    keep = keep if method.true_sequential else 0
    passes = Passes(block, index, source.matrices(index), stream, keep) if stream else None
    tensors: dict[str, Tensor] = {}
    records: list[Record] = []

    for together in [[stage] for stage in stages] if method.true_sequential else [stages]:
        for stage, statistics in _gather(passes, together).items():
            names = [f"{prefix}.{name}" for name in stage]
            hessian = statistics.hessian() if statistics else None
            if passes and not statistics:
                fallbacks.add("rtn", f"No token reached {some(names)}: rounded to nearest.")
            curvature = _factor(hessian, method, some(names), fallbacks)
            for name, local in zip(names, stage, strict=True):
                layer: Any = block.get_submodule(local)
                weight = layer.weight.float()
                result = solver.solve(
                    weight, curvature, plan.scheme, method, source.runtime.backend.name
                )
                rounded = result.dequantize()
                if not rounded.isfinite().all():
                    raise Refusal(f"The weights of {name} are too large for float16 scales.")
                records.append(
                    {
                        "name": name,
                        "bits": plan.scheme.bits,
                        "damping": curvature.damping if curvature else None,
                        "attempts": curvature.attempts if curvature else 0,
                        "dead_inputs": 0
                        if hessian is None
                        else int((hessian.diagonal() == 0).sum()),
                        "error": solver.relative_error(weight, rounded, hessian),
                    }
                )
                tensors |= gptq.tensors(name, result.pack(plan.scheme.bits), plan.scheme)
                layer.weight.copy_(rounded)
    if passes:
        passes.finish()
    return tensors, records


def _gather(passes: Passes | None, stages: list[Stage]) -> dict[Stage, solver.Statistics | None]:
    """The statistics of each stage's input, summed in the order of the batches."""
    found: dict[Stage, solver.Statistics | None] = dict.fromkeys(stages)
    if passes is None:
        return found
    for batch in range(len(passes.stream)):
        for stage in stages:
            if (y := passes.inputs(batch, stage[0])) is not None:
                statistics = found[stage] = found[stage] or solver.Statistics(y.shape[1], y.device)
                statistics.add(y)
        passes.release(batch)
    return found


def _factor(
    hessian: Tensor | None, method: solver.Method, names: str, fallbacks: Fallbacks
) -> solver.Curvature | None:
    """The curvature that the named matrices share, or None if they are rounded to nearest."""
    if hessian is None:
        return None
    if not hessian.isfinite().all():
        raise Refusal(
            f"The inputs of {names} hold a NaN or an infinity, which no damping can mend. "
            "If the model runs in float16, use dtype=float32."
        )
    if method.rounding is None:
        return None
    if dead := int((hessian.diagonal() == 0).sum()):
        fallbacks.add("dead", f"{dead} inputs of {names} were always 0: rounded to nearest.")
    try:
        curvature = solver.factor(hessian, method.damp, method.order)
    except solver.SingularHessian as error:
        fallbacks.add("rtn", f"The Hessian of {names} is {error}: rounded to nearest.")
        return None
    if curvature.attempts > 1:
        fallbacks.add("damping", f"The Hessian of {names} needed damping {curvature.damping:g}.")
    return curvature
