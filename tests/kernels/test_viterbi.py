"""The trellis's layout and its search, against brute force and a Viterbi written state by state."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from places import needs_native, on_three_threads
from quant_kernels import native, trellis, viterbi

SEARCHES = ["reference", *native.supported()]


@pytest.fixture(params=SEARCHES)
def search(request, monkeypatch):
    if request.param != "reference":
        monkeypatch.setenv("QUANT_CPU_ISA", request.param)
    backend = "reference" if request.param == "reference" else "cpu"
    return lambda *arguments: viterbi.search(*arguments, backend)


def values_of(state_bits):
    return trellis.state_values(torch.device("cpu"))[: 2**state_bits]


def naive_states(codes, bits, state_bits):
    """Of rings [..., length], by going round twice."""
    state, states = np.zeros(codes.shape[:-1], np.int64), []
    for position in list(range(codes.shape[-1])) * (
        1 + -(-state_bits // bits // codes.shape[-1]) + 1
    ):
        state = (state * 2**bits + codes[..., position]) % 2**state_bits
        states.append(state)
    return np.stack(states[-codes.shape[-1] :], -1)


def errors(codes, samples, bits, state_bits):
    states = naive_states(np.asarray(codes), bits, state_bits)
    return ((values_of(state_bits).numpy()[states] - samples.numpy()) ** 2).sum(-1)


def naive_viterbi(ring, bits, state_bits, seam):
    """The least squared error of any ring whose last state ends in the bits `seam`."""
    values, overlaps = values_of(state_bits).tolist(), 2 ** (state_bits - bits)
    costs = {seam: 0.0}
    for sample in ring.tolist():
        reached = {}
        for (overlap, cost), code in itertools.product(costs.items(), range(2**bits)):
            state = overlap * 2**bits + code
            total = cost + (values[state] - sample) ** 2
            reached[state % overlaps] = min(total, reached.get(state % overlaps, total))
        costs = reached
    return costs[seam]


@given(st.integers(2, 8), st.integers(0, 2**31))
def test_rings_are_packed_as_a_stream_of_words_from_their_top_bits(bits, seed):
    codes = torch.randint(2**bits, (2, 256), generator=torch.Generator().manual_seed(seed)).byte()
    words = trellis.pack_rings(codes, bits)
    stream = "".join(f"{word:032b}" for word in words[1].numpy().view("<u4"))
    assert stream == "".join(f"{code:0{bits}b}" for code in codes[1].tolist())
    assert torch.equal(trellis.unpack_rings(words), codes)
    assert (trellis.states_of(codes, bits).numpy() == naive_states(codes.numpy(), bits, 16)).all()


def test_a_tile_is_in_a_tensor_cores_order():
    matrix = torch.arange(32 * 48).view(32, 48)
    rings = trellis.to_rings(matrix)
    for t, j in itertools.product(range(32), range(8)):
        row, column = t // 4 + 8 * (j // 4), 2 * (t % 4) + j % 2 + 8 * (j // 2 % 2)
        assert rings[2, 1, 8 * t + j] == matrix[16 + row, 32 + column]
    assert torch.equal(trellis.from_rings(rings), matrix)


@pytest.mark.parametrize(("bits", "state_bits", "length"), [(2, 7, 8), (3, 8, 5)])
def test_tiny_rings_against_brute_force(search, bits, state_bits, length):
    """The path is the best through its seam. That is a guess, but far better than a random one."""
    samples = torch.randn(12, length).clamp(-3, 3)
    every = np.array(list(itertools.product(range(2**bits), repeat=length)))
    states = naive_states(every, bits, state_bits)
    levels, seams = values_of(state_bits).numpy()[states], states[:, -1] % 2 ** (state_bits - bits)
    codes = search(samples, values_of(state_bits), bits).numpy()
    found = errors(codes, samples, bits, state_bits)
    own_seams = naive_states(codes, bits, state_bits)[:, -1] % 2 ** (state_bits - bits)
    best, at_random = [], []
    for ring, error, seam in zip(samples.numpy(), found, own_seams, strict=True):
        each = ((levels - ring) ** 2).sum(1)
        assert error == pytest.approx(each[seams == seam].min(), abs=0.01)
        best.append(each.min())
        at_random.append(np.mean([each[seams == other].min() for other in np.unique(seams)]))
    assert (found - best).mean() < 0.5 * (np.mean(at_random) - np.mean(best))


@pytest.mark.parametrize(("bits", "state_bits"), [(2, 8), (3, 9), (4, 9), (5, 10)])
def test_paths_are_those_of_a_naive_viterbi(search, bits, state_bits):
    samples = torch.randn(2, 40).clamp(-3, 3)
    codes = search(samples, values_of(state_bits), bits).numpy()
    seams = naive_states(codes, bits, state_bits)[:, -1] % 2 ** (state_bits - bits)
    best = [
        naive_viterbi(ring, bits, state_bits, s) for ring, s in zip(samples, seams, strict=True)
    ]
    assert errors(codes, samples, bits, state_bits) == pytest.approx(best, rel=0.02)


@needs_native
@pytest.mark.parametrize("bits", range(2, 9))
def test_16_bit_costs_lose_nothing_at_full_size(bits):
    samples = torch.randn(2, 256) / 1.3
    found, plain = (viterbi.search(samples, values_of(16), bits, b) for b in ("cpu", "reference"))
    error = errors(found, samples, bits, 16).sum()
    assert error == pytest.approx(errors(plain, samples, bits, 16).sum(), rel=0.03)
    assert error / samples.square().sum() < 1.6 / 4**bits


@needs_native
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_wild_samples_overflow_no_cost(bits):
    samples = torch.randn(3, 256)
    samples[0, ::9], samples[1], samples[2, 5] = 40 * samples[0, ::9].sign(), 0, torch.nan
    reachable = samples.nan_to_num().clamp(-3.75, 3.75)
    found, plain = (
        viterbi.search(x, values_of(14), bits, b)
        for x, b in [(samples, "cpu"), (reachable, "reference")]
    )
    assert (
        errors(found, reachable, bits, 14) <= 1.1 * errors(plain, reachable, bits, 14) + 0.01
    ).all()


@needs_native
def test_threads_change_nothing():
    arguments = torch.randn(7, 256), values_of(12), 3, "cpu"
    assert torch.equal(on_three_threads(viterbi.search, *arguments), viterbi.search(*arguments))
