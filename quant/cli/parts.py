"""The method's parts among a Python call's settings: by their slots' names, and as objects."""

from collections.abc import Mapping
from typing import Any

from quant.config import MethodConfig
from quant.utils.files import flatten

SLOTS = [*(slot for slot in MethodConfig.model_fields if slot != "name"), "transform"]


def split_parts(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, object]]:
    """The settings under the command's dotted keys, and by slot the parts that are objects."""
    plain, objects = {}, {}
    for typed, value in flatten(settings):
        key = _full_key(typed, value)
        slot = key.rpartition(".")[2]
        if (
            key in (f"method.{slot}", f"target.parts.{slot}")
            and slot in SLOTS
            and _is_object(value)
        ):
            objects[slot] = value
        else:
            plain[key] = value
    return plain, objects


def _is_object(value: Any) -> bool:
    return not isinstance(value, str | int | float | list | dict | None)


def _full_key(key: str, value: Any) -> str:
    """`method.rounding` for `rounding`. `target` is the format, unless it is an object."""
    first = key.partition(".")[0]
    is_format = first == "target" and not (key == first and _is_object(value))
    if is_format or first not in SLOTS:
        return key
    return f"target.parts.{key}" if first == "transform" else f"method.{key}"
