"""Faults that leave every shape right: the zero points' convention, and the map of groups."""

import statistics
from functools import partial

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from quant.diagnosis.chart import Chart
from quant.diagnosis.gptq_headers import NEEDS_REFERENCE
from quant.diagnosis.intake import Patient
from quant.formats.reader import Reader
from quant.source.model import Source
from quant_eval import diagnosis
from quant_kernels import pack, unpack


def float_matrix(model: Source, name: str) -> Tensor:
    """float32 [outputs, inputs], however the model holds it."""
    name = model.embedding_name if name == model.head_name and model.shares_table else name
    if model.packed and name in model.packed.names:
        return model.packed.read([name])[name].dequantize()
    [weight] = model.weights.read([f"{name}.weight"]).values()
    return (
        weight.float().T
        if isinstance(model.skeleton.get_submodule(name), Conv1D)
        else weight.float()
    )


def check_zeros(patient: Patient, model: Source, reference: Source | None, chart: Chart) -> None:
    """Version 1 stores each zero point less one. Read as the other, every weight is a level off."""
    reader = model.packed
    assert isinstance(reader, Reader) and patient.settings
    names = [name for name in model.shapes if name in reader.names]
    offsets, constant = {}, {}
    for name in names:
        [weight] = reader.read([name]).values()
        offsets[name] = diagnosis.zero_offset(
            weight, float_matrix(reference, name) if reference else None
        )
        if len(zeros := weight.zeros().unique()) == 1:
            constant[name] = reader.schemes[name].middle - int(zeros)
    if patient.settings.get("sym") and len(constant) < len(names):
        chart.add("wrong_config", "config.json", "The config says sym=true, but zero points vary.")
        patient.settings["sym"] = False

    means = [mean for mean, _ in offsets.values()]
    usual = _whole_level(statistics.median(means), statistics.pstdev(means) / len(means) ** 0.5)
    if len(constant) == len(names):  # a symmetric grid has only one right answer
        shifts = {name: shift for name, shift in constant.items() if abs(shift) == 1}
    elif reference:  # a matrix that is too noisy to tell goes with the rest
        shifts = {k: _whole_level(*v) if v[1] < 0.1 else usual for k, v in offsets.items()}
    else:
        shifts = dict.fromkeys(names, usual)
    if not (shifts := {name: shift for name, shift in shifts.items() if shift}):
        return
    stated, first = reader.format.version, next(iter(shifts.values()))
    is_other = list(shifts.values()) == [first] * len(names) and (stated, first) in (
        (1, -1),
        (2, 1),
    )
    cause = f": they are version {3 - int(stated)}, not {stated}" * is_other
    evidence = (
        f"In {len(shifts)} of {len(names)} matrices the weights lie one level too "
        f"{'high' if first > 0 else 'low'}. The zero points are read in the wrong "
        f"convention{cause}."
    )
    for name, shift in shifts.items():
        chart.add("zero_convention", name, evidence)
        if not is_other:
            how = partial(_shifted, shift, reader.schemes[name].bits, model.shapes[name][0])
            patient.tensors.change(f"{reader.on_disk[name]}.qzeros", how)
    if is_other:
        kind = "gptq_v2" if stated == 1 else "gptq"
        patient.settings |= {"format": kind, "checkpoint_format": kind}


def _whole_level(offset: float, error: float) -> int:
    """−1 or 1 if the offset is surely that, given its standard error; else 0."""
    return round(offset) if 0.6 < abs(offset) < 1.45 and abs(offset) - 3 * error > 0.3 else 0


def _shifted(shift: int, bits: int, outputs: int, words: Tensor) -> Tensor:
    return pack((unpack(words.T, bits, outputs).int() + shift) % 2**bits, bits).T


def check_groups(patient: Patient, model: Source, reference: Source, chart: Chart) -> None:
    """Find each input's group again from the reference's weights."""
    reader = model.packed
    assert isinstance(reader, Reader)
    doubted = [f for f in chart.findings if f.kind == "g_idx" and f.remedy == NEEDS_REFERENCE]
    chart.findings[:] = [finding for finding in chart.findings if finding not in doubted]
    suspects = {module: finding.evidence for finding in doubted for module in finding.modules}
    for name in (name for name in model.block_shapes if name in reader.names):
        [weight], stored = reader.read([name]).values(), reader.on_disk[name]
        wanted = float_matrix(reference, name)
        groups, misfit = diagnosis.likeliest_groups(weight, wanted)
        moved = float((groups != weight.g_idx).float().mean())
        is_whole = torch.equal(groups.sort().values, weight.g_idx.sort().values)
        if (misfit < 0.75 and moved > 0.2) or (is_whole and moved and misfit < 0.9):
            evidence = (
                f"{moved:.0%} of the inputs of {name} fit the reference better in another group "
                f"than its g_idx gives, which removes {1 - misfit:.0%} of the misfit."
            )
            chart.add(
                "g_idx", name, evidence, None if is_whole else "The map is lost. Quantize again."
            )
            if is_whole:
                patient.tensors.put(f"{stored}.g_idx", groups.clone)
        elif stored in suspects:  # the map in use is the right one after all
            chart.add("g_idx", name, suspects[stored])
