"""What the parts of the GPU check share. This needs only torch."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Record = dict[str, Any]  # figures for JSON; `passed` is False, or `error` is set, if it failed
Cases = Iterator[tuple[str, Callable[[], Record]]]  # what a part yields: names, and their work


@contextmanager
def measured(device: torch.device) -> Iterator[Record]:
    """A record that gets the `seconds` and the `peak_gpu_bytes` of the code within."""
    record: Record = {}
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    start = time.perf_counter()
    yield record
    torch.cuda.synchronize(device)
    record["seconds"] = time.perf_counter() - start
    record["peak_gpu_bytes"] = torch.cuda.max_memory_allocated(device)
