"""Recover `g_idx`, the map from a matrix's K inputs to its G groups, from the float weights.

An input's codes dequantize to the reference's column only with its own group's scales and zeros.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from quant.diagnosis.checkpoint import Checkpoint, float_matrix
from quant.diagnosis.findings import Findings, Remedy
from quant.model import LazyModel
from quant_kernels import PackedWeight

_SURE = 2  # an input is sure of its group if others fit this many times worse; tenfold is usual


def check_groups(checkpoint: Checkpoint, reference: LazyModel, findings: Findings) -> None:
    """Compare each `g_idx` with the one that fits best, and settle the header check's doubts."""
    model = checkpoint.open()
    reader = model.packed
    assert reader
    doubted = [each for each in findings.items if each.remedy is Remedy.G_IDX_FROM_REFERENCE]
    doubts = {}  # the evidence, by the modules' names on disk
    for finding in doubted:
        findings.items.remove(finding)
        first, *others = finding.modules
        doubts[first] = finding.evidence
        doubts |= {name: f"{name}.g_idx is missing or in doubt." for name in others}
    for name in [name for name in model.block_shapes if name in reader.names]:
        on_disk = reader.on_disk[name]
        weight = reader.matrix(name)
        assert isinstance(weight, PackedWeight)
        current = weight.g_idx.long()
        distances = group_distances(weight, float_matrix(reference, name))
        least, best = distances.min(1)
        moved = float((best != current).float().mean())
        left = float(least.sum() / distances.gather(1, current[:, None]).sum().clamp(min=1e-9))
        sizes = current.bincount()
        is_far_off = moved > 0.2 and left < 0.75
        if is_far_off:
            best = balanced(distances, sizes)
        is_balanced = torch.equal(best.bincount(minlength=len(sizes)), sizes)
        if is_far_off or (is_balanced and moved > 0 and left < 0.9):
            evidence = (
                f"{moved:.0%} of the inputs of {name} fit the reference better in another group, "
                f"which removes {1 - left:.0%} of the mismatch."
            )
            if on_disk in doubts:
                evidence = f"{doubts[on_disk]} {evidence}"
            if is_balanced:
                checkpoint.tensors.put(f"{on_disk}.g_idx", best.int)
            findings.add("g_idx", name, evidence, Remedy.G_IDX_LOST, repaired=is_balanced)
        elif on_disk in doubts:  # the map in use is the right one after all
            findings.add("g_idx", name, doubts[on_disk], repaired=True)


def group_distances(weight: PackedWeight, reference: Tensor) -> Tensor:
    """[K, G]: 1 − the cosine of the reference's column and the input's codes on a group's grids.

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


def balanced(distances: Tensor, sizes: Tensor) -> Tensor:
    """Each input's group [K], from `distances` [K, G] and the inputs that each group holds [G].

    An input whose weights are far smaller than a step fits all groups alike, and its best may be
    one that is full without it. Such inputs take the places that are free, the least sure first.
    If more than a few are astray, or all are sure of their groups, some groups stay overfull.
    """
    least, groups = distances.min(1)
    surplus = groups.bincount(minlength=len(sizes)) - sizes
    astray = int(surplus.clamp(min=0).sum())
    if astray > max(2, len(groups) // 100):
        return groups
    costs = distances / least.clamp(min=1e-6)[:, None]
    for _ in range(astray):
        is_move = (surplus[groups] > 0)[:, None] & (surplus < 0)
        cost, place = costs.where(is_move, torch.inf).flatten().min(0)
        if cost > _SURE:
            break
        moved, group = divmod(int(place), len(sizes))
        surplus[groups[moved]] -= 1
        surplus[group] += 1
        groups[moved] = group
    return groups
