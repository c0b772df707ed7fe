"""Finding `g_idx`, the map from a matrix's K inputs to its G groups, from the float weights.

An input's codes give a column like the reference's only on the grids of its own group.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from quant.diagnosis.chart import MENDED, Chart
from quant.diagnosis.gptq_headers import NEEDS_REFERENCE
from quant.diagnosis.patient import Patient, float_matrix
from quant.formats.reader import reader_of
from quant.source.model import Source
from quant_kernels import PackedWeight


def check_groups(patient: Patient, reference: Source, chart: Chart) -> None:
    """Compare each map with the best one, and settle the doubts that the headers raised."""
    model = patient.open()
    reader = reader_of(model)
    assert reader
    doubts = {}
    for finding in [each for each in chart.findings if each.remedy == NEEDS_REFERENCE]:
        chart.findings.remove(finding)
        doubts |= dict.fromkeys(finding.modules, finding.evidence)
    for name in model.block_shapes:
        if name not in reader.names:
            continue
        on_disk = reader.on_disk[name]
        weight = reader.matrix(name)
        current = weight.g_idx.long()
        misfits = group_misfits(weight, float_matrix(reference, name))
        least, best = misfits.min(1)
        moved = float((best != current).float().mean())
        left = float(least.sum() / misfits.gather(1, current[:, None]).sum().clamp(min=1e-9))
        sizes = current.bincount()
        is_far_off = moved > 0.2 and left < 0.75
        if is_far_off:
            best = balanced(misfits, sizes)
        is_whole = torch.equal(best.bincount(minlength=len(sizes)), sizes)
        if is_far_off or (is_whole and moved > 0 and left < 0.9):
            evidence = (
                f"{moved:.0%} of the inputs of {name} fit the reference better in another group, "
                f"which removes {1 - left:.0%} of the misfit."
            )
            if on_disk in doubts:
                evidence = f"{doubts[on_disk]} {evidence}"
            if is_whole:
                patient.tensors.put(f"{on_disk}.g_idx", best.int)
            remedy = MENDED if is_whole else "The map is lost. Quantize again."
            chart.add("g_idx", name, evidence, remedy)
        elif on_disk in doubts:  # the map in use is the right one after all
            chart.add("g_idx", name, doubts[on_disk], MENDED)


def group_misfits(weight: PackedWeight, reference: Tensor) -> Tensor:
    """[K, G]: 1 − the cosine of the reference's column with the input's codes on a group's grids.

    `reference` is float32 [N, K]. The sums over N are expanded into products of matrices, since
    scale · (code − zero) for every input and group would be [K, G, N].
    """
    codes = weight.codes().float()  # [K, N]
    scales = weight.scales.float()  # [G, N]
    offsets = scales * weight.zeros()
    gains = weight.dequantize().norm(dim=1) / reference.norm(dim=1)  # rows may be rescaled
    wanted = F.normalize(reference.T * gains.nan_to_num(1.0, 1.0), dim=1)
    products = (wanted * codes) @ scales.T - wanted @ offsets.T
    squared_norms = codes.square() @ scales.square().T - 2 * codes @ (scales * offsets).T
    squared_norms += offsets.square().sum(1)
    return 1 - products / squared_norms.clamp(min=1e-30).sqrt()


def balanced(misfits: Tensor, sizes: Tensor) -> Tensor:
    """Each input's group [K], from `misfits` [K, G] and the inputs that each group holds [G].

    Among thousands of inputs, a few fit another group slightly better than their own, and overfill
    it. Such an input goes to its second choice if that has room, the closest call first. Where more
    than a few are astray the fit proves too little, and groups are left overfull.
    """
    costs, choices = misfits.topk(2, largest=False)
    groups, second = choices.T.clone()
    margins = costs[:, 1] - costs[:, 0]
    surplus = groups.bincount(minlength=len(sizes)) - sizes
    if surplus.clamp(min=0).sum() > max(2, len(groups) // 100):
        return groups
    while (movable := (surplus[groups] > 0) & (surplus[second] < 0)).any():
        chosen = margins.where(movable, torch.inf).argmin()
        surplus[groups[chosen]] -= 1
        surplus[second[chosen]] += 1
        groups[chosen] = second[chosen]
    return groups
