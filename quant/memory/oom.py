"""Recovery from an OOM that the plan did not foresee: give up some speed, and try again."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch

from quant.errors import Refusal, first_line
from quant.memory.allocator import release
from quant.utils.console import Fallbacks
from quant.utils.devices import Runtime, is_oom
from quant.utils.distributed import ProcessGroup
from quant_kernels import choose_backend

T = TypeVar("T")


def _frugal_runtimes(runtime: Runtime, length: int) -> Iterator[tuple[Runtime, str]]:
    """Ever leaner ways to run windows of `length`. Only the first gives the same bits."""
    runtime = replace(runtime, keeps_activations=False)
    yield runtime, "activations moved out"
    if runtime.batch_size(length) > 1:
        runtime = replace(runtime, batch_tokens=1)
        yield runtime, "one window at a time"
    if runtime.device.type == "cuda":
        yield replace(runtime, solves_on_host=True), "the solver on the host"
        host = torch.device("cpu")
        yield replace(runtime, device=host, backend=choose_backend("auto", host)), "all on the host"


def retry_on_oom(
    work: Callable[[Runtime], T],
    runtime: Runtime,
    length: int,
    step: str,
    fallbacks: Fallbacks,
    group: ProcessGroup | None = None,
) -> T:
    """`work`, which must be able to start again, in the first way that fits.

    One rank of a `group` cannot start again by itself, so with several an OOM ends the run.
    """
    options = _frugal_runtimes(runtime, length) if not group or group.world_size == 1 else iter(())
    while True:
        try:
            return work(runtime)
        except (MemoryError, RuntimeError) as error:
            if not is_oom(error):
                raise
            cause = first_line(error)
        gc.collect()  # outside the handler, whose traceback holds the tensors
        release()
        if (option := next(options, None)) is None:
            raise Refusal(
                f"{step} ran out of memory ({cause}). What was finished is kept: free some memory, "
                "or run again with a lower max_memory or max_gpu_memory."
            )
        runtime, change = option
        fallbacks.add("memory", f"{step} ran out of memory, and went on with {change}.")
