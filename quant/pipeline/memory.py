"""Memory budgets, and where activations go under them."""

import ctypes
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from quant.config import CommonConfig
from quant.console import size
from quant.devices import Runtime
from quant.errors import Refusal

HEADROOM = 0.8  # the share of spare memory that is handed out: allocators waste the rest
MARGIN = 0.08  # of `max_memory`, that activations leave free: the other needs are only estimates
ALLOWANCE = 2**29  # activations in host memory without `max_memory`, so that the peak stays flat
LIBRARIES = 96 * 2**20  # code and scratch that the host's libraries bring in when first used
GPU_SLACK = 384 * 2**20  # for cuBLAS's workspace, kernels and the allocator's gaps
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_IS_SPARING = ContextVar("is_sparing", default=False)
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def reset_peak() -> None:
    """Forget earlier jobs of this process. Only Linux can; elsewhere the peak is the process's."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release() -> None:
    """Hand freed memory back, which the C library and torch would keep for themselves."""
    trim()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def trim() -> None:
    if glibc := _glibc():
        glibc.malloc_trim(0)


@contextmanager
def no_waste(wanted: bool) -> Iterator[None]:
    """Give every large tensor pages of its own, which go back to the system when it is freed.

    glibc's heap otherwise holds some 40% more than is in use. This makes a run up to half slower.
    """
    glibc = _glibc() if wanted and not _IS_SPARING.get() else None
    if glibc:
        glibc.mallopt(_MMAP_THRESHOLD, 2**20)
        _IS_SPARING.set(True)
    try:
        yield
    finally:
        if glibc:  # the values that it would have settled on by itself
            glibc.mallopt(_MMAP_THRESHOLD, 2**25)
            glibc.mallopt(_TRIM_THRESHOLD, 2**26)
            _IS_SPARING.set(False)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep the heap's freed pages until the next `trim`. Each block would fault them in again."""
    glibc = None if _IS_SPARING.get() else _glibc()
    if glibc:
        glibc.mallopt(_MMAP_THRESHOLD, 2**25)
        glibc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        if glibc:
            glibc.mallopt(_TRIM_THRESHOLD, 2**26)


def solving_sparingly(inputs: int) -> AbstractContextManager[None]:
    """A wide matrix's scratch grows step by step, which would leave a Hessian's worth of holes."""
    return no_waste(inputs >= 8192)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _host_limit() -> int:
    """What this process could grow to: its part of the free memory, within a container's limit."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    limits = [resident_bytes() + psutil.virtual_memory().available // processes]
    for file in map(Path, _CGROUP_LIMITS):
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text) // processes)
    return min(limits)


@dataclass
class Budget:
    """The bytes that are still free on the host, and on the GPU if the model runs on one."""

    runtime: Runtime
    host: int
    gpu: int
    allowance: float  # of the host's, for activations
    refuses: bool = True  # once work has begun, it is better to try than to give up
    margin: int = 0  # of the host's

    @classmethod
    def measure(cls, config: CommonConfig, runtime: Runtime, fresh: bool = False) -> "Budget":
        """What is free now. `fresh` is before any work, and allows for the libraries' first use."""
        trim()
        host = min(config.max_memory or sys.maxsize, _host_limit()) - resident_bytes()
        if fresh:
            host -= LIBRARIES
        gpu = _gpu_room(config, runtime.device) - GPU_SLACK if runtime.device.type == "cuda" else 0
        allowance = math.inf if config.max_memory else ALLOWANCE * runtime.dtype.itemsize
        margin = int(MARGIN * (config.max_memory or 0))
        return cls(runtime, host, gpu, allowance, refuses=fresh, margin=margin)

    @property
    def on_device(self) -> int:
        return self.gpu if self.runtime.device.type == "cuda" else self.host

    @property
    def _spare(self) -> float:
        return HEADROOM * (self.host - self.margin)

    def reserve(self, count: int, purpose: str, kind: str | None = None) -> None:
        """Set aside memory for work that cannot go elsewhere, by default on the model's device."""
        on_gpu = (kind or self.runtime.device.type) == "cuda"
        key, free = ("max_gpu_memory", self.gpu) if on_gpu else ("max_memory", self.host)
        if self.refuses and count and count > free:
            raise Refusal(
                f"{purpose} needs about {size(count)} more than is in use, and {key} leaves "
                f"{size(max(free, 0))}. Raise {key} or free some memory; a lower seqlen or "
                "eval.seqlen, and method=gptq, need less."
            )
        if on_gpu:
            self.gpu -= count
        else:
            self.host -= count

    def place(self, count: int) -> torch.device | None:
        """The fastest place with room for `count` bytes of activations; None is the disk."""
        if self.runtime.device.type == "cuda" and self.hold(count, 1):
            return self.runtime.device
        if self.runtime.keeps_activations and count <= min(self._spare, self.allowance / 12):
            self.host -= count
            self.allowance -= count
            return torch.device("cpu")
        return None

    def hold(self, each: int, wanted: int) -> int:
        """Set aside room on the model's device for up to `wanted` of a size. Returns how many."""
        on_host = self.runtime.device.type == "cpu"
        spare = min(self._spare, self.allowance) if on_host else HEADROOM * self.gpu
        count = min(wanted, int(max(spare, 0) / max(each, 1))) * self.runtime.keeps_activations
        self.reserve(count * each, "Keeping activations")
        return count


def _gpu_room(config: CommonConfig, device: torch.device) -> int:
    used = torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used
    return min(free, (config.max_gpu_memory or sys.maxsize) - used)
