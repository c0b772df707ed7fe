"""The solver is pure. `lint-imports` checks the other rules on what may import what."""

import ast
import re
import tomllib

from sources import ROOT, nodes

PURE = {"collections", "dataclasses", "functools", "itertools", "math", "typing", "numpy", "torch"}


def imports(folder):
    found = {n.module for n in nodes(folder) if isinstance(n, ast.ImportFrom)}
    return found | {a.name for n in nodes(folder) if isinstance(n, ast.Import) for a in n.names}


def test_the_solver_does_no_input_or_output():
    outside = {
        n for n in imports("quant/solver") if not n.startswith(("quant.solver", "quant_kernels"))
    }
    assert {name.split(".")[0] for name in outside} <= PURE
    called = {ast.unparse(n.func) for n in nodes("quant/solver") if isinstance(n, ast.Call)}
    assert not called & {"open", "print", "input", "torch.load", "torch.save", "np.load", "np.save"}


def test_every_package_is_installed():
    """An editable install would hide one that pyproject.toml leaves out."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        file.parent for top in ("quant", "eval", "kernels") for file in (ROOT / top).rglob("*.py")
    }
    names = {".".join(folder.relative_to(ROOT).parts) for folder in folders}
    assert {re.sub(r"^(eval|kernels)\.", "", name) for name in names} <= set(listed)
