"""Every part and argument changes the weights, or the run says that it was not applied."""

import importlib
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from hydra.utils import get_object
from safetensors.torch import load_file

from quant import solver
from quant.cli.overrides import compose
from quant.config import MethodConfig, RunConfig
from quant.solver import Scheme, Statistics

METHODS = ["rtn", "gptq", "plus", "tuned", "distilled"]
SLOTS = [slot for slot in MethodConfig.model_fields if slot != "name"]
ROTATED = {"method.rotation._target_": "quant.solver.HadamardRotation"}
EVERY_PART = compose("run", RunConfig, {"method": "tuned", **ROTATED}).method
KNOBS = {"damp": 0.3, "act_order": False, "static_groups": False, "true_sequential": False}
OTHER_VALUES = {
    "weighting": {"sink": 5.0, "samples": 2},
    "scaling": {"power": 0.5},
    "shrinkage": {"strength": 3.0},
    "target": {"alpha": 1.2, "ridge": 0.5, "residual": False},
    "grid": {"steps": 3},
    "refinement": {"rounds": 1, "refit": "the opposite"},
    "gain": {"power": 3.0},
    "augmentation": {"times": 1.0, "limit": 192},
    "guidance": {"power": 1.0, "row_sets": 2, "damp": 2.0},
    "tuning": {"passes": 3, "scale_rate": 5e-4, "code_rate": 0.6},
    "distillation": {"passes": 3, "scale_rate": 0.02, "code_rate": 5.0, "up_to_bits": 1},
}


def weights(results):
    return load_file(Path(results["checkpoint"], "model.safetensors"))


def are_same(one, other):
    one, other = weights(one), weights(other)
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)


def notes(results):
    return " ".join(note["message"] for note in results["fallbacks"] if note["kind"] == "setting")


def changes(method):
    """Each slot switched, each argument of each part changed, and each knob turned."""
    parts = compose("run", RunConfig, {"method": method}).method
    for slot in SLOTS:
        part = getattr(parts, slot)
        if part is None:
            yield f"method.{slot}", getattr(EVERY_PART, slot)
            continue
        if slot == "grid":
            other = "MinMaxGrid" if "Search" in part["_target_"] else "SearchGrid"
            yield "method.grid", {"_target_": f"quant.solver.{other}"}
        else:
            yield f"method.{slot}", None
        for field in fields(get_object(part["_target_"])):
            value = OTHER_VALUES[slot][field.name]
            yield (
                f"method.{slot}.{field.name}",
                not part["refit"] if field.name == "refit" else value,
            )
    yield from KNOBS.items()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_each_change_alters_the_weights_or_is_named(run, method):
    settings = {"method": method, "wbits": 2, "nsamples": 4, "out": None}
    plain, silent = run(**settings), []
    for key, value in changes(method):
        if method == "distilled" and "distillation" not in key:  # the rest is `tuned`
            continue
        changed = run(**settings, **{key: value})
        named = notes(changed) + notes(plain)
        slot = ".".join(key.split(".")[:2])
        if are_same(plain, changed) and key not in named and f"{slot} is not" not in named:
            silent.append(key)
    assert not silent


@pytest.mark.parametrize("method", ["rtn", "gptq", "plus"])
def test_a_method_as_it_ships_has_no_such_note(run, method):
    assert not notes(run(method=method, dry_run=True))


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"method": "tuned", "act_order": False}, "method.order is not applied: act_order=false"),
        ({"method": "tuned", "wbits": 4}, "method.distillation is not applied"),
        ({"method": "tuned", "method.distillation.code_rate": 1}, "code_rate is not applied"),
        ({"method": "plus", "without": "search"}, "method.grid proposes no candidates"),
        ({"method": "plus", "target": "exl2"}, "method.gain is not applied"),
        ({"groupsize": -1, "static_groups": False}, "each row is one group"),
        ({"method": "rtn", "calibration": None}, "nsamples, seqlen are not applied"),
        (
            {"method": "plus", "method.rounding": None, "calibration": None, "dataset": "none"},
            "method.scaling, method.shrinkage",
        ),
    ],
)
def test_a_dry_run_names_what_will_not_be_applied(run, settings, note):
    assert note in notes(run(dry_run=True, **settings))


def test_scaling_on_rounding_to_nearest_is_the_scaled_matrix_rounded():
    weight, inputs = torch.randn(24, 64), torch.randn(256, 64) * torch.rand(64).mul(4).exp()
    statistics, scheme = Statistics(64, torch.device("cpu")), Scheme(3, 32, False)
    statistics.add(inputs)
    grid = solver.MinMaxGrid()
    method = solver.Method(grid, scaling=solver.BalancedScaling(), rounding=solver.Nearest())
    [found] = solver.solve([(weight, scheme)], statistics, method, torch.arange(64))
    expected = solver.round_to_nearest(weight * found.factors, grid, scheme)
    assert torch.equal(found.quantized.codes, expected.codes)
    assert found.error < solver.nearest(weight, scheme, grid, inputs.T @ inputs).error


def test_the_diagonal_of_a_factored_hessian_is_the_damped_diagonal():
    inputs = torch.randn(2, 200, 40) * torch.rand(40)
    hessians = inputs.mT @ inputs
    for hessian in (hessians, hessians[0]):
        diagonal = hessian.diagonal(dim1=-2, dim2=-1)
        found = solver.factor(hessian.clone(), 0.1, solver.ActOrder(), overwrite=True).diagonal()
        torch.testing.assert_close(found, diagonal + 0.1 * diagonal.mean(-1, keepdim=True))


# Parts from outside

CLIP = """
from quant.solver import MinMaxGrid
import my_helpers

class Clip:
    def __init__(self, share=1.0):
        self.share = share > 0
        self._kept = {"share": share}
    def fit(self, weights, *rest):
        return MinMaxGrid().fit(weights * self._kept["share"] * my_helpers.more(), *rest)
"""


@pytest.fixture
def install(monkeypatch):
    """Writes a researcher's modules, and imports them afresh as a new process would."""
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(mine, helpers="def more(): return 1.0"):
        for name, text in {"my_helpers": helpers, "my_part": mine}.items():
            Path(f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    yield write
    write("")


def test_a_run_is_told_apart_by_its_parts_arguments_and_code(run, install):
    def folder(**arguments):
        grid = {"_target_": "my_part.Clip", **arguments}
        return run(dry_run=True, out=None, **{"method.grid": grid})["out"]

    install(CLIP)
    first = folder(share=0.9)
    assert folder(share=0.8) != first
    install(f"# a comment\n{CLIP}")
    assert folder(share=0.9) == first
    install(CLIP.replace("weights *", "-weights *"))
    edited = folder(share=0.9)
    install(CLIP, "def more(): return 0.5")
    assert len({first, edited, folder(share=0.9)}) == 3

    install(CLIP)
    assert folder(share=0.9) == first
    Path("my_part.py").write_text(CLIP.replace("weights *", "-weights *"))
    assert folder(share=0.9) not in (first, edited), "the old code ran under the new code's name"


def test_a_part_in_a_notebook_is_told_apart_by_its_own_code(run, monkeypatch):
    def folder(factor, other_cell=""):
        cells = {"__name__": "__main__", "solver": solver}
        exec(
            f"{other_cell}\ndef shrunk(w): return w * {factor}\nclass Clip:\n"
            "    def fit(self, w, *rest): return solver.MinMaxGrid().fit(shrunk(w), *rest)",
            cells,
        )
        monkeypatch.setattr(sys.modules["__main__"], "Clip", cells["Clip"], raising=False)
        return run(dry_run=True, out=None, **{"method.grid._target_": "__main__.Clip"})["out"]

    assert folder(0.9) == folder(0.9, "x = 1") != folder(0.8)


@pytest.mark.parametrize("slot", ["rounding", "refinement", "gain", "grid"])
def test_an_outside_part_is_given_the_hessian(run, install, slot):
    install(
        "import torch\nfrom quant.solver import *\nseen = []\n"
        "def look(problem):\n"
        "    h, e = problem.curvature.hessian(), problem.target\n"
        "    seen.append(torch.allclose((e @ h * e).sum(1), problem.curvature.losses(e), 1e-2))\n"
        "class Part(Sweep):\n"
        "    def round(self, problem): return look(problem) or super().round(problem)\n"
        "    def refine(self, result, problem): return look(problem) or result\n"
        "    restore = refine\n"
        "    def fit(self, weights, importance, scheme):\n"
        "        seen.append(bool(importance.std() > 0))\n"
        "        return MinMaxGrid().fit(weights, importance, scheme)\n"
    )
    run(**{f"method.{slot}._target_": "my_part.Part"})
    assert sys.modules["my_part"].seen == [True] * 14
