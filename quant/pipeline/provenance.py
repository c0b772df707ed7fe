"""A hash of the code of a part from outside this package, so that editing it makes another run.

It covers the modules that define the part's classes, and the researcher's own modules that those
import. Comments and layout do not count, and neither do installed libraries that the part calls.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from quant.utils.files import digest

_LEFT_OUT = {"quant", "quant_eval", "quant_kernels", *sys.stdlib_module_names}
_INSTALLED = {"site-packages", "dist-packages"}


def source_digest(definition: Any) -> str | None:
    """Of a class or a function; None if it is ours.

    Python goes on running a file as it was imported. If the file has changed since its first use
    here, the hash is that of neither version.
    """
    sources = _sources(definition)
    first = _first_sources(definition)
    return digest(sources, None if sources == first else first) if sources else None


def _sources(definition: Any) -> list[str]:
    definitions = getattr(definition, "__mro__", [definition])
    modules: dict[str, ModuleType] = {}
    sources: list[str] = []
    for each in definitions:
        module = _module_of(each)
        if module is None or module.__name__ == "__main__":
            sources += _bytecode(each, set())
        elif not _is_left_out(module):
            _add_with_imports(module, modules)
    return sources + [_text(modules[name]) for name in sorted(modules)]


_first_sources = cache(_sources)


def _module_of(value: Any) -> ModuleType | None:
    """The module itself, or the one that defines a class or a function."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return sys.modules.get(getattr(value, "__module__", None) or "builtins")
    return value if inspect.ismodule(value) else None


def _is_left_out(module: ModuleType) -> bool:
    return module.__name__.partition(".")[0] in _LEFT_OUT or module.__name__ == "__main__"


def _add_with_imports(module: ModuleType, found: dict[str, ModuleType]) -> None:
    found[module.__name__] = module
    package = module.__name__.partition(".")[0]
    for value in list(vars(module).values()):
        other = _module_of(value)
        if other is None or other.__name__ in found or _is_left_out(other):
            continue
        file = vars(other).get("__file__")  # some modules make up any attribute that is asked for
        is_own = file and _INSTALLED.isdisjoint(Path(file).parts)
        if is_own or (file and other.__name__.partition(".")[0] == package):
            _add_with_imports(other, found)


def _text(module: ModuleType) -> str:
    try:
        return ast.unparse(ast.parse(Path(inspect.getfile(module)).read_bytes()))
    except (OSError, TypeError, SyntaxError, ValueError):  # compiled, or being edited
        return f"{module.__name__} {vars(module).get('__version__')}"


def _bytecode(value: Any, seen: set[int]) -> Iterator[str]:
    """For a script or a notebook, whose other lines drive the run and are no part of the method."""
    value = getattr(value, "__func__", getattr(value, "fget", value))
    if isinstance(value, bool | int | float | str):
        yield repr(value)
    elif id(value) not in seen:
        seen.add(id(value))
        for inner in _constituents(value):
            yield from _bytecode(inner, seen)


def _constituents(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), *value.co_names, *value.co_consts]
    if getattr(value, "__module__", None) != "__main__":
        return []
    if inspect.isfunction(value):
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [value.__code__, *(value.__defaults__ or ()), *used]
    members = vars(value).items() if inspect.isclass(value) else ()
    return [each for name, each in members if callable(each) or not name.startswith("__")]
