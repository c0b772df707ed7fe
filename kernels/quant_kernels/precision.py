"""The precision of float32 matrix products, which torch keeps as a setting of the process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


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
