"""Quantizing the embeddings and the LM head, once the blocks are done."""

from quant.blockwise import ModelEnds
from quant.memory import Budget, estimates
from quant.pipeline import Phase, Run, Workload, duration, entries
from quant.pipeline.block.hessians import all_reduced
from quant.pipeline.block.solving import Task
from quant.pipeline.journal import Entry
from quant.solver import Solution, Statistics


class Embeddings(Phase):
    """Leaves one entry after the last block's, which is empty if all these stay in float.

    Its memory counts as the sequential pass's, whose activations it holds.
    """

    name = "embeddings"

    def seconds(self, work: Workload) -> float:
        """Only a trellis's search takes long enough to count."""
        return duration.search_seconds(work, work.source.shapes.keys() - work.source.block_shapes)

    def run(self, run: Run) -> None:
        source, schemes, index = run.source, run.schemes.by_name, len(run.source.block_names)
        entry = resumed = run.journal.read(index)
        if entry is None:
            run.journal.forget(first_block=index)
            solutions: dict[str, Solution] = {}
            for name in (source.embedding_name, *source.other_embeddings, source.head_name):
                solutions |= _solve(run, name) if name in schemes else {}
            record = run.new_record(entries.to_layers(solutions, schemes))
            entry = Entry(entries.to_tensors(solutions, schemes), record)
            run.journal.write(index, entry)
        run.log(index, entry.record, resumed is not None)


def _solve(run: Run, name: str) -> dict[str, Solution]:
    """An LM head, or an embedding that is also the head, is solved on the head's inputs.

    An embedding of its own has no inputs but the token ids, so it is rounded to nearest.
    """
    source, runtime, schemes = run.source, run.source.runtime, run.schemes.by_name
    ends = ModelEnds(source, "back" if name == source.head_name else "front")
    weight = ends.model.get_parameter(f"{name}.weight").data
    is_tied = source.is_tied and source.head_name not in schemes
    found = {}
    if run.activations and name == (source.embedding_name if is_tied else source.head_name):
        room = Budget.measure(run.plan.config, runtime).gpu
        devices = estimates.solver_devices(runtime, *estimates.head(source, run.plan.method), room)
        found[name] = Statistics(weight.shape[1], devices.solving)
        for hidden in run.activations.quantized.hidden:
            found[name].add(ends.head_inputs(hidden))
    statistics = all_reduced(found, run.group, runtime.device).get(name)
    return run.solver.solve(Task({name: (weight, schemes[name])}, statistics))
