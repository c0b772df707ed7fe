"""Memory budgets, and where activations go under them."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from quant.config import CommonConfig
from quant.console import size
from quant.errors import Refusal

HEADROOM = 0.8  # the share of spare memory that is handed out: allocators waste the rest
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


def _host_limit() -> int:
    """What this process could grow to: free memory, within a container's limit."""
    limits = [resident_bytes() + psutil.virtual_memory().available]
    for file in map(Path, _CGROUP_LIMITS):
        if file.is_file() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


@dataclass
class Budget:
    """The bytes that are still free on the host, and on the GPU if the model runs on one."""

    device: torch.device
    host: int
    gpu: int

    @classmethod
    def measure(cls, config: CommonConfig, device: torch.device) -> "Budget":
        host = min(config.max_memory or sys.maxsize, _host_limit()) - resident_bytes()
        if device.type != "cuda":
            return cls(device, host, 0)
        used = torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - used
        return cls(device, host, min(free, (config.max_gpu_memory or sys.maxsize) - used))

    @property
    def on_device(self) -> int:
        return self.gpu if self.device.type == "cuda" else self.host

    def reserve(self, count: int, purpose: str) -> None:
        """Set aside memory on the model's device for work that cannot go elsewhere."""
        key = "max_gpu_memory" if self.device.type == "cuda" else "max_memory"
        if count > self.on_device:
            raise Refusal(
                f"{purpose} needs about {size(count)} more than is in use, and {key} leaves "
                f"{size(max(self.on_device, 0))}. Raise {key}, free some memory, or lower seqlen."
            )
        if self.device.type == "cuda":
            self.gpu -= count
        else:
            self.host -= count

    def place(self, count: int) -> torch.device | None:
        """The fastest place with room for `count` bytes of activations; None is the disk."""
        if count <= HEADROOM * self.gpu:
            self.gpu -= count
            return self.device
        if count <= HEADROOM * self.host:
            self.host -= count
            return torch.device("cpu")
        return None
