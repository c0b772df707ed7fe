"""`python -m quant.gpu_check`, on the fake GPU and at tiny sizes."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from fake_cuda import fake_cuda
from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.gpu_check import command, runs, solving
from quant.methods import build_method
from quant_kernels import gpu_check

TINY = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 32, "vocab_size": 64}


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs the command, with its parts in this process. Gives the exit code and the report."""
    run = subprocess.run

    def here(arguments, **options):
        if "quant.gpu_check" not in arguments:
            return run(arguments, **options)
        return SimpleNamespace(returncode=command.main(arguments[3:]))

    def call(*arguments):
        with fake_cuda():
            code = command.main([*arguments, "--out", "figures.json"])
        return code, json.loads((tmp_path / "figures.json").read_text())

    monkeypatch.setattr(subprocess, "run", here)
    monkeypatch.setattr("quant.pipeline.duration.product_speed", lambda *_: 1e12)
    return call


@pytest.fixture
def no_interpreter(monkeypatch):
    """Triton's interpreter would take minutes over a run."""
    monkeypatch.setattr("quant_kernels.backends.has_triton", lambda: False)


@pytest.mark.parametrize("name", solving.METHODS)
def test_it_times_the_methods_that_ship(name):
    assert solving.METHODS[name] == build_method(compose("run", RunConfig, {"method": name}))


def test_it_times_the_trellis_that_ships():
    config = compose("run", RunConfig, {"method": "plus", "target": "trellis"})
    assert build_method(config) == solving.TRELLIS


@pytest.mark.slow
def test_the_kernels_and_the_solver_need_only_torch():
    absent = "transformers hydra omegaconf pydantic safetensors xxhash yaml tqdm psutil greenlet"
    code = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); "
    code += "import quant.gpu_check.command, quant.gpu_check.solving"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command.main([]) == 1 and "sees no GPU" in capsys.readouterr().err


def test_a_failure_is_reported_and_the_rest_goes_on(check, monkeypatch):
    def cases(*_):
        yield "raises", lambda: 1 / 0
        yield "fine", lambda: {"figure": float("nan")}
        raise subprocess.TimeoutExpired("a part", 1)

    monkeypatch.setattr(solving, "solver", cases)
    monkeypatch.setattr(gpu_check, "run", lambda _: {"failed": ["a kernel"]})
    monkeypatch.setattr(gpu_check, "run_tables", lambda _: {"failed": []})
    code, report = check("solver", "kernels")
    assert code == 1 and len(report["failed"]) == 3
    assert report["failed"][:2] == ["solver: raises", "solver: the rest"]
    assert "ZeroDivisionError" in report["parts"]["solver"]["raises"]["error"]
    assert report["parts"]["solver"]["fine"] == {"figure": None}


@pytest.mark.slow
def test_the_solver_part(check, monkeypatch, no_interpreter):
    monkeypatch.setattr(solving, "BLOCK", {"two": (16, (16, 8)), "one": (16, (8,))})
    monkeypatch.setattr(solving, "EXPERT", solving.BLOCK)
    monkeypatch.setattr(solving, "EXPERTS", 2)
    monkeypatch.setattr(solving, "SMALL", (16, (64,)))
    monkeypatch.setattr(solving, "GROUP_SIZES", (16,))
    code, report = check("solver")
    assert code == 0, report
    block = report["parts"]["solver"]["plus, groups of 16, a block"]
    assert block["syncs"] > 0 and block["peak_gpu_bytes"] > 0 and len(block["stages"]) == 2


@pytest.mark.slow
def test_the_trellis_part(check, monkeypatch, no_interpreter):
    monkeypatch.setattr(gpu_check, "run_trellis", lambda _: {"failed": []})
    monkeypatch.setattr(solving, "BLOCK", {"one": (16, (16,))})
    monkeypatch.setattr(solving, "TRELLIS_SMALL", solving.BLOCK["one"])
    code, report = check("trellis")
    assert code == 0, report
    assert report["parts"]["trellis"]["plus, a block"]["seconds"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("part", ["small", "blocks", "moe"])
def test_the_parts_that_quantize(check, monkeypatch, no_interpreter, part):
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    for name in ("LLAMA", "SMALL", "MOE"):
        sizes = getattr(runs, name) | TINY | {"num_attention_heads": 1, "num_key_value_heads": 1}
        monkeypatch.setattr(runs, name, sizes | (experts if name == "MOE" else {}))
    monkeypatch.setattr(runs, "WINDOWS", dict.fromkeys(runs.WINDOWS, (8, 32)))
    monkeypatch.setattr(runs, "METHODS", ("gptq",))  # test_gpu_path.py runs the others
    monkeypatch.setattr(runs, "STORED_SIDE", 8)
    code, report = check(part)
    assert code == 0, report
    if part == "blocks":
        found = report["parts"][part]["gptq"]
        assert found["seconds_for_32_blocks"] > sum(found["block_seconds"]) > 0
        assert found["forecast_gpu_bytes"] > found["peak_gpu_bytes"] > 0


@pytest.mark.slow
def test_the_decoding_part(check, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(runs, "LLAMA", TINY)
    monkeypatch.setattr(runs, "LLAMA_BLOCKS", 2)
    monkeypatch.setattr(runs, "PROMPT", "1")
    monkeypatch.setattr(runs, "NEW_TOKENS", dict.fromkeys(runs.NEW_TOKENS, 2))
    code, report = check("decoding")
    assert code == 0, report
    assert all(each["tokens_per_second"] > 0 for each in report["parts"]["decoding"].values())
