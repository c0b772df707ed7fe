"""Quantizing the embedding and the head, once the blocks are done."""

from quant import solver
from quant.console import Fallbacks
from quant.pipeline.block import solve_stage
from quant.pipeline.plan import Plan
from quant.pipeline.replay import Shell, Stream


def quantize_outer(
    plan: Plan, stream: Stream | None, fallbacks: Fallbacks
) -> dict[str, solver.Solution]:
    """A head, or an embedding that is also the head, is solved on the head's inputs.

    An embedding of its own has no inputs but its rows' numbers, so it is rounded to nearest.
    """
    source, shell = plan.source, Shell(plan.source)
    solutions: dict[str, solver.Solution] = {}
    for name in filter(plan.schemes.__contains__, (source.embedding_name, source.head_name)):
        weight = shell.model.get_parameter(f"{name}.weight").float()
        statistics = None
        if stream and (name == source.head_name or (source.is_tied and not plan.unties())):
            statistics = solver.Statistics(weight.shape[1], weight.device)
            for hidden in stream.hidden:
                statistics.add(shell.head_inputs(hidden))
        solutions |= solve_stage(plan, {name: weight}, statistics, fallbacks)
    return solutions
