"""Find a trellis's wrong markers, and its scales that are swapped or zero.

Any words are a valid trellis, so only a comparison of the weights shows damage to those.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor

from quant.diagnosis.checkpoint import Checkpoint, float_matrix
from quant.diagnosis.findings import Findings
from quant.formats import Shape
from quant.formats.exl3 import UNMARKED, Exl3, marker
from quant.formats.trellis import TrellisFormat
from quant.model import LazyModel
from quant.model.overlay import Overlay
from quant_eval.diagnosis import UNRELATED, cosine
from quant_kernels import TrellisWeight
from quant_kernels.trellis import MARKERS

_NEGLIGIBLE = 0.01  # of the median norm: a row or a column below this may have a scale of 0


def check_trellis_headers(
    checkpoint: Checkpoint, format: TrellisFormat, shapes: dict[str, Shape], findings: Findings
) -> None:
    """What shows without decoding. `shapes` go by the modules' names on disk."""
    tensors = checkpoint.tensors
    for name, shape in shapes.items():
        outputs, inputs = format.padded(shape)
        suh, svh = tensors.stored.get(f"{name}.suh"), tensors.stored.get(f"{name}.svh")
        if suh and svh and suh.shape == (outputs,) != (inputs,) == svh.shape:
            evidence = f"{name}.suh has the length of svh, and svh that of suh."
            findings.add("swapped_scales", name, evidence, repaired=True)
            _swap_scales(tensors, name)
    if isinstance(format, Exl3):
        _check_markers(checkpoint, list(shapes), findings)


def _check_markers(checkpoint: Checkpoint, names: list[str], findings: Findings) -> None:
    """Go by the config's codebook, if some matrix bears it out. Other tools may mix codebooks."""
    tensors, stated = checkpoint.tensors, checkpoint.settings.get("codebook")
    found = {name: _marked_as(tensors, name) for name in names}
    if not isinstance(stated, str) or stated not in found.values():
        return
    is_ours = checkpoint.was_solved_with("transform")
    for name, codebook in found.items():
        if codebook != stated and (is_ours or codebook not in MARKERS):
            evidence = f"{name} is not marked as {stated}, as the config and other matrices are."
            findings.add("wrong_marker", name, evidence, repaired=True)
            _mark(tensors, name, stated)


def _marked_as(tensors: Overlay, name: str) -> str | None:
    """The codebook that a matrix's markers name; None if they are not valid."""
    found = [codebook for codebook in MARKERS if f"{name}.{codebook}" in tensors.stored]
    if not found:
        return UNMARKED
    is_valid = tensors.one(f"{name}.{found[0]}").tolist() == marker(found[0]).item()
    return found[0] if is_valid and len(found) == 1 else None


def check_trellises(
    checkpoint: Checkpoint, reference: LazyModel | None, findings: Findings
) -> None:
    """Without a reference, a scale of 0 is a fault if our solver, which has none, made the file."""
    reader = checkpoint.open().packed
    assert reader
    for name in reader.names:
        weight, on_disk = reader.matrix(name), reader.on_disk[name]
        assert isinstance(weight, TrellisWeight)
        wanted = float_matrix(reference, name) if reference else None
        for suffix, dim, length in (("suh", 0, weight.inputs), ("svh", 1, weight.outputs)):
            zeros = weight.tensors()[suffix][:length] == 0
            if wanted is not None:
                norms = wanted.norm(dim=dim)
                zeros &= norms > _NEGLIGIBLE * norms.median()
            elif not (zeros.all() or checkpoint.was_solved_with("transform")):
                continue
            if zeros.any():
                lost = f"{int(zeros.sum())} of the {length} {('inputs', 'outputs')[dim]}"
                findings.add("zero_scale", name, f"{on_disk}.{suffix} is 0 for {lost}.")
        if wanted is None or _likeness(weight, wanted) > UNRELATED:
            continue
        swapped = replace(weight, suh=weight.svh, svh=weight.suh)
        if len(weight.suh) == len(weight.svh) and _likeness(swapped, wanted) > 2 * UNRELATED:
            evidence = f"{name} fits the reference once its suh and svh change places."
            findings.add("swapped_scales", name, evidence, repaired=True)
            _swap_scales(checkpoint.tensors, on_disk)
        for codebook in (*MARKERS, UNMARKED) if isinstance(reader.format, Exl3) else ():
            if _likeness(replace(weight, codebook=codebook), wanted) > 2 * UNRELATED:
                evidence = f"{name} fits the reference as {codebook}, and not as {weight.codebook}."
                findings.add("wrong_marker", name, evidence, repaired=True)
                _mark(checkpoint.tensors, on_disk, codebook)
                checkpoint.settings.pop("codebook", None)


def _likeness(weight: TrellisWeight, wanted: Tensor) -> float:
    """The cosine of their first rows."""
    rows = next(weight.dequantized_runs())
    return cosine(rows, wanted[: len(rows)])


def _swap_scales(tensors: Overlay, name: str) -> None:
    suh, svh = tensors.one(f"{name}.suh"), tensors.one(f"{name}.svh")
    tensors.put(f"{name}.suh", svh.clone)
    tensors.put(f"{name}.svh", suh.clone)


def _mark(tensors: Overlay, name: str, codebook: str) -> None:
    for key in tensors.stored.keys() & {f"{name}.{each}" for each in MARKERS}:
        tensors.drop(key)
    if codebook in MARKERS:
        tensors.put(f"{name}.{codebook}", partial(marker, codebook))
