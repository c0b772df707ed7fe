"""What results.json holds. docs/formats.md explains its keys."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from quant.errors import Refusal
from quant.model.download import commit_of
from quant.pipeline.plan import Plan
from quant.results import RunResults
from quant.utils import distributed
from quant.utils.cache import tensor_digest
from quant.utils.checksums import write_output
from quant.utils.console import Fallbacks
from quant.utils.devices import dtype_name
from quant.utils.files import to_json
from quant_eval.runs import SCHEMA

Results = dict[str, Any]


def planned(plan: Plan, fallbacks: Fallbacks) -> Results:
    """The results that are known before any work."""
    runtime = plan.source.runtime
    return {
        "schema": SCHEMA,
        "config": plan.config.model_dump(by_alias=True, mode="json"),
        "identity": plan.journal.identity,
        "model_commit": commit_of(plan.source.folder),
        "environment": {
            "python": platform.python_version(),
            "platform": platform.platform(),
            **{name: version(name) for name in ("quant", "torch", "transformers")},
            "device": str(runtime.device),
            "dtype": dtype_name(runtime.dtype),
            "threads": torch.get_num_threads(),
            "world_size": distributed.world_size(),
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


def save(plan: Plan, results: Results, fallbacks: Fallbacks) -> None:
    write_output(plan.journal.out, "results.json", to_json(results).encode(), fallbacks)


def _saved(plan: Plan) -> Results:
    """Empty if the file is absent or damaged. `save` keeps a damaged one beside the new one."""
    try:
        return RunResults.read(plan.journal.out / "results.json").as_dict()
    except Refusal:
        return {}


def earlier_scores(plan: Plan) -> Results:
    """What this run measured when it was run before. It stays unless it is measured again."""
    earlier = _saved(plan)
    return {key: earlier[key] for key in ("eval", "samples", "tasks") if key in earlier}


def of_finished_job(plan: Plan) -> Results | None:
    """The results of a sweep's job that has run to its end, and was scored as it would be now."""
    earlier = _saved(plan) if plan.journal.checkpoint.exists() else {}
    if earlier.get("health", {}).get("verdict", "broken") == "broken":
        return None
    if earlier["config"].get("eval") != plan.config.eval.model_dump():
        return None
    for name, test_set in plan.test_sets.items():
        if earlier["eval"].get(name, {}).get("fingerprint") != tensor_digest(test_set.windows):
            return None
    return earlier
