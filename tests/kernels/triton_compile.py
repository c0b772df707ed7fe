"""Compiling a Triton kernel for a GPU that need not be present."""

import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

CAPABILITIES = (75, 80, 90)
SHARED_KIB = {75: 64, 80: 99, 90: 227}  # the least that a card of each generation gives a program


def compile_for(capability, kernel, pointers, constants, **options):
    """The compiled kernel.

    `pointers` gives the type, such as "*fp16" or "fp32", of each argument that is neither int32 nor
    in `constants`. Pointers are aligned, as the launcher finds them to be.
    """
    kinds = dict.fromkeys(kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
    aligned = {
        (kernel.arg_names.index(name),): [["tt.divisibility", 16]]
        for name, kind in pointers.items()
        if kind.startswith("*")
    }
    source = triton.compiler.ASTSource(kernel, kinds | pointers, constants, aligned)
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(source, target, options | {"enable_fp_fusion": True})


def dump(compiled, flag):
    """What `cuobjdump` prints for a flag such as "-sass" or "-res-usage"."""
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin], text=True)


def compile_without_spills(capability, kernel, pointers, constants, **options):
    """The PTX of `compile_for`, which must fit in registers and shared memory."""
    compiled = compile_for(capability, kernel, pointers, constants, **options)
    assert "STACK:0 " in dump(compiled, "-res-usage")
    assert compiled.metadata.shared <= SHARED_KIB[capability] * 1024
    return compiled.asm["ptx"]
