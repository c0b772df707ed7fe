"""Whole runs on tiny models, against transformers and the naive references."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import naive
import quant
import tiny
from outcomes import TOKENS, same_weights, scored_on_tokens
from places import needs_triton
from quant.memory import budget


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"wbits": 4},
        {"wbits": 3, "sym": True, "groupsize": 40},
        {"wbits": 2, "static_groups": False},
        {"wbits": 8, "groupsize": -1, "method": "rtn"},
    ],
    ids=str,
)
def test_figures_are_those_of_the_file(run, request, family, settings):
    folder = request.getfixturevalue(family)
    results = run(folder, backend="reference", **settings, **scored_on_tokens())
    plain, original = (
        naive.decoded(results["checkpoint"]),
        AutoModelForCausalLM.from_pretrained(folder),
    )
    with torch.no_grad():
        q, p = (model(TOKENS).logits[:, :-1].log_softmax(-1) for model in (plain, original))
        loaded = quant.load("out", "cpu", backend="reference")(TOKENS).logits[:, :-1]
    score = results["eval"]["test"]
    assert score["perplexity"] == pytest.approx(naive.perplexity(plain, TOKENS), rel=1e-4)
    assert score["float_perplexity"] == pytest.approx(naive.perplexity(original, TOKENS), rel=1e-4)
    assert score["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-2)
    assert score["top1_agreement"] == pytest.approx(
        float((p.argmax(-1) == q.argmax(-1)).float().mean())
    )
    torch.testing.assert_close(loaded.log_softmax(-1), q, atol=1e-4, rtol=0)

    stored = naive.tensors(results["checkpoint"])
    packed = sum(v.nbytes for k, v in stored.items() if k.endswith(("qweight", "qzeros", "scales")))
    weights = sum(plain.get_submodule(layer["name"]).weight.numel() for layer in results["layers"])
    assert results["bits_per_weight"] == pytest.approx(8 * packed / weights)
    assert results["plan"]["checkpoint_bytes"] == sum(v.nbytes for v in stored.values())
    assert json.loads(Path("out/results.json").read_text()) == results


@pytest.mark.parametrize("sequential", [True, False])
def test_each_matrix_is_solved_on_the_right_inputs(run, llama, sequential):
    """Redoes the run on transformers' own model, with hooks and the paper's algorithm."""
    windows = torch.randint(300, (11, 100))
    results = run(calibration=windows, true_sequential=sequential, wbits=3)
    ours, model = naive.decoded(results["checkpoint"]), AutoModelForCausalLM.from_pretrained(llama)
    names = [layer["name"] for layer in results["layers"]]
    assert len(names) == 14
    for together in [[name] for name in names] if sequential else [names[:7], names[7:]]:
        inputs = {}
        for name in together:
            model.get_submodule(name).register_forward_pre_hook(
                lambda _, args, name=name, seen=inputs: seen.update({name: args[0].flatten(0, 1)})
            )
        with torch.no_grad():
            model(windows)
        for name in together:
            weight, found = (
                model.get_submodule(name).weight.data,
                ours.get_submodule(name).weight.data,
            )
            expected = naive.gptq(weight, inputs[name], 3, 32, act_order=True)
            assert ((found - expected).abs().amax(1) < 1e-6).float().mean() >= 0.9, name
            weight.copy_(found)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_triton_from_end_to_end(run, tmp_path, device):
    folder = tiny.save("gpt2", tmp_path / "source", num_hidden_layers=1, hidden_size=32)
    sample = {"eval.prompts": ["the cat"], "eval.max_new_tokens": 2}
    results = run(folder, backend="triton", device=device, wbits=3, **scored_on_tokens(), **sample)
    expected = naive.perplexity(naive.decoded(results["checkpoint"]), TOKENS)
    assert results["backend"] == "triton"
    assert results["eval"]["test"]["perplexity"] == pytest.approx(expected, rel=1e-3)
    assert results["samples"][0]["token_ids"]


def test_shards_bin_files_and_old_names_give_the_same_weights(run, gpt2, tmp_path):
    sharded = tiny.save("gpt2", tmp_path / "sharded", shard="100KB")
    old = shutil.copytree(sharded, tmp_path / "old", ignore=shutil.ignore_patterns("model*"))
    weight_map = {}
    for number, file in enumerate(sorted(sharded.glob("*.safetensors"))):
        state = {k.removeprefix("transformer."): v for k, v in load_file(file).items()}
        state[f"h.{number % 2}.attn.bias"] = torch.ones(1, 1, 8, 8)
        torch.save(state, old / f"{number}.bin", _use_new_zipfile_serialization=number > 0)
        weight_map |= dict.fromkeys(state, f"{number}.bin")
    (old / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    first, *others = (run(folder, out=f"out-{folder.name}") for folder in (gpt2, sharded, old))
    assert all(same_weights(first, other) and not other["fallbacks"] for other in others)


def test_a_model_from_the_hub_or_from_memory(run, llama, hub):
    files = {file.name: file.read_bytes() for file in llama.iterdir()}
    hub.add("model", "someone/tiny", files | {"pytorch_model.bin": b"a second copy"})
    from_hub = run("someone/tiny")
    assert not any("pytorch_model" in path for path in hub.requests)
    model = tiny.model("llama")
    assert same_weights(from_hub, run(model, tokenizer=tiny.tokenizer(), out="second"))
    assert torch.equal(
        model.model.layers[0].mlp.up_proj.weight,
        tiny.model("llama").model.layers[0].mlp.up_proj.weight,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_offloading_changes_nothing(run, tmp_path, monkeypatch, dtype):
    folder = tiny.save("llama", tmp_path / "source", dtype=dtype)
    settings = {"nsamples": 40, "seqlen": 64, **scored_on_tokens()}
    roomy = run(folder, **settings)
    monkeypatch.setattr(budget.Budget, "place", lambda *_: None)
    monkeypatch.setattr(budget, "ALLOWANCE", 0)
    tight = run(folder, out="tight", max_shard_size=30000, **settings)
    assert same_weights(roomy, tight)
    assert roomy["eval"] == tight["eval"]
    assert "a file" in tight["fallbacks"][-1]["message"]
    assert len(list(Path("tight/model").glob("*.safetensors"))) > 2


def test_a_second_run_keeps_scores_and_measures_its_own_peak(run):
    first = run(**scored_on_tokens())
    assert torch.ones(2**26).sum() > 0  # 256 MiB, for a moment
    second = run()
    assert second["eval"] == first["eval"]
    assert (
        sys.platform != "linux" or second["peak_memory_bytes"] < first["peak_memory_bytes"] + 2**27
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_loaded_model_can_be_saved_again(run, request, family):
    model = quant.load(run(request.getfixturevalue(family), sym=True)["checkpoint"], "cpu")
    model.save_pretrained("again")
    assert torch.equal(quant.load("again", "cpu")(TOKENS).logits, model(TOKENS).logits)
    assert model.generate(TOKENS[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 26)


def test_damping_is_recorded(run):
    results = run(calibration=TOKENS[:1, :8], damp=0)
    assert all(layer["attempts"] > 1 and layer["damping"] > 0 for layer in results["layers"])
    assert "damping" in {note["kind"] for note in results["fallbacks"]}


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_tied_embeddings(run, tmp_path, head):
    folder = tiny.save("llama", tmp_path / "source", tie_word_embeddings=True)
    state = naive.tensors(folder)
    expected = state["model.embed_tokens.weight"] + (head == "different")
    if head != "absent":
        save_file(state | {"lm_head.weight": expected}, folder / "new")
        (folder / "new").replace(folder / "model.safetensors")
    checkpoint = run(folder)["checkpoint"]
    model = quant.load(checkpoint, "cpu")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "different")
    assert torch.equal(model.lm_head.weight, expected)
    assert torch.equal(naive.decoded(checkpoint).lm_head.weight, expected)
