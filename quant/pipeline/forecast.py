"""A run's peak memory, disk space and time, from its phases, before it starts."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quant.errors import Refusal
from quant.memory import Budget, estimates, resident_bytes
from quant.memory.budget import GPU_SLACK, LIBRARIES
from quant.pipeline.phase import Phase
from quant.pipeline.plan import Workload
from quant.results import Forecast
from quant.utils.console import size

WASTE, MOST_WASTE = 0.42, 2**30  # what the allocator holds beyond what is in use


def forecast(work: Workload, phases: Sequence[Phase]) -> Forecast:
    """Refuses a run that would not fit in memory."""
    start = Budget.measure(work.config, work.source.runtime, fresh=True)
    left = [replace(start) for _ in phases]
    for phase, budget in zip(phases, left, strict=True):
        phase.memory(work, budget)
    left.append(replace(start))
    left[-1].reserve(estimates.verification_bytes(work.source), "Checking the model")

    host = start.host - min(budget.host for budget in left)
    gpu = GPU_SLACK + start.gpu - min(budget.gpu for budget in left)
    is_tight = 2 * host > start.host
    host += 0 if is_tight else min(int(WASTE * host), MOST_WASTE)
    *quantizing, evaluating = (phase.seconds(work) for phase in phases)
    return Forecast(
        memory_bytes=resident_bytes() + LIBRARIES + host,
        memory_is_tight=is_tight,
        gpu_memory_bytes=gpu if work.source.runtime.device.type == "cuda" else 0,
        seconds={"quantize": sum(quantizing), "evaluate": evaluating},
    )


def check_disk(work: Workload, phases: Sequence[Phase], out: Path) -> None:
    uses = [phase.disk(work) for phase in phases]
    needed = sum(use.kept for use in uses) + max(use.scratch for use in uses)
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    written = sum(file.stat().st_size for file in out.glob("journal/*.safetensors"))
    if (free := shutil.disk_usage(nearest).free) < needed - written:
        raise Refusal(
            f"The run needs {size(needed)} at {out}, and {size(free)} is free. "
            "Make room, or choose another out."
        )
