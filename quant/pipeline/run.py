"""A run, from top to bottom."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from filelock import FileLock

from quant.config import Multirun, RunConfig
from quant.memory import reset_peak, retry_on_oom, return_freed_memory, reusing_memory
from quant.pipeline.phase import Phase
from quant.pipeline.preflight import preflight
from quant.pipeline.results import finished_results, planned_results
from quant.pipeline.state import Run
from quant.results import RunResults
from quant.summary import describe_plan
from quant.utils.console import Fallbacks, say
from quant.utils.devices import Runtime
from quant.utils.distributed import process_group
from quant_kernels.precision import float32_products, int16_products


@torch.no_grad()
@float32_products()
def execute(config: RunConfig, multirun: Multirun | None = None) -> RunResults:
    """Plan, quantize, save, load again and score. The phases are listed in phases/__init__.py."""
    reset_peak()
    fallbacks = Fallbacks()
    with process_group() as group:
        plan = preflight(config, multirun is not None, group, fallbacks)
        run = Run(plan, group, fallbacks)
        if config.dry_run:
            return planned_results(run)
        if multirun and (results := finished_results(run)):
            say(f"{plan.out} is finished already.")
            return results
        if run.journal.finished():
            say(f"{run.journal.checkpoint} is finished already, and is not quantized again.")
        else:
            say(describe_plan(planned_results(run), with_modules=True))

        *quantization, evaluation = plan.phases
        with (
            return_freed_memory(plan.forecast.memory_is_tight),
            reusing_memory(),
            int16_products(plan.source.runtime.int16_products),
            run.journal.claimed(waits=multirun is not None),
            run.tracker.started(run.journal, multirun.name if multirun else None),
        ):
            run.journal.store_tokens(plan.calibration)
            with _once_in_a_multirun(run, multirun):
                work, length = partial(_run_phases, run, quantization), plan.seqlen
                retry_on_oom(work, plan.source.runtime, length, "Quantizing", fallbacks, group)
            evaluation.run(run)
        return run.results


def _run_phases(run: Run, phases: list[Phase], runtime: Runtime) -> None:
    """Each phase skips what the journal holds, so this both resumes a run and retries it."""
    run.start(runtime)
    is_saved = run.journal.finished() is not None
    try:
        for phase in phases:
            if phase.always_runs or not is_saved:
                phase.run(run)
    finally:
        run.activations = None  # so that a retry finds their memory free


@contextmanager
def _once_in_a_multirun(run: Run, multirun: Multirun | None) -> Iterator[None]:
    """Of jobs that differ only in their evaluation one quantizes, while the others wait for it."""
    if not (multirun and multirun.varies_eval):
        yield
        return
    name, parent = run.plan.out.name, run.plan.out.parent.parent
    with FileLock(parent / f".{name}.lock") if run.group.rank == 0 else nullcontext():
        if other := run.journal.take_over(each / name for each in parent.glob("*/")):
            say(f"{other} has this checkpoint, so it is not quantized again.")
        yield
