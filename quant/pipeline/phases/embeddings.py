"""Quantizing the embedding and the head, once the blocks are done."""

from quant import solver
from quant.blockwise.replay import Activations, ModelEnds
from quant.memory import estimates
from quant.memory.budget import Budget
from quant.pipeline.phases.pooling import pooled
from quant.pipeline.phases.solving import Task, solve_stage
from quant.pipeline.plan import Plan
from quant.utils.console import Fallbacks


def quantize_outer(
    plan: Plan, stream: Activations | None, fallbacks: Fallbacks
) -> dict[str, solver.Solution]:
    """A head, or an embedding that is also the head, is solved on the head's inputs.

    An embedding of its own has no inputs but its rows' numbers, so it is rounded to nearest.
    """
    source, device = plan.source, plan.source.runtime.device
    solutions: dict[str, solver.Solution] = {}
    tables = source.embedding_name, *source.other_embeddings, source.head_name
    for name in filter(plan.schemes.__contains__, tables):
        shell = ModelEnds(source, "back" if name == source.head_name else "front")
        weight = shell.model.get_parameter(f"{name}.weight").data
        found = {}
        is_shared = name == source.embedding_name and source.is_tied and not plan.unties()
        if stream and (name == source.head_name or is_shared):
            room = Budget.measure(plan.config, source.runtime).gpu
            where = estimates.placement(source, *estimates.table(source, plan.method), room)
            found[name] = solver.Statistics(weight.shape[1], where.solving)
            for hidden in stream.hidden:
                found[name].add(shell.head_inputs(hidden))
        task = Task({name: weight}, pooled(found, device).get(name))
        solutions |= solve_stage(plan, task, fallbacks)
        del shell, weight, task
    return solutions
