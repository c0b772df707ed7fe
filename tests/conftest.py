"""Tiny models, a stand-in Hub, and an environment that reaches nothing outside this machine."""

import json
import os
import sys
import tempfile
from pathlib import Path

from stand_in_hub import Hub

# Hugging Face's libraries read these when they are imported.
HUB = Hub()
HOME = tempfile.TemporaryDirectory(prefix="quant-tests-")
# Parallel workers inherit the changes below, so the first process hands them the original.
REAL_ENVIRONMENT = json.loads(
    os.environ.setdefault("QUANT_TESTS_OUTSIDE", json.dumps({**os.environ}))
)
STARTED_IN = Path.cwd()
for name in ("QUANT_DATA_DIR", "QUANT_CPU_ISA", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
    os.environ.pop(name, None)
os.environ |= {
    "HF_ENDPOINT": HUB.url,
    "HF_HOME": HOME.name,
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
}


import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

import quant  # noqa: E402
import tiny  # noqa: E402

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def hub():
    yield HUB
    HUB.reset()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.save("gpt2", tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text("\n\n".join(tiny.documents()), encoding="utf-8")
    return path


@pytest.fixture
def run(llama, text_file, tmp_path):
    """`quant.quantize` at a tiny size, into the test's own folder."""

    def quantize(model=llama, calibration=text_file, **changes):
        defaults = {"nsamples": 8, "seqlen": 32, "groupsize": 32, "method": "gptq", "eval": "none"}
        defaults |= {"device": "cpu", "out": tmp_path / "out"}
        return quant.quantize(model, calibration, **(defaults | changes))

    return quantize


@pytest.fixture
def peft(monkeypatch):
    """It would import GPTQModel, which patches transformers for the rest of the process."""
    monkeypatch.setitem(sys.modules, "gptqmodel", None)
    return pytest.importorskip("peft")


@pytest.fixture
def command(capsys):
    """Runs a command in this process; gives its exit code, its output and its standard error."""

    def call(module, *arguments):
        capsys.readouterr()
        code = module.COMMAND.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return code, json.loads(out) if "json=true" in arguments and code == 0 else out, err

    return call
