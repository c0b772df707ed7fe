"""The first release's commands and runs, once the default method has changed."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import quant_conf

import quant
from quant import Refusal, solver
from quant import run as run_command
from quant.cli import overrides
from quant.config import RunConfig
from quant.data.calibration import Calibration
from quant.pipeline import identity, inputs
from test_release import EXPECTED, quantize, released, unpacked  # noqa: F401 (fixtures)

# ruff: noqa: F811 (a test names the fixtures that are imported)

CHANGED = """
defaults: [gptq, _self_]
name: plus
target: {_target_: quant.solver.CorrectedTarget, ridge: 2.0}
rounding: {_target_: quant.solver.TrialSweep}
refinement: {_target_: quant.solver.Descent, rounds: 1}
"""
PLAIN = [*EXPECTED["common"], "eval=none"]
BEGUN = EXPECTED["unfinished"]["default folder"]["out"]


def ours(name, **arguments):
    return {"_target_": f"quant.solver.{name}", **arguments}


@pytest.fixture(scope="session")
def changed_configs(tmp_path_factory):
    """The release's configs, with a `plus` that has lost parts and gained arguments."""
    folder, source = tmp_path_factory.mktemp("configs"), Path(quant_conf.__file__).parent
    for each in (source, source / "released"):
        shutil.copytree(each, folder, dirs_exist_ok=True)
    (folder / "method/plus.yaml").write_text(CHANGED)
    return folder


@pytest.fixture
def changed(changed_configs, monkeypatch):
    monkeypatch.setattr(overrides, "CONFIGS", str(changed_configs))


@pytest.mark.parametrize(
    ("settings", "slot", "expected"),
    [
        ({}, "refinement", ours("Descent", rounds=1)),
        ({"method.refinement.rounds": 3}, "refinement", ours("Descent", rounds=3)),
        ({"+method.refinement.rounds": 3}, "refinement", ours("Descent", rounds=3)),
        ({"method.target.alpha": 0.5}, "target", ours("CorrectedTarget", ridge=2.0, alpha=0.5)),
        ({"method": {"gain": {"power": 0.5}}}, "gain", ours("Unbiased", power=0.5)),
        ({"method": "tuned", "method.gain.power": 0.5}, "gain", ours("Unbiased", power=0.5)),
        ({"method.grid.steps": 8}, "grid", ours("SearchGrid", steps=8)),
        ({"method.refinement._target_": "my.Class"}, "refinement", {"_target_": "my.Class"}),
        (
            {"method.refinement._target_": "my.Class", "method.refinement.rounds": 1},
            "refinement",
            {"_target_": "my.Class", "rounds": 1},
        ),
        ({"without": "refinement"}, "refinement", None),
        ({"without": "gain"}, "gain", None),
    ],
    ids=str,
)
def test_an_argument_goes_to_the_class_that_it_was_meant_for(changed, settings, slot, expected):
    assert getattr(overrides.compose("run", RunConfig, settings).method, slot) == expected


@pytest.mark.slow
def test_a_sweep_and_a_method_of_the_users_own(changed, released, command):
    Path("mine/method").mkdir(parents=True)
    Path("mine/method/mine.yaml").write_text(
        "defaults: [plus, _self_]\nscaling: {power: '${damp}'}\n"
        f"refinement: {{_target_: {__name__}.Own}}"
    )
    arguments = "-m", "--config-dir=mine", "method=mine", "method.gain.power=0.5,1", "out=sweep"
    code, _, errors = command(run_command, *PLAIN, *arguments, "damp=0.1")
    assert code == 0, errors
    runs = [json.loads(path.read_text()) for path in Path("sweep").glob("*/results.json")]
    assert sorted(run["identity"]["method"]["gain"]["power"] for run in runs) == [0.5, 1]
    assert runs[0]["config"]["method"]["scaling"] == ours("BalancedScaling", power=0.1)
    assert runs[0]["identity"]["method"]["refinement"]["rounds"] == solver.Descent().rounds


@pytest.mark.parametrize("how", ["command", "python", "sweep"])
def test_a_run_keeps_the_default_that_it_was_begun_with(changed, quantize, how):
    if how == "python":
        settings = {"nsamples": 8, "seqlen": 32, "device": "cpu", "dtype": "float32"}
        results = quant.quantize("source", "prose.txt", eval="none", out="unfinished", **settings)
    else:
        results = quantize(*PLAIN, *["-m", "out=outputs"] * (how == "sweep"))
    assert Path(results["out"]) == Path("unfinished" if how == "python" else BEGUN)
    assert results["resumed_blocks"] == 1
    stored = json.loads(Path(results["out"], "results.json").read_text())
    assert stored["config"]["method"]["order"] == ours("MinPivot")
    assert stored["config"]["method"]["refinement"] == ours("Descent")
    [note] = [each["message"] for each in stored["fallbacks"] if each["kind"] == "method"]
    assert "order._target_=quant.solver.MinPivot" in note and "refinement.rounds=2" in note
    if how == "command":  # now that it is finished, too
        assert quantize(*PLAIN)["resumed_blocks"] == 2


@pytest.mark.parametrize("today", ["reads other tokens", "refuses the text"])
def test_a_run_keeps_the_tokens_that_it_was_begun_on(quantize, monkeypatch, today):
    def load(config, model, widest, fallbacks, as_released, *rest):
        found = original(config, model, widest, fallbacks, as_released, *rest)
        if not as_released and today == "refuses the text":
            raise Refusal("This file is cut short.")
        return found if as_released else Calibration.of(found.dataset, found.given.flip(1))

    original = inputs.load_calibration
    monkeypatch.setattr(inputs, "load_calibration", load)
    for blocks in (1, 2):  # unfinished, and then finished
        results = quantize(*PLAIN)
        assert (Path(results["out"]), results["resumed_blocks"]) == (Path(BEGUN), blocks)
        assert "gave other tokens" in str(results["fallbacks"])


@pytest.mark.parametrize("setting", ["without=refinement", "method.refinement.rounds=1"])
def test_a_command_that_asks_for_something_else_is_another_run(changed, quantize, command, setting):
    planned = quantize(*PLAIN, setting, "dry_run=true")
    assert not Path(planned["out"]).exists()
    assert planned["config"]["method"]["order"] == ours("ActOrder")
    code, _, errors = command(run_command, *PLAIN, setting, "out=unfinished")
    assert code == 1 and "holds a run with another method" in errors


def test_a_new_run_with_the_old_parts_is_not_taken_for_the_default(changed, quantize):
    shutil.rmtree("outputs")
    old_parts = ["method.weighting.sink=0.1", "method.scaling.power=0.2", "method.gain.power=1.0"]
    old_parts += ["method.shrinkage.strength=0.8", "method.target.ridge=4.0"]
    old_parts += ["method.grid.steps=32", "method.refinement.rounds=2"]
    old_parts += ["method.order._target_=quant.solver.MinPivot"]
    assert Path(quantize(*PLAIN, *old_parts)["out"]) == Path(BEGUN)
    assert Path(quantize(*PLAIN, "dry_run=true")["out"]) != Path(BEGUN)


QUICK = (["method=distilled"], ["target=gguf_q4_k", "model=wide"], ["without=order"])


@pytest.mark.parametrize(
    "recorded",
    [
        pytest.param(each, marks=[] if each["settings"] in QUICK else pytest.mark.slow)
        for each in EXPECTED["identities"]
    ],
    ids=lambda each: " ".join(each["settings"]),
)
def test_the_folder_of_each_recorded_identity_is_found(quantize, recorded):
    journal = Path(recorded["out"], "journal")
    journal.mkdir(parents=True, exist_ok=True)
    (journal / "run.json").write_text(json.dumps({"version": 1, "identity": recorded["identity"]}))
    (journal / "block-0000.safetensors").touch()
    planned = quantize(*PLAIN, *recorded["settings"], "dry_run=true")
    assert (Path(planned["out"]), planned["identity"]) == (journal.parent, recorded["identity"])


class Own(solver.Descent):
    pass


class WithTable(solver.Descent):
    def __init__(self, table):
        super().__init__()
        object.__setattr__(self, "table", table)


def described(scheme, **parts):
    config = overrides.compose("run", RunConfig, {})
    method = solver.Method(grid=solver.MinMaxGrid(), **parts)
    return identity.identity_of(config, "model", method, scheme, Calibration.empty(), True)


def test_a_new_field_is_written_only_where_it_differs_from_its_default():
    @dataclass(frozen=True)
    class Descent(solver.Descent):
        __module__, __qualname__ = "quant.solver.later", "Descent"
        novelty: float = 1.0

    @dataclass(frozen=True)
    class Scheme(solver.Scheme):
        __module__ = "quant.solver.later"
        levels: list = field(default_factory=list)

    before = described(solver.Scheme(4, 32, False), refinement=solver.Descent())
    assert described(Scheme(4, 32, False), refinement=Descent()) == before
    after = described(Scheme(4, 32, False, levels=[0, 1]), refinement=Descent(novelty=2.0))
    assert after["scheme"] == before["scheme"] | {"levels": [0, 1]}
    assert after["method"]["refinement"] == before["method"]["refinement"] | {"novelty": 2.0}


def test_an_argument_that_is_no_plain_attribute_tells_runs_apart(run):
    def settings(value):
        part = {"_target_": f"{__name__}.WithTable", "table": {"a": value}}
        return {"method.refinement": part}

    assert run(**settings(1))["identity"]["method"]["refinement"]["table"] == {"a": 1}
    with pytest.raises(Refusal, match=r"another method\.refinement\.table\.a"):
        run(**settings(2))
