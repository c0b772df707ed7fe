"""The `doctor` command, from the files inwards, and the repair."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quant.config import DoctorConfig
from quant.devices import Runtime, choose_runtime
from quant.diagnosis import behaviour, gptq_grids
from quant.diagnosis.chart import AGAIN, Chart
from quant.diagnosis.intake import OtherModel, Patient, admit
from quant.diagnosis.text import check_text
from quant.diagnosis.weights import Factors, check_weights
from quant.errors import Refusal
from quant.formats import open_model
from quant.formats.card import write_card
from quant.formats.reader import Reader
from quant.pipeline.exporting import check_empty, contents_of
from quant.pipeline.health import kernel_fault
from quant.pipeline.journal import check_apart
from quant.source.model import Source

_WITHOUT_REFERENCE = (
    "Without reference=MODEL these were not checked: damaged values, a g_idx that is well formed "
    "but wrong, biases set to zero, a wrong tokenizer of the right size, and what each layer costs."
)
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@torch.no_grad()
def examine(config: DoctorConfig) -> dict[str, Any]:
    chart, scores, repaired = Chart(), None, None
    runtime = choose_runtime(config.device, config.dtype, config.backend, torch.float32)
    reference = (
        open_model(config.reference, config.device, "float32", "reference")
        if config.reference
        else None
    )
    if reference and reference.packed:
        raise Refusal(f"reference={config.reference} is packed. Name the float model there.")
    if config.repair:
        check_empty(Path(config.repair).expanduser())
    try:
        patient = admit(config.checkpoint, reference, config.device, chart)
    except OtherModel as error:
        raise Refusal(f"{error} Name the model that it was made from.") from None
    chart.unchecked += [] if reference else [_WITHOUT_REFERENCE]
    has_bad_text = False
    try:
        if patient:
            has_bad_text, scores = _look_inside(patient, reference, runtime, config.dtype, chart)
    except Refusal as refusal:
        if all(finding.is_mended for finding in chart.findings):
            module = re.search(r"([\w.]+)\.\w+ (is|holds) ", str(refusal))
            if "in its config call for" in str(refusal):
                remedy = "Restore the config, or else the tensor."
                chart.add("wrong_config", module[1] if module else None, str(refusal), remedy)
            else:
                chart.add("damaged_tensor", module[1] if module else None, str(refusal), AGAIN)
    if scores is None:
        chart.unchecked.append(
            "The model could not be run, so its kernels and its text were not checked."
        )
    if patient and config.repair:
        repaired = _repair(
            patient, reference if has_bad_text else None, Path(config.repair).expanduser(), chart
        )
    return {
        "healthy": not chart.findings,
        "verdict": chart.summary() or "healthy",
        "findings": [finding.record() for finding in chart.findings],
        "unchecked": chart.unchecked,
        "scores": scores,
        "repaired": repaired,
    }


def _look_inside(
    patient: Patient, reference: Source | None, runtime: Runtime, dtype: str, chart: Chart
) -> tuple[bool, dict[str, Any]]:
    """Whether the tokenizer's files are at fault, and the scores with every mend in place."""
    model = patient.open()
    if isinstance(model.packed, Reader) and model.packed.format.method == "gptq":
        gptq_grids.check_zeros(patient, model, reference, chart)
        if reference:
            gptq_grids.check_groups(patient, patient.open(), reference, chart)
    factors = check_weights(patient, patient.open(), reference, chart) if reference else Factors()
    model = patient.open()
    has_bad_text = check_text(model, reference, chart)
    if fault := kernel_fault(model, runtime):
        remedy = "Use backend=reference, and report this with the processor's or the GPU's name."
        chart.add("kernel", *fault, remedy)
    stated = patient.config.dtype == torch.half and dtype == "auto"
    windows = behaviour.probe_windows((reference or model).tokenizer, model)
    in_half = stated or dtype == "float16"
    scores = behaviour.check_behaviour(model, reference, windows, factors, in_half, chart)
    if all(f.is_mended or f.kind in ("kernel", "float16_overflow") for f in chart.findings):
        behaviour.judge_quality(model, scores, chart)
    return has_bad_text, scores


def _repair(patient: Patient, companion: Source | None, out: Path, chart: Chart) -> str | None:
    """Write the mended model, with the tokenizer's files of `companion` if there is one."""
    of_use = ("too_coarse", "kernel", "float16_overflow")  # no fault of the files
    if lasting := [f for f in chart.findings if not f.is_mended and f.kind not in of_use]:
        chart.unchecked.append(
            f"No copy was written: the {lasting[0].kind} finding cannot be undone exactly."
        )
        return None
    model = patient.open()
    if not isinstance(reader := model.packed, Reader):
        chart.unchecked.append("No copy was written, since the model is not packed.")
        return None
    check_apart(
        out,
        patient.tensors.files[0]
        if patient.folder != patient.tensors.files[0].parent
        else patient.folder,
    )
    target = replace(reader.format, version="auto", dtype=patient.config.dtype)
    contents = contents_of(model, reader, reader.schemes, 4 * 2**30, lambda _, weight: weight)
    changes = dict(patient.changes)
    if companion:
        changes |= {key: getattr(companion.skeleton.config, key, None) for key in _TOKEN_IDS}
    target.write(out, replace(contents, changes=changes, companion=companion))
    write_card(out, target, {"bits_per_weight": target.bits_per_weight(model, reader.schemes)})
    return str(out)
