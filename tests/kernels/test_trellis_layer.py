"""The trellis layer and its native product, against float64 arithmetic on the format's bits."""

import copy
import gc
import math
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from places import needs_native, on_three_threads
from quant_kernels import TrellisLinear, native
from quant_kernels.checks import distance, random_trellis
from quant_kernels.cpu_trellis import trellis_bytes

BACKENDS = ["reference", pytest.param("cpu", marks=needs_native)]
# Outputs, inputs, and the multiple that they are padded to. Each size of Hadamard block is there,
# half a panel, a short last run of inputs, and a run that is mostly padding.
SHAPES = [(16, 16, 16), (48, 352, 16), (96, 80, 16), (64, 192, 16), (100, 260, 128)]
BATCHES = [1, 2, 15, 65]  # each number of rows in the registers, and a chunk with one row


def sylvester(length):
    size = math.gcd(length, 128)
    block = [[(-1) ** (i & j).bit_count() for i in range(size)] for j in range(size)]
    return np.kron(np.eye(length // size), block) / size**0.5


def exact(weight):
    """W in float64, from the stored bits one at a time."""
    stream = np.unpackbits(weight.trellis.numpy().view("<u4").astype(">u4").view("u1"), axis=-1)
    positions = np.arange(256)
    states = stream[..., (positions[:, None] + 1) * weight.bits + np.arange(-16, 0)] @ (
        2 ** np.arange(15, -1, -1)
    )
    sums = (states * 0x83DCD12D).astype("<u4", order="C")[..., None].view("u1").sum(-1)
    step, shift = np.array([0x1EEE, 0xC931], "u2").view("f2").astype(float)
    t, j = np.divmod(positions, 8)
    tiles = np.empty((*sums.shape[:2], 16, 16))
    tiles[..., 2 * (t % 4) + j % 2 + 8 * (j // 2 % 2), t // 4 + 8 * (j // 4)] = sums
    values = (tiles.transpose(0, 2, 1, 3).reshape(len(weight.suh), -1) + 1024) * step + shift
    rotated = torch.from_numpy(sylvester(len(weight.suh)) @ values @ sylvester(len(weight.svh)))
    return (rotated * weight.suh[:, None] * weight.svh).T[: weight.outputs, : weight.inputs]


@needs_native
@pytest.mark.parametrize("bits", range(2, 9))
def test_each_instruction_set_on_awkward_shapes(bits, monkeypatch):
    monkeypatch.setattr("quant_kernels.cpu_trellis._WORDS_AT_ONCE", 2**10)  # several runs
    for outputs, inputs, multiple in SHAPES:
        weight, _ = random_trellis(outputs, inputs, bits, multiple)
        bias, x = torch.randn(outputs), torch.randn(max(BATCHES), inputs)
        layer, expected = TrellisLinear(weight, bias, "cpu"), x.double() @ exact(weight).T + bias
        for isa in native.supported():
            monkeypatch.setenv("QUANT_CPU_ISA", isa)
            for batch in BATCHES:
                assert distance(layer(x[:batch]), expected[:batch]) < 2e-4, (isa, batch)
        assert torch.equal(layer.trellis, weight.trellis)


@needs_native
@pytest.mark.parametrize("isa", native.supported())
@pytest.mark.parametrize("word", [0, -1])
def test_the_largest_sums_do_not_overflow(isa, word, monkeypatch):
    """Every transformed input is at its peak, and every value the same. State 0's is the least."""
    monkeypatch.setenv("QUANT_CPU_ISA", isa)
    weight, _ = random_trellis(32, 512, 4)
    weight = replace(weight, trellis=weight.trellis.fill_(word), suh=weight.suh.fill_(1))
    x = torch.tensor([[1.0], [-1.0]]) * (torch.arange(512) % 128 == 0)
    for rows in (x, x[:1], x[1:]):
        y = TrellisLinear(weight, backend="cpu")(rows)
        assert distance(y, rows.double() @ exact(weight).T) < 1e-6


@needs_native
def test_threads_change_nothing_and_nan_is_not_hidden():
    layer, x = TrellisLinear(random_trellis(112, 288, 3)[0], backend="cpu"), torch.randn(70, 288)
    x[3, 5], x[4, 280], x[5] = torch.nan, torch.inf, 0
    alone, together = layer(x), on_three_threads(layer, x)
    assert alone.isnan().all(1).nonzero().tolist() == [[3], [4]] and not alone[5].any()
    assert torch.equal(alone.nan_to_num(), together.nan_to_num())
    assert torch.equal(layer(x[0]), alone[0])  # nor does the batch


@pytest.mark.parametrize("backend", BACKENDS)
def test_half_types_strided_input_and_no_input(backend):
    weight, _ = random_trellis(40, 90, 3, 128)
    layer = TrellisLinear(weight, torch.zeros(40), backend).bfloat16()
    x = torch.randn(2, 90, 3).bfloat16().transpose(1, 2)
    y = layer(x)
    assert (y.dtype, y.shape, layer.bias.dtype) == (torch.bfloat16, (2, 3, 40), torch.bfloat16)
    assert distance(y, x.double() @ exact(weight).T) < 0.004
    assert layer(x[:0]).shape == (0, 3, 40)
    with pytest.raises(ValueError, match="90"):
        layer(torch.zeros(2, 128))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_used_layer_can_be_copied_moved_and_loaded(backend):
    weight, other = (random_trellis(48, 64, 5)[0] for _ in range(2))
    layer, x = TrellisLinear(weight, backend=backend), torch.randn(2, 64)
    y = layer(x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), y)
        state = twin.bfloat16().state_dict()
        torch.testing.assert_close(dict(state), weight.tensors(), rtol=0, atol=0)
        assert all(each.is_contiguous() for each in state.values())
        assert twin.to("meta").trellis.is_meta
    layer.load_state_dict(other.tensors())
    assert distance(layer(x), x.double() @ exact(other).T) < 2e-4


@needs_native
def test_weights_are_held_once():
    layer = TrellisLinear(random_trellis(48, 256, 3)[0], backend="cpu")
    stored = weakref.ref(layer.trellis)
    product = layer.prepare()
    layer.state_dict(), layer.packed, layer.half().cpu()
    gc.collect()
    assert stored() is None and layer.prepare() is product
    assert sum(each.nbytes for each in layer.buffers()) == trellis_bytes(48, 256, 16 * 3)


@needs_native
def test_scales_that_do_not_fit_are_refused_before_a_kernel_reads_them():
    weight, _ = random_trellis(32, 32, 3)
    with pytest.raises(ValueError, match="suh"):
        TrellisLinear(replace(weight, suh=weight.suh.repeat(2)), backend="cpu").prepare()


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients_reach_x(backend):
    weight, _ = random_trellis(140, 8100, 2, 128)  # so wide that its rows come in two runs
    x, gradient = torch.randn(3, 8100, requires_grad=True), torch.randn(3, 140)
    TrellisLinear(weight, backend=backend)(x).backward(gradient)
    assert distance(x.grad, gradient.double() @ weight.dequantize().double()) < 1e-5


@needs_native
def test_torch_compile_takes_a_layer_as_one_graph():
    layer, x = TrellisLinear(random_trellis(40, 90, 3, 128)[0], backend="cpu"), torch.randn(3, 90)
    y = layer(x)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), y)
