"""Choose the device, the dtype and the back end that a model runs with."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from quant.errors import Refusal
from quant.utils.console import say
from quant.utils.cuda_driver import unusable_gpu
from quant_kernels import Backend, BackendUnavailable, choose_backend
from quant_kernels.dense import has_fast_bfloat16, linear
from quant_kernels.precision import int16_products

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}
_say_once = cache(say)


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    backend: Backend
    converts_on_device: bool = False  # whether the device holds a weight in two types as it loads
    # What a retry after an OOM may change:
    keeps_activations: bool = True
    batch_tokens: int | None = None
    solves_on_host: bool = False
    # Where float32 only stands in for the model's 16-bit type, products need no more than that:
    int16_products: bool = False

    def batch_size(self, length: int) -> int:
        """Windows per batch. It affects float rounding, so it ignores the memory budget."""
        return max(1, (self.batch_tokens or _BATCH_TOKENS[self.device.type]) // length)


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def choose_runtime(device: str, dtype: str, backend: str, stored: torch.dtype) -> Runtime:
    """Resolve the three settings, for a model whose weights are `stored` in that type."""
    place = _device(device)
    if dtype != "auto" and dtype not in DTYPES:
        raise Refusal(f"There is no dtype={dtype}. Choose from auto, {', '.join(DTYPES)}.")
    try:
        kernels = choose_backend(backend, place)
    except BackendUnavailable as error:
        raise Refusal(f"backend={backend} cannot run: {error} Or use backend=auto.") from None
    if note := idle_gpu_note(device):
        _say_once(f"note: {note}")
    if backend == "auto" and kernels.name == "reference":
        _say_once(f"note: The back end is {kernels.detail}")
    kind = DTYPES.get(dtype) or _fast_dtype(stored, place)
    converts = place.type == "cpu" and kind != stored
    is_stand_in = converts and dtype == "auto" and stored.itemsize <= 2
    return Runtime(place, kind, kernels, converts, int16_products=is_stand_in)


def is_oom(error: BaseException) -> bool:
    """torch has no class for the host's allocator, nor for those of cuBLAS and oneDNN."""
    signs = "DefaultCPUAllocator", "ALLOC_FAILED", "out of memory", "bad_alloc"
    known = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return known or any(sign in str(error) for sign in signs)


def idle_gpu_note(device: str) -> str | None:
    """What to tell a user whose `device=auto` gives the CPU although there is a GPU."""
    if device == "auto" and not torch.cuda.is_available() and (reason := unusable_gpu()):
        return f"{reason} Until then, this runs on the CPU."
    return None


@contextmanager
def within_cpu_quota(cgroups: Path = Path("/sys/fs/cgroup")) -> Iterator[None]:
    """torch starts a thread for each of the host's cores, however few a container may use."""
    before = threads = torch.get_num_threads()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroups / f).read_text() for f in files).split())
            if "OMP_NUM_THREADS" not in os.environ and quota > 0:
                threads = min(threads, math.ceil(quota / period))
    if threads == before:
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise Refusal(f"There is no device={name}. Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise Refusal(f"device={name} is not supported. Use cpu, cuda or cuda:N.")
    # torch counts GPUs by NVML, which also lists those that its CUDA is too new for.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count and (reason := unusable_gpu()):
        raise Refusal(f"device={name} cannot be used. {reason} Or use device=cpu.")
    if (device.index or 0) >= count:
        raise Refusal(f"device={name}, but torch sees {count} GPUs. Use device=cpu.")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _fast_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """The stored type where it is fast, else float32: never one with a narrower range."""
    if stored == torch.bfloat16 and has_fast_bfloat16(device):
        return stored
    return stored if stored == torch.float16 and device.type == "cuda" else torch.float32


@cache
def product_speed(device: torch.device, dtype: torch.dtype, int16: bool = False) -> float:
    """The FLOP/s of a matrix product, as measured now."""
    side = 4096 if device.type == "cuda" else 768
    square, seconds = torch.ones(side, side, dtype=dtype, device=device), [0.0]
    while len(seconds) < 7 and sum(seconds) < 0.3:
        start = time.perf_counter()
        with int16_products(int16):
            float(linear(square, square)[0, 0])
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds[1:])
