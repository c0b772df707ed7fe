"""Everything that can be known before the first block: checked, and gathered into a plan."""

import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from quant import team
from quant.config import RunConfig
from quant.console import Fallbacks, say, size
from quant.data import readers
from quant.data.calibration import Calibration, load_calibration
from quant.data.evaluation import TestSet, load_test_sets
from quant.devices import idle_gpu_note
from quant.errors import Problems, Refusal, some
from quant.files import digest
from quant.formats import open_float, open_outline
from quant.pipeline import duration, forecast, methods, needs, widths
from quant.pipeline.guides import MAX_ROWS
from quant.pipeline.identity import differences, folder_name, identity_of
from quant.pipeline.inventory import take_inventory
from quant.pipeline.journal import Journal, check_apart
from quant.pipeline.own_text import check_own_text
from quant.pipeline.plan import Plan
from quant.pipeline.retreat import with_retreats
from quant.pipeline.sampling import encode_prompt
from quant.pipeline.schemes import Choice, choose_schemes
from quant.pipeline.survey import survey
from quant.pipeline.tasks import prepare_tasks
from quant.solver import Method
from quant.source.model import Source
from quant.source.outline import Outline

QUICK_BYTES = 2**30  # a dry run reads the weights of a model up to this size


@dataclass(frozen=True)
class _Inputs:
    """What a run is made from. Whatever was refused is None."""

    config: RunConfig
    method: Method | None
    model: Outline | None = None  # the source, or what is known of it without its weights
    source: Source | None = None
    choice: Choice | None = None
    calibration: Calibration | None = None
    test_sets: dict[str, TestSet] | None = None
    is_released: bool = False  # whether the identity is written as the first release wrote it

    def augmented(self) -> Calibration | None:
        """The calibration, with room for the windows that the method has the model write."""
        calibration, part = self.calibration, self.method and self.method.augmentation
        if calibration and part and len(calibration.given):
            return calibration.with_room(part.added(*calibration.given.shape))
        return calibration

    def journal(self, out_is_parent: bool) -> Journal | None:
        if not (self.source and self.method and self.choice and (tokens := self.augmented())):
            return None
        model, scheme = self.source.fingerprint, self.choice.default
        identity = identity_of(self.config, model, self.method, scheme, tokens, self.is_released)
        out = _out(self.config)
        if out_is_parent or self.config.out is None:
            out /= folder_name(self.config.model, identity)
        return Journal(out, identity)


def preflight(config: RunConfig, out_is_parent: bool, fallbacks: Fallbacks) -> Plan:
    """One refusal names all that the quick checks find. Nothing is written but the cache."""
    problems = Problems()
    inputs = _as_begun(_read(config, problems, fallbacks), out_is_parent, fallbacks)
    plan = _planned(inputs, out_is_parent, problems, fallbacks)
    identities = team.gather(plan and digest(plan.journal.identity))
    problems.found = [problem for found in team.gather(problems.found) for problem in found]
    if not problems.found and len(set(identities)) > 1:
        problems.found = [
            "The processes see different models, data or settings. Give each the same."
        ]
    if problems.found:
        raise team.SharedRefusal(problems.message())
    assert plan is not None
    plan.journal.check()
    return plan if plan.journal.finished() else _surveyed(plan, fallbacks)


def _read(config: RunConfig, problems: Problems, fallbacks: Fallbacks) -> _Inputs:
    """Open and check all that the failures so far leave possible."""
    attempt = problems.attempt
    method = attempt(methods.build_method, config)
    runtime = config.device, config.dtype, config.backend
    source = attempt(open_float, config.model, *runtime, config.dequantize)
    if source and (note := idle_gpu_note(config.device)):
        fallbacks.records.append({"kind": "device", "message": note})  # `open_float` has said it
    model = source or attempt(open_outline, config.model)
    if config.dataset.path and config.dataset.name in ("auto", "file"):
        attempt(readers.existing_file, config.dataset.path)
    if model is None:
        return _Inputs(config, method)

    attempt(check_apart, _out(config), model.folder)
    choice = attempt(_schemes, config, model, fallbacks)
    calibration = test_sets = None
    if attempt(getattr, model, "tokenizer") is not None:
        test_sets = attempt(load_test_sets, config.eval, model, fallbacks)
        for prompt in config.eval.prompts:
            attempt(encode_prompt, model, prompt, config.eval.chat)
        calibration = attempt(_calibration, config, model, choice, fallbacks)
    attempt(prepare_tasks, config.eval)
    return _Inputs(config, method, model, source, choice, calibration, test_sets)


def _as_begun(inputs: _Inputs, out_is_parent: bool, fallbacks: Fallbacks) -> _Inputs:
    """With the first release's method, if the same command began a run there."""
    released = journal = None
    with suppress(Refusal):  # that release would have refused the command
        if config := inputs.config.as_released():
            method = methods.build_method(config)
            released = replace(inputs, config=config, method=method, is_released=True)
            journal = released.journal(out_is_parent)
    is_begun = team.lead(lambda: bool(journal and journal.is_from_first_release()))
    if not (is_begun and released and journal and (today := inputs.journal(out_is_parent))):
        return inputs
    if changed := differences(journal.identity, today.identity):
        fallbacks.add(
            "method",
            f"{journal.out} was begun by an earlier release, and keeps the method that it "
            f"recorded: {', '.join(changed)}. For today's method, choose another out.",
        )
    return released


def _planned(
    inputs: _Inputs, out_is_parent: bool, problems: Problems, fallbacks: Fallbacks
) -> Plan | None:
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
    journal = inputs.journal(out_is_parent)
    if not (source and calibration and journal and test_sets is not None):
        packed = choice.stored_bits(model) // 8
        attempt(_check_disk, _out(config), 2 * packed)
        return None
    plan = Plan(config, source, method, choice, [], calibration, test_sets, journal, {})
    if team.rank() == 0 and not journal.checkpoint.exists():
        attempt(_check_disk, journal.out, _disk_needed(plan))
        attempt(check_own_text, plan)
    if peaks is None:
        return None
    times = attempt(duration.seconds, config, source, expected, calibration, tests, choice)
    attempt(take_inventory, source, fallbacks)
    return replace(plan, forecast=peaks | {"seconds": times})


def _out(config: RunConfig) -> Path:
    return Path(config.out or "outputs").expanduser()


def _schemes(config: RunConfig, model: Outline, fallbacks: Fallbacks) -> Choice:
    choice = choose_schemes(config, model, fallbacks)
    choice = choice if config.bpw is None else widths.provisional(choice, model, config.bpw)
    choice.target.check(model, choice.schemes, fallbacks)
    return choice


def _calibration(
    config: RunConfig, model: Outline, choice: Choice | None, fallbacks: Fallbacks
) -> Calibration:
    widest = max(model.shapes[name][1] for name in (choice.schemes if choice else model.shapes))
    calibration = load_calibration(config, model, widest, fallbacks)
    if 0 < (count := len(calibration.windows)) < team.size():
        raise Refusal(f"{team.size()} processes cannot share {count} windows. Raise nsamples.")
    return calibration


def _disk_needed(plan: Plan) -> int:
    """The checkpoint, the journal, activations that wait in files, and what gradients leave."""
    source, hidden = plan.source, needs.hidden(plan.source, plan.calibration.windows)
    needed = plan.summary()["checkpoint_bytes"] + plan.stored_bits() // 8 + 2 * hidden
    if plan.method.guidance:
        needed += len(source.block_names) * hidden
        needed += sum(
            4 * m * m for m, _ in source.block_shapes.values() if m <= MAX_ROWS * source.width
        )
    elif plan.config.bpw:
        measured = widths.measured_windows(source, plan.calibration.windows)
        needed += len(source.block_names) * needs.hidden(source, measured)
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
    if plan.config.dry_run and needs.whole(source) > QUICK_BYTES:
        say("A run first checks every weight and the replay of every block; this dry run has not.")
        return plan
    blocks = with_retreats(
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
