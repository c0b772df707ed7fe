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

_VOTERS = 24  # matrices that decide the convention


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
    offsets, middles = [], set[int]()
    for name in names[:: -(-len(names) // _VOTERS)]:
        [weight] = reader.read([name]).values()
        offsets.append(
            diagnosis.zero_offset(weight, float_matrix(reference, name) if reference else None)
        )
        middles |= {reader.schemes[name].middle - int(z) for z in weight.zeros().unique()}
    mean, doubt = statistics.median(offsets), 3 * statistics.pstdev(offsets) / len(offsets) ** 0.5
    if len(middles) == 1:  # a symmetric grid has only one right answer
        mean, doubt = float(min(middles)), 0.0
    elif patient.settings.get("sym"):
        chart.add(
            "wrong_config", "config.json", "The config says sym=true, but the zero points differ."
        )
        patient.settings["sym"] = False
    if not (0.6 < abs(mean) < 1.5 and abs(mean) - doubt > 0.3):
        return
    stated, shift = reader.format.version, round(mean)
    is_other = (stated, shift) in ((1, -1), (2, 1))
    cause = (
        f"they are version {3 - int(stated)}, not {stated}"
        if is_other
        else "1 was added or taken twice"
    )
    chart.add(
        "zero_convention",
        names[0],
        f"The weights lie {abs(mean):.2f} levels too {'high' if mean > 0 else 'low'} on "
        "average, in "
        f"{len(offsets)} matrices. The zero points are read in the wrong convention: {cause}.",
    )
    if is_other:
        kind = "gptq_v2" if stated == 1 else "gptq"
        patient.settings |= {"format": kind, "checkpoint_format": kind}
    for name in () if is_other else names:
        how = partial(_shifted, shift, reader.schemes[name].bits, model.shapes[name][0])
        patient.tensors.change(f"{reader.on_disk[name]}.qzeros", how)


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
