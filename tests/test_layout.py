"""The rules on what may import what."""

import ast

import pytest

from sources import nodes

PURE = {"collections", "dataclasses", "functools", "itertools", "math", "typing", "numpy", "torch"}


def imports(folder):
    found = {n.module for n in nodes(folder) if isinstance(n, ast.ImportFrom)}
    return found | {a.name for n in nodes(folder) if isinstance(n, ast.Import) for a in n.names}


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("kernels", ["quant", "quant_eval", "transformers", "hydra"]),
        ("eval", ["quant", "hydra"]),
        ("quant/source", ["quant.formats", "quant.pipeline", "quant.diagnosis"]),
        ("quant/formats", ["quant.pipeline", "quant.diagnosis"]),
        ("quant/pipeline", ["quant.diagnosis"]),
    ],
)
def test_lower_layers_do_not_know_higher_ones(folder, banned):
    prefixes = tuple(f"{name}." for name in banned)
    assert [name for name in imports(folder) if f"{name}.".startswith(prefixes)] == []


def test_the_solver_does_no_input_or_output():
    outside = {
        n for n in imports("quant/solver") if not n.startswith(("quant.solver", "quant_kernels"))
    }
    assert {name.split(".")[0] for name in outside} <= PURE
    called = {ast.unparse(n.func) for n in nodes("quant/solver") if isinstance(n, ast.Call)}
    assert not called & {"open", "print", "input", "torch.load", "torch.save", "np.load", "np.save"}
