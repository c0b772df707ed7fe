"""The native float32 kernels that stand in for torch's, against float64 arithmetic."""

import pytest
import torch
from torch.nn import functional as F

from quant_kernels import native
from quant_kernels.attention import causal_attention
from quant_kernels.checks import distance
from quant_kernels.logits import draw, scores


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


@pytest.fixture(params=["native", "torch"])
def route(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(native, "beats_torch", lambda *_: False)


@pytest.mark.parametrize("vocabulary", [1, 37, 5003])
def test_scores(vocabulary, route):
    reference, targets = 100 + 4 * torch.randn(9, vocabulary), torch.randint(vocabulary, (9,))
    reference[:, 5::7], targets = -torch.inf, targets // 7 * 7
    logits = reference + torch.randn(9, vocabulary) - 30
    p, q = (torch.distributions.Categorical(logits=x.double()) for x in (reference, logits))
    agreement = reference.argmax(-1) == logits.argmax(-1)
    divergence = torch.distributions.kl_divergence(p, q)
    expected = torch.stack([-q.log_prob(targets), -p.log_prob(targets), divergence, agreement], 1)
    found = on_three_threads(scores, targets, logits, reference)
    torch.testing.assert_close(found.double(), expected, rtol=1e-6, atol=2e-6)
    assert torch.equal(scores(targets, logits, None), found * torch.tensor([1, 0, 0, 0]))
    assert not scores(targets, logits, logits)[:, 2].any()
    logits[3, -1] = torch.nan
    assert scores(targets, logits, reference)[:, 2].isnan().nonzero().tolist() == [[3]]
    with pytest.raises((IndexError, RuntimeError)):
        scores(targets + vocabulary, logits, reference)


@pytest.mark.parametrize("vocabulary", [3, 37, 5003])
def test_draws_invert_the_cumulative_distribution(vocabulary, route):
    logits, shares = 3 * torch.randn(200, vocabulary), 1 - torch.rand(200)
    logits[:, ::2], shares[:2] = -torch.inf, torch.tensor([1, 2**-24])
    tokens = on_three_threads(draw, logits, shares, 0.7)[:, None]
    p = (logits.double() / 0.7).softmax(-1)
    own, reached = p.gather(1, tokens)[:, 0], p.cumsum(-1).gather(1, tokens)[:, 0]
    assert ((own > 0) & (reached - own < shares + 1e-6) & (shares < reached + 1e-6)).all()
