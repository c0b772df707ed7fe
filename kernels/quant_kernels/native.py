"""The compiled CPU library: loading it, and choosing its instruction set."""

import ctypes
import importlib.util
import os
from ctypes import c_char_p, c_float, c_int, c_int64, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

INSTRUCTION_SETS = ("avx512_vnni", "avx512", "avx2", "neon", "portable")  # fastest first


@cache
def library() -> ctypes.CDLL | None:
    """The library, or None if the package was installed without a C compiler."""
    spec = importlib.util.find_spec("quant_kernels._native")
    if spec is None:
        return None
    loaded = ctypes.CDLL(spec.origin)
    loaded.quant_kernels.argtypes = [c_char_p]
    loaded.quant_kernels.restype = c_void_p
    loaded.quant_matmul.argtypes = [c_void_p] * 4 + [c_int64, c_int]
    loaded.quant_decode.argtypes = [c_void_p] * 4 + [c_int64, c_int64, c_int]
    loaded.quant_read.argtypes = [c_void_p, c_int64, c_int]
    loaded.quant_draw.argtypes = [c_void_p] * 4 + [c_int64, c_int64, c_float, c_int]
    loaded.quant_score.argtypes = [c_void_p] * 5 + [c_int64, c_int64, c_int]
    loaded.quant_attention_float32.argtypes = [c_void_p] * 6 + [c_int64] * 5 + [c_float, c_int]
    for name in ("read", "draw", "score", "attention_float32"):  # these need no scratch memory
        getattr(loaded, f"quant_{name}").restype = None
    for name in ("gemm", "sweep", "round", "descend", "search"):
        getattr(loaded, f"quant_{name}").argtypes = [c_void_p, c_void_p, c_int]
    if loaded.quant_has_bfloat16():
        loaded.quant_gram.argtypes = [c_void_p] * 3 + [c_int64] * 3 + [c_int]
        sizes: list[Any] = [c_int64] * 5 + [c_float, c_int]
        loaded.quant_attention.argtypes = [c_void_p] * 5 + sizes
        loaded.quant_attention_backward.argtypes = [c_void_p] * 7 + sizes
    return loaded


def bfloat16_library() -> ctypes.CDLL | None:
    """The library, if its bfloat16 kernels can run on this processor."""
    loaded = library()
    return loaded if loaded and loaded.quant_has_bfloat16() else None


def supported() -> list[str]:
    """The instruction sets that this build can run on this processor, fastest first."""
    loaded = library()
    return [name for name in INSTRUCTION_SETS if loaded and loaded.quant_kernels(name.encode())]


def instruction_set() -> str:
    """The one named by `$QUANT_CPU_ISA`, or else the fastest."""
    available = supported()
    name = os.environ.get("QUANT_CPU_ISA") or available[0]
    if name not in available:
        raise LookupError(f"QUANT_CPU_ISA={name} cannot run here; choose from {available}.")
    return name


def beats_torch(*tensors: Tensor) -> bool:
    """Whether these suit our float32 kernels, which are tuned for x86 and give no gradient."""
    return (
        all(x.is_cpu and x.dtype == torch.float32 for x in tensors)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        and not torch.compiler.is_compiling()
        and library() is not None
        and instruction_set().startswith("avx")
    )


def prefers_mkl() -> bool:
    """Whether a whole float32 product is best left to MKL, which is tuned for Intel's cores only.

    A chosen `$QUANT_CPU_ISA` asks for our kernels.
    """
    return _is_intel_with_mkl() and not os.environ.get("QUANT_CPU_ISA")


@cache
def _is_intel_with_mkl() -> bool:
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    return torch.backends.mkl.is_available() and "Intel" in name


def kernels() -> int:
    """The address of the chosen instruction set's kernel table, which most kernels take first."""
    if (loaded := library()) is None:
        raise LookupError("The native extension was not built; reinstall with a C compiler.")
    return loaded.quant_kernels(instruction_set().encode())


def run(kernel: str, *arguments: Any) -> None:
    """Run a kernel on as many threads as torch has. Tensors are passed by their addresses."""
    plain = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
    if getattr(library(), kernel)(*plain, torch.get_num_threads()) == 0:
        raise MemoryError(f"no memory for the scratch of {kernel}")
