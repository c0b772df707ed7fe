"""The C kernels built in other ways: for Arm, run under emulation, and with AddressSanitizer."""

import shutil
import subprocess
from pathlib import Path

import pytest

from quant_kernels import native

HERE = Path(__file__).parent
SOURCES = HERE.parent / "kernels" / "quant_kernels" / "csrc"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "flags", "runner", "names"),
    [
        ("aarch64-linux-gnu-gcc", "-O3 -static", ["qemu-aarch64"], ["neon"]),
        (
            "aarch64-linux-gnu-gcc",
            "-O3 -static -march=armv8.2-a+dotprod",
            ["qemu-aarch64"],
            ["neon"],
        ),
        ("gcc", "-O1 -fsanitize=address", [], native.supported() or ["portable"]),
    ],
    ids=["neon", "neon-dotprod", "sanitized"],
)
def test_kernels_agree_with_the_portable_ones(compiler, flags, runner, names, monkeypatch):
    if missing := [tool for tool in (compiler, *runner) if not shutil.which(tool)]:
        pytest.skip(f"needs {missing[0]}")
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # the driver frees nothing
    files = [HERE / "native_check.c", SOURCES / "dispatch.c", *SOURCES.glob("isa_*.c")]
    subprocess.run(
        [compiler, *flags.split(), "-I", SOURCES, *files, "-lm", "-o", "check"], check=True
    )
    distances = subprocess.check_output([*runner, "./check", *names]).split()
    assert len(distances) == 12 * len(names)
    assert all(float(distance) < 1e-5 for distance in distances)
