"""The solver against a transcription of the paper, and on inputs that break other solvers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import naive
from places import PLACES
from problems import hessian, layer, statistics_of
from quant import solver
from quant.solver import ActOrder, Method, MinMaxGrid, Scheme, Sweep
from quant_kernels import WIDTHS, native


def gptq(weight, x, scheme, act_order=True, static=True, damp=0.01, backend="auto"):
    order = ActOrder() if act_order else None
    method = Method(MinMaxGrid(), order=order, rounding=Sweep(), damp=damp, static_groups=static)
    return solver.solve([(weight, scheme)], statistics_of(x), method, backend=backend)[0].quantized


def equal_rows(ours, theirs):
    """The fraction of rows that agree: a near tie may round either way, and changes its row."""
    return float(((ours.cpu() - theirs).abs().amax(1) < 1e-6).float().mean())


@pytest.mark.parametrize(("backend", "device"), PLACES)
@pytest.mark.parametrize(
    ("bits", "size", "sym", "act_order", "static"),
    [
        (4, 32, False, True, True),
        (3, 32, True, True, False),
        (2, 144, False, False, False),  # a dynamic group that is wider than the solver's block
        (4, -1, True, False, True),
    ],
)
def test_matches_the_paper(backend, device, bits, size, sym, act_order, static):
    weight, x = layer(30, 200)
    scheme = Scheme(bits, size, sym)
    ours = gptq(weight.to(device), x.to(device), scheme, act_order, static, backend=backend)
    theirs = naive.gptq(weight, x, bits, size, sym, act_order, static)
    assert equal_rows(ours.dequantize(), theirs) >= 0.9
    assert torch.equal(ours.pack(bits).dequantize(), ours.dequantize())


@pytest.mark.parametrize("isa", native.supported())
def test_each_instruction_set_matches_the_paper(isa, monkeypatch):
    monkeypatch.setenv("QUANT_CPU_ISA", isa)
    weight, x = layer(150, 256)
    ours = gptq(weight, x, Scheme(3, 32, False), backend="cpu").dequantize()
    assert equal_rows(ours, naive.gptq(weight, x, 3, 32, act_order=True)) >= 0.95


@given(
    inputs=st.integers(2, 150),
    bits=st.sampled_from(WIDTHS[:3]),
    size=st.sampled_from([-1, 16, 32, 128]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_matches_the_paper_on_any_shape(inputs, bits, size, flags):
    sym, act_order, static = flags
    weight, x = layer(40, inputs, seed=inputs)
    ours = gptq(weight, x, Scheme(bits, size, sym), act_order, static).dequantize()
    assert equal_rows(ours, naive.gptq(weight, x, bits, size, sym, act_order, static)) >= 0.85


def test_loss_is_the_sum_of_pivots_times_rounding_errors():
    weight, x = layer(16, 96)
    curvature = solver.factor(hessian(x), 0.01, ActOrder())
    error = (weight - gptq(weight, x, Scheme(3, 32, False)).dequantize()).double()
    ordered = error[:, curvature.order]
    residuals = ordered + ordered @ curvature.feedback.double()
    loss = torch.trace(error @ curvature.hessian().double() @ error.T)
    assert float((residuals**2 * curvature.pivots).sum()) == pytest.approx(float(loss), rel=1e-4)


@pytest.mark.parametrize("bits", WIDTHS)
def test_beats_rounding_to_nearest(bits):
    weight, x = layer(32, 256)
    scheme = Scheme(bits, 32, False)
    errors = [
        (x @ (weight - result.dequantize()).T).square().sum()
        for result in (
            gptq(weight, x, scheme),
            solver.round_to_nearest(weight, MinMaxGrid(), scheme),
        )
    ]
    assert errors[0] < 0.6 * errors[1]


def test_a_retry_starts_from_the_clean_hessian():
    clean = hessian(layer(4, 64, tokens=8)[1])
    untouched = clean.clone()
    retried = solver.factor(clean, 1e-12, None)
    direct = solver.factor(clean, retried.damping, None)
    assert (retried.attempts > 1, direct.attempts) == (True, 1)
    assert torch.equal(retried.feedback, direct.feedback)
    assert torch.equal(clean, untouched)


def test_retries_grow_geometrically_and_end():
    indefinite = torch.tensor([[1.0, 1.5], [1.5, 1.0]])
    curvature = solver.factor(indefinite, 0.01, None)
    assert (curvature.attempts, curvature.damping) == (3, pytest.approx(1.0))
    with pytest.raises(solver.SingularHessian, match="8 attempts"):
        solver.factor(torch.tensor([[1.0, 1e9], [1e9, 1.0]]), 0.01, None)


def test_nan_and_oom_are_not_singularity(monkeypatch):
    with pytest.raises(solver.NotFinite):
        solver.factor(torch.full((4, 4), torch.nan), 0.01, None)

    def exhausted(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.linalg, "cholesky_ex", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        solver.factor(torch.eye(4), 0.01, None)


@pytest.mark.parametrize("damp", [0.0, 0.01])
@pytest.mark.parametrize("dead", [[3, 40], list(range(64))])
def test_dead_inputs_keep_their_weights(damp, dead):
    weight, x = layer(8, 64)
    x[:, dead] = 0
    scheme = Scheme(4, 32, False)
    nearest = solver.round_to_nearest(weight, MinMaxGrid(), scheme).dequantize()
    assert torch.equal(gptq(weight, x, scheme, damp=damp).dequantize()[:, dead], nearest[:, dead])


@pytest.mark.parametrize("sym", [False, True])
def test_zero_and_tiny_groups(sym):
    weight, x = layer(4, 64)
    weight[0], weight[1], weight[2, :32] = 0, 1e-8, 0
    result = gptq(weight, x, Scheme(4, 32, sym))
    assert (result.scales.half() > 0).all()
    assert not result.dequantize()[0].any()
    assert result.dequantize()[1].abs().max() < 1e-6
    assert result.dequantize()[2, :32].abs().max() < 1e-6
