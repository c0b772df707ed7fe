"""A run, from top to bottom."""

import platform
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from quant import team
from quant.config import RunConfig
from quant.console import Fallbacks, say
from quant.devices import dtype_name
from quant.errors import Refusal
from quant.files import read_json, write_json
from quant.formats import open_model
from quant.formats.card import write_card
from quant.pipeline.checkpoint import follow_side_files, save_checkpoint
from quant.pipeline.health import assess
from quant.pipeline.memory import no_waste, peak_resident_bytes, release, reset_peak
from quant.pipeline.own_text import with_own_text
from quant.pipeline.plan import Plan
from quant.pipeline.preflight import preflight
from quant.pipeline.retreat import with_retreats
from quant.pipeline.sampling import samples
from quant.pipeline.scoring import score_all
from quant.pipeline.tasks import task_scores
from quant.pipeline.tracking import Tracker
from quant.pipeline.walk import walk
from quant.pipeline.widths import allocated
from quant.summary import describe_plan
from quant.tensor_files import tensor_digest

SCHEMA = 1  # of results.json


@torch.no_grad()
def execute(config: RunConfig, out_is_parent: bool = False) -> dict[str, Any]:
    """Quantize, save, load again and score. Returns what results.json holds."""
    reset_peak()
    fallbacks = Fallbacks()
    with team.joined():
        plan = preflight(config, out_is_parent, fallbacks)
        if config.dry_run:
            return _planned(plan, fallbacks)
        if out_is_parent and (results := team.lead(lambda: _finished_job(plan))):
            say(f"{plan.journal.out} is finished already.")
            return results
        say(describe_plan(_planned(plan, fallbacks), with_modules=True))

        with (
            no_waste(plan.forecast["memory_is_tight"]),
            plan.journal.claimed(waits=out_is_parent),
            closing(Tracker(config, plan.journal, fallbacks)) as tracker,
        ):
            work = _Quantization(tracker, fallbacks)
            length = max(plan.calibration.windows.shape[1], 1)
            results = with_retreats(
                lambda runtime: work(plan.on(runtime)),
                plan.source.runtime,
                length,
                "Quantizing",
                fallbacks,
            )
            return team.lead(lambda: _evaluate(plan, results, tracker, fallbacks))


def _evaluate(
    plan: Plan, results: dict[str, Any], tracker: Tracker, fallbacks: Fallbacks
) -> dict[str, Any]:
    """Add the figures of the saved checkpoint to `results`, and write them."""
    config, out, start = plan.config, plan.journal.out, time.perf_counter()
    results |= _earlier_scores(out / "results.json")
    results["peak_memory_bytes"] = peak_resident_bytes()
    write_json(out / "results.json", results)  # so that a failed evaluation loses nothing

    dtype = dtype_name(plan.source.runtime.dtype)
    packed = open_model(str(plan.journal.checkpoint), config.device, dtype, config.backend)
    results["eval"] |= score_all(packed, plan.source, plan.test_sets, config, out, fallbacks)
    written = samples(packed, plan.source, config.eval, config, fallbacks)
    results["samples"] = written or results["samples"]
    results["tasks"] |= task_scores(packed, plan.source, config.eval, config, fallbacks)
    results["health"] = assess(packed, results["eval"])
    results["seconds"]["evaluate"] = time.perf_counter() - start
    results["peak_memory_bytes"] = peak_resident_bytes()
    write_card(plan.journal.checkpoint, plan.choice.target, results)
    write_json(out / "results.json", results)
    tracker.results(results)
    write_json(out / "results.json", results)  # with wandb's failure, if it failed
    if results["health"]["verdict"] == "broken":
        raise Refusal(
            f"{results['health']['detail']} The checkpoint is kept. Find the cause with "
            f"`quant doctor checkpoint={out} reference={config.model}`."
        )
    return results


def _finished_job(plan: Plan) -> dict[str, Any] | None:
    """The results of a sweep's job that has run to its end, and was scored as it would be now."""
    path = plan.journal.out / "results.json"
    earlier = read_json(path) if plan.journal.checkpoint.exists() and path.exists() else {}
    if earlier.get("health", {}).get("verdict", "broken") == "broken":
        return None
    tokens = {name: score.get("fingerprint") for name, score in earlier["eval"].items()}
    is_same = all(tokens.get(k) == tensor_digest(v.windows) for k, v in plan.test_sets.items())
    return (
        earlier if is_same and earlier["config"]["eval"] == plan.config.eval.model_dump() else None
    )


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
            "dtype": dtype_name(runtime.dtype),
            "threads": torch.get_num_threads(),
            "world_size": team.size(),
        },
        "backend": runtime.backend.name,
        "backend_detail": runtime.backend.detail,
        "out": str(plan.journal.out),
        "checkpoint": str(plan.journal.checkpoint),
        "plan": plan.summary(),
        "bits_per_weight": plan.choice.target.bits_per_weight(plan.source, plan.schemes),
        "calibration": plan.calibration.record,
        "fallbacks": fallbacks.records,
        "eval": {},
        "samples": [],
        "tasks": {},
    }


def _earlier_scores(path: Path) -> dict[str, Any]:
    """What this run measured when it was run before. It stays unless it is measured again."""
    earlier = read_json(path) if path.exists() else {}
    return {key: earlier[key] for key in ("eval", "samples", "tasks") if key in earlier}


class _Quantization:
    """Makes the checkpoint, or as much of it as is left undone. A retreat calls it again."""

    def __init__(self, tracker: Tracker, fallbacks: Fallbacks) -> None:
        self.tracker, self.fallbacks, self.first_note = tracker, fallbacks, len(fallbacks.records)
        self.records: list[dict[str, Any]] = []
        self.resumed = 0

    def __call__(self, plan: Plan) -> dict[str, Any]:
        fallbacks, records = self.fallbacks, self.records
        plan = allocated(with_own_text(plan, fallbacks), fallbacks)
        if finished := plan.journal.finished():
            records[:], self.resumed = finished, len(finished)
        else:
            for index, (record, was_done) in enumerate(walk(plan, fallbacks, self.first_note)):
                if index == len(records):
                    records.append(record)
                    self.resumed += was_done
                    self.tracker.block(record, was_done)
            release()
            plan.journal.close(records, lambda: save_checkpoint(plan))
        team.lead(lambda: follow_side_files(plan, fallbacks))
        for note in (note for record in records for note in record["fallbacks"]):
            fallbacks.add(**note)
        return _planned(plan, fallbacks) | {
            "resumed_blocks": min(self.resumed, len(plan.source.block_names)),
            "seconds": {"quantize": sum(record["seconds"] for record in records)},
            "layers": [layer for record in records for layer in record["layers"]],
        }
