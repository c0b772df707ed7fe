"""What a run finds out before it starts."""

import shutil
from pathlib import Path

import pytest

import tiny
from quant import Refusal
from quant import run as run_command
from quant.utils import files


def test_all_problems_come_in_one_refusal(run, tmp_path, monkeypatch):
    folder = tiny.save("llama", tmp_path / "source", shard="100KB")
    max(folder.glob("*.safetensors")).unlink()
    Path("texts.jsonl").write_text('{"text": "the cat"}\n{"text": ')
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10, 10, 0))
    with pytest.raises(Refusal, match="There are 5 problems") as refusal:
        run(folder, "texts.jsonl", max_memory="64MiB", **{"eval.datasets": ["absent.txt"]})
    for sign in ("is missing", "texts.jsonl", "absent.txt", "max_memory", "is free"):
        assert sum(sign in line for line in str(refusal.value).splitlines()) == 1, sign
    assert not Path("out").exists()


def test_what_needs_no_model_is_checked_without_one(run):
    with pytest.raises(Refusal, match=r"(?s)3 problems.*method\.grid.*no/model.*absent\.txt"):
        run("no/model", "absent.txt", **{"method.grid._target_": "nowhere.Grid"})


def test_a_dead_rule_a_bad_device_and_a_lost_tokenizer(run, llama):
    folder = shutil.copytree(llama, Path("source"), ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(Refusal, match=r"(?s)3 problems.*device=tpu.*nothing.*tokenizer"):
        run(folder, skip=["nothing"], device="tpu")


def test_a_dry_run_prints_the_plan_and_does_no_work(command, tmp_path, monkeypatch):
    folder = tiny.save("llama", tmp_path / "source", num_hidden_layers=12)
    monkeypatch.setattr("quant.data.self_sampled.self_sampled_windows", None)
    settings = "dataset=self", "eval=none", "skip=[layers.1.*]", "overrides=[down_proj:8]"
    code, out, _ = command(run_command, f"model={folder}", "dry_run=true", *settings)
    rows = [" ".join(line.split()) for line in out.splitlines()]
    assert code == 0
    assert "model.layers.*.mlp.down_proj 64 x 96 8 bits, groupsize 32, blocks 0,2-11" in rows
    assert "model.layers.*.mlp.down_proj 64 x 96 float, blocks 1" in rows
    assert all(sign in out for sign in ("the tensors take", "to quantize", "a peak of"))
    assert not Path("outputs").exists()


def test_an_unchanged_large_file_is_hashed_once(monkeypatch):
    path = Path("shard")
    with path.open("wb") as handle:
        handle.truncate(2**28)
    first = files.remembered_digest(path)
    with monkeypatch.context() as patch:
        patch.setattr(files, "file_digest", None)
        assert files.remembered_digest(path) == first
    with path.open("r+b") as handle:
        handle.write(b"x")
    assert files.remembered_digest(path) == files.file_digest(path) != first
