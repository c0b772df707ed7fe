"""Everything that can be known before the first block: checked, and gathered into a plan."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from quant import methods
from quant.blockwise.verify import survey
from quant.config import RunConfig
from quant.data import readers
from quant.data.calibration import Calibration
from quant.data.evaluation import load_test_sets
from quant.errors import Problems, Refusal, some
from quant.evaluation.generation import encode_prompt
from quant.evaluation.tasks import prepare_tasks
from quant.formats import open_float, open_spec
from quant.formats.base import Contents
from quant.formats.destinations import check_destination
from quant.formats.tokenizer_checks import check_copied_tokenizer
from quant.memory import estimates
from quant.memory.oom import retry_on_oom
from quant.model.lazy import LazyModel
from quant.model.spec import ModelSpec
from quant.pipeline import duration, forecast
from quant.pipeline.inputs import Inputs, as_begun
from quant.pipeline.inventory import take_inventory
from quant.pipeline.phases import mixed_precision
from quant.pipeline.phases.gradients import MAX_ROWS
from quant.pipeline.phases.self_calibration import check_own_text
from quant.pipeline.plan import Plan
from quant.pipeline.schemes import Choice, choose_schemes
from quant.pipeline.unapplied import note_unapplied
from quant.utils import distributed
from quant.utils.console import Fallbacks, say, size
from quant.utils.devices import idle_gpu_note
from quant.utils.files import check_apart, digest

QUICK_BYTES = 2**30  # a dry run reads the weights of a model up to this size


def preflight(config: RunConfig, out_is_parent: bool, fallbacks: Fallbacks) -> Plan:
    """One refusal names all that the quick checks find. Nothing is written but the cache."""
    problems = Problems()
    inputs = _read(config, out_is_parent, problems, fallbacks)
    plan = _planned(inputs, problems, fallbacks)
    identities = distributed.all_gather(plan and digest(plan.journal.identity))
    problems.found = [
        problem for found in distributed.all_gather(problems.found) for problem in found
    ]
    if not problems.found and len(set(identities)) > 1:
        problems.found = [
            "The processes see different models, data or settings. Give each the same."
        ]
    if problems.found:
        raise distributed.SharedRefusal(problems.message())
    assert plan is not None
    plan.journal.check()
    if config.bpw is None:  # an early warning; a run records these at its end, with its widths
        note_unapplied(plan, [], fallbacks if config.dry_run else Fallbacks())
    return plan if plan.journal.finished() else _surveyed(plan, fallbacks)


def _read(
    given: RunConfig, out_is_parent: bool, problems: Problems, fallbacks: Fallbacks
) -> Inputs:
    """Open and check all that the failures so far leave possible."""
    attempt, config = problems.attempt, methods.with_rounding(given)
    inputs = Inputs(config, attempt(methods.build_method, config), out_is_parent)
    runtime = config.device, config.dtype, config.backend
    source = attempt(open_float, config.pinned(config.model), *runtime, config.dequantize)
    if source and (note := idle_gpu_note(config.device)):
        fallbacks.records.append({"kind": "device", "message": note})  # `open_float` has said it
    model = source or attempt(open_spec, config.pinned(config.model))
    if config.dataset.path and config.dataset.name in ("auto", "file"):
        attempt(readers.existing_file, config.dataset.path)
    if model is None:
        return as_begun(inputs, given, fallbacks)

    attempt(check_apart, inputs.out, model.folder)
    choice = attempt(_schemes, config, model, fallbacks)
    inputs, on_text = replace(inputs, model=model, source=source, choice=choice), Problems()
    if attempt(getattr, model, "tokenizer") is not None:
        test_sets = attempt(load_test_sets, config.eval, model, fallbacks)
        for prompt in config.eval.prompts:
            attempt(encode_prompt, model, prompt, config.eval.chat)
        calibration = on_text.attempt(inputs.load_calibration, fallbacks)
        inputs = replace(inputs, calibration=calibration, test_sets=test_sets)
    attempt(prepare_tasks, config.eval)
    inputs = as_begun(inputs, given, fallbacks)
    if inputs.calibration is None:  # a run that was begun goes on, even if its text is refused now
        problems.found += on_text.found
    return inputs


def _planned(inputs: Inputs, problems: Problems, fallbacks: Fallbacks) -> Plan | None:
    """Check memory, disk and time, as far as the failures so far allow."""
    config, method, model, source = inputs.config, inputs.method, inputs.model, inputs.source
    choice, calibration, test_sets = inputs.choice, inputs.augmented(), inputs.test_sets
    attempt = problems.attempt
    if not (model and method and choice):
        return None

    expected = method  # with `bpw`, the widths are not known yet
    if not config.bpw:
        expected = replace(method, distillation=methods.distillation(method, choice))
    tests = [each.windows for each in (test_sets or {}).values()]
    tokens = calibration or Calibration.empty()
    peaks = attempt(forecast.memory, config, model, expected, tokens, tests, choice)
    journal = inputs.journal()
    if not (source and calibration and journal and test_sets is not None):
        packed = choice.stored_bits(model) // 8
        attempt(_check_disk, inputs.out, 2 * packed)
        return None
    plan = Plan(config, source, method, choice, [], calibration, test_sets, journal, {})
    if distributed.rank() == 0 and not journal.checkpoint.exists():
        attempt(_check_disk, journal.out, _disk_needed(plan))
        attempt(check_own_text, plan)
    if peaks is None:
        return None
    times = attempt(duration.seconds, config, source, expected, calibration, tests, choice)
    attempt(take_inventory, source, fallbacks)
    return replace(plan, forecast=peaks | {"seconds": times})


def _schemes(config: RunConfig, model: ModelSpec, fallbacks: Fallbacks) -> Choice:
    choice = choose_schemes(config, model, fallbacks)
    choice = (
        choice if config.bpw is None else mixed_precision.provisional(choice, model, config.bpw)
    )
    choice.target.check(model, choice.schemes, fallbacks)
    if isinstance(model, LazyModel):
        check_copied_tokenizer(model)
        planned = Contents(model, choice.default, choice.schemes, list, False, {}, 0)
        check_destination(choice.target, planned, fallbacks)
    return choice


def _disk_needed(plan: Plan) -> int:
    """The checkpoint, the journal, activations that wait in files, and what gradients leave."""
    source, hidden = plan.source, estimates.hidden(plan.source, plan.calibration.windows)
    needed = plan.summary()["checkpoint_bytes"] + plan.stored_bits() // 8 + 2 * hidden
    if plan.method.guidance:
        needed += len(source.block_names) * hidden
        needed += sum(
            4 * m * m for m, _ in source.block_shapes.values() if m <= MAX_ROWS * source.hidden_size
        )
    elif plan.config.bpw:
        measured = mixed_precision.measured_windows(source, plan.calibration.windows)
        needed += len(source.block_names) * estimates.hidden(source, measured)
    return needed


def _check_disk(out: Path, needed: int) -> None:
    nearest = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    written = sum(file.stat().st_size for file in out.glob("journal/*.safetensors"))
    if (free := shutil.disk_usage(nearest).free) < needed - written:
        raise Refusal(
            f"The run needs {size(needed)} at {out}, and {size(free)} is free. "
            "Make room, or choose another out."
        )


def _surveyed(plan: Plan, fallbacks: Fallbacks) -> Plan:
    """The plan with its blocks' structure. This is the one check that reads every weight."""
    source, with_folds = plan.source, bool(plan.method.scaling)
    if plan.config.dry_run and estimates.model_bytes(source) > QUICK_BYTES:
        say("A run first checks every weight and the replay of every block; this dry run has not.")
        return plan
    blocks = retry_on_oom(
        lambda runtime: survey(source.on(runtime), with_folds),
        source.runtime,
        sys.maxsize,
        "The survey",
        fallbacks,
    )
    for prefix, block in zip(source.block_names, blocks, strict=True):
        if bypassed := [name for name in block.bypassed if f"{prefix}.{name}" in plan.schemes]:
            raise Refusal(
                f"{prefix} reads the weights of {some(bypassed)} directly, so they cannot be "
                f"packed. Add skip=[{','.join(bypassed)}]."
            )
    return replace(plan, blocks=blocks)
