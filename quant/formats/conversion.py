"""Converting a matrix to another format's grid, where that changes none of its weights."""

import torch
from torch import Tensor

from quant.solver import Quantized, Scheme
from quant.solver.grid import fit_for_file
from quant_kernels import PackedWeight


class Lossy(ValueError):
    """The other grid cannot hold a matrix exactly. The message says what it lacks."""


def convert(weight: PackedWeight, old: Scheme, new: Scheme, reorders: bool) -> PackedWeight:
    """`weight` on the grid `new`. Only a format that `reorders` takes act-order groups."""
    old_groups = weight.g_idx.long()
    is_act_order = not torch.equal(old_groups, old.groups(weight.inputs))
    if is_act_order and not (reorders and old.group_size == new.group_size):
        raise Lossy("its groups follow the activation order, and are not runs of inputs")
    if old != new and not (old.codebook.is_uniform and new.codebook.is_uniform):
        raise Lossy("a codebook with a table of levels converts only to the very same scheme")
    if new.storage.restricts_scales or not new.codebook.is_uniform:
        if old != new:
            raise Lossy("its scales are not multiples of a super-block scale that the format holds")
        return weight

    # `parents` gives, for each new group, the old one whose grid it takes.
    if is_act_order:
        groups = old_groups
        parents = torch.arange(len(weight.scales))
    else:
        groups = new.groups(weight.inputs)
        parents = old_groups[:: new.group_length(weight.inputs)]
    if not torch.equal(parents[groups], old_groups):
        raise Lossy(f"its groups of {old.group_size} do not split into groups of {new.group_size}")
    runs = []
    for rows in map(Quantized.unpack, weight.row_runs()):
        regrouped = Quantized(rows.codes, rows.scales[:, parents], rows.zeros[:, parents], groups)
        runs.append(_on_grid(regrouped, new).pack(new.bits))
    return PackedWeight.join(runs)


def _on_grid(old: Quantized, new: Scheme) -> Quantized:
    """The same weights, with scales, zero points and codes that `new` can store."""
    if not torch.equal(old.scales.half().float(), old.scales):
        raise Lossy("its scales are finer than float16")
    if not new.storage.offsets:
        return _with_integer_zeros(old, new)
    _, stored_zeros = fit_for_file(old.scales.abs(), old.zeros, new)
    if not torch.equal(stored_zeros, old.zeros) or old.codes.max() > new.top:
        raise Lossy("its offsets are finer than float16, or it has too many levels")
    return old


def _with_integer_zeros(old: Quantized, new: Scheme) -> Quantized:
    """Shift the codes to a zero point that `new` allows, and mirror a group that then overflows."""
    if not torch.equal(old.zeros.round(), old.zeros):
        raise Lossy("its zero points are not whole numbers")
    steps = old.steps()
    group_of = old.groups.expand_as(steps)
    lowest = torch.zeros_like(old.zeros).scatter_reduce_(1, group_of, steps, "amin")
    highest = torch.zeros_like(old.zeros).scatter_reduce_(1, group_of, steps, "amax")
    zeros, mirrored = _nearest_zeros(old.zeros, new), _nearest_zeros(new.top - old.zeros, new)
    fits = (lowest + zeros >= 0) & (highest + zeros <= new.top)
    signs, zeros = torch.where(fits, 1.0, -1.0), torch.where(fits, zeros, mirrored)
    codes = steps * signs[:, old.groups] + zeros[:, old.groups]
    if codes.min() < 0 or codes.max() > new.top:
        kind = "a symmetric" if new.symmetric else "the format's"
        raise Lossy(f"its levels do not all lie on {kind} grid of {new.bits} bits")
    return Quantized(codes.byte(), old.scales * signs, zeros, old.groups)


def _nearest_zeros(zeros: Tensor, scheme: Scheme) -> Tensor:
    if scheme.symmetric:
        return torch.full_like(zeros, scheme.middle)
    return zeros.clamp(scheme.storage.least_zero, scheme.top)
