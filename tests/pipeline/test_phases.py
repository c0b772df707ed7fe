"""Phases from outside the package, and the journal entries of those that replace matrices."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import naive
from outcomes import matrices, same_weights
from quant import Refusal
from quant import run as run_command
from quant.pipeline import Disk, Phase
from quant.pipeline.phases import distillation, save
from quant.utils.cache import load_tensors, save_tensors
from sources import ROOT

NORMS = {"norms": {"_target_": "row_norms.MatchRowNorms"}}
DISTILLED = {"method": "distilled", "wbits": 2}


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")


@pytest.fixture
def unsaved(run, monkeypatch):
    """Runs up to the checkpoint, and gives the journal's folder."""

    def begin(**settings):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(save, "save_checkpoint", Mock(side_effect=KeyboardInterrupt))
            run(**settings)
        return Path("out/journal")

    return begin


def norm_errors(checkpoint, source):
    floats = naive.tensors(source)
    return torch.cat(
        [
            (weight.norm(dim=1) / floats[f"{name}.weight"].norm(dim=1) - 1).abs()
            for name, weight in matrices(checkpoint).items()
        ]
    )


def test_an_outside_phase_changes_the_checkpoint_and_the_identity(run, command, llama, text_file):
    plain = run(wbits=2, out=None)
    settings = f"model={llama}", f"dataset.path={text_file}", "nsamples=8", "seqlen=32", "wbits=2"
    settings += "method=gptq", "groupsize=32", "eval=none", "device=cpu", "json=true"
    added = "+phases.norms._target_=row_norms.MatchRowNorms"
    _, revised, _ = command(run_command, *settings, added)
    assert norm_errors(revised["checkpoint"], llama).max() < 2e-3
    assert norm_errors(plain["checkpoint"], llama).mean() > 2e-2
    assert revised["out"] != plain["out"] and "phases" not in plain["identity"]
    idle = run(wbits=2, out=None, phases={"norms": NORMS["norms"] | {"power": 0.0}})
    assert idle["out"] != revised["out"] and same_weights(idle, plain)


@pytest.mark.slow
def test_revisions_resume_and_are_redone_after_what_they_depend_on(run, unsaved, monkeypatch):
    whole = run(**DISTILLED, phases=NORMS, out="whole")
    journal = unsaved(**DISTILLED, phases=NORMS)
    revise = Mock(side_effect=AssertionError)
    with monkeypatch.context() as patch:
        patch.setattr("row_norms.MatchRowNorms.revise", revise)
        patch.setattr(distillation.Distill, "revise", revise)
        unsaved(**DISTILLED, phases=NORMS)
    for lost in ("block-0001", "revision1-0000"):
        tensors, record = load_tensors(stale := journal / "revision2-0001.safetensors")
        save_tensors(stale, {name: torch.zeros_like(t) for name, t in tensors.items()}, record)
        (journal / f"{lost}.safetensors").unlink()
        unsaved(**DISTILLED, phases=NORMS)
        assert all(torch.equal(t, tensors[name]) for name, t in load_tensors(stale)[0].items())
    assert same_weights(run(**DISTILLED, phases=NORMS), whole)


def test_distilled_scales_in_a_journal_of_version_1_are_kept(run, unsaved, monkeypatch):
    whole = run(**DISTILLED, head_bits=8, out="whole")
    journal = unsaved(**DISTILLED, head_bits=8)
    last, record = load_tensors(journal / "block-0002.safetensors")
    for path in journal.glob("revision*"):
        last |= {k: t for k, t in load_tensors(path)[0].items() if k[-5:] not in ("eight", "g_idx")}
        path.unlink()
    save_tensors(journal / "block-0002.safetensors", last, record)
    header = json.loads((journal / "run.json").read_text())
    (journal / "run.json").write_text(json.dumps(header | {"version": 1}))
    monkeypatch.setattr(distillation, "_distill", None)
    assert same_weights(run(**DISTILLED, head_bits=8), whole)


class Costly(Phase):
    def __init__(self, memory=0, disk=0, before="sequential"):
        self.needs, self.before = (memory, disk), before

    def memory(self, work, budget):
        budget.reserve(self.needs[0], "Being costly")

    def disk(self, work):
        return Disk(scratch=self.needs[1])

    def seconds(self, work):
        return 3600.0


def test_preflight_counts_what_a_phase_says_it_costs(run):
    def planned(**arguments):
        return run(dry_run=True, phases={"c": {"_target_": f"{__name__}.Costly", **arguments}})

    assert 3600 < planned()["plan"]["seconds"]["quantize"] < 3700
    assert planned(memory=2**30)["plan"]["memory_bytes"] > 2**30
    for arguments, message in [
        ({"memory": 2**50}, "Being costly needs"),
        ({"disk": 2**60}, "Make room"),
        ({"before": "lunch"}, "must be one of self_calibration, head_check"),
        ({"_target_": "builtins.dict"}, "must name a subclass"),
    ]:
        with pytest.raises(Refusal, match=message):
            planned(**arguments)
