"""A run, from top to bottom."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from filelock import FileLock

from quant.cli.multirun import is_apart_by_eval
from quant.config import RunConfig
from quant.errors import Refusal
from quant.evaluation.generation import samples
from quant.evaluation.health import assess
from quant.evaluation.scoring import score_all
from quant.evaluation.tasks import task_scores
from quant.formats import open_model
from quant.formats.card import write_card
from quant.formats.destinations import destinations
from quant.memory.allocator import (
    peak_resident_bytes,
    release,
    reset_peak,
    return_freed_memory,
    reusing_memory,
)
from quant.memory.oom import retry_on_oom
from quant.pipeline.phases.mixed_precision import allocated
from quant.pipeline.phases.save import follow_side_files, save_checkpoint
from quant.pipeline.phases.self_calibration import with_own_text
from quant.pipeline.phases.sequential import walk
from quant.pipeline.plan import Plan
from quant.pipeline.preflight import preflight
from quant.pipeline.results import Results, earlier_scores, of_finished_job, planned, save
from quant.pipeline.tracking import Tracker
from quant.pipeline.unapplied import note_unapplied
from quant.results import RunResults
from quant.summary import describe_plan
from quant.utils import distributed
from quant.utils.console import Fallbacks, command, say
from quant.utils.devices import dtype_name
from quant.utils.files import folder_bytes
from quant_kernels.precision import float32_products, int16_products


@torch.no_grad()
@float32_products()
def execute(config: RunConfig, out_is_parent: bool = False) -> Results:
    """Quantize, save, load again and score. Returns what results.json holds."""
    reset_peak()
    fallbacks = Fallbacks()
    with distributed.joined():
        plan = preflight(config, out_is_parent, fallbacks)
        if config.dry_run:
            return planned(plan, fallbacks)
        if out_is_parent and (results := distributed.on_rank_zero(lambda: of_finished_job(plan))):
            say(f"{plan.journal.out} is finished already.")
            return results
        if plan.journal.finished():
            say(f"{plan.journal.checkpoint} is finished already, and is not quantized again.")
        else:
            say(describe_plan(RunResults(**planned(plan, fallbacks)), with_modules=True))

        with (
            return_freed_memory(plan.forecast["memory_is_tight"]),
            reusing_memory(),
            int16_products(plan.source.runtime.int16_products),
            plan.journal.claimed(waits=out_is_parent),
            Tracker(plan.config, plan.journal, fallbacks) as tracker,
        ):
            plan.journal.store_tokens(plan.calibration)
            done = _Done(first_note=len(fallbacks.records))
            with _once_in_a_sweep(plan):
                results = retry_on_oom(
                    lambda runtime: _quantize(plan.on(runtime), done, tracker, fallbacks),
                    plan.source.runtime,
                    max(plan.calibration.windows.shape[1], 1),
                    "Quantizing",
                    fallbacks,
                )
            return distributed.on_rank_zero(lambda: _evaluate(plan, results, tracker, fallbacks))


@contextmanager
def _once_in_a_sweep(plan: Plan) -> Iterator[None]:
    """Of jobs that differ only in their evaluation one quantizes, while the others wait for it."""
    out = plan.journal.out
    if not is_apart_by_eval(out):
        yield
        return
    lock = out.parent.parent / f".{out.name}.lock"
    with FileLock(lock) if distributed.rank() == 0 else nullcontext():
        if other := distributed.on_rank_zero(lambda: _take_over(plan)):
            say(f"{other} has this checkpoint, so it is not quantized again.")
        yield


def _take_over(plan: Plan) -> str | None:
    out = plan.journal.out
    other = plan.journal.take_over(each / out.name for each in out.parent.parent.glob("eval-*"))
    return str(other) if other else None


@dataclass
class _Done:
    """The blocks that are finished. It outlasts a retreat, which walks over them again."""

    first_note: int  # the fallbacks before it are preflight's, and belong to no block
    records: list[dict[str, Any]] = field(default_factory=list)
    resumed: int = 0  # how many of them an earlier run made


def _quantize(plan: Plan, done: _Done, tracker: Tracker, fallbacks: Fallbacks) -> Results:
    """Make the checkpoint, or as much of it as is left undone."""
    start = time.perf_counter()
    plan = with_own_text(plan, fallbacks)
    plan = allocated(plan, fallbacks)
    if finished := plan.journal.finished():
        done.records, done.resumed = finished, len(finished)
    else:
        entries = walk(plan, fallbacks, done.first_note, start)
        for index, (record, is_resumed) in enumerate(entries):
            if index == len(done.records):
                done.records.append(record)
                done.resumed += is_resumed
                tracker.block(record, is_resumed)
        release()
        plan.journal.close(done.records, lambda: save_checkpoint(plan))
    distributed.on_rank_zero(lambda: follow_side_files(plan, fallbacks))

    for record in done.records:
        for note in record["fallbacks"]:
            fallbacks.add(**note)
    layers = [layer for record in done.records for layer in record["layers"]]
    note_unapplied(plan, layers, fallbacks)
    return planned(plan, fallbacks) | {
        "resumed_blocks": min(done.resumed, len(plan.source.block_names)),
        "seconds": {"quantize": sum(record["seconds"] for record in done.records)},
        "layers": layers,
    }


def _evaluate(plan: Plan, results: Results, tracker: Tracker, fallbacks: Fallbacks) -> Results:
    """Add the figures of the saved checkpoint to `results`, and write them."""
    start = time.perf_counter()
    config, out = plan.config, plan.journal.out
    results |= earlier_scores(plan)
    results["peak_memory_bytes"] = peak_resident_bytes()
    results["checkpoint_bytes"] = folder_bytes(plan.journal.checkpoint)
    save(plan, results, fallbacks)  # so that a failed evaluation loses nothing

    dtype = dtype_name(plan.source.runtime.dtype)
    packed = open_model(str(plan.journal.checkpoint), config.device, dtype, config.backend)
    scores = score_all(packed, plan.source, plan.test_sets, config, out, fallbacks)
    results["eval"] |= {name: score.as_dict() for name, score in scores.items()}
    written = samples(packed, plan.source, config.eval, config, fallbacks)
    results["samples"] = [sample.as_dict() for sample in written] or results["samples"]
    results["tasks"] |= task_scores(packed, plan.source, config.eval, config, fallbacks)
    results["health"] = assess(packed, RunResults(**results).eval).as_dict()
    results["seconds"]["evaluate"] = time.perf_counter() - start
    results["peak_memory_bytes"] = peak_resident_bytes()
    target = plan.choice.target
    results["runtimes"] = destinations(packed, target.shards)
    write_card(plan.journal.checkpoint, target, results, plan.source.can_chat, fallbacks)
    save(plan, results, fallbacks)
    tracker.results(results)
    save(plan, results, fallbacks)  # with wandb's failure, if it failed
    if results["health"]["verdict"] == "broken":
        raise Refusal(
            f"{results['health']['detail']} The checkpoint is kept. Find the cause with "
            f"{command('doctor', checkpoint=out, reference=config.pinned(config.model))}."
        )
    return results
