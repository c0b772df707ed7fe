"""What a job knows of the Hydra sweep that it is a part of."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from quant.files import cache_folder


def in_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def sweep_name() -> str | None:
    """What all jobs of one sweep have in common, wherever they run."""
    return f"sweep-{Path(HydraConfig.get().sweep.dir).name}" if in_sweep() else None


@contextmanager
def own_gpu(device: str, count: int) -> Iterator[str]:
    """The device for a job. Each of joblib's jobs takes a free one of `count` GPUs.

    Slurm and torchrun hand out GPUs themselves.
    """
    is_shared = in_sweep() and "joblib" in str(HydraConfig.get().launcher.get("_target_"))
    if not (is_shared and device in ("auto", "cuda") and count > 1):
        yield device
        return
    folder = (
        cache_folder() / "gpus" / os.environ.get("CUDA_VISIBLE_DEVICES", "all").replace("/", "-")
    )
    folder.mkdir(parents=True, exist_ok=True)
    locks = [FileLock(folder / str(index)) for index in range(count)]
    while not (held := next((lock for lock in locks if _acquired(lock)), None)):
        pass
    try:
        yield f"cuda:{locks.index(held)}"
    finally:
        held.release()


def _acquired(lock: FileLock) -> bool:
    with suppress(Timeout):
        lock.acquire(timeout=0.1)
    return lock.is_locked
