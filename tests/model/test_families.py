"""Small random models of many families, each against transformers' own forward pass."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import naive
import quant
import tiny
from damage import change_tensors
from families import FAMILIES
from outcomes import TOKENS, same_weights, scored_on_tokens
from quant import Refusal
from quant.model import attention
from quant.model.experts import Experts

WINDOWS = torch.randint(300, (12, 48), generator=torch.Generator().manual_seed(3))


def check_against(original, results):
    """The float figure is transformers' own, and the packed model's logits are near to its."""
    score = results["eval"]["test"]
    assert score["float_perplexity"] == pytest.approx(naive.perplexity(original, TOKENS), rel=1e-4)
    assert 0 < score["kl"] < 0.01
    with torch.no_grad():
        ours, theirs = quant.load(results["checkpoint"], "cpu")(TOKENS), original(TOKENS)
    errors = (ours.logits - theirs.logits).norm(dim=-1) / theirs.logits.norm(dim=-1)
    assert errors.median() < 0.04


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_needs_no_code(run, tmp_path, family):
    changes, count = FAMILIES[family]
    folder = tiny.save(family, tmp_path / "source", **changes)
    sample = {"eval.prompts": ["the cat"], "eval.max_new_tokens": 3}
    results = run(folder, WINDOWS, wbits=8, method="plus", **sample, **scored_on_tokens())
    check_against(AutoModelForCausalLM.from_pretrained(folder), results)
    assert len(results["layers"]) == count
    assert results["samples"][0]["token_ids"]
    assert {note["kind"] for note in results["fallbacks"]} <= {"dataset", "dead"}


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_are_stored_one_by_one_under_the_sources_names(run, tmp_path, family):
    folder = tiny.save(family, tmp_path / "source", **FAMILIES[family][0])
    results = run(folder, WINDOWS, wbits=3, backend="reference", **scored_on_tokens())
    source, stored = naive.tensors(folder), naive.tensors(results["checkpoint"])
    packed = {k.replace(".qweight", ".weight") for k in stored if k.endswith(".qweight")}
    assert packed | {k for k in stored if k.endswith(".weight")} == source.keys()
    assert all(name in packed for name in source if ".experts." in name)
    routers = [name for name in source if name.endswith(".gate.weight")]
    assert routers and all(torch.equal(source[name], stored[name]) for name in routers)

    Path("plain").mkdir()
    save_file(naive.dequantized(results["checkpoint"]), "plain/model.safetensors")
    AutoConfig.from_pretrained(folder).save_pretrained("plain")
    expected = naive.perplexity(AutoModelForCausalLM.from_pretrained("plain"), TOKENS)
    assert results["eval"]["test"]["perplexity"] == pytest.approx(expected, rel=1e-4)

    fused = tmp_path / "fused"
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(fused, save_original_format=False)
    tiny.tokenizer().save_pretrained(fused)
    assert any(name.endswith("experts.gate_up_proj") for name in naive.tensors(fused))
    assert same_weights(results, run(fused, WINDOWS, wbits=3, backend="reference", out="again"))


def test_an_expert_is_solved_on_its_own_tokens(run, tmp_path):
    folder = tiny.save("mixtral", tmp_path / "source", num_local_experts=3, num_hidden_layers=1)
    windows = torch.randint(300, (30, 100))
    results = run(folder, windows, wbits=3, skip=["self_attn"])
    model, seen = AutoModelForCausalLM.from_pretrained(folder), []
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, a: seen.extend(a))
    with torch.no_grad():
        model(windows)
    source, ours = naive.tensors(folder), naive.dequantized(results["checkpoint"])
    gate, up, down = (f"model.layers.0.block_sparse_moe.experts.1.w{n}.weight" for n in (1, 3, 2))
    x = seen[0][(seen[1] == 1).any(1)]
    inner = torch.nn.functional.silu(x @ ours[gate].T) * (x @ ours[up].T)
    for name, inputs in [(gate, x), (up, x), (down, inner)]:
        expected = naive.gptq(source[name], inputs, 3, 32, act_order=True)
        assert ((ours[name] - expected).abs().amax(1) < 1e-6).float().mean() >= 0.9, name


@pytest.mark.parametrize("method", ["gptq", "distilled"])
@pytest.mark.slow
def test_an_expert_without_tokens_is_rounded_to_nearest_and_listed(run, tmp_path, method):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 1}
    folder = tiny.save("mixtral", tmp_path / "source", **sizes)
    router = "model.layers.0.block_sparse_moe.gate.weight"

    def starve_the_last_expert(state):
        """Expert 1 scores the opposite of expert 0, so one of them always beats a score of 0."""
        rows = state[router]
        rows[1] = -rows[0]
        rows[2] = rows[3]
        rows[3] = 0

    change_tensors(folder, starve_the_last_expert)
    results = run(folder, WINDOWS, method=method, bpw=4.5)
    name = "model.layers.0.block_sparse_moe.experts.3.w2"
    assert any(f"No token reached {name}" in note["message"] for note in results["fallbacks"])
    ours = naive.dequantized("out/model")[f"{name}.weight"]
    source = naive.tensors(folder)[f"{name}.weight"]
    assert (ours - source).norm() < 0.45 * source.norm()


def test_capped_attention_is_not_taken_for_plain_attention():
    assert attention._is_plain_causal(torch.nn.Module(), {"softcap": None, "dropout": 0.0})
    assert not attention._is_plain_causal(torch.nn.Module(), {"softcap": 50.0})


def test_experts_that_were_split_wrongly_are_refused(run, tmp_path, monkeypatch):
    folder = tiny.save("mixtral", tmp_path / "source", num_local_experts=3)
    inner = Experts.inner
    monkeypatch.setattr(Experts, "inner", lambda *arguments: 2 * inner(*arguments))
    with pytest.raises(Refusal, match=r"reproduce model\.layers\.0\.block_sparse_moe\.experts"):
        run(folder)


@pytest.mark.parametrize(("family", "text"), [("llava", "llama"), ("gemma3", "gemma3_text")])
def test_only_the_language_part_of_a_multimodal_model(run, tmp_path, family, text):
    # The vision tower is the larger part, and must not be taken for the blocks.
    vision = {"hidden_size": 96, "intermediate_size": 512, "num_hidden_layers": 3}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
    language = tiny.model(text, head_dim=16).config.to_dict()
    config = AutoConfig.for_model(
        family,
        text_config=language,
        vision_config=vision,
        image_token_index=319,
        mm_tokens_per_image=4,
    )
    original, folder = AutoModelForImageTextToText.from_config(config).eval(), tmp_path / "source"
    original.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")

    results = run(folder, WINDOWS, wbits=8, method="plus", **scored_on_tokens())
    check_against(original, results)
    assert len(results["layers"]) == 14
    assert any("vision_tower" in note["message"] for note in results["fallbacks"])
    loaded = quant.load("out", "cpu").state_dict()
    towers = {
        k: v for k, v in original.state_dict().items() if "language" not in k and "head" not in k
    }
    assert towers and all(torch.equal(loaded[name], value) for name, value in towers.items())
    rules = json.loads(Path("out/model/quantize_config.json").read_text())["dynamic"]
    assert any(
        re.match(rule[2:], name.removesuffix(".weight")) for rule in rules for name in towers
    )
    assert Path("out/model/preprocessor_config.json").exists()
