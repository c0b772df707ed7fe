"""What to do when memory runs out in spite of the plan: give something up, and go on."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch

from quant.errors import Refusal, first_line
from quant.memory.allocator import release
from quant.utils import distributed
from quant.utils.console import Fallbacks
from quant.utils.devices import Runtime
from quant_kernels import choose_backend

T = TypeVar("T")


def _retreats(runtime: Runtime, length: int) -> Iterator[tuple[Runtime, str]]:
    """Ever more frugal ways to run windows of `length`. Only the first keeps every sum's order."""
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
    work: Callable[[Runtime], T], runtime: Runtime, length: int, step: str, fallbacks: Fallbacks
) -> T:
    """`work`, which must be able to start again, in the first way that fits.

    One of several processes cannot start again by itself, so there a lack of memory ends the run.
    """
    retreats = _retreats(runtime, length) if distributed.world_size() == 1 else iter(())
    while True:
        try:
            return work(runtime)
        except (MemoryError, RuntimeError) as error:
            if not _is_lack_of_memory(error):
                raise
            cause = first_line(error)
        gc.collect()  # outside the handler, whose traceback holds the tensors
        release()
        if (retreat := next(retreats, None)) is None:
            raise Refusal(
                f"{step} ran out of memory ({cause}). What was finished is kept: free some memory, "
                "or run again with a lower max_memory or max_gpu_memory."
            )
        runtime, change = retreat
        fallbacks.add("memory", f"{step} ran out of memory, and went on with {change}.")


def _is_lack_of_memory(error: BaseException) -> bool:
    """torch has no class for the host's allocator, nor for those of cuBLAS and oneDNN."""
    signs = "DefaultCPUAllocator", "ALLOC_FAILED", "out of memory", "bad_alloc"
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or any(sign in str(error) for sign in signs)
