"""The solver is pure. `lint-imports` checks the other rules on what may import what."""

import ast

from sources import nodes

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
