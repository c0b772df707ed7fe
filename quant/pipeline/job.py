"""A run, from top to bottom."""

import platform
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from quant.config import RunConfig
from quant.console import Fallbacks, say
from quant.errors import Refusal, first_line
from quant.files import read_json, write_json
from quant.formats import open_model
from quant.pipeline.entries import save_checkpoint
from quant.pipeline.memory import peak_resident_bytes, reset_peak
from quant.pipeline.own_text import with_own_text
from quant.pipeline.plan import Plan
from quant.pipeline.preflight import preflight
from quant.pipeline.sampling import samples
from quant.pipeline.scoring import score_all
from quant.pipeline.tracking import Tracker
from quant.pipeline.walk import walk
from quant.pipeline.widths import allocated
from quant.summary import describe_plan

SCHEMA = 1  # of results.json


@torch.no_grad()
def execute(config: RunConfig, out_is_parent: bool = False) -> dict[str, Any]:
    """Quantize, save, load again and score. Returns what results.json holds."""
    reset_peak()
    fallbacks = Fallbacks()
    with _memory_errors_explained():
        plan = preflight(config, out_is_parent, fallbacks)
        results = _planned(plan, fallbacks)
        if config.dry_run:
            return results
        say(describe_plan(results))

        out = plan.journal.out
        with plan.journal.claimed(), closing(Tracker(config, out, fallbacks)) as tracker:
            plan = allocated(with_own_text(plan, fallbacks), fallbacks)
            results = _planned(plan, fallbacks) | _quantize(plan, tracker, fallbacks)
            results |= _earlier_scores(out / "results.json")
            results["peak_memory_bytes"] = peak_resident_bytes()
            write_json(out / "results.json", results)  # so that a failed evaluation loses nothing

            start = time.perf_counter()
            runtime = plan.source.runtime
            dtype = str(runtime.dtype).removeprefix("torch.")
            packed = open_model(str(plan.journal.checkpoint), config.device, dtype, config.backend)
            results["eval"] |= score_all(
                packed, plan.source, plan.test_sets, config, out, fallbacks
            )
            results["samples"] = (
                samples(packed, config.eval, config, fallbacks) or results["samples"]
            )
            results["seconds"]["evaluate"] = time.perf_counter() - start
            results["peak_memory_bytes"] = peak_resident_bytes()
            tracker.results(results)
            write_json(out / "results.json", results)
    return results


def _planned(plan: Plan, fallbacks: Fallbacks) -> dict[str, Any]:
    """The results that are known before any work."""
    runtime = plan.source.runtime
    return {
        "schema": SCHEMA,
        "config": plan.config.model_dump(by_alias=True, mode="json"),
        "identity": plan.journal.identity,
        "environment": {
            "python": platform.python_version(),
            "platform": platform.platform(),
            **{name: version(name) for name in ("quant", "torch", "transformers")},
            "device": str(runtime.device),
            "dtype": str(runtime.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
        },
        "backend": runtime.backend.name,
        "backend_detail": runtime.backend.detail,
        "out": str(plan.journal.out),
        "checkpoint": str(plan.journal.checkpoint),
        "plan": plan.summary(),
        "bits_per_weight": plan.stored_bits() / plan.weight_count(),
        "calibration": plan.calibration.record,
        "fallbacks": fallbacks.records,
        "eval": {},
        "samples": [],
    }


def _earlier_scores(path: Path) -> dict[str, Any]:
    """What this run measured when it was run before. It stays unless it is measured again."""
    earlier = read_json(path) if path.exists() else {}
    return {key: earlier[key] for key in ("eval", "samples") if key in earlier}


def _quantize(plan: Plan, tracker: Tracker, fallbacks: Fallbacks) -> dict[str, Any]:
    """Make the checkpoint, or as much of it as an earlier run left undone."""
    records = plan.journal.finished() or []
    resumed = len(records)
    if not records:
        for record, was_done in walk(plan, fallbacks):
            records.append(record)
            resumed += was_done
            tracker.block(record)
        with plan.journal.closing(records):
            save_checkpoint(plan)
    for record in records:
        for note in record["fallbacks"]:
            fallbacks.add(**note)
    return {
        "resumed_blocks": min(resumed, len(plan.blocks)),
        "seconds": {"quantize": sum(record["seconds"] for record in records)},
        "layers": [layer for record in records for layer in record["layers"]],
    }


@contextmanager
def _memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_memory and "DefaultCPUAllocator" not in str(error):  # torch has no class for it
            raise
        raise Refusal(
            f"Out of memory ({first_line(error)}). Finished blocks are kept: run again with a "
            "lower max_memory or max_gpu_memory, which moves activations out."
        ) from error
