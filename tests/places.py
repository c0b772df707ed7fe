"""The back ends and devices that kernels are tested on."""

import pytest
import torch

from quant_kernels import backends, native

needs_triton = pytest.mark.skipif(not backends.has_triton(), reason="Triton is not installed")
needs_native = pytest.mark.skipif(not native.library(), reason="built without a C compiler")


PLACES = [
    ("reference", "cpu"),
    pytest.param("cpu", "cpu", marks=needs_native),
    pytest.param("triton", "cpu", marks=needs_triton),
    pytest.param("triton", "cuda", marks=[needs_triton, pytest.mark.gpu]),
]
FAST_PLACES, TRITON_PLACES = PLACES[1:], PLACES[2:]


def on_three_threads(function, *arguments):
    torch.set_num_threads(3)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(1)
