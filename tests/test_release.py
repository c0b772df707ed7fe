"""What commit 7fe0cd7 stored and named keeps working. release/make.py recorded it."""

import importlib
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file

import quant
from quant import run as run_command
from quant.__main__ import COMMANDS
from quant.data.named import python_manual
from quant.formats import open_model
from quant_eval import runs
from release import surface

FIXTURES = Path(__file__).parent / "release"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
TARGETS = [name.split("/")[1] for name in EXPECTED["config files"] if name.startswith("target/")]
TOKENS = torch.arange(3, 43)[None]


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(FIXTURES / "files.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(unpacked, tmp_path):
    """The test's folder, as a user of the release left it."""
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def quantize(released, command):
    def call(*arguments):
        code, results, errors = command(run_command, *arguments, "json=true")
        assert code == 0, errors
        return results

    return call


@pytest.mark.parametrize("target", TARGETS)
def test_a_checkpoint_gives_the_same_logits(unpacked, target):
    model = quant.load(unpacked / "targets" / target, "cpu", "float32", "reference")
    expected = load_file(unpacked / "logits.safetensors")[target]
    torch.testing.assert_close(model(TOKENS).logits[0, -4:], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", EXPECTED["unfinished"])
def test_an_unfinished_run_is_resumed_with_its_blocks_and_its_settings(quantize, name):
    begun = EXPECTED["unfinished"][name]
    header = json.loads(Path(begun["out"], "journal/run.json").read_text())
    results = quantize(*begun["arguments"])
    assert (Path(results["out"]), results["resumed_blocks"]) == (Path(begun["out"]), 1)
    assert results["identity"] == header["identity"]
    state = quant.load(results["checkpoint"], "cpu").state_dict()
    for key, tensor in load_file(f"first-block-{name}.safetensors").items():
        assert torch.equal(state[key], tensor), key


def test_a_finished_run_is_found_and_not_quantized_again(quantize):
    weights = Path(EXPECTED["finished"], "model/model.safetensors")
    before = weights.read_bytes()
    earlier = json.loads(Path(EXPECTED["finished"], "results.json").read_text())
    results = quantize(*EXPECTED["commands"]["run"]["arguments"])
    assert (Path(results["out"]), results["resumed_blocks"]) == (Path(EXPECTED["finished"]), 2)
    assert (results["layers"], weights.read_bytes()) == (earlier["layers"], before)
    for name, scores in earlier["eval"].items():
        assert results["eval"][name]["perplexity"] == pytest.approx(scores["perplexity"], rel=0.01)


def test_a_results_file_is_read(unpacked):
    stored = json.loads((unpacked / EXPECTED["finished"] / "results.json").read_text())
    [(dataset, scores)] = stored["eval"].items()
    settings = quant.load_runs(unpacked / "outputs")
    assert runs.datasets(settings) == [dataset]
    assert pytest.approx(scores["perplexity"]) in runs.rows(settings, dataset)[0].values()


def test_the_cache_is_hit(quantize):
    def entries():
        return {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.safetensors")}

    before = entries()
    assert {path.parent.name for path in before} == {"tokens", "baselines", "sensitivities"}
    quantize(*EXPECTED["cached"])
    assert entries() == before


def assert_accepts_the_same_calls(now, then, name):
    """New parameters must be optional, and must not move the old ones."""
    current = {each[0]: each for each in now}
    for place, (parameter, kind, default) in enumerate(then):
        assert current.get(parameter, [None] * 2)[1] == kind, f"{name} has lost {parameter}"
        assert kind in ("KEYWORD_ONLY", "VAR_KEYWORD") or now[place][0] == parameter, name
        assert default in (None, current[parameter][2]), f"{name} has another default {parameter}"
        del current[parameter]
    for parameter, kind, default in current.values():
        assert default or kind.startswith("VAR_"), f"{name} now requires {parameter}"


def assert_still_holds(value, then, name):
    now = surface.describe(value)
    if "parameters" in then:
        assert_accepts_the_same_calls(now["parameters"], then["parameters"], name)
    available = {*now.get("fields", ()), *dir(value)}
    assert {*then.get("fields", ()), *then.get("members", ())} <= available, name
    for member, described in then.get("members", {}).items():
        if described:
            assert_still_holds(getattr(value, member), described, f"{name}.{member}")


def test_the_public_names_take_the_same_calls():
    for module in EXPECTED["modules"]:
        importlib.import_module(module)
    for name, described in EXPECTED["names"].items():
        assert_still_holds(surface.find(name), described, name)
        module, _, attribute = name.partition(":")
        assert module not in ("quant", "quant.solver") or attribute in surface.find(
            f"{module}:__all__"
        )


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, c=2, *, d=3: None, True),
        (lambda a, b=1, *, c: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, b=2: None, False),
        (lambda a: None, False),
    ],
)
def test_only_optional_additions_count_as_compatible(function, is_compatible):
    then = surface.describe(lambda a, b=1: None)
    if is_compatible:
        assert_still_holds(function, then, "f")
    else:
        with pytest.raises(AssertionError):
            assert_still_holds(function, then, "f")


def test_what_the_notebooks_use(unpacked):
    model = open_model(str(unpacked / "targets/gptq"), "cpu")
    assert model.block_shapes["model.layers.0.mlp.down_proj"] == (64, 96)
    tokens = model.tokenizer("the cat", return_tensors="pt").input_ids
    assert model.whole(fast=False)(tokens).logits.isfinite().all()
    assert isinstance(next(iter(python_manual().documents())), str)


def test_every_config_file_keeps_its_keys():
    files = surface.config_files()
    for name, keys in EXPECTED["config files"].items():
        assert set(keys) <= surface.leaves(OmegaConf.to_container(files[name])), name


def fixed(keys):
    """Without those that follow from the method's parts or from the machine."""
    varying = ("config.method.", "identity.method.", "fallbacks.[].", "findings.[].")
    return {key for key in keys if not key.startswith(varying)}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in ("bench", "report") else [])
        for name in EXPECTED["commands"]
    ],
)
def test_a_command_prints_the_same_keys(released, command, name):
    recorded = EXPECTED["commands"][name]
    fresh = ["out=fresh"] if name == "run" else []
    module = importlib.import_module(f"quant.{name}")
    code, results, errors = command(module, *recorded["arguments"], *fresh, "json=true")
    assert name in COMMANDS and code == 0, errors
    assert fixed(recorded["keys"]) <= surface.leaves(results)
    if name == "report":
        columns = Path("scratch/report/report.csv").read_text().splitlines()[0]
        assert set(EXPECTED["report columns"].split(",")) <= set(columns.split(","))
    if name == "bench":
        stored = json.loads(Path("scratch/bench/bench.json").read_text())
        assert set(EXPECTED["bench keys"]) <= surface.leaves(stored)
