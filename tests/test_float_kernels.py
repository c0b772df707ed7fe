"""The native float32 kernels that stand in for torch's, against float64 arithmetic."""

import pytest
import torch
from torch.nn import functional as F

from quant_kernels import native
from quant_kernels.attention import causal_attention
from quant_kernels.checks import distance


@pytest.fixture(autouse=True, params=[name for name in native.supported() if "avx" in name])
def isa(request, monkeypatch):
    monkeypatch.setenv("QUANT_CPU_ISA", request.param)


def on_three_threads(function, *arguments):
    torch.set_num_threads(3)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("size", [1, 8])  # of the inputs: large ones make most weights vanish
@pytest.mark.parametrize(
    ("heads", "shared", "length", "width"),
    [(1, 1, 2, 8), (6, 2, 77, 64), (3, 3, 144, 80), (2, 1, 200, 256)],
)
def test_causal_attention(heads, shared, length, width, size):
    q, k, v = (
        size * torch.randn(2, length, n, width).transpose(1, 2) for n in (heads, shared, shared)
    )
    expected = F.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True, scale=0.2, enable_gqa=True
    )
    ours = causal_attention(q, k, v, 0.2)
    assert distance(ours, expected.transpose(1, 2)) < 2e-6 * size
    assert torch.equal(on_three_threads(causal_attention, q, k, v, 0.2), ours)


def test_attention_shows_a_nan_and_leaves_gradients_to_torch():
    q, k, v = torch.randn(3, 1, 1, 64, 16)
    k[0, 0, 50, 3] = torch.nan
    spoiled = causal_attention(q, k, v, 1.0).isnan().any(-1).flatten()
    assert spoiled.tolist() == [False] * 50 + [True] * 14
    assert causal_attention(q.clone().requires_grad_(), k, v, 1.0) is None
