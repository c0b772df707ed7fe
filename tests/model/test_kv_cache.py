"""The KV cache that grows in place, against transformers' own."""

import pytest
import torch

import tiny
from quant.formats import open_model
from quant.model.attention import grow_caches_in_place


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_logits_are_those_of_one_pass_and_nothing_is_copied(family, tmp_path):
    source = open_model(str(tiny.save(family, tmp_path)), "cpu", "float32", "auto")
    tokens = torch.randint(100, (3, 9))
    expected = source.whole()(tokens).logits
    model = source.whole(fast=True)
    grow_caches_in_place(model, 9)
    cache, addresses = model(tokens[:, :4], use_cache=True).cache, set()
    for position in range(4, 9):
        logits = model(tokens[:, position, None], use_cache=True, cache=cache).logits
        torch.testing.assert_close(logits[:, 0], expected[:, position], atol=1e-4, rtol=1e-4)
        addresses.add(cache.layers[0].keys.data_ptr())
    assert len(addresses) == 1
