"""The solver's native and Triton kernels, against plain torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from places import TRITON_PLACES, needs_native, on_three_threads
from quant_kernels import checks, native
from quant_kernels.descent import descend_codes
from quant_kernels.gemm import add_product


@pytest.mark.parametrize("isa", native.supported())
@given(
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 420), st.integers(0, 700)),
    transposed=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    batch=st.sampled_from([(), (2,)]),
    lower=st.booleans(),
)
def test_a_product_is_added_in_place_whatever_the_strides(isa, sizes, transposed, batch, lower):
    def inside_a_larger(rows, columns, is_transposed):
        whole = torch.randn(*batch, rows + 3, columns + 5)
        whole = whole.mT.contiguous().mT if is_transposed else whole
        return whole, whole[..., 1 : rows + 1, 2 : columns + 2]

    m, n, k = sizes
    pairs = map(inside_a_larger, (m, m, k), (n, k, n), transposed)
    (whole, out), (_, a), (_, b) = pairs
    expected, product = whole.double(), a.double() @ b.double()
    expected[..., 1 : m + 1, 2 : n + 2] -= 0.5 * (product.tril() if lower else product)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_CPU_ISA", isa)
        add_product(out, a, b, -0.5, lower)
    torch.testing.assert_close(whole.double(), expected, rtol=1e-4, atol=1e-4)


def test_shapes_that_do_not_fit_never_reach_a_kernel():
    with pytest.raises(ValueError, match=r"\[4, 3\] times \[2, 4\]"):
        add_product(torch.zeros(4, 4), torch.zeros(4, 3), torch.zeros(2, 4))


@pytest.mark.parametrize("isa", native.supported())
def test_each_instruction_set_gives_what_torch_does(isa, monkeypatch):
    monkeypatch.setenv("QUANT_CPU_ISA", isa)
    shares = checks.solver_mismatches("cpu", "cpu", [(1, 128), (8, 16), (3, 13)])
    assert max(shares.values()) < checks.MISMATCHES, shares


@pytest.mark.parametrize(("backend", "device"), TRITON_PLACES)
def test_triton_gives_what_torch_does(backend, device):
    shapes = [(1, 128), (2, 64), (4, 32), (8, 16), (3, 13)] if device == "cuda" else [(2, 7)]
    shares = checks.solver_mismatches(backend, device, shapes, rows=71)
    assert max(shares.values()) < checks.MISMATCHES, shares


@needs_native
def test_threads_change_nothing_in_the_solver():
    a, b = torch.randn(70, 600), torch.randn(600, 600)
    coupling, groups = (b / 100).fill_diagonal_(1).bfloat16(), torch.zeros(600, dtype=torch.int64)

    def descended(backend):
        pull, codes = torch.zeros(70, 600), torch.full((70, 600), 3, dtype=torch.uint8)
        add_product(pull, a, b, 0.01)
        descend_codes(codes, pull, torch.ones(70, 1), groups, coupling, 7, 2, backend)
        return pull

    found = descended("cpu")
    assert torch.equal(on_three_threads(descended, "cpu"), found)
    assert descended("reference").isclose(found, atol=1e-4).all(1).float().mean() > 0.9
