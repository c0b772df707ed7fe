"""A run's `RunResults`: those of its plan, those of its quantization, and those that it saved."""

import math
import platform
import re
from collections import Counter, defaultdict
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch

from quant.errors import Refusal
from quant.formats.rounding_summary import describe_rounding
from quant.memory import peak_resident_bytes
from quant.model import ModelSpec
from quant.model.download import commit_of
from quant.pipeline.schemes import Schemes
from quant.pipeline.state import Run
from quant.pipeline.unapplied import note_unapplied
from quant.results import CalibrationSummary, ModuleSummary, Note, PlanSummary, RunResults
from quant.solver import Trellis
from quant.utils.cache import tensor_digest
from quant.utils.checksums import write_output
from quant.utils.devices import dtype_name
from quant.utils.files import folder_bytes, to_json
from quant.version import __version__
from quant_eval.runs import SCHEMA


def planned_results(run: Run) -> RunResults:
    """The results that are known before any work."""
    plan, runtime = run.plan, run.source.runtime
    backend = replace(plan, source=run.source).backend  # which an OOM may have changed
    results = RunResults(
        schema=SCHEMA,
        config=plan.config.model_dump(by_alias=True, mode="json"),
        identity=plan.identity,
        model_commit=commit_of(plan.source.folder),
        environment={
            "python": platform.python_version(),
            "platform": platform.platform(),
            "quant": __version__,
            **{name: version(name) for name in ("torch", "transformers")},
            "device": str(runtime.device),
            "dtype": dtype_name(runtime.dtype),
            "threads": torch.get_num_threads(),
            "world_size": plan.world_size,
        },
        backend=backend.name,
        backend_detail=backend.detail,
        out=str(plan.out),
        checkpoint=str(run.journal.checkpoint),
        plan=_summary(run),
        bits_per_weight=run.schemes.format.bits_per_weight(plan.source, run.schemes.by_name),
        calibration=CalibrationSummary(**run.calibration.record),
        fallbacks=_notes(run),
        eval={},
        samples=[],
        tasks={},
    )
    inputs = (scheme.activations for scheme in run.schemes.by_name.values())
    simulated = plan.config.abits, plan.config.kv_bits
    if rounding := describe_rounding(inputs, run.schemes.cache, *simulated):
        results.activations = rounding
    return results


def quantized_results(run: Run) -> RunResults:
    """With the layers and the costs, and with whatever an earlier run of this command measured."""
    layers = [layer for record in run.records for layer in record.layers]
    done = replace(run.plan, schemes=run.schemes, calibration=run.calibration)
    note_unapplied(done, layers, run.fallbacks)
    results = planned_results(run)
    results.layers = layers
    results.resumed_blocks = min(run.resumed, len(run.source.block_names))
    results.seconds = {"quantize": sum(record.seconds for record in run.records)}
    results.peak_memory_bytes = peak_resident_bytes()
    results.checkpoint_bytes = folder_bytes(run.journal.checkpoint)
    if earlier := _saved(run):
        results.eval, results.samples, results.tasks = earlier.eval, earlier.samples, earlier.tasks
    return results


def save_results(run: Run, results: RunResults) -> None:
    results.fallbacks = _notes(run)
    write_output(run.plan.out, "results.json", to_json(results.as_dict()).encode(), run.fallbacks)


def finished_results(run: Run) -> RunResults | None:
    """Those of a multirun's job that has run to its end, and was scored as it would be now."""

    def read() -> dict[str, Any] | None:
        earlier = _saved(run) if run.journal.checkpoint.exists() else None
        if not (earlier and earlier.health) or earlier.health.verdict == "broken":
            return None
        scored = {name: score.fingerprint for name, score in earlier.eval.items()}
        texts = {name: tensor_digest(each.windows) for name, each in run.plan.test_sets.items()}
        is_same = earlier.config.get("eval") == run.plan.config.eval.model_dump()
        return earlier.as_dict() if is_same and texts.items() <= scored.items() else None

    return RunResults(**found) if (found := run.group.on_rank_zero(read)) else None


def _notes(run: Run) -> list[Note]:
    return [Note(**note) for note in run.fallbacks.records]


def _saved(run: Run) -> RunResults | None:
    """None if the file is absent or damaged. `save_results` keeps a damaged one beside the new."""
    try:
        return RunResults.read(run.plan.out / "results.json")
    except Refusal:
        return None


def _summary(run: Run) -> PlanSummary:
    source, schemes = run.plan.source, run.schemes
    floats = sum(source.weights.expected[name].numel() for name in schemes.float_names(source))
    quantized = sum(math.prod(source.shapes[name]) for name in schemes.by_name)
    counts = Counter(scheme.bits for scheme in schemes.by_name.values())
    return PlanSummary(
        blocks=len(source.block_names),
        matrices=len(schemes.by_name),
        groupsize=schemes.default.group_size,
        symmetric=schemes.default.symmetric,
        trellis=isinstance(schemes.default.codebook, Trellis),
        widths={str(bits): count for bits, count in sorted(counts.items())},
        skipped=[name for name in source.block_shapes if name not in schemes.by_name],
        float_share=floats / (floats + quantized),
        checkpoint_bytes=schemes.checkpoint_bytes(source),
        modules=_modules(source, schemes),
        **run.plan.forecast.as_dict(),
    )


def _modules(source: ModelSpec, schemes: Schemes) -> list[ModuleSummary]:
    alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name in source.block_shapes | schemes.by_name:
        scheme, pattern = schemes.by_name.get(name), re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
        grid = (scheme.bits, scheme.group_size) if scheme else (None, None)
        alike[pattern, source.shapes[name], *grid].append(name)
    numbers = {
        name: int(re.findall(r"\d+", name.removeprefix(source.block_names[0][:-1]))[0])
        for name in source.block_shapes
    }
    return [
        ModuleSummary(
            name=pattern,
            shape=list(shape),
            bits=bits,
            groupsize=group_size,
            count=len(names),
            blocks=sorted({numbers[name] for name in names if name in numbers}),
        )
        for (pattern, shape, bits, group_size), names in alike.items()
    ]
