"""Calling the solver, with every retry and fallback put on record."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from quant import solver
from quant.errors import Refusal, some
from quant.memory.allocator import solving_sparingly
from quant.pipeline.plan import Plan
from quant.solver.batch import Matrices, can_batch
from quant.utils import distributed
from quant.utils.console import Fallbacks


@dataclass(frozen=True)
class Task:
    """The matrices that share an input, by full name, and the rest of what `solver.solve` takes."""

    weights: dict[str, Tensor]
    statistics: solver.Statistics | None  # None rounds them to nearest
    ties: Tensor | None = None
    fishers: Sequence[Tensor | None] = ()

    def matrices(self, plan: Plan) -> Matrices:
        return [(weight, plan.schemes[name]) for name, weight in self.weights.items()]


def solve_stage(plan: Plan, task: Task, fallbacks: Fallbacks) -> dict[str, solver.Solution]:
    method, runtime, statistics = plan.method, plan.source.runtime, task.statistics
    matrices, solutions = task.matrices(plan), None
    if statistics:
        _check_inputs(plan, [task], fallbacks)
        backend = runtime.backend.name if statistics.device == runtime.device else "auto"
        try:
            with solving_sparingly(len(statistics.hessian())):
                solutions = solver.solve(
                    matrices,
                    statistics,
                    method,
                    task.ties,
                    task.fishers,
                    backend,
                    distributed.Workers(),
                )
        except solver.SingularHessian as error:
            note = f"The Hessian of {some(task.weights)} is {error}: rounded to nearest."
            fallbacks.add("rtn", note)
    solutions = solutions or [solver.nearest(*matrix, method.grid) for matrix in matrices]
    if solutions[0].attempts > 1:
        note = f"The Hessian of {some(task.weights)} needed damping {solutions[0].damping:g}."
        fallbacks.add("damping", note)
    return _checked(plan, dict(zip(task.weights, solutions, strict=True)))


def solve_stages(plan: Plan, tasks: list[Task], fallbacks: Fallbacks) -> dict[str, solver.Solution]:
    """Several experts' tasks of one kind, as a batch where they can be."""
    batch = [
        task
        for task in tasks
        if task.statistics
        and can_batch(task.matrices(plan))
        and all(f is None for f in task.fishers)
    ]
    solutions: dict[str, solver.Solution] = {}
    if len(batch) > 1:
        _check_inputs(plan, batch, fallbacks)
        with suppress(solver.SingularHessian):  # alone, each gets the damping that it needs
            found = solver.solve_batch(
                [task.matrices(plan) for task in batch],
                [task.statistics for task in batch if task.statistics],
                plan.method,
                batch[0].ties,
                plan.source.runtime.backend.name,
                distributed.Workers(),
            )
            for task, own in zip(batch, found, strict=True):
                solutions |= dict(zip(task.weights, own, strict=True))
            solutions = _checked(plan, solutions)
    for task in tasks:
        if not task.weights.keys() <= solutions.keys():
            solutions |= solve_stage(plan, task, fallbacks)
    return solutions


def _check_inputs(plan: Plan, tasks: list[Task], fallbacks: Fallbacks) -> None:
    diagonals = torch.stack([t.statistics.sums["inputs"].diagonal() for t in tasks if t.statistics])
    for task, diagonal in zip(tasks, diagonals.cpu(), strict=True):
        names = some(task.weights)
        if not diagonal.isfinite().all():
            raise Refusal(
                f"The inputs of {names} hold a NaN or an infinity, which no damping can mend. "
                "If the model runs in float16, use dtype=float32."
            )
        if plan.method.rounding and (dead := int((diagonal == 0).sum())):
            fallbacks.add("dead", f"{dead} inputs of {names} were always 0: rounded to nearest.")


def _checked(plan: Plan, solutions: dict[str, solver.Solution]) -> dict[str, solver.Solution]:
    """The solutions on the model's device."""
    sums = torch.stack([solution.quantized.scales.sum() for solution in solutions.values()])
    is_finite = dict(zip(solutions, sums.isfinite().tolist(), strict=True))
    if not all(is_finite.values()):
        names = some(name for name in solutions if not is_finite[name])
        raise Refusal(f"The weights of {names} are too large for float16 scales. Skip them.")
    return {name: each.to(plan.source.runtime.device) for name, each in solutions.items()}
