"""The Triton search, by the squared error that it reaches, and compiled for three generations."""

import re

import pytest
import torch

pytest.importorskip("triton")

from triton_compile import compile_without_spills

from fake_cuda import fake_cuda
from places import needs_native
from quant_kernels import checks, trellis, triton_viterbi, viterbi

slow = pytest.mark.slow


def values_of(state_bits):
    return trellis.state_values(torch.device("cpu"))[: 2**state_bits]


def errors(samples, bits, state_bits, backend):
    codes = viterbi.search(samples, values_of(state_bits), bits, backend)
    levels = values_of(state_bits)[trellis.states_of(codes, bits, state_bits)]
    return (levels - samples).square().sum(1)


@pytest.fixture
def short_warm_up(monkeypatch):
    """The interpreter's time goes by the step."""
    monkeypatch.setattr(viterbi, "WARM_UP", 4)


@pytest.mark.parametrize(
    ("bits", "state_bits", "length", "rings"),
    [
        (3, 8, 7, 4),  # so short that most rings need the second pass
        pytest.param(2, 8, 40, 3, marks=slow),  # and so long that most do not
        pytest.param(2, 16, 12, 1, marks=slow),  # several tiles of overlaps
        *(pytest.param(bits, 16, 8, 1, marks=slow) for bits in (4, 6)),  # and of candidates
        pytest.param(8, 13, 9, 2, marks=slow),  # fewer overlaps than candidates
    ],
)
def test_each_ring_has_the_plain_searchs_error(short_warm_up, bits, state_bits, length, rings):
    arguments = torch.randn(rings, length), bits, state_bits
    found, plain = errors(*arguments, "triton"), errors(*arguments, "reference")
    assert found.tolist() == pytest.approx(plain.tolist(), rel=0.01, abs=2e-5)


@slow
@needs_native
def test_a_whole_ring_has_the_native_searchs_error():
    arguments = torch.randn(1, 256) / 1.1, 3, 10
    assert errors(*arguments, "triton") == pytest.approx(errors(*arguments, "cpu"), rel=0.03)


@slow
def test_a_wild_sample_spoils_no_other(short_warm_up):
    samples, values = torch.randn(1, 16) / 2, values_of(13)
    samples[0, 3], samples[0, 5] = torch.inf, torch.nan
    levels = values[trellis.states_of(viterbi.search(samples, values, 8, "triton"), 8, 13)]
    assert levels[0, 3] > 2.5 and (levels - samples)[0, 6:].abs().max() < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("bits", range(2, 9))
def test_on_a_gpu_at_full_size(bits):
    assert checks.search_excess("triton", "cuda", bits, 300) < checks.SEARCH_EXCESS


@pytest.mark.parametrize("rings", [64, 100_000])
def test_scratch_memory_is_bounded_and_the_host_does_not_wait(rings):
    with fake_cuda(arithmetic=False) as gpu:
        samples, values = torch.empty(rings, 256, device="cuda"), torch.empty(2**16, device="cuda")
        with gpu.counting() as counts:
            viterbi.search(samples, values, 2)
        bound = viterbi.gpu_scratch_bytes(2, samples.device)
    assert not counts.syncs and counts.launches.total() == 3
    assert bound / 3 < counts.peak - 9 * samples.numel() - 6 * len(values) <= bound


@slow
@pytest.mark.parametrize(("capability", "bits"), [(75, 2), (80, 3), (90, 6)])
def test_it_has_wide_loads_and_no_spills(capability, bits):
    kinds = {"samples": "fp32", "values": "fp16", "codes": "u8", "costs": "fp32", "choices": "u8"}
    pointers = {f"{name}_ptr": f"*{kind}" for name, kind in kinds.items()}
    constants = triton_viterbi.sizes(bits, 16) | {"LENGTH": 256, "WARM_UP": viterbi.WARM_UP}
    kernel, warps = triton_viterbi.search_kernel, triton_viterbi.WARPS
    ptx = compile_without_spills(capability, kernel, pointers, constants, num_warps=warps)
    assert re.search(r"ld\.global\S*\.v4\.b32", ptx)
    assert "ld.global.nc" not in ptx  # which would not see the other threads' costs
