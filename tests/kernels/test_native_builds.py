"""The C kernels built in other ways: without OpenMP, for Arm and Windows, and with sanitizers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from quant_kernels import native
from sources import ROOT

HERE = Path(__file__).parent
SOURCES = ROOT / "kernels" / "quant_kernels" / "csrc"
CHECK = [HERE / "native_check.c", *SOURCES.glob("isa_*.c")]
CHECK += [SOURCES / name for name in ("dispatch.c", "threads.c", "solver.c")]
ARM_GCC = "aarch64-linux-gnu-gcc"


def need(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"needs {missing[0]}")


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("-O2", ["fork"]),
        pytest.param("-O2 -fopenmp", [], marks=pytest.mark.slow),
        pytest.param("-O1 -fsanitize=thread", [], marks=pytest.mark.slow),
    ],
    ids=["pool", "openmp", "sanitized-pool"],
)
def test_threads_run_at_once_and_each_job_once(flags, arguments):
    need("gcc")
    files = HERE / "threads_check.c", SOURCES / "threads.c"
    build = ["gcc", *flags.split(), "-pthread", "-I", SOURCES, *files, "-o", "check"]
    subprocess.run(build, check=True)
    subprocess.run(["./check", *arguments], check=True)


@pytest.mark.slow
def test_the_pool_links_for_windows():
    need("x86_64-w64-mingw32-gcc")
    flags = "-O2", "-Wall", "-Werror", "-shared", "-o", "threads.dll"
    subprocess.run(["x86_64-w64-mingw32-gcc", SOURCES / "threads.c", *flags], check=True)
    assert b"SleepConditionVariableSRW" in Path("threads.dll").read_bytes()


@pytest.mark.slow
def test_the_kernels_link_for_windows():
    need("x86_64-w64-mingw32-gcc")
    subprocess.run(["x86_64-w64-mingw32-gcc", "-I", SOURCES, *CHECK, "-o", "check.exe"], check=True)
    assert b"multiply_panels" in Path("check.exe").read_bytes()


_BUILD_AS_ON_MACOS = """
import setuptools, quant_kernels._build as build, types
build.sys = types.SimpleNamespace(platform="darwin")
build.OPTIMIZATION = "-O0"  # which compiles several times as fast
setuptools.setup()
"""
_COUNT_NEW_THREADS = """
import psutil, numpy
from quant_kernels import native
library, memory = native.library(), numpy.ones(2**20, "uint8")
before = psutil.Process().num_threads()
library.quant_read(memory.ctypes.data, memory.nbytes, 3)
print(psutil.Process().num_threads() - before, hasattr(library, "omp_get_thread_num"))
"""


@pytest.mark.slow
def test_a_build_without_openmp_has_threads_that_change_nothing(tmp_path):
    need("gcc")
    package = tmp_path / "quant_kernels"
    shutil.copytree(SOURCES.parent, package, ignore=shutil.ignore_patterns("_native*"))
    build = "-q", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path / "objects"
    subprocess.run([sys.executable, "-c", _BUILD_AS_ON_MACOS, *build], cwd=ROOT, check=True)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    counted = subprocess.check_output([sys.executable, "-c", _COUNT_NEW_THREADS], env=env)
    assert counted.split() == [b"2", b"False"]
    files = HERE / "test_kernels.py", HERE / "test_trellis_layer.py"
    tests = *files, ROOT / "tests/evaluation/test_native_decoder.py", "-k", "threads_change_nothing"
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], env=env, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "flags", "runner", "names"),
    [
        (ARM_GCC, "-O3 -static", ["qemu-aarch64"], ["neon"]),
        (ARM_GCC, "-O3 -static -march=armv8.2-a+dotprod", ["qemu-aarch64"], ["neon"]),
        ("gcc", "-O0 -fsanitize=address", [], native.supported() or ["portable"]),
    ],
    ids=["neon", "neon-dotprod", "sanitized"],
)
def test_kernels_agree_with_the_portable_ones(compiler, flags, runner, names, monkeypatch):
    need(compiler, *runner)
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # the driver frees nothing
    build = [compiler, *flags.split(), "-pthread", "-I", SOURCES, *CHECK, "-lm", "-o", "check"]
    subprocess.run(build, check=True)
    distances = subprocess.check_output([*runner, "./check", *names]).split()
    assert len(distances) == 38 * len(names)
    assert all(float(distance) < 1e-5 for distance in distances)
