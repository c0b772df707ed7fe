"""Runs that are interrupted, killed or out of disk, and what the same command then does."""

import errno
import itertools
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import quant
import tiny
from outcomes import TOKENS, interrupt_after_first_block, same_weights, scored_on_tokens
from quant import Refusal
from quant.pipeline.journal import Journal


@pytest.mark.parametrize("settings", [{}, {"sym": True}], ids=str)
def test_an_interrupted_run_resumes_to_the_same_weights(run, monkeypatch, settings):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        run(**settings)
    assert not Path("out/model").exists()
    with pytest.raises(Refusal, match="bits"):
        run(wbits=3, **settings)
    with pytest.raises(Refusal, match="calibration"):
        run(seed=1, **settings)
    resumed, straight = run(**settings), run(out="straight", **settings)
    assert (resumed["resumed_blocks"], straight["resumed_blocks"]) == (1, 0)
    assert same_weights(resumed, straight)
    again = run(**settings, **scored_on_tokens())
    assert (again["resumed_blocks"], again["layers"]) == (2, straight["layers"])


def test_two_runs_cannot_share_a_folder_but_an_empty_one_is_free(run):
    identity = run(dry_run=True)["identity"]
    assert not Path("out").exists()
    with Journal(Path("out"), identity).claimed(), pytest.raises(Refusal, match="Another run"):
        run()
    assert run(wbits=2)["resumed_blocks"] == 0


def test_a_full_disk_leaves_no_partial_checkpoint(run, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(Refusal, match="No space left"):
        patch.setattr(Path, "write_bytes", full)
        run()
    assert [path.name for path in Path("out").iterdir()] == ["journal"]
    assert run()["resumed_blocks"] == 2


def test_the_checkpoint_outlives_a_failed_evaluation(run, monkeypatch):
    monkeypatch.setattr(
        "quant.evaluation.scoring._run_blocks", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(Refusal, match="ran out of memory"):
        run(**scored_on_tokens())
    assert quant.load("out", "cpu")(TOKENS).logits.isfinite().all()
    assert len(json.loads(Path("out/results.json").read_text())["layers"]) == 14


def failing_at(call, original, fail):
    calls = itertools.count()
    return lambda *arguments: fail() if next(calls) == call else original(*arguments)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_run_may_end_at_any_write(run, monkeypatch, fault):
    """Every file is flushed before it gets its name, so this stops at each of those moments."""

    def fail():
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, "No space left on device")

    def doomed(call):
        monkeypatch.setattr(os, "fsync", failing_at(call, os.fsync, fail))
        with pytest.raises(Refusal, match="No space left"):
            run(out=f"out{call}")
            os._exit(7)

    straight, resumed = run(out="straight"), []
    for call in [0, 1, 2, 3, 4, 5, 11, 12, 13]:
        child = multiprocessing.get_context("fork").Process(target=doomed, args=(call,))
        child.start()
        child.join()
        if child.exitcode == 7:  # it had fewer writes
            break
        assert child.exitcode == (-signal.SIGKILL if fault == "kill" else 0)
        again = run(out=f"out{call}")
        assert same_weights(straight, again)
        assert not list(Path(f"out{call}").rglob("*.partial"))
        resumed.append(again["resumed_blocks"])
    assert set(resumed) == {0, 1, 2}


def test_a_damaged_block_is_done_again(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        run()
    entry = Path("out/journal/block-0000.safetensors")
    entry.write_bytes(entry.read_bytes()[:-64] + bytes(64))
    resumed = run()
    assert resumed["resumed_blocks"] == 0
    assert same_weights(resumed, run(out="straight"))


def test_a_model_that_changes_is_never_mixed_in(run, tmp_path, monkeypatch):
    folder, write = tiny.save("llama", tmp_path / "source"), Journal.write

    def swap_the_weights(*arguments):
        write(*arguments)
        tiny.save("llama", folder, initializer_range=0.2)

    with monkeypatch.context() as patch, pytest.raises(Refusal, match="has changed while"):
        patch.setattr(Journal, "write", swap_the_weights)
        run(folder)
    with pytest.raises(Refusal, match="another model"):
        run(folder)


@pytest.mark.slow
def test_text_that_the_model_wrote_is_kept_for_the_run(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        run(method="tuned")
    straight = run(method="tuned", out="straight")
    assert straight["calibration"]["added_tokens"] == 3 * straight["calibration"]["tokens"]
    shutil.rmtree("cache")
    monkeypatch.setattr("quant.data.self_sampled.self_sampled_windows", None)
    assert same_weights(run(method="tuned"), straight)


def test_blocks_after_a_lost_one_are_dropped(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "quant.pipeline.phases.save.save_checkpoint", Mock(side_effect=KeyboardInterrupt)
        )
        run()
    Path("out/journal/block-0000.safetensors").unlink()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        run()
    assert run()["resumed_blocks"] == 1


def test_a_new_stop_token_reaches_a_finished_checkpoint(run, tmp_path):
    folder = tiny.save("llama", tmp_path / "source")
    run(folder)
    Path("out/model/chat_template.jinja").write_text("the user's own")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[2, 77])
    again = run(folder)
    assert again["resumed_blocks"] == 2
    assert "generation_config.json changed" in again["fallbacks"][0]["message"]
    assert quant.load("out", "cpu").generation_config.eos_token_id == [2, 77]
    assert Path("out/model/chat_template.jinja").read_text() == "the user's own"


@pytest.mark.slow
def test_text_that_is_written_need_not_be_writable_again(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        run(calibration="self")
    monkeypatch.setattr("quant.data.self_sampled.memory_needed", lambda _: 2**60)
    assert run(calibration="self")["resumed_blocks"] == 1
    with pytest.raises(Refusal, match="dataset=self needs the whole model"):
        run(calibration="self", out="other")
    assert "No text is added" in run(method="tuned", out="other")["fallbacks"][0]["message"]
