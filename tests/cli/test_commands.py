"""The commands, as users type them."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import naive
import quant
import tiny
from quant import __main__, chat, evaluate, generate
from quant import run as run_command
from quant.cli.overrides import compose
from quant.config import GenerateConfig
from quant.utils import devices
from quant_kernels import native
from sources import ROOT


@pytest.fixture
def small(llama, text_file):
    return [f"model={llama}", f"dataset.path={text_file}", "nsamples=8", "seqlen=32", "device=cpu"]


@pytest.mark.slow
def test_a_real_process_prints_one_json_object(small):
    arguments = [*small, "json=true", "eval.windows=2", "eval.max_new_tokens=4"]
    arguments.append("out=my run [1], final")
    done = subprocess.run([sys.executable, "-m", "quant.run", *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results == json.loads(Path("my run [1], final/results.json").read_text())
    assert len(results["samples"]) == 3
    assert results["eval"]["pydoc"]["tokens"] == 256
    assert sorted(path.name for path in Path().iterdir()) == ["cache", "my run [1], final"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("wbit=4", "Did you mean wbits?"),
        ("eval.window=4", "Did you mean eval.windows?"),
        ("+eval.window=4", "Did you mean eval.windows?"),
        ("method.gird.tail=1", "Did you mean method.grid?"),
        ("experimnt=paper", "Did you mean experiment?"),
        ("eval.prompt=What's up?", "Did you mean eval.prompts?"),
        ("eval.prompt=Hello, world", "Did you mean eval.prompts?"),
        ("--wbits=3", "Did you mean wbits=…?"),
        ("wandb=offline", "set one of wandb.mode"),
        ("+colour=red", "no key colour"),
        ("wbits=5", "Choose from 2, 3, 4, 8"),
        ("wbits=2,3", "add -m"),
        ("wbits", "key=value"),
        ("groupsize=0", "-1 for whole rows"),
        ("groupsize=7", "multiple of 8"),
        ("groupsize=4096", "widest layer"),
        ("damp=-1", "damp=-1"),
        ("nsamples=0", "positive"),
        ("seqlen=999", "at most 128"),
        ("method=magic", "Choose from"),
        ("method.grid._target_=no.such.Grid", "PYTHONPATH=."),
        ("dataset=c4", "takes no dataset.path"),
        ("dataset.path=nothing.txt", "no file nothing.txt"),
        ("eval.datasets=[nothing]", "neither a file"),
        ("model=./no folder", "Cannot find the model"),
        ("model=nobody/nothing", "Cannot find the model"),
        ("device=cuda:99", "device=cpu"),
        ("max_memory=lots", "2GiB"),
        ("max_memory=10MiB", "Raise max_memory"),
    ],
)
def test_bad_input_gets_one_message(command, small, argument, message):
    code, out, err = command(run_command, *small, argument)
    assert (code, out) == (1, "")
    assert message in err.splitlines()[-1]
    assert err.lower().count("error") == 1
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("value", "count"), [("k_proj,q_proj", 4), ("[k_proj, 'up_*']", 4), ("null", 0)]
)
def test_lists_as_people_type_them(command, small, value, count):
    arguments = f"skip={value}", "dry_run=true", "eval=none", "json=true"
    _, results, _ = command(run_command, *small, *arguments)
    assert len(results["plan"]["skipped"]) == count


@pytest.mark.slow
def test_a_multirun_goes_on_after_a_refusal(command, small):
    code, out, err = command(run_command, "-m", *small, "wbits=5,2,8", "eval=none", "out=sweep")
    assert code == 1
    assert "job 0 failed" in err
    finished = [json.loads(path.read_text()) for path in Path("sweep").glob("*/results.json")]
    assert sorted(results["config"]["wbits"] for results in finished) == [2, 8]
    assert all(path.is_dir() for path in Path("sweep").iterdir())
    assert out.count("Checkpoint: ") == 2


def test_a_run_ends_with_one_summary_whose_next_command_works(command, small, monkeypatch):
    settings = "method=rtn", "eval.windows=2", "eval.prompts=[]", "out=my run; $x"
    code, out, err = command(run_command, *small, *settings)
    results = json.loads(Path("my run; $x/results.json").read_text())
    assert code == 0 and f"(float {results['eval']['pydoc']['float_perplexity']:.2f})" in out
    assert results["fallbacks"] and (out + err).count("Calibration: ") == 1
    assert all((out + err).count(note["message"]) == 1 for note in results["fallbacks"])
    [line] = re.findall(r"^  quant chat (.*)", out, re.MULTILINE)
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat"))
    assert command(chat, *shlex.split(line), "max_new_tokens=2")[0] == 0


def test_evaluate_repeats_the_runs_figures(command, run, llama, text_file):
    results = run(**{"eval.datasets": [text_file], "eval.windows": 3})
    scoring = [f"eval.datasets=[{text_file}]", "eval.windows=3", "json=true", "device=cpu"]
    _, scored, _ = command(evaluate, "checkpoint=out/model", f"reference={llama}", *scoring)
    assert (scored["eval"], scored["backend"]) == (results["eval"], results["backend"])
    _, alone, _ = command(evaluate, f"checkpoint={llama}", *scoring)
    assert alone["eval"]["prose"]["perplexity"] == results["eval"]["prose"]["float_perplexity"]
    assert alone["eval"]["prose"]["kl"] is None


def test_evaluation_follows_the_papers_protocol(command, llama, text_file):
    ids = torch.tensor(tiny.tokenizer()(text_file.read_text(encoding="utf-8")).input_ids)
    windows = ids[: len(ids) // 100 * 100].view(-1, 100)
    scoring = [f"checkpoint={llama}", "eval.windows=all", "eval.seqlen=100", "device=cpu"]
    _, results, _ = command(evaluate, *scoring, f"eval.datasets=[{text_file}]", "json=true")
    score = results["eval"]["prose"]
    expected = naive.perplexity(tiny.model("llama"), windows)
    assert score["tokens"] == windows.numel()
    assert score["perplexity"] == pytest.approx(expected, rel=1e-4)
    Path("short.txt").write_text("the cat")
    assert "less than one window" in command(evaluate, *scoring, "eval.datasets=[short.txt]")[2]


@pytest.mark.parametrize(
    "prompt",
    ["Hello, world", "What's up", "xin chào", "${x} \\${y} [a]=b\\", '"a" "b"', "null", "12"],
)
def test_generation_is_that_of_transformers(command, llama, prompt):
    ids = tiny.tokenizer()(prompt, return_tensors="pt").input_ids
    [whole] = tiny.model("llama").generate(ids, max_new_tokens=6, do_sample=False)
    expected = whole[ids.shape[1] :]
    arguments = f"checkpoint={llama}", f"prompt={prompt}", "max_new_tokens=6", "device=cpu"
    _, results, _ = command(generate, *arguments, "json=true")
    assert results["token_ids"] == expected.tolist()
    assert results["text"] == tiny.tokenizer().decode(expected)
    assert results["tokens_per_second"] > 0


@given(st.text("${}\\'\", a?=é", min_size=4))
def test_any_text_passes_through_hydra(text):
    assert compose("generate", GenerateConfig, {"checkpoint": "x", "prompt": text}).prompt == text


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_every_stop_token_reaches_the_checkpoint_and_is_obeyed(command, run, llama, file):
    def generated(folder):
        arguments = f"checkpoint={folder}", "prompt=the cat", "chat=true", "max_new_tokens=9"
        return command(generate, *arguments, "json=true")[1]

    ids = generated(run()["checkpoint"])["token_ids"]
    folder = shutil.copytree(llama, Path("source"))
    stop = ids[4]
    tiny.edit_json(folder / file, eos_token_id=[2, stop])
    stopped = generated(run(folder, out="stops")["checkpoint"])
    assert stopped["token_ids"] == ids[: ids.index(stop) + 1]
    assert stopped["ended_by"] == "stop token"
    saved = json.loads(Path("stops/model/generation_config.json").read_text())
    assert saved["eos_token_id"] == [2, stop]


def test_generation_ends_at_the_context_and_streams_from_disk(command, gpt2, monkeypatch):
    arguments = f"checkpoint={gpt2}", "prompt=" + "x" * 120, "max_new_tokens=50", "json=true"
    resident = command(generate, *arguments)[1]
    monkeypatch.setattr("quant.memory.estimates.model_bytes", lambda *_: 2**60)
    streamed = command(generate, *arguments)[1]
    assert resident["token_ids"] == streamed["token_ids"]
    assert len(streamed["token_ids"]) == 8
    assert [note["kind"] for note in streamed["fallbacks"]] == ["length", "memory"]


def test_a_large_model_generates_from_memory_if_it_fits(command, llama, monkeypatch):
    monkeypatch.setattr("quant.memory.budget._host_limit", lambda: 2**38)
    monkeypatch.setattr("quant.memory.estimates.model_bytes", lambda *_: 2**34)
    arguments = f"checkpoint={llama}", "prompt=x", "max_new_tokens=2", "json=true"
    assert command(generate, *arguments)[1]["fallbacks"] == []


def test_an_oom_is_an_error_without_a_traceback(command, llama, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr("quant.evaluation.generation._runnable", fail)
    code, _, err = command(generate, f"checkpoint={llama}", "prompt=x")
    assert code == 1 and "ran out of memory" in err and "device=cpu" in err


HELP_FOR_ALL = """
import importlib, sys
from quant.__main__ import COMMANDS
for name in COMMANDS:
    importlib.import_module(f"quant.{name}").COMMAND.main(["--help"])
assert not {"torch", "hydra", "matplotlib"} & sys.modules.keys()
"""


def test_help_imports_nothing_slow():
    shown = subprocess.check_output([sys.executable, "-c", HELP_FOR_ALL], text=True)
    assert all(f"python -m quant.{name} " in shown for name in __main__.COMMANDS)


def test_the_version_is_the_one_that_a_run_records(run, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["quant", "--version"])
    assert __main__.main() == 0
    shown = capsys.readouterr().out
    results = run(dry_run=True)
    assert shown == f"quant {results['environment']['quant']}\n"
    assert quant.__version__ not in json.dumps(results["identity"])


def test_a_mistyped_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["quant", "evalute"])
    assert __main__.main() == 1
    assert "Did you mean evaluate?" in capsys.readouterr().err


def test_a_method_from_outside_with_options_between_the_keys(command):
    examples = ROOT / "docs" / "examples"
    arguments = "method=quantile", "--config-dir", examples, "seed=7", "--cfg", "job"
    code, out, _ = command(run_command, *arguments)
    assert code == 0
    assert "quantile_grid.QuantileGrid" in out and "seed: 7" in out


def test_a_mistyped_argument_of_a_part_suggests_the_right_one(run):
    with pytest.raises(quant.Refusal, match="Did you mean alpha"):
        run(method="plus", **{"method.target.alhpa": 0.3})


def test_a_chat_models_samples_are_replies_and_its_card_says_how_to_chat(run, command, text_file):
    results = run(**{"eval.prompts": ["the cat"], "eval.chat": True, "eval.max_new_tokens": 6})
    arguments = "prompt=the cat", "chat=true", "max_new_tokens=6", "head_bits=null", "json=true"
    _, reply, _ = command(generate, f"checkpoint={results['checkpoint']}", *arguments)
    assert results["samples"][0]["token_ids"] == reply["token_ids"]
    card = Path(results["checkpoint"], "README.md").read_text(encoding="utf-8")
    assert "quant chat" in card and text_file.name in card and str(text_file.parent) not in card


def test_a_slow_back_end_is_announced_before_the_work(command, llama, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    devices._say_once.cache_clear()
    _, _, err = command(generate, f"checkpoint={llama}", "prompt=a", "max_new_tokens=1")
    assert err.count("C compiler") == 1
