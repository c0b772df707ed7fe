"""The `doctor` command: run the checks in order, the files' first, and then write the repair."""

from pathlib import Path

import torch

from quant.config import DoctorConfig
from quant.diagnosis.checkpoint import Checkpoint, plain_runtime
from quant.diagnosis.checks import gguf, rotation
from quant.diagnosis.checks.behaviour import check_behaviour, judge_quality
from quant.diagnosis.checks.configs import check_quantize_config
from quant.diagnosis.checks.gptq_groups import check_groups
from quant.diagnosis.checks.gptq_zeros import check_zeros
from quant.diagnosis.checks.rescaling import Factors
from quant.diagnosis.checks.text import check_text
from quant.diagnosis.checks.trellis import check_trellises
from quant.diagnosis.checks.weights import check_weights
from quant.diagnosis.findings import Findings, ProbeScore, Remedy
from quant.diagnosis.loading import open_checkpoint
from quant.diagnosis.repair import repair
from quant.errors import Refusal, some
from quant.evaluation.health import kernel_fault
from quant.formats import InvalidCheckpoint, open_model, stored_format
from quant.formats.export import check_empty
from quant.formats.gguf.finding import find_files
from quant.formats.gguf.lone import lone_files
from quant.formats.gguf.store import GgufStore
from quant.formats.trellis import TrellisFormat
from quant.model import LazyModel, ModelSpec
from quant.model.kinds import WrongKind
from quant.utils.checksums import changed_weights
from quant.utils.devices import Runtime, choose_runtime
from quant.utils.files import check_apart

_WITHOUT_REFERENCE = (
    "Without reference=MODEL these were not checked: damaged values, a g_idx that is well formed "
    "but wrong, biases set to zero, a wrong tokenizer of the right size, and what each layer costs."
)
_NOT_RUN = "The model could not be run, so its kernels and its text were not checked."


@torch.no_grad()
def examine(config: DoctorConfig) -> Findings:
    runtime = choose_runtime(config.device, config.dtype, config.backend, torch.float32)
    reference = _open_reference(config.reference, config.device) if config.reference else None
    out = Path(config.repair).expanduser() if config.repair else None
    if out:
        check_empty(out)
    unchecked = [] if reference else [_WITHOUT_REFERENCE]
    findings = Findings(items=[], unchecked=unchecked, scores=None, repaired=None)
    location = config.pinned(config.checkpoint)
    if checkpoint := open_checkpoint(location, reference, config.device, findings):
        if reference and checkpoint.lacks_config:
            spec = ModelSpec(checkpoint.folder, checkpoint.config, plain_runtime("cpu"))
            reference = gguf.language_part(reference, spec)
            gguf.check_settings(spec, reference, findings)
            reference = rotation.as_recorded(reference, checkpoint.stated)
            if reference.original is reference:
                reference = rotation.as_inferred(reference, checkpoint)
        else:
            reference = checkpoint.reference
        if out:
            first_file = checkpoint.tensors.files[0]  # a bare state dict may lie elsewhere
            is_in_folder = first_file.parent == checkpoint.folder
            check_apart(out, checkpoint.folder if is_in_folder else first_file, "repair")
        if changed := changed_weights(checkpoint.folder):
            findings.unchecked.append(f"{some(changed)} fails its checksum: it has been changed.")
        try:
            findings.scores = _check_model(checkpoint, reference, runtime, config.dtype, findings)
        except Refusal as refusal:
            if not findings.unrepaired():  # or else it follows from a fault that is known
                _add_load_failure(refusal, findings)
    if findings.scores is None:
        findings.unchecked.append(_NOT_RUN)
    if lone_files(checkpoint.folder) if checkpoint else find_files(location):
        gguf.advise_on_file(findings)
        if out:
            findings.unchecked.append("No copy was written: a lone GGUF file is not repaired.")
    elif checkpoint and out and (obstacle := repair(checkpoint, reference, out, findings)):
        findings.unchecked.append(f"No copy was written: {obstacle}.")
    return findings


def _open_reference(name: str, device: str) -> LazyModel:
    reference = open_model(name, device, "float32", "reference")
    store = reference.weights.store
    if reference.packed or (isinstance(store, GgufStore) and store.is_quantized):
        raise Refusal(f"reference={name} is packed. Name the float model there.")
    _ = reference.tokenizer  # refused later, it would be blamed on the checkpoint
    return reference


def _check_model(
    checkpoint: Checkpoint,
    reference: LazyModel | None,
    runtime: Runtime,
    dtype: str,
    findings: Findings,
) -> ProbeScore:
    """Check the values, the text and the kernels. Returns the scores with the repairs in place."""
    if checkpoint.settings.get("quant_method") == "gptq":
        check_zeros(checkpoint, reference, findings)
        check_quantize_config(checkpoint, findings)
        if reference:
            check_groups(checkpoint, reference, findings)
    if isinstance(stored_format(checkpoint.folder, checkpoint.settings), TrellisFormat):
        check_trellises(checkpoint, reference, findings)
    factors = check_weights(checkpoint, reference, findings) if reference else Factors()
    model = checkpoint.open()
    if reference and checkpoint.lacks_config:
        gguf.check_text(model, reference, findings)
    else:
        check_text(model, reference, findings)
    if fault := kernel_fault(model, runtime):
        findings.add("kernel", *fault, Remedy.OTHER_BACKEND)
    in_float16 = dtype == "float16" or (dtype == "auto" and checkpoint.config.dtype == torch.half)
    scores = check_behaviour(model, reference, factors, in_float16, findings)
    if not findings.unrepaired():
        judge_quality(checkpoint, model, scores, findings)
    return scores


def _add_load_failure(refusal: Refusal, findings: Findings) -> None:
    """Make a finding of the reason why the model does not load."""
    if isinstance(refusal, WrongKind):
        raise refusal
    if not isinstance(refusal, InvalidCheckpoint):
        findings.add("damaged_tensor", None, str(refusal))
        return
    is_either = refusal.kind in ("wrong_config", "wrong_marker")
    remedy = Remedy.RESTORE_EITHER if is_either else Remedy.COPY_AGAIN
    findings.add(refusal.kind, refusal.module, f"It does not load: {refusal.problem}.", remedy)
