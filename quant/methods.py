"""From a run's config to objects: the solver's parts, and the user's own phases."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from inspect import signature
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from quant.config import Part, RunConfig
from quant.errors import Refusal, did_you_mean, first_line
from quant.solver import Method, Nearest, ScalingSearch, SortedChannels
from quant.solver.method import is_built_in

T = TypeVar("T")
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
    "transform": "scales",
    "rotation": "rotate",
}
_OTHER_KINDS: dict[str, type] = {"scaling": ScalingSearch, "rotation": SortedChannels}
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


def configured_parts(config: RunConfig) -> dict[str, Part | None]:
    """The method's parts by slot, with those that the format brings in their place."""
    own = {slot: getattr(config.method, slot, None) for slot in _DUTIES}
    if strays := config.target.parts.keys() - own.keys():
        raise Refusal(f"There is no key target.parts.{min(strays)}. Choose from {', '.join(own)}.")
    if own["rounding"] is None:  # no calibration, and so no sweep for the format's parts to join
        return own | {"transform": config.target.parts.get("transform")}
    return own | config.target.parts


def with_parts(config: RunConfig, parts: Mapping[str, Part]) -> RunConfig:
    """`config`, with those parts in their slots, even in a slot that the format fills."""
    if not parts:
        return config
    brought = config.target.parts
    brought = brought | {slot: parts[slot] for slot in parts.keys() & {*brought, "transform"}}
    own = {slot: part for slot, part in parts.items() if slot != "transform"}
    method = config.method.model_copy(update=own)
    target = config.target.model_copy(update={"parts": brought})
    changed = config.model_copy(update={"method": method, "target": target})
    return changed.with_released_method(None)  # the first release had no such command


def naming(part: object) -> Part:
    """The settings that name a part's class, without its arguments."""
    module = "quant.solver" if is_built_in(part) else type(part).__module__
    return {"_target_": f"{module}.{type(part).__qualname__}"}


def as_settings(slot: str, part: object) -> Part:
    """The settings that build `part` again. A run records those, and resumes by them."""
    kind, settings = type(_checked(slot, part, "be an object")), naming(part)
    if getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is not kind:
        raise Refusal(
            f"A run finds method.{slot} by the name {settings['_target_']}, which does not lead to "
            "its class. Define the class at the top level of a module or a notebook, and make the "
            "object again after each new definition."
        )
    for name in signature(kind).parameters if kind.__init__ is not object.__init__ else ():
        try:
            settings[name] = json.loads(json.dumps(getattr(part, name)))
        except (AttributeError, TypeError):
            raise Refusal(
                f"A run records the arguments of method.{slot}, and cannot record `{name}`. Keep "
                "each as an attribute of that name, as a dataclass does, holding numbers, text or "
                "lists."
            ) from None
    return settings


def build_method(config: RunConfig, objects: Mapping[str, object] | None = None) -> Method:
    """`objects` are parts that are built already, by slot; see `with_parts`."""
    built, configured = objects or {}, configured_parts(config)
    parts = {
        slot: _checked(slot, built[slot], "be an object") if slot in built else _build(slot, each)
        for slot, each in configured.items()
    }
    if parts["rounding"] is None:
        parts = {slot: parts[slot] for slot in ("grid", "transform", "rotation")}
    settings = config.model_dump(include={"damp", "static_groups", "true_sequential"})
    if not config.act_order:
        parts["order"] = None
    if isinstance(parts.get("rounding"), Nearest):
        parts["order"], settings["static_groups"] = None, True
    return Method(**parts, **settings)


def build_phases(config: RunConfig, base: type[T]) -> dict[str, T]:
    """The phases that the `phases` key adds, which must derive from `base`."""
    phases = {name: _instantiate(f"phases.{name}", each) for name, each in config.phases.items()}
    if wrong := [name for name, phase in phases.items() if not isinstance(phase, base)]:
        raise Refusal(f"phases.{wrong[0]}._target_ must name a subclass of quant.pipeline.Phase.")
    return phases


def _build(name: str, settings: Part | None) -> Any:
    if settings is None:
        return None
    return _checked(name, _instantiate(f"method.{name}", settings), "name a class", "._target_")


def _checked(name: str, part: Any, must: str, suffix: str = "") -> Any:
    if isinstance(part, type):
        raise Refusal(f"method.{name} is a class. Pass an object of it: {part.__name__}().")
    if isinstance(part, _OTHER_KINDS.get(name, ())):
        return part
    if not callable(getattr(part, _DUTIES[name], None)):
        raise Refusal(f"method.{name}{suffix} must {must} with a `{_DUTIES[name]}` method.")
    if name == "rotation" and not (hasattr(part, "residual") and hasattr(part, "values")):
        raise Refusal("method.rotation needs `residual` and `values`. Derive it from Rotation.")
    return part


def _instantiate(key: str, settings: Part) -> Any:
    try:
        return instantiate(settings, _convert_="all")
    except InstantiationException as error:
        reason = _reason(settings, error.__cause__ or error)
        raise Refusal(f"Cannot build {key} from {settings.get('_target_')}: {reason}") from error


def named_classes(settings: Any) -> Iterator[Any]:
    """What each `_target_` in a part's settings names, at any depth."""
    if isinstance(settings, dict) and "_target_" in settings:
        yield get_object(settings["_target_"])
    if isinstance(settings, dict | list):
        for inner in settings.values() if isinstance(settings, dict) else settings:
            yield from named_classes(inner)


def _reason(settings: Part, cause: BaseException) -> str:
    """Why a part could not be built, with the remedy where it is plain."""
    if isinstance(cause, ImportError):  # Hydra's own, which wraps the real one
        remedy = "For a module in this folder, set PYTHONPATH=. first."
        return f"{first_line(cause.__cause__ or cause)}. {remedy}"
    hint = ""
    if mistyped := re.search(r"unexpected keyword argument '(\w+)'", str(cause)):
        hint = did_you_mean(mistyped[1], signature(get_object(settings["_target_"])).parameters)
    return f"{first_line(cause)}. {hint}".strip()
