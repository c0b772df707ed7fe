"""A busy Hub, none at all, and revisions: against the stand-in on the loopback address."""

import gzip
import json
import shutil
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard, constants, hf_hub_download, snapshot_download

import quant
import tiny
from quant import Refusal
from quant.data.named import CORPORA
from quant.formats import open_model
from quant_eval import runs
from stand_in_hub import COMMIT

DOCUMENTS = tiny.documents()
OLD = "ab" * 20
C4 = CORPORA["c4"].files["train"]


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(autouse=True)
def impatient_client(monkeypatch):
    """With an empty cache, and no pause between its tries."""
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
    shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
    yield
    shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)


@pytest.fixture
def calibration(run):
    return lambda text, **settings: run(calibration=text, dry_run=True, **settings)["calibration"]


@pytest.fixture
def c4(hub):
    hub.add("dataset", "allenai/c4", {C4: gzip.compress(json_lines(DOCUMENTS))})


@pytest.mark.parametrize("faults", [[429, 429], [503], [1.0]], ids=["429", "503", "slow"])
def test_a_passing_fault_does_not_change_the_calibration(hub, c4, calibration, monkeypatch, faults):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.faults += faults
    found = calibration("auto")
    assert (found["dataset"], found["commit"], hub.faults) == ("c4", COMMIT, [])
    assert found["fingerprint"] == calibration(DOCUMENTS)["fingerprint"]


def test_a_hub_that_stays_busy_is_refused_unless_the_text_is_cached(hub, c4, calibration):
    hub.faults += [429] * 20
    with pytest.raises(Refusal, match=r"c4 for now \(the Hub answered 429\)"):
        calibration("auto")
    hub.faults.clear()
    first = calibration("auto")
    hub.faults += [429] * 20
    assert calibration("auto") == first


def test_with_no_hub_the_default_is_self_generated_calibration(calibration, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert calibration("auto")["dataset"] == "self"


@pytest.mark.parametrize("name", ["c4", "hub"])
@pytest.mark.slow
def test_a_dataset_at_a_revision(hub, calibration, name):
    repo, file, encode = ("allenai/c4", C4, gzip.compress)
    settings = {}
    if name == "hub":
        repo, file, encode = "someone/versions", "train.jsonl", bytes
        settings["dataset.path"] = repo
    hub.add("dataset", repo, {file: encode(json_lines(DOCUMENTS))})
    hub.tag("dataset", repo, "v1", OLD, {file: encode(json_lines(DOCUMENTS[:60]))})
    assert calibration(name, **settings)["commit"] == COMMIT
    old = calibration(name, **settings, **{"dataset.revision": "v1"})
    assert (old["commit"], old["fingerprint"]) == (OLD, calibration(DOCUMENTS[:60])["fingerprint"])
    with pytest.raises(Refusal, match="revision"):
        calibration(name, **settings, **{"dataset.revision": "v9"})


def test_a_model_at_a_revision(hub, run, llama, gpt2):
    hub.add("model", "someone/tiny", files_of(llama))
    hub.tag("model", "someone/tiny", "v1", OLD, files_of(gpt2))
    hub.faults += [429, 503]
    local, newest = run(gpt2, dry_run=True), run("someone/tiny", dry_run=True)
    old = run("someone/tiny", revision="v1", dry_run=True)
    assert [each["model_commit"] for each in (local, newest, old)] == [None, COMMIT, OLD]
    assert old["identity"] == local["identity"] != newest["identity"]
    assert quant.load("someone/tiny", "cpu", revision=OLD).config.model_type == "gpt2"
    assert open_model("someone/tiny@v1", "cpu").folder.name == OLD
    with pytest.raises(Refusal, match=r"someone/tiny at v9.*no such revision"):
        quant.load("someone/tiny", revision="v9")


def test_a_checkpoint_declares_the_licence_of_its_source(hub, run, llama):
    card = b"---\r\nlicense: other\r\nlicense_name: 'a: b'\r\ntags: [float]\r\n---\r\n# Tiny\r\n"
    hub.add("model", "someone/kept", files_of(llama) | {"README.md": card, "USE_POLICY.md": b"no"})
    folder = Path(run("someone/kept", method="rtn")["checkpoint"])
    declared = ModelCard.load(folder / "README.md").data
    assert (declared.license, declared.license_name, declared.tags) == ("other", "a: b", None)
    assert (folder / "README.source.md").read_bytes() == card
    assert (folder / "USE_POLICY.md").read_bytes() == b"no"


def test_a_revision_is_not_ignored(run):
    with pytest.raises(Refusal, match="revision=v1 is for a Hub id"):
        run(revision="v1")
    with pytest.raises(Refusal, match=r"dataset\.revision is for a dataset on the Hub"):
        run(**{"dataset.revision": "v1"})


def test_a_report_groups_runs_from_before_revisions_with_later_ones():
    def results(seed, **more):
        config = {"method": {"name": "gptq"}, "seed": seed, **more}
        return {"config": config, "eval": {}, "bits_per_weight": 4}

    found = runs.group([results(0), results(1, revision=None), results(2, revision="v1")])
    assert sorted(len(setting.runs) for setting in found) == [1, 2]


@pytest.mark.parametrize("cached_by", ["quant", "files", "snapshot"])
def test_a_cached_model_loads_offline(hub, llama, monkeypatch, cached_by):
    files = files_of(llama)
    hub.add("model", "someone/tiny", files | {"LICENSE": b"which transformers does not fetch"})
    if cached_by == "quant":
        quant.load("someone/tiny", "cpu")
    elif cached_by == "snapshot":
        snapshot_download("someone/tiny", allow_patterns=list(files))
    else:
        for name in files:
            hf_hub_download("someone/tiny", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.reset()
    found, expected = (quant.load(name, "cpu").state_dict() for name in ("someone/tiny", llama))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert hub.requests == []


def test_a_repository_with_older_names_or_of_another_kind(hub, run):
    files = files_of(run(calibration=None, method="rtn")["checkpoint"])
    files["gptq_model-4bit-32g.safetensors"] = files.pop("model.safetensors")
    hub.add("model", "someone/old", files | {"gptq_model-4bit-32g.bin": b"a second copy"})
    assert open_model("someone/old", "cpu").packed
    assert not any(path.endswith(".bin") for path in hub.requests)
    hub.add("model", "someone/lora", {"adapter_config.json": b"{}"})
    with pytest.raises(Refusal, match="someone/lora is a PEFT adapter"):
        quant.load("someone/lora")


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("lm_eval"), reason="needs the `tasks` extra")
def test_tasks_work_offline_once_cached(hub, run, monkeypatch):
    rows = [{"text": text[:20], "choices": [" cat", " dog"], "label": 0} for text in DOCUMENTS[:4]]
    hub.add("dataset", "someone/quiz", {"test.jsonl": "\n".join(map(json.dumps, rows)).encode()})
    task = {"task": "quiz", "dataset_path": "someone/quiz", "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "text", "doc_to_choice": "choices"}
    task |= {"doc_to_target": "label", "metric_list": [{"metric": "acc"}]}
    Path("quiz.yaml").write_text(json.dumps(task))
    online = run(method="rtn", **{"eval.tasks": "quiz.yaml"})["tasks"]
    assert online["quiz"]["examples"] == 4
    hub.faults += [503] * 100
    assert run(method="rtn", out="busy", **{"eval.tasks": "quiz.yaml"})["tasks"] == online
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run(method="rtn", out="offline", **{"eval.tasks": "quiz.yaml"})["tasks"] == online
