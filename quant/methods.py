"""From a method's config to the solver's parts."""

import re
from inspect import signature
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from quant.config import Part, RunConfig
from quant.errors import Refusal, did_you_mean, first_line
from quant.pipeline.schemes import Choice
from quant.solver import Distillation, Method, Nearest

_DUTIES = {  # each part, and the method that it must have
    "weighting": "weights",
    "scaling": "factors",
    "shrinkage": "share",
    "order": "permutation",
    "target": "shift",
    "grid": "fit",
    "rounding": "round",
    "refinement": "refine",
    "gain": "restore",
    "augmentation": "added",
    "guidance": "round_rows",
    "tuning": "optimizer",
    "distillation": "optimizer",
}


# These parts change weights even where each is rounded to nearest, and need calibration for it.
_CALIBRATED = ("scaling", "target", "refinement", "gain", "guidance", "tuning", "distillation")


def with_rounding(config: RunConfig) -> RunConfig:
    """`config`, with `Nearest` in an empty rounding slot if other parts have work to do."""
    method = config.method
    has_work = any(getattr(method, slot) is not None for slot in _CALIBRATED)
    if method.rounding is not None or not has_work or config.dataset.name == "none":
        return config
    rounding = {"_target_": "quant.solver.Nearest"}
    return config.model_copy(update={"method": method.model_copy(update={"rounding": rounding})})


def build_method(config: RunConfig) -> Method:
    parts = {name: _build(name, getattr(config.method, name)) for name in _DUTIES}
    if parts["rounding"] is None:
        parts = {"grid": parts["grid"]}
    knobs = config.model_dump(include={"damp", "static_groups", "true_sequential"})
    if not config.act_order:
        parts["order"] = None
    if type(parts.get("rounding")) is Nearest:
        parts["order"], knobs["static_groups"] = None, True
    return Method(**parts, **knobs)


def _build(name: str, settings: Part | None) -> Any:
    if settings is None:
        return None
    try:
        part = instantiate(settings, _convert_="all")
    except InstantiationException as error:
        reason = _reason(settings, error.__cause__ or error)
        raise Refusal(
            f"Cannot build method.{name} from {settings.get('_target_')}: {reason}"
        ) from error
    if not callable(getattr(part, _DUTIES[name], None)):
        raise Refusal(f"method.{name}._target_ must name a class with a `{_DUTIES[name]}` method.")
    return part


def _reason(settings: Part, cause: BaseException) -> str:
    """Why a part could not be built, with the remedy where it is plain."""
    if isinstance(cause, ImportError):  # Hydra's own, which wraps the real one
        remedy = "For a module in this folder, set PYTHONPATH=. first."
        return f"{first_line(cause.__cause__ or cause)}. {remedy}"
    hint = ""
    if mistyped := re.search(r"unexpected keyword argument '(\w+)'", str(cause)):
        hint = did_you_mean(mistyped[1], signature(get_object(settings["_target_"])).parameters)
    return f"{first_line(cause)}. {hint}".strip()


def distillation(method: Method, choice: Choice) -> Distillation | None:
    """The method's distillation, if these widths call for it."""
    part, least = method.distillation, min(scheme.bits for scheme in choice.schemes.values())
    return part if part and least <= getattr(part, "up_to_bits", least) else None
