"""The memory that is free, and how much of it a step may take."""

import math
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from quant.config import CommonConfig
from quant.errors import Refusal
from quant.memory.allocator import resident_bytes, trim
from quant.utils.console import size
from quant.utils.devices import Runtime

HEADROOM = 0.8  # the share of spare memory that is handed out: allocators waste the rest
MARGIN = 0.08  # of `max_memory`, that activations leave free: the other needs are only estimates
ALLOWANCE = 2**29  # activations in host memory without `max_memory`, so that the peak stays flat
LIBRARIES = 96 * 2**20  # code and scratch that the host's libraries bring in when first used
GPU_SLACK = 384 * 2**20  # for cuBLAS's workspace, kernels and the allocator's gaps
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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

    def reserve_if_it_fits(self, count: int, instead_of: int = 0) -> bool:
        """For work that has a slower way, which takes the `instead_of` bytes reserved already."""
        if fits := count <= HEADROOM * (self.on_device + instead_of):
            self.reserve(max(count - instead_of, 0), "Keeping the model in memory")
        return fits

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

    def has_room_for_weights(self, count: int) -> bool:
        """Whether a whole model fits on its device. `allowance` bounds only activations."""
        return bool(replace(self, allowance=math.inf).hold(count, 1))


def _gpu_room(config: CommonConfig, device: torch.device) -> int:
    used = torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used
    return min(free, (config.max_gpu_memory or sys.maxsize) - used)
