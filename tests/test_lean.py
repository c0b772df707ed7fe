"""The native decoder, against transformers running the same checkpoint."""

import pytest
import torch

import quant
import tiny
from quant import bench, generate
from quant.formats import open_model
from quant.source import lean
from quant_kernels import native
from quant_kernels.checks import distance

pytestmark = pytest.mark.skipif(not native.library(), reason="built without a C compiler")
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
CASES = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}, {}),
    "tied": (
        "llama",
        {"tie_word_embeddings": True, "num_key_value_heads": 1, "intermediate_size": 88},
        {"embedding_bits": 8, "head_bits": 8, "static_groups": False},
    ),
    "mistral": ("mistral", {"sliding_window": 9}, {"overrides": ["k_proj:3", "up_proj:2:16"]}),
    "qwen2": ("qwen2", SLIDING, {"head_bits": 4}),
    "qwen3": ("qwen3", {"head_dim": 48, "tie_word_embeddings": True}, {}),
}


def follow(model, tokens, prompt):
    step = model.stepper(tokens.shape[1])
    return torch.cat([step(part) for part in tokens.split([prompt] + [1] * 20, dim=1)])


@pytest.mark.parametrize(("family", "changes", "settings"), CASES.values(), ids=CASES)
def test_logits_are_those_of_transformers(run, tmp_path, monkeypatch, family, changes, settings):
    model = tiny.model(family, max_position_embeddings=512, **changes)
    for name, gains in model.named_parameters():
        if "norm" in name:
            gains.data.uniform_(0.5, 1.5)
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    checkpoint = run(tmp_path / "model", **settings)["checkpoint"]
    tokens = torch.randint(tiny.VOCABULARY, (1, 290))  # past a chunk of rows and a span of scores
    exact, packed = (
        quant.load(checkpoint, "cpu", "float32", backend)(tokens).logits[0, 269:].double()
        for backend in ("reference", "cpu")
    )
    for isa in native.supported():
        monkeypatch.setenv("QUANT_CPU_ISA", isa)
        found = follow(lean.LeanModel(open_model(checkpoint, "cpu", "float32")), tokens, 270)
        # Both round activations to int8, and that is all that may part them from exact arithmetic.
        assert distance(found, exact) < 1.3 * distance(packed, exact) < 0.05


def test_threads_change_nothing_and_the_cache_has_an_end(run):
    model = lean.LeanModel(open_model(run()["checkpoint"], "cpu"), 8)
    tokens = torch.randint(tiny.VOCABULARY, (1, 90))
    alone = follow(model, tokens, 70)
    torch.set_num_threads(3)
    try:
        assert torch.equal(follow(model, tokens, 70), alone)
    finally:
        torch.set_num_threads(1)
    with pytest.raises(ValueError, match="room"):
        model.stepper(89)(tokens)


def test_generate_says_which_decoder_and_head_it_used(run, command, gpt2, tmp_path):
    def route(checkpoint, *settings):
        arguments = f"checkpoint={checkpoint}", "prompt=the cat", "max_new_tokens=3", "device=cpu"
        _, results, _ = command(generate, *arguments, "json=true", *settings)
        return results["decoder"], results["head_rounded_to_bits"]

    checkpoint = run(method="rtn")["checkpoint"]
    assert route(checkpoint) == ("lean", 8)
    assert route(checkpoint, "head_bits=null") == ("lean", None)
    assert route(checkpoint, "lean=false") == ("transformers", None)
    for name, changes in {"a": {"model": gpt2}, "b": {"skip": "k_proj"}}.items():
        other = run(method="rtn", out=tmp_path / name, **changes)["checkpoint"]
        assert route(other) == ("transformers", None)


def test_bench_reports_every_contender(run, command, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("quant_kernels.benchmark.CYCLED_BYTES", 2**16)
    monkeypatch.setattr("quant_kernels.benchmark._ROUND_SECONDS", 0)
    models = f"checkpoint={run(method='rtn')['checkpoint']}", f"reference={llama}", "tokens=4"
    settings = "shapes=[[32,128]]", "batches=[1,2]", "wbits=3", "out=b", "device=cpu", *models
    _, results, _ = command(bench, *settings, "json=true")
    ours = [row for row in results["kernels"] if row["name"] == "quant 3 bits"]
    assert [set(row["speedups"]) for row in ours] == [{"bfloat16", "float32", "torch int4"}] * 2
    exact, rounded, packed, floats = results["decoding"]
    assert 0 < rounded["kl"] < floats["kl"] > packed["kl"] and "kl" not in exact
    assert (tmp_path / "b" / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert "x torch int4" in bench.COMMAND.describe(results)
    assert "nothing to time" in command(bench, "shapes=[]")[2]
