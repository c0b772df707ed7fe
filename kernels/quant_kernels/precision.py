"""The precision of float32 matmuls, which torch keeps as a setting of the process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_int16 = [False]  # a setting of the process, as torch's are


@contextmanager
def float32_products(tf32: bool = False) -> Iterator[None]:
    """Multiply float32 matrices in IEEE arithmetic, or with `tf32` in TF32 on a GPU.

    The caller's setting comes back afterwards. torch holds it twice, for its old interface and for
    its new one, and refuses to read the old while the two disagree, so both are set and restored.
    """
    backends: Any = torch.backends
    libraries = backends.cuda.matmul, backends.mkldnn.matmul
    new = [library.fp32_precision for library in libraries]
    for library in libraries:
        library.fp32_precision = "ieee"
    old = torch.get_float32_matmul_precision()
    backends.cuda.matmul.allow_tf32 = tf32  # which sets both
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old)
        for library, precision in zip(libraries, new, strict=True):
            library.fp32_precision = "none"  # it may have been following the general setting
            if library.fp32_precision != precision:
                library.fp32_precision = precision


@contextmanager
def int16_products(allowed: bool = True) -> Iterator[None]:
    """Let the matmuls of `dense` round their float32 operands to int16 on an x86 processor.

    That is its counterpart of TF32, for those without bfloat16 instructions. Each run of up to 640
    values has its own scale, so a product's relative error is about 3e-4, as it is in float16.
    """
    _int16.append(allowed)
    try:
        yield
    finally:
        _int16.pop()


def allows_int16() -> bool:
    return _int16[-1]
