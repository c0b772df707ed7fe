"""Model folders as they really are: what they hold reaches the checkpoint, or is reported."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
from torch import nn
from transformers import AutoTokenizer

import naive
import quant
import tiny
from damage import UP, change_tensors
from outcomes import TOKENS, same_weights, scored_on_tokens
from quant import Refusal
from quant import generate as generate_command
from quant.formats import open_float


def notes(results):
    return " ".join(note["message"] for note in results["fallbacks"])


@pytest.mark.parametrize(
    "settings",
    [
        None,
        {"tokenizer_class": "LLaMATokenizer", "add_bos_token": True},
        {"tokenizer_class": "LLaMATokenizer", "bos_token": "", "eos_token": "", "unk_token": ""},
    ],
    ids=["bare", "old name", "empty tokens"],
)
def test_only_a_sentencepiece_model(run, settings):
    folder, pieces = Path("source"), tiny.sentencepiece_model()
    tiny.model("llama").save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(pieces)
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    results = run(folder, **{"eval.prompts": ["the cat"]})
    assert ("tokenizer_config.json" in notes(results)) == bool(settings)
    text, saved = "the cat sat, naïve 猫", AutoTokenizer.from_pretrained(results["checkpoint"])
    lead = [1] if settings and settings.get("add_bos_token") else []
    expected = lead + sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(text)
    assert (saved(text)["input_ids"], saved.eos_token_id) == (expected, 2)


def test_no_bos_eos_or_pad_token(run, tmp_path, text_file):
    folder = tiny.save("llama", tmp_path / "source", bos_token_id=None, eos_token_id=None)
    tiny.tokenizer(bos=False, eos=False).save_pretrained(folder)
    scored = {"eval.datasets": [str(text_file)], "eval.windows": 2, "eval.prompts": ["the"]}
    results = run(folder, method="tuned", **scored)
    assert results["eval"]["prose"]["bos"] == "none"
    assert results["samples"][0]["ended_by"] == "length"
    saved = AutoTokenizer.from_pretrained(results["checkpoint"])
    assert (saved.bos_token, saved.eos_token, saved.pad_token) == (None, None, None)


def test_a_padded_vocabulary_keeps_its_rows_and_can_be_sampled(run, llama, command):
    name = "model.embed_tokens.weight"
    assert len(tiny.tokenizer()) < len(naive.tensors(llama)[name])
    assert torch.equal(naive.tensors(run()["checkpoint"])[name], naive.tensors(llama)[name])
    settings = "checkpoint=out", "prompt=the", "temperature=50", "max_new_tokens=100", "json=true"
    code, text, _ = command(generate_command, *settings)
    assert code == 0 and max(text["token_ids"]) >= len(tiny.tokenizer())


def test_a_token_without_a_row_is_named(run, tmp_path):
    folder, tokenizer = tiny.save("llama", tmp_path / "source", vocab_size=300), tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    assert "no embeddings for '<tool>'" in notes(run(folder))
    with pytest.raises(Refusal, match=r"token 300 \('<tool>'\)"):
        run(folder, ["the <tool> cat"] * 200, out="other")


def test_an_mpt_with_biases(run, tmp_path):
    model, folder = tiny.model("mpt", no_bias=False), tmp_path / "source"
    for module in model.transformer.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm):
            module.bias = nn.Parameter(0.3 * torch.randn(len(module.weight)))
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    results = run(folder, wbits=8, method="plus", **scored_on_tokens())
    expected = naive.perplexity(model, TOKENS)
    assert results["eval"]["test"]["float_perplexity"] == pytest.approx(expected, rel=1e-4)
    assert naive.perplexity(quant.load("out", "cpu"), TOKENS) == pytest.approx(expected, rel=5e-3)
    biases = [{k for k in naive.tensors(f) if k.endswith(".bias")} for f in (folder, "out/model")]
    assert biases[0] == biases[1] and len(biases[0]) == 13
    assert "leaves biases out" in notes(results)


def test_what_else_a_folder_holds_is_kept_or_reported(run, llama):
    folder = shutil.copytree(llama, Path("source"))
    change_tensors(folder, lambda state: state.update({"value_head.weight": torch.ones(1, 64)}))
    tiny.edit_json(folder / "config.json", my_note="kept")
    (folder / "additional_chat_templates").mkdir()
    kept = ["LICENSE", "README.md", "additional_chat_templates/tools.jinja"]
    for name in [*kept, "optimizer.pt"]:
        (folder / name).write_text(name)
    results, out = run(folder), Path("out/model")
    assert "value_head.weight" in notes(results) and "optimizer.pt" in notes(results)
    assert all((out / name.replace(".md", ".source.md")).read_text() == name for name in kept)
    config = json.loads((out / "config.json").read_text())
    del config["quantization_config"]
    assert config == json.loads((folder / "config.json").read_text()) | {"rope_theta": 10000.0}
    source = naive.tensors(folder)
    assert all(torch.equal(v, source[k]) for k, v in naive.tensors(out).items() if k in source)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_checkpoint_is_quantized_again_only_on_request(run, request, family):
    first = run(request.getfixturevalue(family), wbits=8, sym=True)["checkpoint"]
    with pytest.raises(Refusal, match=r"already quantized.*dequantize=true"):
        run(first, out="twice")
    naive.decoded(first).save_pretrained("plain")
    tiny.tokenizer().save_pretrained("plain")
    assert same_weights(run(first, out="twice", dequantize=True), run("plain", out="expected"))


@pytest.mark.parametrize("tile", [None, [40, 32]], ids=["by row", "by tile"])
def test_fp8_is_read_only_on_request(run, llama, tile):
    folder, weight = shutil.copytree(llama, Path("source")), naive.tensors(llama)[f"{UP}.weight"]
    scales = torch.rand((3, 2) if tile else (96, 1)) / 100 + 0.002
    spread = torch.kron(scales, torch.ones(tile or (1, 64)))[:96]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    name = f"{UP}.weight_scale_inv" if tile else f"{UP}.weight_scale"
    change_tensors(folder, lambda state: state.update({f"{UP}.weight": codes, name: scales}))
    if tile:  # without it, the tensors' type must give the model away
        settings = {"quant_method": "fp8", "weight_block_size": tile}
        tiny.edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(Refusal, match="already quantized, as fp8"):
        run(folder)
    source = open_float(str(folder), "cpu", "auto", "auto", True)
    [found] = source.weights.read([f"{UP}.weight"]).values()
    assert torch.equal(found, (codes.float() * spread).bfloat16())
    assert run(folder, dequantize=True)["fallbacks"] == []
    assert name not in naive.tensors("out/model")
