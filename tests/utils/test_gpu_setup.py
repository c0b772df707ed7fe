"""A GPU that torch or Triton cannot use. The driver and the machine's tools are stand-ins."""

import ctypes
import sysconfig
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from quant import Refusal
from quant.utils import cuda_driver, devices
from quant.utils.console import say
from quant_kernels import backends


@dataclass
class Driver:
    """The calls of libcuda that are used. Each returns an error code, and writes to a pointer."""

    version: int = 13000
    capability: tuple[int, int] = (9, 0)
    error: int = 0

    def cuInit(self, flags):
        return self.error

    def cuDeviceGetName(self, name, length, device):
        name.value = b"NVIDIA Test"
        return 0

    def cuDriverGetVersion(self, pointer):
        pointer._obj.value = self.version

    def cuDeviceGetAttribute(self, pointer, attribute, device):
        pointer._obj.value = {75: self.capability[0], 76: self.capability[1]}[attribute]


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(devices, "_say_once", cache(say))
    monkeypatch.setattr(devices, "unusable_gpu", cuda_driver.unusable_gpu.__wrapped__)
    monkeypatch.setattr(backends, "triton_build_problem", backends.triton_build_problem.__wrapped__)


@pytest.fixture
def machine(monkeypatch):
    """Sets up a driver, or none, under a build of torch for that CUDA which finds no device."""

    def set_up(driver, cuda):
        def load(name):
            if driver is None:
                raise OSError(name)
            return driver

        monkeypatch.setattr(cuda_driver, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load}))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    return set_up


@pytest.mark.parametrize(
    ("driver", "cuda", "message"),
    [
        (Driver(), None, r"NVIDIA Test.*without CUDA\. Run `pip install torch==[\d.]+\+cu130 "),
        (Driver(capability=(7, 0)), None, "Run .*/cu126`"),
        (Driver(12040), "13.0", "needs CUDA 13.0.*only CUDA 12. Run .*/cu126`"),
        (Driver(12080, (12, 0)), "13.0", "Update NVIDIA's driver to one with CUDA 13.*/cu130`"),
        (Driver(11080), "12.6", "Update NVIDIA's driver to one with CUDA 12.*/cu126`"),
        (Driver(12020), "12.6", "cannot start CUDA"),
        (Driver(error=803), "13.0", "CUDA error 803"),
        (Driver(error=100), "13.0", "torch sees 0 GPUs"),
        (None, None, "torch sees 0 GPUs"),
    ],
)
def test_the_refusal_of_cuda_names_the_cause(machine, monkeypatch, driver, cuda, message):
    machine(driver, cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # as NVML has it
    with pytest.raises(Refusal, match=message):
        devices.choose_runtime("cuda", "auto", "auto", torch.float32)


def test_a_run_on_the_cpu_beside_a_gpu_says_so_once_and_records_it(machine, run, capsys):
    machine(Driver(12040), "13.0")
    assert run(device="cpu", dry_run=True)["fallbacks"] == []
    [note] = run(device="auto")["fallbacks"]
    assert note["kind"] == "device" and "pip install torch==" in note["message"]
    assert capsys.readouterr().err.count("A GPU is there") == 1


@pytest.mark.parametrize("driver", [None, Driver(error=100)])
def test_nothing_is_said_without_a_gpu(machine, driver):
    machine(driver, None)
    assert devices.idle_gpu_note("auto") is None


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """A GPU, and a folder that is both the path and Python's include folder."""
    pytest.importorskip("triton")
    for variable in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    monkeypatch.setattr(devices, "_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA Test")
    return tmp_path


def backend_on_gpu(name):
    return devices.choose_runtime("cuda", "float32", name, torch.float32).backend


@pytest.mark.parametrize(
    ("files", "named", "remedy"),
    [
        (["cc", "Python.h"], None, "Install gcc or clang"),
        (["gcc", "Python.h"], "ccache gcc", "Correct or unset CC"),
        (["gcc"], None, "no Python.h. Install"),
        (["clang", "Python.h"], None, None),
        (["cc", "Python.h"], "cc", None),
    ],
)
def test_triton_needs_a_compiler_and_headers(tools, monkeypatch, capsys, files, named, remedy):
    for name in files:
        (tools / name).touch(0o755)
    if named:
        monkeypatch.setenv("CC", named)
    assert backend_on_gpu("auto").name == ("reference" if remedy else "triton")
    if remedy:
        assert remedy in capsys.readouterr().err
        with pytest.raises(Refusal, match=f"backend=triton cannot run.*{remedy}"):
            backend_on_gpu("triton")


def test_the_interpreter_and_a_builder_of_the_users_need_no_compiler(tools, monkeypatch):
    assert backends.choose_backend("triton", torch.device("cpu")).name == "triton"
    monkeypatch.setattr("triton.knobs.build.impl", print)
    assert backend_on_gpu("triton").name == "triton"
