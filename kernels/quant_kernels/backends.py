"""The back ends of the quantized matmul, and the choice among them."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from quant_kernels import dense, native
from quant_kernels.codebook import Codebook
from quant_kernels.cpu import CpuProduct
from quant_kernels.cpu_table import CpuTableProduct
from quant_kernels.cpu_trellis import CpuTrellisProduct
from quant_kernels.packing import PackedWeight
from quant_kernels.trellis import TrellisWeight

Product = Callable[[Tensor], Tensor]  # x [M, K] to x·Wᵀ [M, N], in x's type


class BackendUnavailable(LookupError):
    """The back end that was asked for cannot run here."""


@dataclass(frozen=True)
class ReferenceProduct:
    """Plain torch: it expands the matrix at every call."""

    weight: PackedWeight | TrellisWeight

    def __call__(self, x: Tensor) -> Tensor:
        return dense.linear(x.float(), self.weight.dequantize()).to(x.dtype)


@dataclass(frozen=True)
class Backend:
    name: str  # "triton", "cpu" or "reference"
    detail: str  # what it runs on, or why nothing faster was chosen

    def for_codebooks(self, *codebooks: Codebook) -> "Backend":
        """This back end if it has kernels for them all, or else `reference`, which says why."""
        if self.name == "reference" or all(codebook.has_kernels for codebook in codebooks):
            return self
        reason = f"the {self.name} back end has no kernel for a subclass of Codebook."
        return Backend("reference", f"plain torch, which is slower: {reason}")

    def prepare(self, weight: PackedWeight | TrellisWeight) -> Product:
        """Repack `weight` for this back end, and return the function that multiplies by it."""
        if isinstance(weight, TrellisWeight):
            return self._prepare_trellis(weight) if weight.has_kernels else ReferenceProduct(weight)
        name = self.for_codebooks(weight.codebook).name
        if name == "cpu":
            return CpuTableProduct(weight) if weight.codebook.levels else CpuProduct(weight)
        if name == "triton":
            from quant_kernels.triton_product import TritonProduct

            return TritonProduct(weight)
        return ReferenceProduct(weight)

    def _prepare_trellis(self, weight: TrellisWeight) -> Product:
        if self.name == "cpu":
            return CpuTrellisProduct(weight)
        if self.name == "triton":
            from quant_kernels.triton_trellis_product import TritonTrellisProduct

            return TritonTrellisProduct(weight)
        return ReferenceProduct(weight)


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@cache
def triton_build_problem() -> str | None:
    """What Triton lacks to build its launcher, which it does in C at the first call on a GPU.

    This looks where `triton.runtime.build` does. Triton for Windows brings a compiler along.
    """
    from triton import knobs

    if knobs.build.impl or sys.platform == "win32":
        return None
    named = os.environ.get("CC")
    if named is not None and not shutil.which(named):
        return f"Triton needs a C compiler, and CC={named} is not a program. Correct or unset CC."
    if named is None and not (shutil.which("gcc") or shutil.which("clang")):
        return (
            "Triton needs a C compiler at run time. Install gcc or clang "
            "(`apt install build-essential`), or name one in CC."
        )
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # for Debian
    include = sysconfig.get_paths(scheme)["include"]
    folders = [include, *knobs.build.backend_dirs, "/usr/include", "/usr/local/include"]
    for variable in ("CPATH", "C_INCLUDE_PATH"):  # which the compiler reads by itself
        folders += os.environ.get(variable, "").split(os.pathsep)
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        return (
            f"Triton needs Python's headers at run time, and {include} has no Python.h. Install "
            f"them (`apt install python{sysconfig.get_python_version()}-dev`)."
        )
    return None


def choose_backend(name: str, device: torch.device) -> Backend:
    """The named back end, or for "auto" the fastest that runs on `device`."""
    if name == "reference":
        return Backend(name, "plain torch, as asked")
    if name == "auto":
        try:
            return choose_backend("triton" if device.type == "cuda" else "cpu", device)
        except BackendUnavailable as reason:
            return Backend("reference", f"plain torch, which is slower: {reason}")
    if name == "triton":
        if not has_triton():
            raise BackendUnavailable("Triton is not installed (`pip install triton`, on Linux).")
        if device.type == "cuda":
            if problem := triton_build_problem():
                raise BackendUnavailable(problem)
            return Backend(name, torch.cuda.get_device_name(device))
        return Backend(name, "Triton's interpreter, which checks the kernel and is very slow")
    if name != "cpu":
        raise BackendUnavailable(f"There is no back end {name!r}: use triton, cpu or reference.")
    if device.type != "cpu":
        raise BackendUnavailable(f"The cpu back end cannot run on {device}.")
    try:
        native.kernels()
    except LookupError as reason:
        raise BackendUnavailable(str(reason)) from None
    return Backend(name, f"{native.instruction_set()}, activations in int8, or int16 for a trellis")
