"""Everything that can be known before the first block: checked, and gathered into a `Plan`."""

import sys
from dataclasses import replace

from quant import methods
from quant.blockwise import BlockStructure
from quant.blockwise.rotation import check_unchanged, rotated
from quant.blockwise.verify import verify
from quant.config import RunConfig
from quant.data import readers
from quant.data.evaluation import load_test_sets
from quant.errors import Problems, Refusal, some
from quant.evaluation.generation import encode_prompt
from quant.evaluation.tasks import prepare_tasks
from quant.formats import Contents, open_float, open_spec
from quant.formats.destinations import check_destination
from quant.formats.tokenizer_checks import check_copied_tokenizer
from quant.memory import estimates, retry_on_oom
from quant.model import LazyModel, ModelSpec
from quant.model.block_inputs import refusing_failures
from quant.model.rotated import RotatedModel
from quant.pipeline.forecast import check_disk, forecast
from quant.pipeline.inputs import Inputs, as_begun
from quant.pipeline.inventory import note_rotation, take_inventory
from quant.pipeline.phase import Phase
from quant.pipeline.phases import phases_of
from quant.pipeline.phases.mixed_precision import provisional
from quant.pipeline.plan import Plan, Workload
from quant.pipeline.schemes import Schemes, choose_schemes
from quant.pipeline.unapplied import note_unapplied
from quant.utils.console import Fallbacks, say
from quant.utils.devices import Runtime, idle_gpu_note
from quant.utils.distributed import ProcessGroup, SharedRefusal
from quant.utils.files import check_apart, digest

QUICK_BYTES = 2**30  # a dry run reads the weights of a model up to this size


def preflight(
    config: RunConfig, out_is_parent: bool, group: ProcessGroup, fallbacks: Fallbacks
) -> Plan:
    """One refusal names all that the quick checks find. Nothing is written but the cache."""
    problems = Problems()
    attempt = problems.attempt
    inputs = _read(config, out_is_parent, group, problems, fallbacks)
    source, journal = inputs.source, inputs.journal()
    work = inputs.workload()
    if work:
        attempt(_check_codebooks, work, fallbacks)
    phases = work and attempt(phases_of, work, inputs.phases)
    costs = attempt(forecast, work, phases) if work and phases else None
    if work and phases and group.rank == 0 and not (journal and journal.checkpoint.exists()):
        attempt(check_disk, work, phases, journal.out if journal else inputs.out)
        for phase in phases if journal else ():
            attempt(phase.check, work, journal)
    if source and journal:
        attempt(take_inventory, source.original, fallbacks)
    if work and isinstance(source, RotatedModel):
        note_rotation(source, work.schemes, fallbacks)
    _raise_together(problems, digest(journal.identity) if journal else None, group)
    assert work and phases and costs and source and journal

    journal.check()
    if config.bpw is None:  # an early warning; a run records these at its end, with its bit-widths
        note_unapplied(work, [], fallbacks if config.dry_run else Fallbacks())
    return Plan(
        **vars(work),
        phases=phases,
        structures=[] if journal.finished() else _verified(source, work, group, fallbacks),
        identity=journal.identity,
        out=journal.out,
        forecast=costs,
    )


def _read(
    given: RunConfig,
    out_is_parent: bool,
    group: ProcessGroup,
    problems: Problems,
    fallbacks: Fallbacks,
) -> Inputs:
    """Open and check all that the failures so far leave possible."""
    attempt, config = problems.attempt, methods.with_rounding(given)
    method = attempt(methods.build_method, config)
    phases = attempt(methods.build_phases, config, Phase) or {}
    inputs = Inputs(config, method, phases, out_is_parent, group)
    runtime = config.device, config.dtype, config.backend
    source = attempt(open_float, config.pinned(config.model), *runtime, config.dequantize)
    if source and (note := idle_gpu_note(config.device)):
        fallbacks.records.append({"kind": "device", "message": note})  # `open_float` has said it
    if source and method and method.rotation:
        source = attempt(rotated, source, method.rotation) or source
    model = source or attempt(open_spec, config.pinned(config.model))
    if config.dataset.path and config.dataset.name in ("auto", "file"):
        attempt(readers.existing_file, config.dataset.path)
    if model is None:
        return as_begun(inputs, given, fallbacks)  # a collective, which other ranks may be in

    attempt(check_apart, inputs.out, model.folder)
    schemes = attempt(_schemes, config, model, fallbacks)
    inputs, on_text = replace(inputs, model=model, schemes=schemes), Problems()
    if attempt(getattr, model, "tokenizer") is not None:
        test_sets = attempt(load_test_sets, config.eval, model, fallbacks) or {}
        for prompt in config.eval.prompts:
            attempt(encode_prompt, model, prompt, config.eval.chat)
        calibration = on_text.attempt(inputs.load_calibration, fallbacks)
        inputs = replace(inputs, calibration=calibration, test_sets=test_sets)
    attempt(prepare_tasks, config.eval)
    inputs = as_begun(inputs, given, fallbacks)
    if inputs.calibration is None:  # a run that was begun goes on, even if its text is refused now
        problems.found += on_text.found
    return inputs


def _schemes(config: RunConfig, model: ModelSpec, fallbacks: Fallbacks) -> Schemes:
    schemes = choose_schemes(config, model, fallbacks)
    schemes = schemes if config.bpw is None else provisional(schemes, model, config.bpw)
    schemes.format.check(model, schemes.by_name, fallbacks)
    if isinstance(model, LazyModel):
        check_copied_tokenizer(model)
        planned = Contents(model, schemes.default, schemes.by_name, list, False, {}, 0)
        check_destination(schemes.format, planned, fallbacks)
    return schemes


def _check_codebooks(work: Workload, fallbacks: Fallbacks) -> None:
    for scheme in dict.fromkeys(work.schemes.by_name.values()):
        if obstacle := work.method.obstacle(scheme):
            raise Refusal(obstacle)
    if work.backend != work.source.runtime.backend:
        fallbacks.add("backend", f"The back end is {work.backend.name}: {work.backend.detail}")
    if work.method.transform and work.backend.name == "reference":
        note = "The Viterbi search runs in plain torch, over 100 times as slowly as in a kernel."
        fallbacks.add("backend", note)


def _raise_together(problems: Problems, identity: str | None, group: ProcessGroup) -> None:
    """Every rank raises the problems of all."""
    identities = group.all_gather(identity)
    problems.found = [problem for found in group.all_gather(problems.found) for problem in found]
    if not problems.found and len(set(identities)) > 1:
        problems.found = ["The ranks see different models, data or settings. Give each the same."]
    if problems.found:
        raise SharedRefusal(problems.message())


def _verified(
    source: LazyModel, work: Workload, group: ProcessGroup, fallbacks: Fallbacks
) -> list[BlockStructure]:
    """Each block's structure. This is the one check that reads every weight."""
    if work.config.dry_run and estimates.model_bytes(source) > QUICK_BYTES:
        say("A run first checks every weight and the replay of every block; this dry run has not.")
        return []

    def check(runtime: Runtime) -> list[BlockStructure]:
        structures = verify(model := source.on(runtime), with_folds=bool(work.method.scaling))
        if isinstance(model, RotatedModel):
            check_unchanged(model)
        return structures

    step, schemes = "Checking the model", work.schemes.by_name
    with refusing_failures(source):
        structures = retry_on_oom(check, source.runtime, sys.maxsize, step, fallbacks, group)
    for prefix, structure in zip(source.block_names, structures, strict=True):
        if read := [name for name in structure.bypassed if f"{prefix}.{name}" in schemes]:
            raise Refusal(
                f"{prefix} reads the weights of {some(read)} directly, so they cannot be "
                f"packed. Add skip=[{','.join(read)}]."
            )
    return structures
