import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import naive
from quant_kernels import WIDTHS, pack, unpack


@given(st.sampled_from(WIDTHS), st.integers(1, 130), st.integers(1, 9), st.integers(0, 2**31))
def test_codes_lie_in_a_little_endian_bit_stream(bits, count, width, seed):
    codes = torch.randint(2**bits, (count, width), generator=torch.Generator().manual_seed(seed))
    words = pack(codes, bits)
    assert words.shape == (-(-count * bits // 32), width)
    assert torch.equal(naive.unpack(words, bits, count), codes)
    assert torch.equal(unpack(words, bits, count).long(), codes)


@pytest.mark.parametrize(("position", "words"), [(10, [-(2**30), 1, 0]), (21, [0, -(2**31), 3])])
def test_three_bit_codes_that_straddle_words(position, words):
    codes = torch.zeros(32, 1, dtype=torch.uint8)
    codes[position] = 7
    assert pack(codes, 3).flatten().tolist() == words
