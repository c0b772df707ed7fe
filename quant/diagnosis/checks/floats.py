"""Float tensors that are missing, left over, of the wrong shape or not finite.

`packed` gives each packed module's name on disk, by its name in the model.
"""

import torch

from quant.diagnosis.checkpoint import Checkpoint
from quant.diagnosis.findings import AGAIN, MENDED, Findings
from quant.model.lazy import LazyModel
from quant.model.names import Names
from quant.model.spec import ModelSpec
from quant_kernels.dense import is_finite

_ASK_FOR_REFERENCE = f"Add reference=MODEL, which may have it. Or: {AGAIN}"


def check_spurious_biases(
    patient: Checkpoint, names: Names, packed: dict[str, str], chart: Findings
) -> None:
    """Early tools gave every packed layer a bias of zeros, so in their files that is no fault."""
    has_all = all(f"{on_disk}.bias" in patient.tensors.stored for on_disk in packed.values())
    for name, on_disk in sorted(packed.items()):
        key = f"{on_disk}.bias"
        if key not in patient.tensors.stored or f"{name}.bias" in names.known:
            continue
        largest = float(patient.tensors.one(key).abs().max())
        if largest or (patient.stated and not has_all):
            values = f"values up to {largest:.3g}" if largest else "only zeros"
            evidence = f"The model has no place for {key}, which holds {values}."
            chart.add("spurious_bias", name, evidence, MENDED)
        patient.tensors.drop(key)


def check_scales(patient: Checkpoint, packed: dict[str, str], chart: Findings) -> None:
    """A reader would stop at the first matrix whose scales are not finite. This lists them all."""
    for name, on_disk in packed.items():
        for key in (f"{on_disk}.scales", f"{on_disk}.weight_scale"):
            if key in patient.tensors.stored and not _is_finite(patient, key):
                chart.add("not_finite", name, f"{key} holds a NaN or an infinity.", AGAIN)


def check_parameters(
    patient: Checkpoint,
    outline: ModelSpec,
    names: Names,
    packed: dict[str, str],
    reference: LazyModel | None,
    chart: Findings,
) -> None:
    """Check each parameter that is not packed, and take a bad one from the reference."""
    elsewhere = {f"{module}.weight" for module in packed} | names.slices.keys()
    for copy, original in outline.skeleton.all_tied_weights_keys.items():
        if copy not in patient.keys:
            elsewhere.add(copy)
        elif original not in patient.keys:
            elsewhere.add(original)
    for name in names.parameters:
        if name in elsewhere or (fault := _fault(patient, names, name)) is None:
            continue
        kind, evidence = fault
        if kind == "transposed_tensor":
            patient.tensors.change(patient.keys[name], torch.t)
            remedy = MENDED
        elif reference is None:
            remedy = _ASK_FOR_REFERENCE
        else:
            remedy = _restore(patient, outline, reference, name)
        chart.add(kind, name.rpartition(".")[0], evidence, remedy)


def _fault(patient: Checkpoint, names: Names, name: str) -> tuple[str, str] | None:
    """The kind of a parameter's fault and the evidence, if it has one."""
    key = patient.keys.get(name)
    if key is None:
        kind = "lost_bias" if name.endswith(".bias") else "missing_tensor"
        return kind, f"{name} is not in the file."
    shape = list(patient.tensors.stored[key].shape)
    wanted = list(names.parameters[name].shape)
    _, converter = names.of_tensor(key)
    if shape != wanted and converter is None:
        is_transposed = len(shape) == 2 and shape == wanted[::-1]
        kind = "transposed_tensor" if is_transposed else "damaged_tensor"
        return kind, f"{name} is {shape}, but config.json calls for {wanted}."
    if not _is_finite(patient, key):
        return "not_finite", f"{name} holds a NaN or an infinity."
    return None


def _restore(patient: Checkpoint, outline: ModelSpec, reference: LazyModel, name: str) -> str:
    """Take a parameter from the reference, so that later checks can run. Returns the remedy."""
    like = reference.weights.expected.get(name)
    if like is None:
        return AGAIN
    # In a block, a matrix was packed and its codes are gone, and a vector may have been rescaled.
    is_in_block = not outline.in_block(name, None)
    is_lost = is_in_block and (like.dim() > 1 or patient.is_rescaled(reference))
    patient.restore(name, reference)
    return AGAIN if is_lost else MENDED


def _is_finite(patient: Checkpoint, key: str) -> bool:
    is_float = patient.tensors.stored[key].dtype.is_floating_point
    return not is_float or is_finite(patient.tensors.one(key))
