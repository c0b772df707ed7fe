"""The public names, described as data, so that one commit's can be held against another's."""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

from omegaconf import OmegaConf

KERNEL_NAMES = ["WIDTHS", "Backend", "BackendUnavailable", "PackedEmbedding", "PackedLinear"]
KERNEL_NAMES += ["PackedWeight", "choose_backend", "pack", "unpack"]
_OURS = ("quant.", "quant_eval.", "quant_kernels.")


def modules_under(package):
    path = importlib.import_module(package).__path__
    return [f"{package}.{module.name}" for module in pkgutil.iter_modules(path)]


def public_names():
    """Each as `module:name`."""
    names = {
        "quant": importlib.import_module("quant").__all__,
        "quant.solver": importlib.import_module("quant.solver").__all__,
        "quant.solver.nearest": ["row_losses"],
        "quant.data.named": ["python_manual"],
        "quant.formats": ["open_model"],
        "quant_kernels": KERNEL_NAMES,
        "quant_kernels.sweep": ["sweep_block"],
    }
    for module in modules_under("quant_eval"):
        names[module] = [
            name
            for name, value in vars(importlib.import_module(module)).items()
            if not name.startswith("_")
            and (name.isupper() or getattr(value, "__module__", None) == module)
        ]
    return [f"{module}:{name}" for module, inside in names.items() for name in inside]


def find(name):
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def parameters(function):
    """[name, kind, default] of each. The default is None where there is none."""

    def shown(default):
        if default is inspect.Parameter.empty:
            return None
        return repr(default) if isinstance(default, int | float | str | tuple | None) else "..."

    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, shown(each.default)] for each in found]


def describe(value):
    """A function's parameters; a class's too, with its fields and members; nothing of the rest."""
    if not inspect.isclass(value):
        return {"parameters": parameters(value)} if inspect.isroutine(value) else {}
    ours = [base for base in value.__mro__ if base.__module__.startswith(_OURS)]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    members = {name: getattr(value, name) for name in sorted(names)}
    is_record = dataclasses.is_dataclass(value)
    described = {
        "fields": [field.name for field in dataclasses.fields(value)] if is_record else [],
        "members": {
            name: describe(member) if inspect.isroutine(member) else {}
            for name, member in members.items()
        },
    }
    if not (issubclass(value, BaseException) or getattr(value, "_is_protocol", False)):
        described["parameters"] = parameters(value)
    return described


def config_files():
    """Such as `run` and `method/plus`."""
    root = Path(importlib.import_module("quant_conf").__file__).parent
    return {
        path.relative_to(root).with_suffix("").as_posix(): OmegaConf.load(path)
        for path in sorted(root.rglob("*.yaml"))
    }


def leaves(values, prefix=""):
    """The dotted keys of nested dicts. A list's items share the key `[]`."""
    if isinstance(values, list):
        return {key for item in values for key in leaves(item, f"{prefix}[].")}
    if not isinstance(values, dict):
        return set()
    inner = [leaves(value, f"{prefix}{key}.") for key, value in values.items()]
    return {f"{prefix}{key}" for key in values}.union(*inner)
