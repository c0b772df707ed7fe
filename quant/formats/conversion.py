"""Moving a matrix to another format's grid, where that changes none of its weights."""

import torch

from quant.solver import Quantized, Scheme
from quant.solver.grid import fit_for_file
from quant.solver.storage import Storage
from quant_kernels import PackedWeight


class Lossy(ValueError):
    """Says what the other grid lacks."""


def convert(weight: PackedWeight, old: Scheme, new: Scheme, reorders: bool) -> PackedWeight:
    """`weight` on the grid `new`. Only a format that `reorders` takes scattered groups."""
    groups = new.groups(weight.inputs)
    in_runs = torch.equal(weight.g_idx.long(), old.groups(weight.inputs))
    if not in_runs and not (reorders and old.group_size == new.group_size):
        raise Lossy("its groups follow the activation order, and are not runs of inputs")
    if type(new.storage) is not Storage:
        if old != new:
            raise Lossy("its scales are not the multiples of a shared unit that the target holds")
        return weight
    sources = weight.g_idx.long()[:: new.group_length(weight.inputs)]
    if not in_runs:
        groups, sources = weight.g_idx.long(), torch.arange(len(weight.scales))
    if not torch.equal(sources[groups], weight.g_idx.long()):
        raise Lossy(f"its groups of {old.group_size} do not split into groups of {new.group_size}")
    runs = []
    for rows in map(Quantized.unpack, weight.row_runs()):
        regrouped = Quantized(rows.codes, rows.scales[:, sources], rows.zeros[:, sources], groups)
        runs.append(_on_grid(regrouped, new).pack(new.bits))
    return PackedWeight.join(runs)


def _on_grid(old: Quantized, new: Scheme) -> Quantized:
    """Each group as it is, or else mirrored, with its codes shifted to the new zero point."""
    storage, scales, zeros = new.storage, old.scales, old.zeros
    if not torch.equal(scales.half().float(), scales):
        raise Lossy("its scales are finer than float16")
    if storage.offsets:
        if (
            not torch.equal(fit_for_file(scales.abs(), zeros, new)[1], zeros)
            or old.codes.max() > new.top
        ):
            raise Lossy("its offsets are finer than float16, or it has too many levels")
        return old
    if not torch.equal(zeros.round(), zeros):
        raise Lossy("its zero points are not whole numbers")
    steps, index = old.steps(), old.groups.expand_as(old.codes)
    low, high = (
        torch.zeros_like(scales).scatter_reduce_(1, index, steps, end) for end in ("amin", "amax")
    )
    zeros = (
        torch.full_like(zeros, new.middle)
        if new.symmetric
        else zeros.clamp(storage.least_zero, new.top)
    )
    signs = torch.where((low + zeros >= 0) & (high + zeros <= new.top), 1.0, -1.0)
    codes = steps * signs[:, old.groups] + zeros[:, old.groups]
    if codes.min() < 0 or codes.max() > new.top:
        kind = "a symmetric" if new.symmetric else "the target's"
        raise Lossy(f"its levels do not all lie on {kind} grid of {new.bits} bits")
    return Quantized(codes.byte(), scales * signs, zeros, old.groups)
