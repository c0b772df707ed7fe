"""GGUF, against the `gguf` package's decoder and against llama.cpp itself."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf_families import LANGUAGE_PARTS, TEXT_MODELS
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, pre_tokenizers
from transformers import AutoTokenizer

import quant
import tiny
from quant.formats.gguf.blocks import TYPES
from quant.formats.runtimes import TABLE
from quant.formats.tokenizer_checks import PROBE
from quant.solver import SearchGrid, round_to_nearest
from quant_kernels.checks import distance

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp")
LENGTH, TEXT = 64, " ".join(tiny.documents(8))


@pytest.mark.parametrize("name", TYPES)
@given(seed=st.integers(0, 999), size=st.sampled_from([1e-7, 1e-3, 1.0, 500.0]))
def test_blocks_mean_the_same_to_the_gguf_package(name, seed, size):
    torch.manual_seed(seed)
    kind, weight = TYPES[name], size * torch.randn(4, 512) * torch.rand(512)
    weight[0, :256], weight[1] = 0, weight[1].abs()
    solved = round_to_nearest(weight, SearchGrid(2), kind.scheme)
    data = kind.encode(solved.pack(kind.scheme.bits))
    theirs = gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name.upper()])
    assert distance(solved.dequantize(), torch.from_numpy(theirs).double() + 1e-30) < 1e-6
    assert torch.equal(kind.encode(kind.decode(data)), data)


def llama_cpp(tool, checkpoint, text, *arguments):
    Path("text").write_bytes(text.encode())
    model = min(Path(checkpoint).glob("*.gguf"))
    command = [f"llama-{tool}", "-m", model, "-f", "text", "--no-escape", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def check_in_llama_cpp(checkpoint):
    """Its perplexity tool saves the tokens, and its predictions for each window's second half."""
    settings = "-c", LENGTH, "-b", LENGTH, "-t", 1, "--chunks", 2, "--kl-divergence-base", "saved"
    llama_cpp("perplexity", checkpoint, TEXT, *settings)
    data, tokenizer = Path("saved").read_bytes(), AutoTokenizer.from_pretrained(checkpoint)
    tokens = torch.tensor(np.frombuffer(data, np.int32, 2 * LENGTH, 20).astype(int)).view(2, -1)
    assert tokens.flatten().tolist() == tokenizer(TEXT)["input_ids"][: 2 * LENGTH]
    rows = np.frombuffer(data, np.uint16, offset=20 + 8 * LENGTH).reshape(-1, tiny.VOCABULARY + 4)
    step, least = rows[:, :4].copy().view(np.float32).T
    theirs = torch.from_numpy(rows[:, 4:] * step[:, None] + least[:, None]).double()
    if tokens[0, 0] == tokenizer.bos_token_id:
        tokens[:, 0] = tokenizer.bos_token_id
    logits = quant.load(checkpoint, "cpu", "float32", "reference")(tokens).logits
    ours = logits[:, LENGTH // 2 : -1].flatten(0, 1).log_softmax(-1)
    assert distance(ours - ours.mean(), theirs - theirs.mean()) < 0.04  # it rounds activations
    wanted = tokens[:, LENGTH // 2 + 1 :].reshape(-1, 1)
    assert abs((ours - theirs).gather(1, wanted).mean()) < 0.015  # the perplexity's logarithm


ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = ROPE | {"rope_type": "yarn"}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
WIDE = {"hidden_size": 256, "num_hidden_layers": 1, "initializer_range": 0.05}
BIASED = {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}
MODELS = [
    (
        "llama",
        BIASED | {"rope_parameters": LLAMA3},
        {"target": "gguf_q4_0", "skip": "0.self_attn.k_proj"},
    ),
    ("mistral", {"rope_parameters": LINEAR, "sliding_window": 100}, {"target": "gguf_q4_1"}),
    ("qwen2", {"rope_parameters": YARN}, {"target": "gguf_q5_0"}),
    (
        "llama",
        {"rope_parameters": YARN | {"beta_fast": 1, "beta_slow": 0.01}},
        {"target": "gguf_q8_0"},
    ),
    ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.6}}, {"target": "gguf_q8_0"}),
    (
        "qwen3",
        {"rms_norm_eps": 0.05, "head_dim": 32, "tie_word_embeddings": True},
        {"target": "gguf_q8_0"},
    ),
    (
        "gpt2",
        WIDE,
        {"target": "gguf_q4_k", "overrides": ["c_fc:2", "c_attn:3"], "skip": "attn.c_proj"},
    ),
    ("gpt_bigcode", {}, {"target": "gguf_q4_0", "max_shard_size": 30000}),
]


@needs_llama_cpp
@pytest.mark.parametrize(("family", "changes", "settings"), MODELS, ids=[m[0] for m in MODELS])
def test_llama_cpp_predicts_what_we_do(run, tmp_path, family, changes, settings):
    folder = tiny.save(family, tmp_path / "source", **changes)
    check_in_llama_cpp(run(folder, groupsize="auto", **settings)["checkpoint"])


def test_the_table_lists_the_families_that_run_here():
    [row] = [row for row in TABLE if row.name == "llama.cpp"]
    assert set(row.families) == {family for family, *_ in MODELS} | {
        "mpt",
        *TEXT_MODELS,
        *LANGUAGE_PARTS,
    }


@needs_llama_cpp
def test_an_mpt_with_biases_and_tied_embeddings(run, tmp_path):
    source = tiny.save_mpt_with_biases(tmp_path / "source", attn_config={"clip_qkv": 0.5})
    checkpoint = run(source, target="gguf_q4_0", method="plus")["checkpoint"]
    names = {tensor.name for tensor in gguf.GGUFReader(Path(checkpoint, "model.gguf")).tensors}
    assert "blk.1.attn_qkv.bias" in names and "output.weight" not in names
    check_in_llama_cpp(checkpoint)


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["words", "digits", "sentencepiece"])
def test_llama_cpp_splits_text_and_added_tokens_alike(run, tmp_path, kind):
    folder, text = tmp_path / "source", PROBE
    if kind == "sentencepiece":
        tiny.save_as_old_llama(folder)
    else:
        tokenizer, text = tiny.tokenizer(), PROBE + "a<|user|>b <tool> c</s>"
        if kind == "digits":
            splits = [pre_tokenizers.Digits(True), tokenizer.backend_tokenizer.pre_tokenizer]
            tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
        tokenizer.add_tokens([AddedToken("<|user|>", special=True), AddedToken("<tool>")])
        tokenizer.save_pretrained(tiny.save("llama", folder))
    checkpoint = run(folder, target="gguf_q8_0", method="rtn")["checkpoint"]
    ids = json.loads(llama_cpp("tokenize", checkpoint, text, "--ids").splitlines()[-1])
    assert ids == AutoTokenizer.from_pretrained(checkpoint)(text)["input_ids"]


def test_special_tokens_are_told_from_other_added_ones(run, tmp_path):
    """llama.cpp leaves the first kind out of its output, and prints the second."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken("<|user|>", special=True), AddedToken("<think>")])
    tokenizer.save_pretrained(tiny.save("llama", tmp_path / "source"))
    checkpoint = run(tmp_path / "source", target="gguf_q8_0", method="rtn")["checkpoint"]
    field = gguf.GGUFReader(Path(checkpoint, "model.gguf")).fields["tokenizer.ggml.token_type"]
    names = [gguf.TokenType(kind).name for kind in field.contents()[299:303]]
    assert names == ["NORMAL", "CONTROL", "USER_DEFINED", "UNUSED"]


def test_the_template_and_every_stop_token_are_written(run, tmp_path):
    folder = tiny.save("llama", tmp_path / "source")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[2, 7, 9])
    checkpoint = run(folder, target="gguf_q4_0", method="rtn")["checkpoint"]
    file = gguf.GGUFReader(Path(checkpoint, "model.gguf"))
    stops = [file.fields[f"tokenizer.ggml.{k}_token_id"].contents() for k in ("eos", "eot", "eom")]
    assert stops == [2, 7, 9]
    assert file.fields["tokenizer.chat_template"].contents() == tiny.TEMPLATE


def test_the_general_keys_come_from_the_card_and_the_generation_config(run, tmp_path):
    snapshot = tmp_path / "models--owner--Tiny-1" / "snapshots" / "abc"
    folder = tiny.save("llama", snapshot)
    (folder / "README.md").write_text("---\nlicense: mit\nlanguage: [en, no]\ntags: {a: b}\n---\n")
    tiny.edit_json(folder / "generation_config.json", do_sample=True, temperature=0.5, top_k=20)
    checkpoint = run(folder, target="gguf_q8_0", method="rtn")["checkpoint"]
    fields = gguf.GGUFReader(Path(checkpoint, "model.gguf")).fields
    wanted = {"name": "Tiny-1", "type": "model", "license": "mit", "languages": ["en", "no"]}
    wanted |= {"size_label": "103K", "sampling.temp": 0.5, "sampling.top_k": 20}
    wanted["base_model.0.repo_url"] = "https://huggingface.co/owner/Tiny-1"
    assert {key: fields[f"general.{key}"].contents() for key in wanted} == wanted
    assert "general.tags" not in fields


def test_what_llama_cpp_would_get_wrong_is_refused(run, tmp_path, monkeypatch):
    def refusal(folder):
        with pytest.raises(quant.Refusal) as caught:
            run(folder, target="gguf_q4_0")
        return str(caught.value)

    assert "does not read" in refusal(tiny.save("qwen3", tmp_path / "a", attention_bias=True))
    assert "hidden_act=relu" in refusal(tiny.save("llama", tmp_path / "b", hidden_act="relu"))
    yarn = YARN | {"truncate": False}  # only its Llama reads frequencies from the file
    assert "rotary" in refusal(tiny.save("qwen2", tmp_path / "d", rope_parameters=yarn))
    tokenizer = tiny.tokenizer()
    splits = [pre_tokenizers.Split(Regex(r"\d\d"), "isolated"), pre_tokenizers.ByteLevel(False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    tokenizer.save_pretrained(tiny.save("llama", tmp_path / "c"))
    assert "splitting rules" in refusal(tmp_path / "c")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install gguf" in refusal(tmp_path / "c")
