"""Notes on the parts and settings of a method that have no effect in this run."""

from collections.abc import Iterator

import torch

from quant.config import MethodConfig
from quant.pipeline.plan import Workload
from quant.results import Layer
from quant.solver import ActOrder, HalfQuadraticGrid, Method, MinMaxGrid, Nearest, TrialSweep
from quant.solver.storage import Tiles
from quant.utils.console import Fallbacks
from quant_kernels.sweep import BLOCK

Unapplied = Iterator[tuple[list[str], str]]  # keys, and the reason why they have no effect

_OWN_SLOTS = [slot for slot in MethodConfig.model_fields if slot != "name"]
_SLOTS = [slot for slot in _OWN_SLOTS if slot not in ("grid", "rounding", "rotation")]
_DEFAULTS = {
    "damp": Method.damp,
    "act_order": True,
    "static_groups": True,
    "true_sequential": True,
    "nsamples": "auto",
    "seqlen": "auto",
    "seed": 0,
}


def note_unapplied(work: Workload, layers: list[Layer], fallbacks: Fallbacks) -> None:
    """`layers` are the run's records. Before there are any, only the plan is judged."""
    found = _without_rounding(work) if work.method.rounding is None else _with_rounding(work)
    unapplied = list(_for_format(work)) if work.method.rounding else []
    explained = {key for keys, _ in unapplied for key in keys}  # and so are those parts' arguments
    for keys, reason in (*found, *_for_grid(work), *_by_outcome(work, layers)):
        rest = [key for key in keys if explained.isdisjoint([key, key.rpartition(".")[0]])]
        unapplied.append((rest, reason))
    for keys, reason in unapplied:
        if given := [key for key in keys if _is_given(work, key)]:
            verb = "is" if len(given) == 1 else "are"
            fallbacks.add("setting", f"{', '.join(given)} {verb} not applied: {reason}.")


def _is_given(work: Workload, key: str) -> bool:
    """Whether a setting is off its default, a part is on, or a part's argument is set."""
    if key in _DEFAULTS:
        return getattr(work.config, key) != _DEFAULTS[key]
    _, slot, *argument = key.split(".")
    part = getattr(work.config.method, slot)
    return part is not None and all(part.get(name) for name in argument)


def _for_format(work: Workload) -> Unapplied:
    replaced = [f"method.{slot}" for slot in _OWN_SLOTS if slot in work.config.target.parts]
    parts, name = work.config.target.parts.values(), work.schemes.format.name
    brought = [part["_target_"].rpartition(".")[2] for part in parts if part]
    yield replaced, f"target={name} brings its own parts, {', '.join(brought)}"
    if work.method.transform:
        yield ["method.grid", "static_groups"], "a trellis has no grid and no groups"
        yield ["method.tuning.code_rate"], "a trellis's codes cannot be tuned one by one"


def _for_grid(work: Workload) -> Unapplied:
    scheme = work.schemes.default
    has_offsets = scheme.storage.offsets and not scheme.symmetric
    if isinstance(work.method.grid, HalfQuadraticGrid) and not has_offsets:
        reason = "HQQ needs zero points that are not integers, as target=mlx or gguf_q4_1 has"
        yield ["method.grid"], f"{reason}. The min-max grid takes its place"


def _without_rounding(work: Workload) -> Unapplied:
    settings = ["damp", "act_order", "static_groups", "true_sequential"]
    keys = [*(f"method.{slot}" for slot in _SLOTS), *settings]
    if work.calibration.windows.numel():
        yield keys, "each weight is rounded to nearest, without the Hessian"
    else:
        keys += ["nsamples", "seqlen", "seed"]
        yield keys, "each weight is rounded to nearest, without calibration"


def _with_rounding(work: Workload) -> Unapplied:
    method, shapes, schemes = work.method, work.source.shapes, work.schemes.by_name
    lengths = {name: scheme.group_length(shapes[name][1]) for name, scheme in schemes.items()}
    if isinstance(method.rounding, Nearest):
        yield from _with_nearest(method)
    elif all(length >= shapes[name][1] for name, length in lengths.items()):
        yield ["static_groups"], "each row is one group"
    if not work.config.act_order:
        order = work.config.method.order
        if order is None:
            yield ["act_order"], "the method has no order to switch off"
        elif order["_target_"] != f"quant.solver.{ActOrder.__name__}":
            yield ["method.order"], "act_order=false switches any order off"
    if type(method.rounding) is TrialSweep:
        plain = "so a plain sweep takes the place of its trials"
        if not method.searches_grids:
            yield ["method.rounding"], f"method.grid proposes no candidates, {plain}"
        elif min(lengths.values()) > BLOCK:
            yield ["method.rounding"], f"the groups have more than {BLOCK} inputs, {plain}"
    storage, target = work.schemes.default.storage, f"target={work.schemes.format.name}"
    if storage.shares_rows:
        yield ["method.gain"], f"{target} shares its scales among rows"
    if storage.is_coarse:
        yield ["method.gain"], f"the scales of {target} are too coarse for it"
    if storage.neighbours(torch.ones(1)) is not None:
        yield ["method.grid.steps"], f"the few scales that {target} can hold are all tried"
    if isinstance(storage, Tiles):
        keys = ["method.guidance.row_sets", "method.guidance.damp"]
        yield keys, f"the rows of a block of {target} are rounded together"
    if getattr(method.refinement, "rounds", None) == 0:
        yield ["method.refinement.refit"], "method.refinement.rounds is 0"
    if getattr(method.guidance, "row_sets", None) == 1:
        yield ["method.guidance.damp"], "method.guidance.row_sets is 1"
    if method.distillation and not work.schemes.call_for(method.distillation):
        most = method.distillation.up_to_bits
        yield ["method.distillation"], f"every matrix has more bits than its up_to_bits={most}"
    yield ["method.distillation.code_rate"], "distillation trains scales, and leaves the codes"
    yield from _on_text(work)


def _with_nearest(method: Method) -> Unapplied:
    yield ["method.order", "act_order", "static_groups"], "rounding to nearest has no order"
    is_factored = method.scaling or method.refinement or method.gain
    if is_factored or type(method.grid) is not MinMaxGrid or type(method.rounding) is not Nearest:
        return
    keys = ["method.shrinkage"]
    if not method.target:
        keys += ["damp", "true_sequential"]
        keys += [] if method.tuning else ["method.weighting"]
    yield keys, "no part of the method reads the Hessian that it changes"


def _on_text(work: Workload) -> Unapplied:
    if augmentation := work.method.augmentation:
        (count, length), added = work.calibration.given.shape, len(work.calibration.generated)
        if not count:
            yield ["method.augmentation"], "all of the calibration is self-generated already"
        elif not added:
            yield ["method.augmentation"], "no windows are added to the calibration"
        elif getattr(augmentation, "times", 0) * count > added + 1:
            reason = f"its limit allows {added} more windows of {length} tokens"
            yield ["method.augmentation.times"], reason


def _by_outcome(work: Workload, layers: list[Layer]) -> Unapplied:
    weighting, calibration = work.method.weighting, work.calibration
    has_all_windows = layers or not len(calibration.generated)  # self-generated ones come later
    if weighting and has_all_windows:
        found = len(weighting.openings(calibration.windows)[0])
        if found < getattr(weighting, "samples", 0):
            yield ["method.weighting.samples"], f"the calibration gives {found} first tokens"
    if not (layers and work.method.rounding):
        return
    if not any(layer.scaled for layer in layers):
        yield ["method.scaling"], "no matrix has a norm or matrix before it to hold the factors"
    if not any(layer.adds_to_residual for layer in layers):
        yield ["method.target.residual"], "no matrix adds straight into the residual stream"
    if not any(layer.tuning_gain for layer in layers):
        yield ["method.tuning"], "it lowered no block's loss on the batches that were held out"
