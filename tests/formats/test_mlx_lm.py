"""Our MLX checkpoints in mlx-lm, and its own in ours. It runs on the CPU, in this process."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from test_runtime_table import status

import quant
import shrunk
import tiny
from outcomes import PROBE_TOKENS, logits, matrices
from quant import export
from quant.formats.mlx.families import FAMILIES

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")
pytestmark = pytest.mark.slow
mx.disable_compile()  # which would call a C++ compiler for each family

# No family's default, so that a key which mlx-lm misses would show.
THETA = {"rope_type": "default", "rope_theta": 300.0}
YARN = THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = THETA | {"rope_type": "linear", "factor": 2.0}
NO_WINDOW = {"sliding_window": None, "rope_parameters": THETA}
GEMMA3 = {"rope_parameters": {"sliding_attention": THETA, "full_attention": LINEAR}}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
CHANGES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True},
    "mistral": NO_WINDOW,
    "mistral3": NO_WINDOW,
    "mixtral": NO_WINDOW,
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
    "qwen2": {"rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen2_moe": {"rope_parameters": THETA, "sliding_window": 0},
    "qwen3": {"rope_parameters": LINEAR},
    "qwen3_moe": {"rope_parameters": THETA, "mlp_only_layers": [1]},
    "qwen3_next": HYBRID,
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID,
    "gpt_oss": {"num_experts_per_tok": 4},  # or a near tie in a router changes the first token
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "gemma2": {"sliding_window": 128},
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "gemma4_text": shrunk.GEMMA4_MOE,
    "phi3": {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}},
    "smollm3": {"no_rope_layers": [1, 0, 1, 1]},
}


def saved(family, dtype=torch.float32):
    folder = Path(family)
    model = shrunk.model(family, **CHANGES.get(family, {})).to(dtype)
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")  # as published
    tiny.tokenizer().save_pretrained(folder)
    return folder


def error_in_mlx(checkpoint, ours=None):
    """Relative to our logits, in float32, at the position where it is largest."""
    model, _ = mlx_lm.utils.load_model(Path(checkpoint))
    model.set_dtype(mx.float32)
    theirs = torch.tensor(np.array(model(mx.array(PROBE_TOKENS.numpy()))))
    ours = logits(checkpoint) if ours is None else ours
    return float(((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).max())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_runs(run, family):
    """The float model is the judge of our own reading, which would undo a mistake in writing."""
    folder = saved(family)
    results = run(folder, target="mlx", wbits=8, method="rtn")
    assert status(results, "mlx-lm") == "runs"
    ours, floats = logits(results["checkpoint"]), logits(folder)
    assert ((ours - floats).norm(dim=-1) / floats.norm(dim=-1)).median() < 0.04
    assert error_in_mlx(results["checkpoint"], ours) < 1e-3


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("llama", torch.bfloat16, {"wbits": 2, "method": "plus", "head_bits": 6, "groupsize": 64}),
        ("qwen2", torch.float16, {"wbits": 5, "overrides": ["0.mlp:3:64"], "skip": "o_proj"}),
        (
            "qwen3_moe",
            torch.bfloat16,
            {"bpw": 4.6, "skip": "layers.0.mlp", "max_shard_size": 50_000},
        ),
        ("gpt2", torch.float32, {"wbits": 3, "skip": "mlp", "embedding_bits": 4}),
    ],
)
def test_mixed_precision_runs(run, family, dtype, settings):
    results = run(saved(family, dtype), target="mlx", **{"method": "rtn"} | settings)
    assert error_in_mlx(results["checkpoint"]) < 1e-3


def test_the_cards_command_generates_what_we_do(run):
    checkpoint = run(target="mlx")["checkpoint"]
    assert "mlx_lm.generate --model ." in Path(checkpoint, "README.md").read_text()
    model, tokenizer = mlx_lm.load(checkpoint)
    theirs = [step.token for step in mlx_lm.stream_generate(model, tokenizer, "the cat", 6)]
    prompt = torch.tensor([tiny.tokenizer().encode("the cat")])
    ours = quant.load(checkpoint, "cpu", "float32", "reference")
    assert theirs == ours.generate(prompt, max_new_tokens=6, do_sample=False)[0, -6:].tolist()


@pytest.mark.parametrize("settings", [{"wbits": 3}, {"sym": True}, {"target": "gguf_q4_1"}])
def test_an_export_runs(run, command, settings):
    source = tiny.save("llama", Path("source"), dtype=torch.bfloat16)
    checkpoint = run(source, method="rtn", **settings)["checkpoint"]
    code, _, error = command(export, f"checkpoint={checkpoint}", "target=mlx", "out=mlx")
    assert code == 0, error
    assert error_in_mlx("mlx", logits(checkpoint)) < 1e-4


def converted(folder, **settings):
    """By mlx-lm itself, from a source with the older keys that published models have."""
    config = json.loads(Path(folder, "config.json").read_text())
    text = config.get("text_config", config)
    text["rope_theta"] = text["rope_parameters"].get("rope_theta")
    text["tie_word_embeddings"] = config.get("tie_word_embeddings", True)
    text.setdefault("num_experts", text.get("num_local_experts"))
    text.setdefault("full_attention_interval", 2)
    tiny.edit_json(folder / "config.json", **config)
    mlx_lm.convert(str(folder), "theirs", quantize=True, **{"q_group_size": 32} | settings)
    return "theirs"


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("mistral", torch.bfloat16, {"quant_predicate": "mixed_3_6"}),
        ("gemma", torch.float16, {"q_bits": 5, "q_group_size": 64}),
        ("mistral3", torch.float32, {"q_bits": 6}),
        ("mixtral", torch.float32, {"q_bits": 2}),
        ("qwen2_moe", torch.bfloat16, {"q_bits": 4}),
        ("qwen3_5_moe", torch.bfloat16, {"q_bits": 4}),
    ],
)
def test_we_read_and_write_again_what_mlx_lm_converts(command, family, dtype, settings):
    theirs = converted(saved(family, dtype), **settings)
    stored = mx.load(f"{theirs}/model.safetensors")
    assert any((each < 0).any() for key, each in stored.items() if key.endswith(".scales"))
    ours = logits(theirs)
    assert error_in_mlx(theirs, ours) < 1e-3
    kernels = (logits(theirs, "auto") - ours).norm(dim=-1) / ours.norm(dim=-1)
    assert kernels.median() < 0.03
    code, _, error = command(export, f"checkpoint={theirs}", "target=mlx", "out=again")
    assert code == 0, error
    assert error_in_mlx("again", ours) < 1e-3
    assert matrices("again").keys() == matrices(theirs).keys()


def test_the_doctor_finds_no_fault_in_what_mlx_lm_converts():
    folder = saved("mixtral")
    report = quant.diagnose(converted(folder, q_bits=8), reference=folder, device="cpu")
    assert not report["findings"]


def test_its_float_modes_are_refused():
    with pytest.raises(quant.Refusal, match="MLX's mxfp4 weights"):
        quant.load(converted(saved("mistral"), q_mode="mxfp4"))
