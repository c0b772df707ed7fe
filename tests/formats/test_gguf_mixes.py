"""The named mixes against llama-quantize's own files, and the warning of a coarse head."""

import subprocess
from pathlib import Path

import pytest
import torch
from gguf_families import GEMMA4_MOE, save
from test_gguf import TEXT, check_in_llama_cpp, gguf, llama_cpp, needs_llama_cpp

import quant
import tiny
from quant.cli.overrides import compose
from quant.config import ExportConfig, RunConfig
from quant.formats import open_model
from quant.formats.export import export_checkpoint
from quant.formats.gguf.mixes import MIXES
from quant.formats.gguf.tensors import stored_names
from quant.pipeline.schemes import choose_schemes
from quant.utils.console import Fallbacks

WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
DEEP = WIDE | {"num_hidden_layers": 17, "head_dim": 64, "num_key_value_heads": 1}
HALF_ODD = {"hidden_size": 64, "intermediate_size": 256}
NARROW = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 9}
FEW_EXPERTS = {"num_experts": 3}
TILED = {"linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
TILED_TYPES = {"q3_k_m": "q4_0", "q4_k_m": "q5_0"}
GEMMA4_BLOCKS = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 3}
SHAPES = {
    "deep": ("llama", DEEP),
    "odd": ("qwen2", HALF_ODD | {"num_hidden_layers": 9, "tie_word_embeddings": True}),
    "no_blocks": ("llama", {"intermediate_size": 72}),
    "70b": ("llama", {"num_hidden_layers": 80, "hidden_size": 32, "intermediate_size": 32}),
    "fused": ("gpt2", {"hidden_size": 256, "n_inner": 64, "num_hidden_layers": 5}),
    "8_experts": ("mixtral", NARROW | {"num_local_experts": 8, "num_hidden_layers": 3}),
    "shared_expert": ("qwen2_moe", NARROW | FEW_EXPERTS | {"shared_expert_intermediate_size": 256}),
    "qwen3_5": ("qwen3_5_text", NARROW | {"linear_num_value_heads": 2}),
    "qwen3_5_tiled": ("qwen3_5_text", NARROW | TILED),
    "gemma4": ("gemma4_text", NARROW | GEMMA4_BLOCKS | {"num_kv_shared_layers": 3}),
    "gemma4_moe": ("gemma4_text", GEMMA4_MOE | NARROW | GEMMA4_BLOCKS | FEW_EXPERTS),
    "gpt_oss": ("gpt_oss", NARROW),
}


def types_in(file):
    """Those of the quantized tensors, by name."""
    found = {each.name: each.tensor_type.name.lower() for each in gguf.GGUFReader(file).tensors}
    return {name: kind for name, kind in found.items() if kind.startswith(("q", "iq"))}


def llama_quantize(checkpoint, mix):
    files = Path(checkpoint, "model.gguf"), "theirs.gguf"
    options = ["--allow-requantize"]
    if mix.startswith("iq"):  # whose rules depend on there being an importance matrix
        llama_cpp("imatrix", checkpoint, TEXT, "-c", 32, "--chunks", 2, "-t", 1, "-o", "im.gguf")
        options += ["--imatrix", "im.gguf"]
    command = ["llama-quantize", *options, *files, mix, "1"]
    subprocess.run(command, capture_output=True, check=True)
    return gguf.GGUFReader("theirs.gguf")


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("shape", SHAPES)
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(run, shape):
    family, sizes = SHAPES[shape]
    folder = save(family, **sizes)
    checkpoint = run(folder, target="gguf_q5_k_m", method="rtn", groupsize="auto")["checkpoint"]
    source = open_model(str(folder))
    names = stored_names(source.skeleton)
    for mix in MIXES if family in ("llama", "qwen2", "gpt2", "mixtral") else ("q3_k_m", "q4_k_m"):
        if (shape, mix) == ("no_blocks", "iq4_nl"):  # llama-quantize has no fallback, and fails
            continue
        config = compose("run", RunConfig, {"target": f"gguf_{mix}"})
        schemes = choose_schemes(config, source, Fallbacks(quiet=True))
        ours = {
            f"{names[name]}.weight": schemes.format.scheme_name(scheme)
            for name, scheme in schemes.by_name.items()
        }
        llama_quantize(checkpoint, mix)
        theirs = types_in("theirs.gguf")
        if shape == "qwen3_5_tiled":  # a super-block would span two heads, which the file reorders
            theirs |= {name: TILED_TYPES[mix] for name in theirs if "ssm_out" in name}
        assert ours == theirs, mix


@needs_llama_cpp
@pytest.mark.parametrize(
    ("mix", "sizes"), [("q3_k_m", WIDE), ("q5_k_m", HALF_ODD), ("iq4_xs", HALF_ODD)]
)
def test_a_mix_runs_in_llama_cpp_and_exports_to_itself(run, tmp_path, mix, sizes):
    folder = tiny.save("llama", tmp_path / "source", **sizes)
    results = run(folder, target=f"gguf_{mix}", groupsize="auto")
    check_in_llama_cpp(checkpoint := results["checkpoint"])
    file, theirs = Path(checkpoint, "model.gguf"), llama_quantize(checkpoint, mix)
    assert types_in(file) == types_in("theirs.gguf")
    kinds = (
        each.fields["general.file_type"].contents() for each in (gguf.GGUFReader(file), theirs)
    )
    assert len(set(kinds)) == 1
    notes = [note["message"] for note in results["fallbacks"]]
    replaced = "iq4_nl in place of iq4_xs" if mix == "iq4_xs" else "q5_1 in place of q5_k"
    assert any(replaced in note for note in notes) == (sizes is HALF_ODD)

    settings = {"checkpoint": checkpoint, "target": f"gguf_{mix}", "out": "again"}
    export_checkpoint(compose("export", ExportConfig, settings))
    assert types_in("again/model.gguf") == types_in(file)
    with pytest.raises(quant.Refusal, match="a second time"):
        other = {"target": "gguf_q3_k_s", "out": "other"}
        export_checkpoint(compose("export", ExportConfig, settings | other))


def test_bpw_chooses_among_k_quants_and_their_fallbacks(run, tmp_path):
    folder = tiny.save("llama", tmp_path / "source", **HALF_ODD)
    settings = {"target": "gguf_q4_k_m", "bpw": 6.3, "groupsize": "auto"}
    results = run(folder, **settings, overrides=["0.mlp.down_proj:5", "0.mlp.up_proj:5"])
    assert 6.1 < results["bits_per_weight"] <= 6.3
    found = types_in(Path(results["checkpoint"], "model.gguf"))
    assert (found["blk.0.ffn_down.weight"], found["blk.0.ffn_up.weight"]) == ("q5_k", "q5_1")
    free = {kind for name, kind in found.items() if name.startswith("blk.1") and "down" not in name}
    assert len(free) > 1 and free <= {"q4_0", "q5_0", "q5_1", "q8_0"}


@pytest.mark.parametrize(("outlier", "bits"), [(0, None), (150, None), (150, 8)])
def test_a_head_whose_inputs_have_outliers_is_warned_of(run, tmp_path, outlier, bits):
    """A large bias in one channel of the last norm, which the head ignores, as GPT-2 has."""
    model = tiny.model("gpt2", hidden_size=256, num_hidden_layers=1, initializer_range=0.05)
    with torch.no_grad():
        model.transformer.ln_f.bias[3], model.lm_head.weight[:, 3] = outlier, 0
    model.save_pretrained(folder := tmp_path / "source")
    tiny.tokenizer().save_pretrained(folder)
    settings = {"method": "rtn", "groupsize": "auto", "embedding_bits": bits}
    notes = run(folder, target="gguf_q4_k_m", **settings)["fallbacks"]
    is_warned = any("embedding_bits=8" in note["message"] for note in notes)
    assert is_warned == (outlier > 0 and bits is None)
