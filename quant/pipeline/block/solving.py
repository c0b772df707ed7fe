"""Calling the solver, with every retry and fallback put on record."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from quant import solver
from quant.errors import Refusal, some
from quant.memory import return_freed_memory
from quant.solver import Method, Scheme, Solution
from quant.solver.batch import can_batch
from quant.utils.console import Fallbacks
from quant.utils.devices import Runtime
from quant.utils.distributed import ProcessGroup

# From so many inputs on, the solver's growing scratch would leave a Hessian's worth of holes.
WIDE = 8192


@dataclass(frozen=True)
class Task:
    """The matrices that share an input, by full name, and the rest of what `solver.solve` takes."""

    matrices: dict[str, tuple[Tensor, Scheme]]
    statistics: solver.Statistics | None  # None rounds them to nearest
    ties: Tensor | None = None
    fishers: Sequence[Tensor | None] = ()

    @property
    def can_batch(self) -> bool:
        is_guided = any(fisher is not None for fisher in self.fishers)
        return bool(self.statistics) and not is_guided and can_batch([*self.matrices.values()])


@dataclass(frozen=True)
class StageSolver:
    """The method, and where it runs."""

    method: Method
    runtime: Runtime
    group: ProcessGroup
    fallbacks: Fallbacks

    def solve(self, task: Task) -> dict[str, Solution]:
        matrices, names, solutions = [*task.matrices.values()], some(task.matrices), None
        if statistics := task.statistics:
            self._check_inputs([task])
            is_here = statistics.device == self.runtime.device
            how = task.ties, task.fishers, self.runtime.backend.name if is_here else "auto"
            try:
                with return_freed_memory(len(statistics.hessian()) >= WIDE):
                    solutions = solver.solve(matrices, statistics, self.method, *how, self.group)
            except solver.SingularHessian as error:
                self.fallbacks.add("rtn", f"The Hessian of {names} is {error}: rounded to nearest.")
        plain = self.method.grid, None, self.method.transform, self.runtime.backend.name, self.group
        solutions = solutions or [solver.nearest(w, scheme, *plain) for w, scheme in matrices]
        if solutions[0].attempts > 1:
            note = f"The Hessian of {names} needed damping {solutions[0].damping:g}."
            self.fallbacks.add("damping", note)
        return self._checked(dict(zip(task.matrices, solutions, strict=True)))

    def solve_all(self, tasks: list[Task]) -> dict[str, Solution]:
        """Several experts' tasks of one kind, as a batch where they can be."""
        batch = [task for task in tasks if task.can_batch]
        solutions: dict[str, Solution] = {}
        if len(batch) > 1:
            self._check_inputs(batch)
            matrices = [[*task.matrices.values()] for task in batch]
            statistics = [task.statistics for task in batch if task.statistics]
            how = batch[0].ties, self.runtime.backend.name, self.group
            with suppress(solver.SingularHessian):  # alone, each gets the damping that it needs
                found = solver.solve_batch(matrices, statistics, self.method, *how)
                for task, own in zip(batch, found, strict=True):
                    solutions |= dict(zip(task.matrices, own, strict=True))
                solutions = self._checked(solutions)
        for task in tasks:
            if not task.matrices.keys() <= solutions.keys():
                solutions |= self.solve(task)
        return solutions

    def _check_inputs(self, tasks: list[Task]) -> None:
        diagonals = [task.statistics.sums["inputs"].diagonal() for task in tasks if task.statistics]
        for task, diagonal in zip(tasks, torch.stack(diagonals).cpu(), strict=True):
            names = some(task.matrices)
            if not diagonal.isfinite().all():
                raise Refusal(
                    f"The inputs of {names} hold a NaN or an infinity, which no damping can fix. "
                    "If the model runs in float16, use dtype=float32."
                )
            if self.method.rounding and (dead := int((diagonal == 0).sum())):
                note = f"{dead} inputs of {names} were always 0: rounded to nearest."
                self.fallbacks.add("dead", note)

    def _checked(self, solutions: dict[str, Solution]) -> dict[str, Solution]:
        """The solutions on the model's device."""
        totals = torch.stack([solution.quantized.scales.sum() for solution in solutions.values()])
        is_finite = dict(zip(solutions, totals.isfinite().tolist(), strict=True))
        if not all(is_finite.values()):
            names = some(name for name in solutions if not is_finite[name])
            raise Refusal(f"The weights of {names} are too large for float16 scales. Skip them.")
        return {name: each.to(self.runtime.device) for name, each in solutions.items()}
