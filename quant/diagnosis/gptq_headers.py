"""A GPTQ checkpoint's shapes against its config, and the settings of a bare state dict."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from quant.diagnosis.chart import AGAIN, Chart
from quant.diagnosis.overlay import Overlay
from quant.formats.base import Shape, Unsound
from quant.formats.gptq import Gptq
from quant.solver import Scheme
from quant_kernels import WIDTHS, pack

_GPTQ = Gptq("gptq")


def adopt_bare(tensors: Overlay, shapes: dict[str, Shape]) -> dict[str, Any]:
    """Settings for a state dict that has none.

    pyllama and the first GPTQ-for-LLaMa hold `scales` [N, 1], and `zeros` already times the scales;
    those become version 2. Later GPTQ-for-LLaMa is version 1.
    """
    early = [name for name in shapes if f"{name}.zeros" in tensors.stored]
    for name in early:
        outputs, inputs = shapes[name]
        for key in (f"{name}.scales", f"{name}.zeros"):
            if key in tensors.stored and tensors.stored[key].shape in ((outputs,), (outputs, 1)):
                tensors.change(key, lambda grid: grid.reshape(1, -1))
        words, scales = (tensors.stored.get(f"{name}.{part}") for part in ("qweight", "scales"))
        if words and scales and scales.shape == tensors.stored[f"{name}.zeros"].shape:
            bits = min(WIDTHS, key=lambda bits: abs(words.nbytes * 8 - bits * outputs * inputs))
            zeros = (tensors.one(f"{name}.zeros") / tensors.one(f"{name}.scales")).nan_to_num()
            packed = pack(zeros.round().clamp(0, 2**bits - 1).T, bits).T.contiguous()
            tensors.put(f"{name}.qzeros", packed.clone)
        tensors.drop(f"{name}.zeros")
    kind = "gptq_v2" if early else "gptq"
    return {"quant_method": "gptq", "format": kind, "checkpoint_format": kind, "sym": False}


def _fitting_scheme(
    tensors: Overlay, name: str, shape: Shape, stated: Scheme | None
) -> Scheme | None:
    """The scheme that gives the stored numbers of words and scales. The config's goes first."""
    outputs, inputs = shape
    words, scales = (
        torch.Size(tensors.stored[f"{name}.{p}"].shape).numel() for p in ("qweight", "scales")
    )
    sizes = [-1, *(2**power for power in range(12, 2, -1)), *range(8, inputs, 8)]
    with suppress(KeyError, RuntimeError):
        sizes.insert(1, int(tensors.one(f"{name}.g_idx").bincount().max()))
    sizes = [stated.group_size, *sizes] if stated else sizes
    options = (
        Scheme(bits, size, bool(stated and stated.symmetric)) for size in sizes for bits in WIDTHS
    )
    for scheme in options:
        layout = _GPTQ.layout(shape, scheme)
        if (words, scales) == tuple(layout[part][0][0] * outputs for part in ("qweight", "scales")):
            return scheme
    return None


def check_headers(
    tensors: Overlay, settings: dict[str, Any], shapes: dict[str, Shape], chart: Chart
) -> dict[str, Any]:
    """The settings that the tensors really have. `shapes` go by the modules' names on disk."""
    found: dict[str, Scheme] = {}
    for name, shape in shapes.items():
        if lost := [
            p for p in ("qweight", "qzeros", "scales") if f"{name}.{p}" not in tensors.stored
        ]:
            chart.add("missing_tensor", name, f"{name}.{lost[0]} is not in the file.", AGAIN)
            continue
        stated = None
        with suppress(Unsound):
            stated = _GPTQ.stored_scheme(settings | {"desc_act": False}, name, {}, shape)
        if (scheme := _fitting_scheme(tensors, name, shape, stated)) is None:
            chart.add("damaged_tensor", name, f"The sizes of {name}'s tensors fit no width.", AGAIN)
            continue
        found[name] = scheme
        for kind, key in {"wrong_bits": "bits", "wrong_group_size": "group_size"}.items():
            real, said = getattr(scheme, key), getattr(stated, key) if stated else settings.get(key)
            if "bits" in settings and real != said:
                chart.add(
                    kind, name, f"The config gives {name} {key}={said}, but its shapes say {real}."
                )
        for part, (sides, _) in _GPTQ.layout(shape, scheme).items():
            stored = tensors.stored.get(key := f"{name}.{part}")
            if stored and sides != stored.shape == sides[::-1]:
                chart.add(
                    "transposed_tensor", name, f"{key} is {list(stored.shape)}, not {list(sides)}."
                )
                tensors.change(key, torch.t)
        _check_groups(tensors, name, scheme.groups(shape[1]).int(), settings, chart)
    if not found:
        return settings
    usual = Counter(found.values()).most_common(1)[0][0]
    rules = {
        f"+:{re.escape(name)}$": {"bits": own.bits, "group_size": own.group_size}
        for name, own in found.items()
        if own != usual
    }
    return settings | {"bits": usual.bits, "group_size": usual.group_size, "dynamic": rules}


def _check_groups(
    tensors: Overlay, name: str, runs: Tensor, settings: dict[str, Any], chart: Chart
) -> None:
    """A map that cannot be right gives way to plain runs. A reference may find the real one."""
    key, is_reordered = f"{name}.g_idx", bool(settings.get("desc_act") and runs[-1])
    own = tensors.one(key) if key in tensors.stored else None
    if own is not None and own.shape == runs.shape and torch.equal(own.sort().values.int(), runs):
        if own.dtype != runs.dtype:
            chart.add("g_idx", name, f"{key} is {own.dtype}, where readers expect int32.")
            tensors.change(key, Tensor.int)
        if settings.get("desc_act") is False and not torch.equal(own.int(), runs):
            evidence = f"{key} scatters its groups, but the config says desc_act=false."
            chart.add("g_idx", name, evidence, NEEDS_REFERENCE)
        return
    tensors.put(key, runs.clone)
    if own is not None or is_reordered:
        problem = "is missing" if own is None else "does not give each group its share of inputs"
        chart.add("g_idx", name, f"{key} {problem}.", NEEDS_REFERENCE if is_reordered else None)


NEEDS_REFERENCE = "With reference=MODEL the map can often be found again. Else quantize again."
