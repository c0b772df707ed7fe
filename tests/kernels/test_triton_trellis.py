"""The Triton product for a trellis, against the expanded matrix in float64, and compiled."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from triton_compile import compile_without_spills

from fake_cuda import fake_cuda
from quant_kernels import TrellisLinear, checks, gpu_check
from quant_kernels import triton_trellis as kernels
from quant_kernels import triton_trellis_product as product
from quant_kernels.checks import TOLERANCES, TRELLIS_SHAPES, distance, random_trellis
from quant_kernels.graphs import captured

slow = pytest.mark.slow
DEVICES = [pytest.param("cpu", marks=slow), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("bits", [pytest.param(b, marks=[slow] * (b != 3)) for b in range(2, 9)])
def test_each_bit_width_in_both_kernels(batch, bits):
    dtype = torch.half if batch > 1 and bits % 2 else torch.float32
    assert (
        checks.trellis_error((batch, 32, 48, 16), bits, "triton", "cpu", dtype) < TOLERANCES[dtype]
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", TRELLIS_SHAPES)
def test_awkward_shapes(device, shape, monkeypatch):
    if device == "cpu":  # so that a row takes several programs, as a large model's does
        monkeypatch.setitem(product.INPUT, "BLOCK", 256)
    assert checks.trellis_error(shape, 5, "triton", device, torch.half) < TOLERANCES[torch.half]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [1, 4])
def test_float16_neither_overflows_nor_vanishes_in_the_transforms(device, batch):
    """The first row adds up to 128 · 60,000 · 256 in one value of its Hadamard block."""
    weight, _ = random_trellis(16, 128, 4)
    weight = replace(weight, suh=256 * weight.suh.sign(), svh=weight.svh / 2**11)
    rows = 60_000 * weight.suh.sign(), 1e-4 * torch.randn(128), torch.zeros(128), torch.randn(128)
    x = torch.stack(rows).half()[:batch]
    x[3:, 7] = torch.nan
    y = TrellisLinear(weight, backend="triton").to(device)(x.to(device))
    expected = x.double() @ weight.dequantize().double().T
    assert all(distance(*pair) < 2e-3 for pair in zip(y[:2], expected[:2], strict=True))
    assert not y[2:3].any() and y[3:].isnan().all()


@pytest.mark.parametrize("device", DEVICES)
def test_strided_bfloat16_in_several_passes_and_no_input(device, monkeypatch):
    monkeypatch.setattr(product, "_SUMS_AT_ONCE", 5 * 32)
    weight, matrix = random_trellis(16, 32, 2)
    layer = TrellisLinear(weight, backend="triton").to(device, torch.bfloat16)
    x = torch.randn(32, 6).to(device, torch.bfloat16).T
    y = layer(x)
    assert y.dtype == x.dtype and distance(y, x.cpu().double() @ matrix.T) < 0.01
    assert layer(x[:0]).shape == (0, 16)


@slow
@pytest.mark.parametrize("batch", [1, 3])
def test_joined_matrices_are_three_launches_in_a_graph(batch):
    weights, matrices = zip(*(random_trellis(n, 48, 3, 128) for n in (128, 100)), strict=True)
    assert product.can_join(*weights) and not product.can_join(*weights[::-1])
    assert not product.can_join(weights[0], random_trellis(128, 48, 4, 128)[0])
    x = torch.randn(batch, 48).half()
    with fake_cuda() as gpu:
        joined = product.TritonTrellisProduct(*(each.to("cuda") for each in weights))
        example = torch.zeros_like(x, device="cuda")
        with gpu.counting() as counts:
            replay = captured(joined, example)
        y = replay(x.cuda()).cpu()
    assert sum(n for name, n in counts.launches.items() if "triton" in name) == 3
    assert distance(y, x.double() @ torch.cat(matrices).T) < 2e-3


@pytest.mark.parametrize("device", DEVICES)
def test_torch_compile_takes_a_layer_as_one_graph(device):
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    assert checks.compiled_error(3, "triton", device, True, **options) < TOLERANCES[torch.half]


@slow
def test_the_gpu_command_passes_under_the_interpreter(monkeypatch):
    monkeypatch.setattr(gpu_check, "TRELLIS_SECONDS", 0)
    found = gpu_check.run_trellis("cpu")
    assert found["checks"] == 4 and not found["failed"] and len(found["not_timed"]) == 2


def compiled(capability, kernel, kind, constants):
    known = {"INPUTS": 14336, "K": 14336, "DEPTH": 14336, "OUTPUTS": 6144, "N": 6144, "SPLITS": 4}
    known |= {"ENDS": (4096, 5120), "SIZE": 128, "NORM": 1 / 128, "HAS_PTX": True} | constants
    kinds = {"words_ptr": "*i32", "parts_ptr": "*fp32", "peaks_ptr": "*fp32", "rotated_ptr": kind}
    pointers = {key: kinds.get(key, "*fp16") for key in kernel.arg_names if key.endswith("_ptr")}
    own = {key: known[key] for key in kernel.arg_names if key in known}
    return compile_without_spills(capability, kernel, pointers, own, num_warps=known["num_warps"])


@slow
@pytest.mark.parametrize(
    ("capability", "hardware", "number", "bits"),
    [(75, "plain", 0, 5), (80, "sm_80", 1, 2), (90, "sm_90", 0, 3), (90, "sm_90", 2, 8)],
)
def test_tiles_are_decoded_in_registers(capability, hardware, number, bits):
    constants = product.tile_options(*product.TILES[hardware][number]) | {"BITS": bits}
    kind = "*fp32" if hardware == "plain" else "*fp16"
    ptx = compiled(capability, kernels.tile_kernel, kind, constants)
    assert ("mma" in ptx) == (hardware != "plain")
    _, outputs, warps = product.TILES[hardware][number]
    assert ptx.count("dp4a") == outputs * 64 // (32 * warps)  # no weight is decoded twice


@slow
@pytest.mark.parametrize("capability", [75, 90])
def test_one_row_and_the_transforms_have_no_spills(capability):
    ptx = compiled(capability, kernels.vector_kernel, "*fp32", product.VECTOR | {"BITS": 3})
    assert "dp4a" in ptx and ".ftz" not in ptx  # it needs its subnormals
    compiled(
        capability, kernels.input_kernel, "*fp16", product.INPUT | {"PEAK": 1.0, "IS_PAIRED": True}
    )
    compiled(capability, kernels.output_kernel, "*fp32", {"BLOCK": 128, "num_warps": 1})
