"""Compare a GPTQ checkpoint's shapes with its config. Modules go by their names on disk."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from quant.diagnosis.checkpoint import Checkpoint
from quant.diagnosis.findings import CONFIG, Findings, Remedy
from quant.formats import InvalidCheckpoint, Shape
from quant.formats.gptq import Gptq, exact_rule, module_settings, scheme_settings
from quant.model.overlay import Overlay
from quant.solver import Scheme
from quant_kernels import WIDTHS

_GPTQ = Gptq("gptq")


def check_headers(checkpoint: Checkpoint, shapes: dict[str, Shape], findings: Findings) -> None:
    """Give the checkpoint the settings that its tensors really have."""
    tensors = checkpoint.tensors
    try:
        stated = {name: module_settings(checkpoint.settings, name) for name in shapes}
    except InvalidCheckpoint:
        findings.add("wrong_config", CONFIG, "The `dynamic` rules are malformed.", repaired=True)
        stated = dict.fromkeys(shapes, checkpoint.settings)
    schemes = {}
    for name, shape in shapes.items():
        needed = (f"{name}.{suffix}" for suffix in _GPTQ.suffixes if suffix not in _GPTQ.optional)
        if lost := [key for key in needed if key not in tensors.stored]:
            findings.add("missing_tensor", name, f"{lost[0]} is not in the file.")
            continue
        scheme = _fitting_scheme(tensors, name, shape, stated[name])
        if scheme is None:
            findings.add("damaged_tensor", name, f"The sizes of {name}'s tensors fit no bit-width.")
            continue
        schemes[name] = scheme
        if checkpoint.stated:
            _compare_settings(name, scheme, stated[name], findings)
        _check_orientation(tensors, name, shape, scheme, findings)
        _check_g_idx(tensors, name, scheme.groups(shape[1]).int(), stated[name], findings)
    if schemes:
        [(usual, _)] = Counter(schemes.values()).most_common(1)
        rules = {exact_rule(k): scheme_settings(s) for k, s in schemes.items() if s != usual}
        checkpoint.settings |= scheme_settings(usual) | {"dynamic": rules}


def _fitting_scheme(
    tensors: Overlay, name: str, shape: Shape, stated: dict[str, Any]
) -> Scheme | None:
    """The scheme that explains how many packed words and scales are stored."""
    stored = {k: math.prod(tensors.stored[f"{name}.{k}"].shape) for k in ("qweight", "scales")}
    for size in _group_sizes(tensors, name, shape[1], stated.get("group_size")):
        for bits in WIDTHS:
            scheme = Scheme(bits, size, bool(stated.get("sym")))
            specs = _GPTQ.tensor_specs(shape, scheme)
            if all(math.prod(specs[suffix][0]) == count for suffix, count in stored.items()):
                return scheme
    return None


def _group_sizes(tensors: Overlay, name: str, inputs: int, stated: Any) -> list[int]:
    """Likely sizes first, since with a short last group several give the same number of scales."""
    sizes = [stated] if type(stated) is int and stated > 0 else []
    sizes.append(-1)
    key = f"{name}.g_idx"
    if key in tensors.stored and tensors.stored[key].nbytes:
        _, counts = tensors.one(key).unique(return_counts=True)
        sizes.append(int(counts.max()))
    powers_of_two = [2**power for power in range(12, 2, -1)]
    return [*sizes, *powers_of_two, *range(8, inputs, 8)]


def _compare_settings(
    name: str, scheme: Scheme, stated: dict[str, Any], findings: Findings
) -> None:
    for key in ("bits", "group_size"):
        said, real = stated.get(key), getattr(scheme, key)
        if said != real:
            evidence = f"The config gives {name} {key}={said}, but its shapes say {real}."
            findings.add(f"wrong_{key}", name, evidence, repaired=True)


def _check_orientation(
    tensors: Overlay, name: str, shape: Shape, scheme: Scheme, findings: Findings
) -> None:
    for suffix, (sides, _) in _GPTQ.tensor_specs(shape, scheme).items():
        key = f"{name}.{suffix}"
        stored = tensors.stored.get(key)
        if stored and stored.shape != sides and stored.shape == sides[::-1]:
            evidence = f"{key} is {list(stored.shape)}, not {list(sides)}."
            findings.add("transposed_tensor", name, evidence, repaired=True)
            tensors.change(key, torch.t)


def _check_g_idx(
    tensors: Overlay, name: str, in_order: Tensor, stated: dict[str, Any], findings: Findings
) -> None:
    """Replace an impossible `g_idx` with `in_order` [inputs], which is that without act-order."""
    key, remedy = f"{name}.g_idx", Remedy.G_IDX_FROM_REFERENCE
    is_reordered = bool(stated.get("desc_act") and in_order.any())
    if key not in tensors.stored:
        tensors.put(key, in_order.clone)
        if is_reordered:
            findings.add("g_idx", name, f"{key} is missing.", remedy)
        return
    g_idx = tensors.one(key)
    if g_idx.shape != in_order.shape or not torch.equal(g_idx.sort().values.int(), in_order):
        tensors.put(key, in_order.clone)
        evidence = f"{key} does not give each group its share of inputs."
        findings.add("g_idx", name, evidence, remedy, repaired=not is_reordered)
        return
    if g_idx.dtype != in_order.dtype:
        findings.add("g_idx", name, f"{key} is {g_idx.dtype}, and not int32.", repaired=True)
        tensors.change(key, Tensor.int)
    if stated.get("desc_act") is False and not torch.equal(g_idx.int(), in_order):
        evidence = f"{key} scatters its groups, but the config says desc_act=false."
        findings.add("g_idx", name, evidence, remedy)
