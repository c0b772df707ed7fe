"""Find float tensors that are missing, unexpected, of the wrong shape or not finite.

`packed` gives each packed module's name on disk, by its name in the model.
"""

import torch

from quant.diagnosis.checkpoint import Checkpoint
from quant.diagnosis.findings import Findings, Remedy
from quant.model import LazyModel, ModelSpec
from quant.model.names import Names
from quant_kernels.dense import is_finite


def check_spurious_biases(
    checkpoint: Checkpoint, names: Names, packed: dict[str, str], findings: Findings
) -> None:
    """Early tools gave every packed layer a bias of zeros, so in their files that is no fault."""
    has_all = all(f"{on_disk}.bias" in checkpoint.tensors.stored for on_disk in packed.values())
    for name, on_disk in sorted(packed.items()):
        key = f"{on_disk}.bias"
        if key not in checkpoint.tensors.stored or f"{name}.bias" in names.known:
            continue
        largest = float(checkpoint.tensors.one(key).abs().max())
        if largest or (checkpoint.stated and not has_all):
            values = f"values up to {largest:.3g}" if largest else "only zeros"
            evidence = f"The model has no place for {key}, which holds {values}."
            findings.add("spurious_bias", name, evidence, repaired=True)
        checkpoint.tensors.drop(key)


def check_scales(checkpoint: Checkpoint, packed: dict[str, str], findings: Findings) -> None:
    """A reader would stop at the first matrix whose scales are not finite. This lists them all."""
    for name, on_disk in packed.items():
        for key in (f"{on_disk}.{end}" for end in ("scales", "weight_scale", "suh", "svh")):
            if key in checkpoint.tensors.stored and not _is_finite(checkpoint, key):
                findings.add("not_finite", name, f"{key} holds a NaN or an infinity.")


def check_parameters(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    packed: dict[str, str],
    reference: LazyModel | None,
    findings: Findings,
) -> None:
    """Check each parameter that is not packed, and take a bad one from the reference."""
    elsewhere = {f"{module}.weight" for module in packed} | spec.names.slices.keys()
    for copy, original in spec.skeleton.all_tied_weights_keys.items():
        if copy not in checkpoint.keys:
            elsewhere.add(copy)
        elif original not in checkpoint.keys:
            elsewhere.add(original)
    for name in spec.names.parameters:
        if name in elsewhere or (fault := _fault(checkpoint, spec.names, name)) is None:
            continue
        kind, evidence = fault
        if repaired := kind == "transposed_tensor":
            checkpoint.tensors.change(checkpoint.keys[name], torch.t)
        elif reference:
            repaired = _restore(checkpoint, spec, reference, name)
        remedy = Remedy.COPY_AGAIN if reference else Remedy.TENSOR_FROM_REFERENCE
        findings.add(kind, name.rpartition(".")[0], evidence, remedy, repaired)


def _fault(checkpoint: Checkpoint, names: Names, name: str) -> tuple[str, str] | None:
    """The kind of a parameter's fault and the evidence, if it has one."""
    key = checkpoint.keys.get(name)
    if key is None:
        kind = "lost_bias" if name.endswith(".bias") else "missing_tensor"
        return kind, f"{name} is not in the file."
    shape = list(checkpoint.tensors.stored[key].shape)
    wanted = list(names.parameters[name].shape)
    _, converter = names.of_tensor(key)
    if shape != wanted and converter is None:
        is_transposed = len(shape) == 2 and shape == wanted[::-1]
        kind = "transposed_tensor" if is_transposed else "damaged_tensor"
        return kind, f"{name} is {shape}, but config.json calls for {wanted}."
    if not _is_finite(checkpoint, key):
        return "not_finite", f"{name} holds a NaN or an infinity."
    return None


def _restore(checkpoint: Checkpoint, spec: ModelSpec, reference: LazyModel, name: str) -> bool:
    """Copy a parameter from the reference for later checks. Returns whether that repairs it."""
    like = reference.weights.expected.get(name)
    if like is None:
        return False
    # In a block, a matrix was packed and its codes are gone, and a vector may have been rescaled.
    is_in_block = not spec.in_block(name, None)
    is_lost = is_in_block and (like.dim() > 1 or checkpoint.is_rescaled(reference))
    checkpoint.restore(name, reference)
    return not is_lost


def _is_finite(checkpoint: Checkpoint, key: str) -> bool:
    is_float = checkpoint.tensors.stored[key].dtype.is_floating_point
    return not is_float or is_finite(checkpoint.tensors.one(key))
