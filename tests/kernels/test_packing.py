from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import naive
from quant.formats.gptq import Gptq
from quant.solver import Scheme
from quant_kernels import WIDTHS, PackedWeight, pack, unpack


@given(st.sampled_from(WIDTHS), st.integers(1, 130), st.integers(1, 9), st.integers(0, 2**31))
def test_codes_lie_in_a_little_endian_bit_stream(bits, count, columns, seed):
    codes = torch.randint(2**bits, (count, columns), generator=torch.Generator().manual_seed(seed))
    words = pack(codes, bits)
    assert words.shape == (-(-count * bits // 32), columns)
    assert torch.equal(naive.unpack(words, bits, count), codes)
    assert torch.equal(unpack(words, bits, count).long(), codes)


@pytest.mark.parametrize(("position", "words"), [(10, [-(2**30), 1, 0]), (21, [0, -(2**31), 3])])
def test_three_bit_codes_that_straddle_words(position, words):
    codes = torch.zeros(32, 1, dtype=torch.uint8)
    codes[position] = 7
    assert pack(codes, 3).flatten().tolist() == words


@pytest.mark.parametrize("zero", [-1, 0, 7.5, 15, 16])
def test_a_zero_point_is_packed_only_if_a_code_can_hold_it(zero):
    codes, scales, zeros = torch.randint(16, (8, 32)), torch.rand(8, 1), torch.full((8, 1), 3.0)
    zeros[2] = zero
    weight = PackedWeight.from_codes(codes, scales, zeros, torch.zeros(32), 4)
    assert weight.qzeros.is_floating_point() == (zero not in (0, 15))
    assert torch.equal(weight.dequantize(), (codes - zeros) * scales)


@pytest.mark.parametrize("bits", [3, 4, 6])
@pytest.mark.parametrize("fraction", [0, 0.5], ids=["packed zeros", "float zeros"])
def test_a_large_matrix_is_split_and_joined_with_each_rows_own_grids(bits, fraction, monkeypatch):
    monkeypatch.setattr(PackedWeight, "run_length", staticmethod(lambda inputs: 32))
    codes, groups = torch.randint(2**bits, (70, 64)), torch.arange(64) // 32
    scales, units = torch.rand(70, 2).half().float(), torch.rand(70, 2, 2).half()
    zeros = torch.randint(2**bits, (70, 2)) + fraction
    weight = PackedWeight.from_codes(codes, scales, zeros, groups, bits, units)
    matrix, runs = (codes - zeros[:, groups]) * scales[:, groups], list(weight.row_runs())
    assert [run.outputs for run in runs] == [32, 32, 6]
    assert torch.equal(torch.cat([run.dequantize() for run in runs]), matrix)
    assert torch.equal(torch.cat([run.units for run in runs]), units)
    joined = PackedWeight.join(runs)
    torch.testing.assert_close(joined.tensors(), weight.tensors(), rtol=0, atol=0)
    assert torch.equal(weight.for_kernels().dequantize(), matrix)


@pytest.mark.parametrize(
    ("quantizer", "word"),
    [
        ("gptqmodel:7.6.0", 0x7777_775F),  # 0x88888870 − 0x11111111: the 0 borrows from the 7
        ("optimum:2.3.0", 0x7777_776F),  # each field wraps by itself
    ],
)
def test_a_zero_point_of_0_in_version_1_is_read_as_its_writer_stored_it(quantizer, word):
    reading = Gptq.of_settings({"meta": {"quantizer": [quantizer]}}, Path())
    parts = {"qweight": torch.zeros(1, 8).int(), "scales": torch.ones(1, 8).half()}
    weight = reading.decode(
        parts | {"qzeros": torch.tensor([[word]]).int()}, (8, 8), Scheme(4, -1, False)
    )
    assert weight.zeros().tolist() == [[0, 7, 8, 8, 8, 8, 8, 8]]
