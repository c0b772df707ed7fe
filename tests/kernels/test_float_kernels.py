"""The native float32 kernels that stand in for torch's, against float64 arithmetic."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from places import on_three_threads
from quant.utils import devices
from quant_kernels import dense, native
from quant_kernels.attention import causal_attention
from quant_kernels.checks import distance
from quant_kernels.gemm import add_product
from quant_kernels.logits import draw, scores
from quant_kernels.precision import allows_int16, int16_products


@pytest.fixture(autouse=True, params=[name for name in native.supported() if "avx" in name])
def isa(request, monkeypatch):
    monkeypatch.setenv("QUANT_CPU_ISA", request.param)


@pytest.mark.parametrize("size", [1, 8])  # of the inputs: large ones make most weights vanish
@pytest.mark.parametrize(
    ("heads", "kv_heads", "length", "head_dim"),
    [(1, 1, 2, 8), (6, 2, 77, 64), (3, 3, 144, 80), (2, 1, 200, 256)],
)
def test_causal_attention(heads, kv_heads, length, head_dim, size):
    q, k, v = (
        size * torch.randn(2, length, n, head_dim).transpose(1, 2)
        for n in (heads, kv_heads, kv_heads)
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
    is_nan = causal_attention(q, k, v, 1.0).isnan().any(-1).flatten()
    assert is_nan.tolist() == [False] * 50 + [True] * 14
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
    logits, quantiles = 3 * torch.randn(200, vocabulary), 1 - torch.rand(200)
    logits[:, ::2], quantiles[:2] = -torch.inf, torch.tensor([1, 2**-24])
    tokens = on_three_threads(draw, logits, quantiles, 0.7)[:, None]
    p = (logits.double() / 0.7).softmax(-1)
    own, reached = p.gather(1, tokens)[:, 0], p.cumsum(-1).gather(1, tokens)[:, 0]
    assert ((own > 0) & (reached - own < quantiles + 1e-6) & (quantiles < reached + 1e-6)).all()


@given(
    sizes=st.tuples(st.integers(1, 120), st.integers(1, 420), st.integers(1, 1400)),
    layouts=st.tuples(*[st.sampled_from(["rows", "columns", "neither"])] * 2),
    lower=st.booleans(),
)
def test_an_int16_product_is_near_whatever_the_strides_and_the_sizes(sizes, layouts, lower):
    def laid_out(values, layout):
        if layout == "neither":
            return torch.stack([values, values], 2)[..., 0]
        return values if layout == "rows" else values.T.contiguous().T

    m, n, k = sizes
    a = torch.randn(m, k) * 10 ** torch.empty(m, 1).uniform_(-8, 8)
    b = torch.randn(k, n) * 10 ** torch.empty(n).uniform_(-8, 8)
    out, product = torch.zeros(m, n), -0.5 * a.double() @ b.double()
    add_product(out, *map(laid_out, (a, b), layouts), -0.5, lower, int16=True)
    bound = 1e-4 * a.double().norm(dim=1)[:, None] * b.double().norm(dim=0)
    assert ((out - (product.tril() if lower else product)).abs() <= bound).all()


@pytest.mark.parametrize("value", [1e-30, 1e-20, 1.0, 1e15])
def test_int16_sums_do_not_overflow_where_all_terms_agree(value):
    a, out = torch.full((50, 640), value), torch.zeros(50, 50)
    add_product(out, a, -torch.ones(640, 50), int16=True)
    torch.testing.assert_close(out, torch.full_like(out, -640 * value), rtol=1e-3, atol=1e-16)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_an_int16_product_keeps_a_nan_in_its_own_row_and_column(fault):
    y, total = torch.randn(600, 70), torch.zeros(70, 70)
    y[555, 3] = fault
    with int16_products():
        outputs = dense.linear(y, torch.randn(40, 70))
        dense.add_outer_products(total, y, y)
    assert (~outputs.isfinite()).any(1).nonzero().tolist() == [[555]]
    assert (~total.diagonal().isfinite()).nonzero().tolist() == [[3]]


def test_int16_products_are_nearer_than_bfloat16s_even_with_outliers():
    x, weight = torch.randn(100, 1536), torch.randn(200, 1536)
    x[:, ::300] *= 100
    expected = x.double() @ weight.double().T
    coarse = x.bfloat16().double() @ weight.bfloat16().double().T
    with int16_products():
        found = dense.linear(x, weight)
        assert torch.equal(on_three_threads(dense.linear, x, weight), found)
    assert 1e-5 < distance(found, expected) < distance(coarse, expected) / 5
    assert distance(dense.linear(x, weight), expected) < 1e-6


def test_a_hessian_in_int16_has_no_negative_curvature():
    y, total = torch.randn(900, 5) @ torch.randn(5, 100), torch.zeros(100, 100)
    with int16_products():
        dense.add_outer_products(total, y, y)
    eigenvalues = torch.linalg.eigvalsh(total.double())
    assert eigenvalues[0] > -1e-7 * eigenvalues[-1]
    assert distance(total.tril(), (y.double().T @ y.double()).tril()) < 1e-4


@pytest.mark.parametrize(
    ("stored", "dtype", "rounds"),
    [
        (torch.bfloat16, "auto", True),
        (torch.bfloat16, "float32", False),
        (torch.float, "auto", False),
    ],
)
def test_a_run_rounds_its_products_only_where_float32_stands_in(
    stored, dtype, rounds, llama, run, tmp_path, monkeypatch
):
    folder = shutil.copytree(llama, tmp_path / "model")
    AutoModelForCausalLM.from_pretrained(llama, dtype=stored).save_pretrained(folder)
    seen = set()

    def noted(*arguments, int16, **options):
        seen.add(int16)
        add_product(*arguments, int16=int16, **options)

    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda _: False)
    monkeypatch.setattr(dense, "add_product", noted)
    run(folder, dtype=dtype)
    assert (True in seen) == rounds and seen
    assert not allows_int16()


def test_the_last_tokens_of_a_batch_do_not_each_get_a_copy_of_the_weight():
    x, weight = torch.randn(64, 3, 32).bfloat16()[:, -1:], torch.randn(2048, 32).bfloat16()
    with torch.profiler.profile(profile_memory=True) as profile:
        y = dense.linear(x, weight)
    assert max(event.cpu_memory_usage for event in profile.events()) < 16 * weight.nbytes
    torch.testing.assert_close(y.float(), x.float() @ weight.float().T, rtol=0.01, atol=0.01)
