"""The `doctor` command: the checks in order, from the files inwards, and then the repair."""

from pathlib import Path
from typing import Any

import torch

from quant.config import DoctorConfig
from quant.diagnosis.checkpoint import Checkpoint
from quant.diagnosis.checks.behaviour import check_behaviour
from quant.diagnosis.checks.configs import check_second_config
from quant.diagnosis.checks.gptq_groups import check_groups
from quant.diagnosis.checks.gptq_zeros import check_zeros
from quant.diagnosis.checks.quality import judge_quality
from quant.diagnosis.checks.rescaling import Factors
from quant.diagnosis.checks.text import check_text
from quant.diagnosis.checks.weights import check_weights
from quant.diagnosis.findings import AGAIN, Findings
from quant.diagnosis.intake import admit
from quant.diagnosis.repair import repair
from quant.errors import Refusal, some
from quant.evaluation.health import kernel_fault
from quant.formats import open_model
from quant.formats.base import InvalidCheckpoint
from quant.formats.export import check_empty
from quant.model.kinds import WrongKind
from quant.model.lazy import LazyModel
from quant.utils.checksums import changed_weights
from quant.utils.devices import Runtime, choose_runtime
from quant.utils.files import check_apart

_WITHOUT_REFERENCE = (
    "Without reference=MODEL these were not checked: damaged values, a g_idx that is well formed "
    "but wrong, biases set to zero, a wrong tokenizer of the right size, and what each layer costs."
)
_NOT_RUN = "The model could not be run, so its kernels and its text were not checked."


@torch.no_grad()
def examine(config: DoctorConfig) -> dict[str, Any]:
    runtime = choose_runtime(config.device, config.dtype, config.backend, torch.float32)
    reference = _open_reference(config.reference, config.device) if config.reference else None
    out = Path(config.repair).expanduser() if config.repair else None
    if out:
        check_empty(out)
    chart = Findings()
    if reference is None:
        chart.unchecked.append(_WITHOUT_REFERENCE)

    patient = admit(config.pinned(config.checkpoint), reference, config.device, chart)
    if patient and out:
        first_file = patient.tensors.files[0]  # a bare state dict may lie apart from its config
        source = patient.folder if first_file.parent == patient.folder else first_file
        check_apart(out, source, "repair")
    if patient and (changed := changed_weights(patient.folder)):
        chart.unchecked.append(f"{some(changed)} is not as quant wrote it: it fails its checksum.")
    scores = None
    if patient:
        try:
            scores = _look_inside(patient, reference, runtime, config.dtype, chart)
        except Refusal as refusal:
            if not chart.lasting():  # or else it follows from a fault that is known
                _chart_refusal(refusal, chart)
    if scores is None:
        chart.unchecked.append(_NOT_RUN)
    copy = str(out) if patient and out and repair(patient, reference, out, chart) else None
    return {
        "healthy": not chart.findings,
        "verdict": chart.verdict(),
        "findings": [finding.record(copy) for finding in chart.findings],
        "unchecked": chart.unchecked,
        "scores": scores,
        "repaired": copy,
    }


def _open_reference(name: str, device: str) -> LazyModel:
    reference = open_model(name, device, "float32", "reference")
    if reference.packed:
        raise Refusal(f"reference={name} is packed. Name the float model there.")
    _ = reference.tokenizer  # refused later, it would be blamed on the checkpoint
    return reference


def _look_inside(
    patient: Checkpoint, reference: LazyModel | None, runtime: Runtime, dtype: str, chart: Findings
) -> dict[str, Any]:
    """Check the values, the text and the kernels. Returns the scores with every mend in place."""
    if patient.settings.get("quant_method") == "gptq":
        check_zeros(patient, reference, chart)
        check_second_config(patient, chart)
        if reference:
            check_groups(patient, reference, chart)
    factors = check_weights(patient, reference, chart) if reference else Factors()
    model = patient.open()
    check_text(model, reference, chart)
    if fault := kernel_fault(model, runtime):
        module, evidence = fault
        remedy = "Use backend=reference, and report this with the processor's or the GPU's name."
        chart.add("kernel", module, evidence, remedy)
    in_half = dtype == "float16" or (dtype == "auto" and patient.config.dtype == torch.half)
    scores = check_behaviour(model, reference, factors, in_half, chart)
    if not chart.lasting():
        judge_quality(patient, model, scores, chart)
    return scores


def _chart_refusal(refusal: Refusal, chart: Findings) -> None:
    """Make a finding of the reason why the model does not load."""
    if isinstance(refusal, WrongKind):
        raise refusal
    if not isinstance(refusal, InvalidCheckpoint):
        chart.add("damaged_tensor", None, str(refusal), AGAIN)
        return
    remedy = "Restore the config, or else the tensor." if refusal.kind == "wrong_config" else AGAIN
    chart.add(refusal.kind, refusal.module, f"It does not load: {refusal.problem}.", remedy)
