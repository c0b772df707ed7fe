"""Multiruns, the figures' uncertainty, wandb, tasks and the report."""

import csv
import json
import math
import os
import re
import runpy
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from omegaconf import OmegaConf

import quant
import tiny
from quant import report, summary
from quant import run as run_command
from quant.cli import multirun
from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.pipeline import tracking
from quant.pipeline.phases import evaluate, sequential
from quant.results import Evaluation
from quant.utils.console import Fallbacks
from quant_eval import plots, runs, tasks, uncertainty
from quant_eval.generation import repetition
from quant_eval.page import to_csv
from sources import ROOT

SCORED = {"eval.datasets": ["pydoc"], "eval.windows": 6, "eval.seqlen": 32}


@pytest.fixture
def small(llama, text_file):
    settings = {"model": llama, "dataset.path": text_file, "nsamples": 4, "seqlen": 32} | SCORED
    settings |= {
        "eval.datasets": "pydoc",
        "eval.max_new_tokens": 4,
        "out": "sweep",
        "device": "cpu",
    }
    return [f"{key}={value}" for key, value in settings.items()]


@pytest.mark.slow
def test_a_multirun_shares_its_work_and_is_reported(command, small, monkeypatch):
    prompt = "<script>alert(1)</script> $x^$ {{ 7*7 }}"
    arguments = "-m", *small, "method=gptq", "wbits=2,4", "seed=0,1", f"eval.prompts={prompt}"
    assert command(run_command, *arguments)[0] == 0
    assert len(list(Path("cache/baselines").iterdir())) == 1
    monkeypatch.setattr(evaluate, "score_all", None)
    code, _, err = command(run_command, *arguments)
    assert code == 0 and err.count("is finished already") == 4

    Path("sweep/other").mkdir()
    Path("sweep/other/results.json").write_text('{"schema": 1, "eval": 3}')
    code, out, err = command(report, "runs=sweep")
    assert code == 0 and "left out" in err and "wbits=4 *" in out
    assert re.search(r"float model +\d+\.\d\d ± \d", out)
    two, four = csv.DictReader(Path("sweep/report.csv").read_text().splitlines())
    assert (two["setting"], two["seeds"], two["baseline"]) == ("wbits=2", "2", "wbits=4")
    found = [json.loads(path.read_text()) for path in Path("sweep").glob("*-*/results.json")]
    a, b = (run["eval"]["pydoc"]["kl"] for run in found if run["config"]["wbits"] == 2)
    assert float(two["kl_margin"]) == pytest.approx(12.7062047 * abs(a - b) / 2)
    ratio = float(two["perplexity"]) / float(four["perplexity"])
    assert float(two["ratio"]) == pytest.approx(ratio, rel=0.01)
    assert b"/Type3" not in Path("sweep/quality-pydoc.pdf").read_bytes()
    page = Path("sweep/report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;alert(1)&lt;/script&gt; $x^$ {{ 7*7 }}" in page
    assert page.count("data:image/png") == 2 and "http:" not in page and "https:" not in page
    assert "names 0 settings" in command(report, "runs=sweep", "baseline=wbits=3")[2]
    assert "no finished run" in command(report, "runs=nowhere")[2]


def test_jobs_that_differ_only_in_their_evaluation_quantize_once(command, small):
    arguments = "-m", *small, "method=gptq", "eval.prompts=null", "eval.seqlen=16,32"
    code, _, err = command(run_command, *arguments)
    assert code == 0 and err.count("Quantizing:   0%") == 1
    one, other = Path("sweep").glob("eval-*/*/model/model.safetensors")
    assert one.samefile(other)
    settings = quant.load_runs("sweep")
    assert sorted(each.scores("pydoc")[0]["seqlen"] for each in settings) == [16, 32]


def made_up_run(method, seed, perplexity):
    return {
        "identity": [method, seed],
        "config": {"method": {"name": method}, "seed": seed, "eval": {}},
        "bits_per_weight": 3.15,
        "eval": {"text": {"perplexity": perplexity, "kl": 0.1, "fingerprint": "a"}},
    }


@pytest.mark.parametrize(
    ("gaps", "scatter", "is_noise"),
    [
        ([0.01], 0.001, False),
        ([0.01], 0.1, True),  # the windows disagree
        ([0.01, 0.011, 0.012], 0.001, False),
        ([-0.04, 0.01, 0.06], 0.001, True),  # the windows agree, and the seeds do not
    ],
)
def test_a_gap_that_the_text_or_the_seeds_explain_is_called_noise(gaps, scatter, is_noise):
    def scored(method, seed, gap, scatter):
        losses = [3 + window / 4 + gap + scatter * (-1) ** window for window in range(8)]
        run = made_up_run(method, seed, math.exp(sum(losses) / 8)) | {"seconds": {"quantize": 1}}
        run["eval"]["text"]["window_losses"] = losses
        return run

    found = [scored("mine", seed, gap, scatter) for seed, gap in enumerate(gaps)]
    rows = runs.rows(runs.group([*found, scored("plus", 0, 0, 0)]), "text")
    assert [row["within_noise"] for row in rows] == [is_noise, None]
    assert ("within the noise" in runs.as_text(rows)) == is_noise


def test_the_same_weights_on_the_same_tokens_are_one_seed():
    first, again = made_up_run("plus", 0, 20.0), made_up_run("plus", 0, 20.0)
    again["config"]["eval"] = {"prompts": ["another"]}
    [setting] = runs.group([first, again])
    assert len(setting.runs) == 1


def test_settings_of_one_size_get_a_row_each_with_their_seeds():
    found = [made_up_run(name, seed, 20.0 + seed) for name in ("mine", "plus") for seed in (0, 1)]
    axes, _ = plots.plot_quality(runs.group(found), "text").axes
    assert [tick.get_text() for tick in axes.get_yticklabels()] == ["method=mine", "method=plus"]
    seeds = [line.get_xydata().tolist() for line in axes.lines if line.get_label() == "one seed"]
    assert seeds == [[[20, 0], [21, 0]], [[20, 1], [21, 1]]]


@pytest.mark.parametrize(
    ("perplexity", "kl", "is_poor"),
    [(19.0, 0.6, False), (21.0, 0.6, True), (19.0, 0.7, True), (19.0, None, True)],
)
def test_a_model_is_poor_by_either_measure(perplexity, kl, is_poor):
    score = {"perplexity": perplexity, "float_perplexity": 10.0, "kl": kl}
    score |= {"top1_agreement": 0.5, "windows": 1, "seqlen": 8}
    results = {"eval": {"text": score}, "samples": [], "tasks": {}, "fallbacks": []}
    results |= {"backend": "cpu", "backend_detail": "portable"}
    assert ("is poor" in summary.describe_scores(Evaluation(**results))) == is_poor


def test_a_spreadsheet_gets_text_and_not_formulas():
    assert to_csv([{"setting": "=cmd()", "kl": -1.0}]).splitlines()[1] == "'=cmd(),-1.0"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_other_launchers_go_on_after_a_failed_job(small, launcher):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher.split('_')[0]}_launcher")
    arguments = "-m", f"hydra/launcher={launcher}", *small, "method=rtn", "eval=none", "wbits=7,3"
    arguments += ("hydra.launcher.n_jobs=2",) * (launcher == "joblib")
    done = subprocess.run(
        [sys.executable, "-m", "quant.run", *arguments], capture_output=True, text=True
    )
    [results] = Path("sweep").glob("*/results.json")
    assert json.loads(results.read_text())["config"]["wbits"] == 3
    assert done.returncode == 1 and "wbits=7" in done.stderr and "Traceback" not in done.stderr


def test_jobs_side_by_side_take_different_gpus(monkeypatch):
    hydra = OmegaConf.create({"launcher": {"_target_": "joblib"}})
    monkeypatch.setattr(multirun, "_multirun", lambda: hydra)
    with multirun.claim_gpu("auto", 2) as first, multirun.claim_gpu("auto", 2) as second:
        assert (first, second) == ("cuda:0", "cuda:1")
    with multirun.claim_gpu("cuda", 2) as again, multirun.claim_gpu("cpu", 2) as named:
        assert (again, named) == ("cuda:0", "cpu")


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/experiment/*.yaml")), ids=lambda p: p.stem)
def test_each_experiments_settings_are_valid(path):
    for key, values in OmegaConf.load(path).hydra.sweeper.params.items():
        for value in values.split(","):
            setting = {key: OmegaConf.create(f"v: {value}").v}
            assert compose("run", RunConfig, {"experiment": path.stem} | setting).wbits


def test_standard_errors_and_scored_samples(run, llama):
    results = run(wbits=3, **SCORED, **{"eval.prompts": ["the cat"], "eval.max_new_tokens": 12})
    score, [sample] = results["eval"]["pydoc"], results["samples"]
    losses = torch.tensor(score["window_losses"])
    assert score["perplexity"] == pytest.approx(float(losses.mean().exp()))
    error = score["perplexity"] * float(losses.std()) / 6**0.5
    assert score["perplexity_stderr"] == pytest.approx(error, rel=1e-4)
    ids = tiny.tokenizer()("the cat", return_tensors="pt").input_ids
    [whole] = tiny.model("llama").generate(ids, max_new_tokens=12, do_sample=False)
    theirs = whole[ids.shape[1] :].tolist()
    same = sample["first_difference"]
    assert theirs[:same] == sample["token_ids"][:same]
    assert theirs[same] != sample["token_ids"][same]
    assert repetition([1, 2, 3, 1, 2, 3]) == 0.25


def test_pairing_resolves_what_standard_errors_cannot():
    hard = (3 * torch.rand(30)).tolist()

    def score(gap):
        losses = [loss + gap + 0.001 * math.sin(99 * loss * gap) for loss in hard]
        return {"fingerprint": "a", "window_losses": losses}

    ours, theirs = score(0.02), score(0.01)
    _, low, high = uncertainty.paired_ratio([ours], [theirs])
    assert 1.009 < low < high < 1.011 < 1 + uncertainty.standard_error(hard)
    assert uncertainty.paired_ratio([ours], [theirs | {"fingerprint": "b"}]) is None
    student = uncertainty.margin(hard) / uncertainty.standard_error(hard)
    assert student == pytest.approx(2.045, abs=0.001)


def wandb_records(file):
    """The client's log: LevelDB's blocks of 32 KiB, which hold its protobuf records in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    header = 7  # bytes, before the file and before each piece: a checksum, a length and a kind
    data = file.read_bytes()
    position = header
    pieces = b""
    while position + header <= len(data):
        length, kind = struct.unpack_from("<HB", data, position + 4)
        position += header
        pieces += data[position : position + length]
        position += length
        left_in_block = -position % 2**15
        if left_in_block < header:
            position += left_in_block
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


def logged_values(record):
    items = record.history.item
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_everything_and_a_resumed_run_goes_on(run, monkeypatch):
    settings = {"wandb": {"mode": "offline", "group": "g"}, "eval.prompts": ["a"], **SCORED}
    work = sequential._quantize

    def fail_after_one_block(plan, index, *rest):
        if index:
            raise ZeroDivisionError
        return work(plan, index, *rest)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sequential, "_quantize", fail_after_one_block)
        run(**settings)
    [first] = Path("out/wandb").glob("offline-run-*/*.wandb")
    records = list(wandb_records(first))
    first.unlink()
    results = run(**settings)
    records += wandb_records(next(Path("out/wandb").glob("offline-run-*/*.wandb")))
    starts = [record.run for record in records if record.HasField("run")]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    assert len({start.run_id for start in starts}) == 1 and starts[0].run_group == "g"
    assert {item.key: item.value_json for item in starts[0].config.update}["wbits"] == "4"
    rows = [logged_values(record) for record in records]
    layers = [row for row in rows if "layer/error" in row]
    assert [row["layer/index"] for row in layers] == list(range(len(results["layers"])))
    for key in ("error", "damping"):
        assert [row[f"layer/{key}"] for row in layers] == [each[key] for each in results["layers"]]
    assert sum("block/memory_bytes" in row for row in rows) == 2
    [last] = [row for row in rows if "eval/pydoc/kl" in row]
    assert last["eval/pydoc/kl"] == results["eval"]["pydoc"]["kl"]
    [table] = Path("out/wandb").glob("offline-run-*/files/media/table/*.json")
    assert json.loads(table.read_text())["data"][0][:2] == ["a", results["samples"][0]["text"]]


def test_a_wandb_failure_costs_nothing(run, monkeypatch):
    import wandb

    def fail(*_, **__):
        raise wandb.Error("no service")

    monkeypatch.setattr(wandb, "init", fail)
    results = run(method="rtn", wandb={"mode": "offline"})
    assert [note["kind"] for note in results["fallbacks"]] == ["wandb"]


def test_a_wandb_run_is_finished_after_its_logging_has_failed(monkeypatch):
    logger = Mock(**{"log.side_effect": OSError("no room")})
    monkeypatch.setattr("wandb.init", lambda **_: logger)
    config = compose("run", RunConfig, {"wandb.mode": "offline"})
    tracker = tracking.Tracker(config, Fallbacks())
    with tracker.started(Mock(identity={}, out=Path("out")), None):
        for _ in range(2):
            tracker.block(Mock(layers=[Mock(as_dict=dict)]), is_resumed=False)
    assert (logger.log.call_count, logger.finish.call_count) == (1, 1)


@pytest.mark.slow
def test_the_wandb_examples():
    sweep = OmegaConf.to_container(OmegaConf.load(ROOT / "docs/examples/wandb_sweep.yaml"))
    first_job = {key: axis["values"][0] for key, axis in sweep["parameters"].items()}
    assert compose("run", RunConfig, first_job).wbits == 2
    pytest.importorskip("wandb_workspaces")
    made = runpy.run_path(str(ROOT / "docs/examples/wandb_dashboard.py"))["dashboard"]("someone")
    assert "layer/error" in made._to_model().model_dump_json()


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("lm_eval"), reason="needs the `tasks` extra")
def test_task_accuracy_is_that_of_the_packed_model(run, monkeypatch, tmp_path):
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    rows = [{"text": text, "choices": [" cat", " dog"], "label": 0} for text in tiny.documents(12)]
    rows = [row | {"text": row["text"][:40].strip()} for row in rows]
    (data := tmp_path / "mirror" / "owner" / "pets").mkdir(parents=True)
    (data / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "pets",
        "dataset_path": "owner/pets",
        "test_split": "test",
        "doc_to_text": "text",
    }
    task |= {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    Path("pets.yaml").write_text(
        json.dumps(task | {"target_delimiter": "", "metric_list": [{"metric": "acc"}]})
    )
    with pytest.raises(quant.Refusal, match="Cannot get the data"):
        run(**{"eval.tasks": "pets.yaml"})
    monkeypatch.setitem(os.environ, "QUANT_DATA_DIR", str(tmp_path / "mirror"))
    load_tasks = Mock(wraps=tasks.load_tasks)
    monkeypatch.setattr("quant_eval.tasks.load_tasks", load_tasks)
    results = run(wbits=2, **{"eval.tasks": "pets.yaml"})
    assert load_tasks.call_count == 1

    def accuracy(model):
        def loss(text, answer):
            start = len(tokenizer(text).input_ids)
            ids = torch.tensor([tokenizer(text + answer).input_ids])
            logits = model(ids).logits[0, start - 1 : -1]
            return torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="sum")

        return sum(bool(loss(row["text"], " cat") < loss(row["text"], " dog")) for row in rows) / 12

    scores = results["tasks"]["pets"]
    assert scores["float_acc"] == pytest.approx(accuracy(model)) and scores["examples"] == 12
    assert scores["acc"] == pytest.approx(accuracy(quant.load("out")))
