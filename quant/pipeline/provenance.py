"""A hash of the code of a part from outside this package, so that editing it makes another run.

It covers the modules that define the part's classes, and the researcher's own modules that those
import. Comments and layout do not count, and neither do installed libraries that the part calls.
"""

import ast
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from quant.files import digest

_LEFT_OUT = {"quant", "quant_eval", "quant_kernels", *sys.stdlib_module_names}
_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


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
        module = inspect.getmodule(each)
        if module is None or module.__name__ == "__main__":
            sources += _bytecode(each, set())
        elif not _is_left_out(module):
            _add_with_imports(module, modules)
    return sources + [_text(modules[name]) for name in sorted(modules)]


_first_sources = cache(_sources)


def _is_left_out(module: ModuleType) -> bool:
    return module.__name__.partition(".")[0] in _LEFT_OUT or module.__name__ == "__main__"


def _add_with_imports(module: ModuleType, found: dict[str, ModuleType]) -> None:
    found[module.__name__] = module
    package = module.__name__.partition(".")[0]
    for value in list(vars(module).values()):
        other = inspect.getmodule(value) if callable(value) or inspect.ismodule(value) else None
        if other is None or other.__name__ in found or _is_left_out(other):
            continue
        file = Path(getattr(other, "__file__", None) or _LIBRARIES[0])
        is_library = any(map(file.is_relative_to, _LIBRARIES))
        if not is_library or other.__name__.partition(".")[0] == package:
            _add_with_imports(other, found)


def _text(module: ModuleType) -> str:
    try:
        return ast.unparse(ast.parse(Path(inspect.getfile(module)).read_bytes()))
    except (OSError, TypeError, SyntaxError, ValueError):  # compiled, or being edited
        return f"{module.__name__} {getattr(module, '__version__', '')}"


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
