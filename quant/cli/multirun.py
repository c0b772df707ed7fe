"""What a job knows of the Hydra multirun that it belongs to.

Functions import Hydra themselves, so that `--help` answers at once.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path
from typing import Any

from quant.config import Multirun, RunConfig
from quant.utils.files import cache_folder, digest


def _multirun() -> Any:
    """The `hydra` section of this job's config; None outside a multirun."""
    from hydra.core.hydra_config import HydraConfig
    from hydra.types import RunMode

    is_multirun = HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN
    return HydraConfig.get() if is_multirun else None


def in_multirun() -> bool:
    return _multirun() is not None


def job_number() -> int:
    return _multirun().job.num


def current(config: RunConfig) -> Multirun | None:
    """The multirun of the job with this `config`; None outside one."""
    if not in_multirun():
        return None
    varies_eval = Path(config.out or "").name == _eval_folder(config)
    return Multirun(f"sweep-{Path(_multirun().sweep.dir).name}", varies_eval)


def _eval_folder(config: RunConfig) -> str:
    return f"eval-{digest(config.eval.model_dump())[:8]}"


def separate_by_eval(config: RunConfig, overrides: list[str]) -> RunConfig:
    """`config`, with an `out` of its own if the multirun's `overrides` vary an `eval` key.

    A job's folder is named by the run's identity, which leaves the evaluation out. Such jobs
    would overwrite each other's scores. They still quantize only once, and share the checkpoint.
    """
    from hydra.core.override_parser.overrides_parser import OverridesParser

    if not in_multirun():
        return config
    in_experiment = _multirun().sweeper.get("params") or {}
    axes = [*overrides, *(f"{key}={values}" for key, values in in_experiment.items())]
    for axis in OverridesParser.create().parse_overrides(axes):
        if axis.is_sweep_override() and axis.key_or_group.partition(".")[0] == "eval":
            out = Path(config.out or "outputs", _eval_folder(config))
            return config.model_copy(update={"out": str(out)})
    return config


@contextmanager
def claim_gpu(device: str, count: int) -> Iterator[str]:
    """The device for a job. Each of joblib's jobs waits for a free one of `count` GPUs.

    Slurm and torchrun hand out GPUs themselves.
    """
    from filelock import FileLock, Timeout

    is_joblib = in_multirun() and "joblib" in str(_multirun().launcher.get("_target_"))
    if not (is_joblib and device in ("auto", "cuda") and count > 1):
        yield device
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "all")
    folder = cache_folder() / "gpus" / visible.replace("/", "-")
    folder.mkdir(parents=True, exist_ok=True)
    for index in cycle(range(count)):
        lock = FileLock(folder / str(index))
        with suppress(Timeout):
            lock.acquire(timeout=0.1)
            break
    try:
        yield f"cuda:{index}"
    finally:
        lock.release()
