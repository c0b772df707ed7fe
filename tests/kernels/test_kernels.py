"""Every back end of the quantized matmul, against a float64 product of the plain codes."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from places import FAST_PLACES, PLACES, TRITON_PLACES, needs_native, needs_triton, on_three_threads
from quant_kernels import WIDTHS, PackedLinear, backends, checks, dense, gpu_check, native
from quant_kernels.attention import causal_attention
from quant_kernels.checks import distance, random_weight


@pytest.mark.parametrize(("backend", "device"), PLACES)
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("shape", checks.SHAPES)
def test_awkward_shapes(backend, device, bits, shape):
    for dtype in (torch.float32, torch.float16):
        limit = 0.015 if backend == "cpu" else checks.TOLERANCES[dtype]
        assert checks.product_error(shape, bits, backend, device, dtype) < limit


@pytest.mark.parametrize(("backend", "device"), PLACES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_strided_input_and_no_input(backend, device, dtype):
    weight, matrix = random_weight(40, 96, 32, 3)
    layer = PackedLinear(weight, backend=backend).to(device, dtype)
    x = torch.randn(2, 96, 3).to(device, dtype).transpose(1, 2)
    y = layer(x)
    assert (y.dtype, y.shape) == (dtype, (2, 3, 40))
    assert distance(y, x.cpu().double() @ matrix.T) < 0.02
    assert layer(x[:0]).shape == (0, 3, 40)
    assert torch.equal(layer.scales.cpu(), weight.scales)


@pytest.mark.parametrize(("backend", "device"), TRITON_PLACES)
def test_one_row_may_start_at_any_address(backend, device):
    weight, matrix = random_weight(40, 96, 32, 4)
    x = torch.randn(97).half().to(device)[1:]
    y = PackedLinear(weight, backend=backend).to(device)(x)
    assert distance(y, x.cpu().double() @ matrix.T) < 2e-3


@needs_native
@pytest.mark.parametrize("isa", native.supported())
@given(
    bits=st.sampled_from(WIDTHS),
    batch=st.integers(1, 20),
    outputs=st.integers(1, 40) | st.just(290),
    inputs=st.integers(1, 200),
    size=st.sampled_from([8, 32, 64, 200]),
    shuffled=st.booleans(),
)
def test_each_instruction_set_is_exact_where_int8_is(
    isa, bits, batch, outputs, inputs, size, shuffled
):
    torch.manual_seed(inputs)
    weight, matrix = random_weight(outputs, inputs, size, bits, shuffled)
    x = torch.randint(-1, 2, (batch, inputs)) * 127.0  # also the worst case for saturation
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_CPU_ISA", isa)
        y = PackedLinear(weight, backend="cpu")(x)
    torch.testing.assert_close(y.double(), x.double() @ matrix.T, rtol=1e-5, atol=0.01)


@needs_native
def test_threads_change_nothing_and_nan_is_not_hidden():
    layer = PackedLinear(random_weight(100, 128, 32, 4)[0], backend="cpu")
    x = torch.randn(70, 128)
    x[3, 5] = torch.nan
    alone, together = layer(x), on_three_threads(copy.deepcopy(layer), x)
    assert alone.isnan().all(1).nonzero().tolist() == [[3]]
    assert torch.equal(alone.nan_to_num(), together.nan_to_num())


@pytest.mark.gpu
def test_the_last_gpu_need_not_be_the_current_one():
    weight, matrix = random_weight(64, 128, 32, 4)
    device, x = f"cuda:{torch.cuda.device_count() - 1}", torch.randn(3, 128)
    assert distance(PackedLinear(weight).to(device)(x.to(device)), x.double() @ matrix.T) < 1e-5


def test_wrong_in_features_are_refused_before_a_kernel_reads_them():
    with pytest.raises(ValueError, match="64"):
        PackedLinear(random_weight(8, 64, 32, 4)[0])(torch.zeros(2, 32))


def test_without_the_extension_auto_says_why_it_is_slower(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    chosen = backends.choose_backend("auto", torch.device("cpu"))
    assert chosen.name == "reference"
    assert "C compiler" in chosen.detail


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("tokens", "m", "n"), [(1, 1, 1), (301, 70, 33), (520, 1100, 1040)])
@pytest.mark.parametrize("is_native", [True, False])
def test_outer_products_accumulate_in_float32(dtype, tokens, m, n, is_native, monkeypatch):
    if not is_native:
        monkeypatch.setattr(native, "library", lambda: None)
    a, b = torch.randn(tokens, m).to(dtype), torch.randn(tokens, n).to(dtype)
    cross, square = torch.ones(m, n), torch.zeros(m, m)
    dense.add_outer_products(cross, a, b)
    dense.add_outer_products(square, a, a)
    assert distance(cross, 1 + a.double().T @ b.double()) < 1e-6
    assert distance(square.tril(), (a.double().T @ a.double()).tril()) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_outer_products_on_a_gpu_accumulate_in_float32(dtype):
    a = torch.randn(4096, 1100, device="cuda").to(dtype)
    square = torch.zeros(1100, 1100, device="cuda")
    dense.add_outer_products(square, a, a)
    assert distance(square.tril(), (a.double().T @ a.double()).tril().cpu()) < 3e-5


def test_a_large_float_matrix_goes_in_strips(monkeypatch):
    monkeypatch.setattr(dense, "_OUTPUTS", 128)
    x, weight, bias = torch.randn(2, 70, 128), torch.randn(300, 128), torch.randn(300)
    assert distance(dense.linear(x, weight, bias), x.double() @ weight.double().T + bias) < 1e-6


@pytest.mark.skipif(not native.bfloat16_library(), reason="needs AVX-512 bfloat16 instructions")
@pytest.mark.parametrize(
    ("heads", "kv_heads", "length", "head_dim"), [(1, 1, 1, 32), (6, 2, 77, 64), (3, 3, 160, 96)]
)
def test_attention(heads, kv_heads, length, head_dim):
    q, k, v = (
        torch.randn(2, length, n, head_dim).mul(2).bfloat16().transpose(1, 2).requires_grad_()
        for n in (heads, kv_heads, kv_heads)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True, scale=0.2, enable_gqa=True
    )
    ours, expected = causal_attention(q, k, v, 0.2), expected.transpose(1, 2)
    assert distance(ours.detach(), expected.detach()) < 0.003
    gradient = torch.randn_like(ours)
    gradients = (torch.autograd.grad(y, (q, k, v), gradient.to(y)) for y in (ours, expected))
    for found, wanted in zip(*gradients, strict=True):
        assert (found - wanted).float().norm() <= 0.015 * wanted.float().norm() + 1e-4
    assert causal_attention(q, k[:, :, :-1], v[:, :, :-1], 0.2) is None


@pytest.mark.parametrize(("backend", "device"), FAST_PLACES)
def test_torch_compile_takes_a_layer_as_one_graph(backend, device):
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    assert checks.compiled_error(3, backend, device, **options) < 0.015


@pytest.mark.slow
@needs_triton
def test_the_gpu_command_passes_under_the_interpreter_and_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(gpu_check, "_LARGE", [])
    monkeypatch.setattr(gpu_check, "SECONDS", 0)
    found = json.loads(json.dumps(gpu_check.run("cpu")))
    assert found["checks"] > 20 and not found["failed"]
    assert len(found["not_timed"]) == len(gpu_check.TIMINGS)
    assert torch.cuda.is_available() or gpu_check.main() == 1
