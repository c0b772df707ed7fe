"""Rotations: the matrices, the float model over the families, and runs."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import naive
import quant
import shrunk
import tiny
from families import EXPERTS, FAMILIES
from outcomes import TOKENS, interrupt_after_first_block, same_weights, scored_on_tokens
from quant.blockwise.rotation import check_unchanged, rotated
from quant.formats import open_float
from quant.solver import HadamardRotation, SortedChannels

HADAMARD = {"method.rotation._target_": "quant.solver.HadamardRotation"}
CHANGES = {family: changes for family, (changes, _) in FAMILIES.items()}
CHANGES |= {"gemma": {"head_dim": 16}, "olmoe": EXPERTS, "granite": {"residual_multiplier": 0.3}}
CURRENT = ["qwen3_5_text", "qwen3_5_moe_text", "llama4_text", "deepseek_v3"]
NO_VALUES = ["deepseek_v3", "qwen3_5_text", "qwen3_5_moe_text"]  # interleaved, or gated
REFUSED = dict.fromkeys(["gemma2", "gemma3_text"], "post-norm") | {"opt": "as wide as"}
REFUSED |= dict.fromkeys(["bloom", "falcon", "gpt2", "gpt_neox", "gpt_bigcode", "mpt"], "LayerNorm")


def save(family, **changes):
    """With gains of their own, since ones would hide a gain that was not folded."""
    if family in CHANGES:
        model = tiny.model(family, **CHANGES[family] | changes)
    else:
        model = shrunk.model(family)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained("source")
    tiny.tokenizer().save_pretrained("source")
    return model


def opened():
    return open_float("source", "cpu", "float32", "auto", False)


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def slow_but(quick, cases):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in cases]


@pytest.mark.parametrize("n", [1, 6, 64, 80, 92, 96, 576, 896, 3584, 5120])
def test_a_rotation_is_orthogonal_and_spreads_each_channel_over_all(n):
    rows = HadamardRotation().rotate(torch.eye(n)[:: max(1, n // 97)])
    torch.testing.assert_close(rows @ rows.T, torch.eye(len(rows)))
    has_hadamard = n not in (6, 92)
    assert rows.abs().max() * n**0.5 < (1.0001 if has_hadamard else 1.4143)


@pytest.mark.parametrize("family", slow_but(["qwen2_moe", "gemma2"], [*CHANGES, *CURRENT]))
@torch.no_grad()
def test_the_float_model_is_unchanged_or_the_family_is_refused(family):
    expected, source = save(family)(TOKENS).logits, opened()
    if family in REFUSED:
        with pytest.raises(quant.Refusal, match=REFUSED[family]):
            rotated(source, HadamardRotation())
        if family in ("bloom", "gpt_neox"):  # their values lie between their queries and keys
            return
    model = rotated(source, HadamardRotation(residual=family not in REFUSED))
    check_unchanged(model)
    assert distance(model.whole()(TOKENS).logits, expected) < 1e-4
    assert len(model.wiring.values) == (0 if family in NO_VALUES else len(model.block_names))
    changed = model.wiring.values if family in REFUSED else model.wiring.writers
    for name in (f"{module}.weight" for module in changed):
        assert distance(model.weights.read([name])[name], source.weights.read([name])[name]) > 0.3


@pytest.mark.parametrize("family", slow_but(["gpt2"], ["gpt2", "gemma2", "qwen2_moe", "gpt_neox"]))
@torch.no_grad()
def test_sorting_the_channels_leaves_the_float_model_unchanged_and_tied(family):
    expected, source = save(family)(TOKENS).logits, opened()
    model = rotated(source, SortedChannels())
    check_unchanged(model)
    assert distance(model.whole()(TOKENS).logits, expected) < 1e-4
    assert model.is_tied == source.is_tied
    [final] = (f"{name}.weight" for name in model.wiring.permuted_norms if name.count(".") == 1)
    gains = model.weights.read([final])[final] + (family == "gemma2")
    assert (gains.abs().diff() >= 0).all()


@pytest.mark.slow
def test_the_doctor_recognizes_sorted_channels_in_a_folder_and_in_a_lone_file(run):
    save("gpt2")
    sorting = {"method.rotation._target_": "quant.solver.SortedChannels"}
    run("source", method="rtn", target="gguf_q8_0", groupsize="auto", **sorting)
    Path("lone.gguf").write_bytes(Path("out/model/model.gguf").read_bytes())
    for checkpoint in ("out", "lone.gguf"):
        assert not quant.diagnose(checkpoint, reference="source")["findings"]


def test_preflight_refuses_a_rotation_that_changes_the_output():
    save("llama")
    model = rotated(opened(), HadamardRotation())
    model.wiring.writers.remove("model.layers.1.mlp.down_proj")
    with pytest.raises(quant.Refusal, match=r"changes the output of model\.layers\.1 "):
        check_unchanged(model)


@pytest.mark.slow
def test_a_vision_tower_is_refused(run):
    shrunk.save("qwen3_5", "source")
    with pytest.raises(quant.Refusal, match="visual would write to it unrotated"):
        run("source", method="quarot")


@torch.no_grad()
def test_a_tied_model_is_untied_counted_scored_and_found_healthy(run):
    original = save("llama", tie_word_embeddings=True)
    plain = run("source", method="rtn", wbits=8, out="plain", **scored_on_tokens())
    results = run("source", method="rtn", wbits=8, **HADAMARD, **scored_on_tokens())
    assert not json.loads(Path("out/model/config.json").read_text())["tie_word_embeddings"]
    head = 4 * 64 * tiny.VOCABULARY
    assert results["plan"]["checkpoint_bytes"] - plain["plan"]["checkpoint_bytes"] == head
    assert "unties the LM head" in Path("out/model/README.md").read_text()
    assert not [note for note in results["fallbacks"] if note["kind"] == "setting"]
    score = results["eval"]["test"]
    assert score["float_perplexity"] == pytest.approx(naive.perplexity(original, TOKENS), rel=1e-5)
    assert 0 < score["kl"] < 1e-3
    assert not quant.diagnose("out", reference="source")["findings"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["quarot", "plus"])
def test_a_run_resumes_and_the_doctor_follows_its_seed(run, monkeypatch, method):
    save("llama", dtype=torch.bfloat16, tie_word_embeddings=True)
    settings = {"method": method, **HADAMARD, "method.rotation.seed": 3}
    whole = run("source", out="whole", **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        run("source", **settings)
    resumed = run("source", **settings)
    assert resumed["resumed_blocks"] == 1 and same_weights(whole, resumed)
    findings = quant.diagnose("out", reference="source")["findings"]
    assert not [each for each in findings if "tensor" in each["kind"]]


@pytest.mark.slow
@torch.no_grad()
def test_transformers_runs_the_file(run):
    pytest.importorskip("compressed_tensors")
    expected = save("llama", tie_word_embeddings=True)(TOKENS).logits
    results = run("source", method="quarot", wbits=8, target="compressed_tensors")
    model = AutoModelForCausalLM.from_pretrained(results["checkpoint"])
    assert distance(model(TOKENS).logits, expected) < 0.05
