"""A GPTQ checkpoint's shapes against its config. Modules go by their names on disk."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from quant.diagnosis.checkpoint import Checkpoint
from quant.diagnosis.findings import AGAIN, CONFIG, MENDED, Findings
from quant.formats.base import InvalidCheckpoint, Shape
from quant.formats.gptq import Gptq, exact_rule
from quant.formats.gptq_reading import module_settings
from quant.model.overlay import Overlay
from quant.solver import Scheme
from quant_kernels import WIDTHS

NEEDS_REFERENCE = "With reference=MODEL the map can often be found again. Else quantize again."
_GPTQ = Gptq("gptq")


def check_headers(patient: Checkpoint, shapes: dict[str, Shape], chart: Findings) -> None:
    """Give the patient the settings that its tensors really have."""
    tensors = patient.tensors
    try:
        stated = {name: module_settings(patient.settings, name) for name in shapes}
    except InvalidCheckpoint:
        chart.add("wrong_config", CONFIG, "The config's `dynamic` rules are malformed.", MENDED)
        stated = dict.fromkeys(shapes, patient.settings)
    schemes = {}
    for name, shape in shapes.items():
        needed = (f"{name}.{part}" for part in _GPTQ.suffixes if part not in _GPTQ.optional)
        if lost := [key for key in needed if key not in tensors.stored]:
            chart.add("missing_tensor", name, f"{lost[0]} is not in the file.", AGAIN)
            continue
        scheme = _fitting_scheme(tensors, name, shape, stated[name])
        if scheme is None:
            chart.add("damaged_tensor", name, f"The sizes of {name}'s tensors fit no width.", AGAIN)
            continue
        schemes[name] = scheme
        if patient.stated:
            _compare_settings(name, scheme, stated[name], chart)
        _check_orientation(tensors, name, shape, scheme, chart)
        _check_g_idx(tensors, name, scheme.groups(shape[1]).int(), stated[name], chart)
    if schemes:
        [(usual, _)] = Counter(schemes.values()).most_common(1)
        rules = {exact_rule(k): _settings_of(own) for k, own in schemes.items() if own != usual}
        patient.settings |= _settings_of(usual) | {"dynamic": rules}


def _settings_of(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric}


def _fitting_scheme(
    tensors: Overlay, name: str, shape: Shape, stated: dict[str, Any]
) -> Scheme | None:
    """The scheme that gives the stored numbers of words and of scales."""
    stored = {k: math.prod(tensors.stored[f"{name}.{k}"].shape) for k in ("qweight", "scales")}
    for size in _group_sizes(tensors, name, shape[1], stated.get("group_size")):
        for bits in WIDTHS:
            scheme = Scheme(bits, size, bool(stated.get("sym")))
            layout = _GPTQ.tensor_specs(shape, scheme)
            if all(math.prod(layout[part][0]) == count for part, count in stored.items()):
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


def _compare_settings(name: str, scheme: Scheme, stated: dict[str, Any], chart: Findings) -> None:
    for key in ("bits", "group_size"):
        said = stated.get(key)
        real = getattr(scheme, key)
        if said != real:
            evidence = f"The config gives {name} {key}={said}, but its shapes say {real}."
            chart.add(f"wrong_{key}", name, evidence, MENDED)


def _check_orientation(
    tensors: Overlay, name: str, shape: Shape, scheme: Scheme, chart: Findings
) -> None:
    for part, (sides, _) in _GPTQ.tensor_specs(shape, scheme).items():
        key = f"{name}.{part}"
        stored = tensors.stored.get(key)
        if stored and stored.shape != sides and stored.shape == sides[::-1]:
            evidence = f"{key} is {list(stored.shape)}, not {list(sides)}."
            chart.add("transposed_tensor", name, evidence, MENDED)
            tensors.change(key, torch.t)


def _check_g_idx(
    tensors: Overlay, name: str, runs: Tensor, stated: dict[str, Any], chart: Findings
) -> None:
    """A map that cannot be right gives way to `runs` [inputs], the map without act-order."""
    key = f"{name}.g_idx"
    is_reordered = bool(stated.get("desc_act") and runs.any())
    if key not in tensors.stored:
        tensors.put(key, runs.clone)
        if is_reordered:
            chart.add("g_idx", name, f"{key} is missing.", NEEDS_REFERENCE)
        return
    g_idx = tensors.one(key)
    if g_idx.shape != runs.shape or not torch.equal(g_idx.sort().values.int(), runs):
        tensors.put(key, runs.clone)
        evidence = f"{key} does not give each group its share of inputs."
        chart.add("g_idx", name, evidence, NEEDS_REFERENCE if is_reordered else MENDED)
        return
    if g_idx.dtype != runs.dtype:
        chart.add("g_idx", name, f"{key} is {g_idx.dtype}, where readers expect int32.", MENDED)
        tensors.change(key, Tensor.int)
    if stated.get("desc_act") is False and not torch.equal(g_idx.int(), runs):
        evidence = f"{key} scatters its groups, but the config says desc_act=false."
        chart.add("g_idx", name, evidence, NEEDS_REFERENCE)
