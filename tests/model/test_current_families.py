"""Families whose blocks have inputs of their own, shared keys and values, several residual streams
or unusual experts."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch

import naive
import quant
import shrunk
from every_family import distance
from fake_cuda import fake_cuda
from outcomes import TOKENS, interrupt_after_first_block, matrices, same_weights, scored_on_tokens
from quant.blockwise import BatchStore, ModelEnds, Tape
from quant.formats import open_model
from quant.utils import devices

WINDOWS = torch.randint(3, 300, (8, 32), generator=torch.Generator().manual_seed(3))
FEW = WINDOWS[:4, :16]
CASES = {name: (name, {}) for name in ["qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "gemma3n_text"]}
CASES |= {name: (name, {}) for name in ("gemma4", "llama4", "deepseek_v4")}
CASES |= {"gemma4_moe": ("gemma4", shrunk.GEMMA4_MOE)}
UNUSUAL = ["gemma3n_text", "gemma4", "llama4", "deepseek_v4"]


def source(case):
    family, changes = CASES[case]
    return shrunk.save(family, "source", **changes)


def in_slow_suite_but(quick):
    return [pytest.param(case, marks=() if case == quick else pytest.mark.slow) for case in CASES]


@pytest.mark.parametrize("case", in_slow_suite_but("gemma4"))
@torch.no_grad()
def test_a_current_family_is_quantized_scored_and_generates(run, case):
    original = source(case)
    sample = {"eval.prompts": ["the cat sat on the mat"], "eval.max_new_tokens": 6}
    results = run("source", WINDOWS, wbits=8, method="plus", **sample, **scored_on_tokens())
    score, model = results["eval"]["test"], quant.load("out", "cpu")
    assert score["float_perplexity"] == pytest.approx(naive.perplexity(original, TOKENS), rel=1e-4)
    assert score["perplexity"] == pytest.approx(naive.perplexity(model, TOKENS), rel=1e-3)
    assert 0 < distance(model(TOKENS).logits, original(TOKENS).logits) < 0.05
    assert not [n for n, p in model.named_parameters() if ".experts." in n and p.dim() > 1]
    assert results["samples"][0]["token_ids"]
    greedy = partial(model.generate, TOKENS[:1, :6], max_new_tokens=6, do_sample=False)
    assert torch.equal(greedy(), greedy(use_cache=False))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3_vl_moe", *UNUSUAL])
def test_a_tuned_run_resumes_to_the_same_weights(run, monkeypatch, case):
    source(case)
    tuned = partial(run, "source", FEW, wbits=3, method="tuned")
    whole = tuned(out="whole")
    assert any(layer["tuning_gain"] for layer in whole["layers"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        tuned()
    assert same_weights(whole, tuned())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma3n_text", "deepseek_v4"])
def test_distilled_in_bfloat16_with_mixed_bit_widths(run, case):
    source(case)
    settings = {"method": "distilled", "dtype": "bfloat16", "bpw": 6.5, "embedding_bits": 8}
    results = run("source", FEW, **settings, **scored_on_tokens())
    assert 0 < results["eval"]["test"]["kl"] < 0.01
    indexers = {layer["bits"] for layer in results["layers"] if "indexer" in layer["name"]}
    assert indexers == ({8} if case == "deepseek_v4" else set())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gemma4", "gemma3n_text"])
def test_a_block_is_solved_on_the_keys_and_inputs_of_its_own_batch(run, monkeypatch, case):
    monkeypatch.setattr(devices, "_BATCH_TOKENS", {"cpu": 256})
    original, windows = source(case), torch.randint(3, 300, (20, 32))
    results = run("source", windows, wbits=3, backend="reference")
    ours, model = matrices(results["checkpoint"]), quant.load("out", "cpu", backend="reference")
    for end in ("3.self_attn.o_proj", "3.per_layer_projection"):
        [name], seen = [name for name in ours if name.endswith(end)], []
        hook = model.get_submodule(name).register_forward_pre_hook(
            lambda _, x, to=seen: to.extend(x)
        )
        with hook, torch.no_grad():
            model(windows)
        weight = original.get_submodule(name).weight.detach()
        expected = naive.gptq(weight, seen[0].flatten(0, 1), 3, 32, act_order=True)
        assert ((ours[name] - expected).abs().amax(1) < 1e-6).float().mean() >= 0.9, name


@pytest.mark.parametrize(
    ("case", "device"),
    [
        ("gemma3n_text", "cpu"),
        pytest.param("gemma4", "cuda", marks=pytest.mark.slow),
        pytest.param("llama4", "cuda", marks=pytest.mark.slow),
    ],
)
def test_gradients_block_by_block_are_those_of_the_whole_model(monkeypatch, case, device):
    monkeypatch.setattr(devices, "_BATCH_TOKENS", {"cpu": 48, "cuda": 48})  # two batches
    original, lazy, seen = source(case), open_model("source", "cpu"), []
    first = original.get_submodule(lazy.block_names[0])
    # A copy, since Gemma 4 makes its per-layer inputs from the same tensor.
    first.register_forward_pre_hook(lambda _, args: (args[0].clone(), *args[1:]))
    first.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    [expected] = torch.autograd.grad(original(TOKENS).logits.square().sum() / 2, seen)

    with fake_cuda() if device == "cuda" else nullcontext():
        lazy = open_model("source", device, "float32", "reference")
        ends, blocks = ModelEnds(lazy), [lazy.block(index) for index in range(4)]
        tape = Tape(ends, TOKENS, partial(BatchStore, None, lazy.runtime.device, Path("scratch")))
        tape.forward(blocks)
        tape.seed_gradient(lambda logits: logits)
        for block in reversed(blocks):
            list(tape.backward(block))
        found = ends.layout.from_rows(torch.cat([x.cpu() for x in tape.activations.hidden]))
    assert (found - expected).norm() < 1e-4 * expected.norm()
