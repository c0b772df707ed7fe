"""docs/api.md lists exactly the public names, and its examples run."""

import ast
import importlib
import re
from pathlib import Path

import pytest
import torch

import quant_eval
from sources import ROOT

PAGE = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
SECTIONS = {part.partition("\n")[0].strip("`"): part for part in PAGE.split("\n## ")}
PACKAGES = [
    ".".join(path.parent.relative_to(root).parts)
    for root, pattern in {ROOT: "quant/**", ROOT / "eval": "*", ROOT / "kernels": "*"}.items()
    for path in sorted(root.glob(f"{pattern}/__init__.py"))
    if "__all__" in path.read_text(encoding="utf-8")
]


def table(section):
    """The names in backticks, for each cell of each row."""
    rows = [line.strip("|").split("|") for line in SECTIONS[section].splitlines()]
    return [[re.findall(r"`([\w.]+)`", cell) for cell in row] for row in rows if len(row) > 1]


def first_column(section):
    return sorted(name for row in table(section) for name in row[0])


def test_each_package_with_public_names_has_a_section():
    assert set(PACKAGES) == {name for name in SECTIONS if name.startswith("quant")}


@pytest.mark.parametrize("package", PACKAGES)
def test_the_page_lists_what_a_package_exports(package):
    assert first_column(package) == sorted(importlib.import_module(package).__all__)


def test_the_page_lists_every_name_that_quant_eval_defines():
    defined = {}
    for path in Path(quant_eval.__file__).parent.glob("[a-z]*.py"):
        nodes = ast.parse(path.read_text(encoding="utf-8")).body
        names = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        names += [node.targets[0].id for node in nodes if isinstance(node, ast.Assign)]
        defined[path.stem] = {name for name in names if not name.startswith("_")}
    assert {module[0]: set(names) for module, names in table("quant_eval") if module} == defined


def test_the_single_functions_exist():
    for name in first_column("Single functions"):
        module, _, function = name.rpartition(".")
        assert callable(getattr(importlib.import_module(module), function))


def example(number):
    return re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[number]


@pytest.mark.slow
def test_the_first_example(gpt2, text_file):
    code = example(0).replace('"openai-community/gpt2"', repr(str(gpt2)))
    exec(code.replace('"texts.jsonl"', repr(str(text_file))), made := {})
    assert 3 < made["results"]["bits_per_weight"] < 4 and made["diagnosis"]["scores"]


def test_the_example_of_a_captured_layer(gpt2, text_file):
    [code] = re.findall(r"```python\n([^`]*capture_layer[^`]*)```", PAGE)
    code = code.replace('"openai-community/gpt2"', repr(str(gpt2)))
    exec(code.replace('"texts.jsonl"', repr(str(text_file))), made := {})
    assert 0 < made["trellis"].error < made["packed"].error < 0.05


def test_the_example_of_one_layer():
    exec(example(-1), made := {})
    wanted = torch.nn.functional.linear(made["inputs"], made["weight"])
    assert (made["layer"](made["inputs"]) - wanted).norm() < 0.15 * wanted.norm()
