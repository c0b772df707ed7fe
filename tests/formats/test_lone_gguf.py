"""GGUF files without a folder of ours, against llama.cpp's tools and transformers' GGUF reader."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf_families import TEXT_MODELS, save
from test_gguf import MODELS, TEXT, gguf, llama_cpp, needs_llama_cpp
from transformers import AutoModelForCausalLM

import quant
import tiny
from fake_cuda import fake_cuda
from quant import doctor, evaluate, export, generate
from quant.formats import open_model
from quant.formats.tokenizer_checks import PROBE
from quant_kernels import QuantizedLinear

TOKENS = torch.arange(5, 45)[None]
SCORING = "eval.datasets=pydoc", "eval.windows=2", "eval.seqlen=32", "eval.prompts=[]"
QUICKLY = {"method": "rtn", "groupsize": "auto", "eval": "none", "device": "cpu", "seqlen": 32}
QUICKLY |= {"nsamples": 2}


def logits(name):
    return quant.load(name, "cpu", "float32", "reference")(TOKENS).logits


def tool(name, *arguments):
    done = subprocess.run([f"llama-{name}", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def alone(checkpoint, name="lone.gguf"):
    return shutil.copy(Path(checkpoint, "model.gguf"), name)


def rewritten(file, keys=(), tensors=(), name="other.gguf"):
    """A copy by the gguf package, with other values for some keys and tensors. None drops one."""
    reader, keys, tensors = gguf.GGUFReader(file), dict(keys), dict(tensors)
    fields = {key: each for key, each in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: each.contents() for key, each in fields.items()} | keys
    writer = gguf.GGUFWriter(name, values.pop("general.architecture"))
    for key, value in values.items():
        kind = fields[key].types[0] if key in fields else gguf.GGUFValueType.get_type(value)
        if value is not None:
            writer.add_key_value(key, value, kind)
    own = {each.name: (each.data, each.tensor_type) for each in reader.tensors}
    for key, each in (own | tensors).items():
        if each is not None:
            writer.add_tensor(key, each[0], raw_dtype=each[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return name


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    return tiny.save("llama", tmp_path_factory.mktemp("wide"), initializer_range=0.02, **sizes)


@pytest.fixture(scope="module")
def ours(source, text_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "out"
    return quant.quantize(source, text_file, target="gguf_q8_0", out=out, **QUICKLY)["checkpoint"]


@pytest.fixture
def file(ours):
    return alone(ours)


def test_a_file_is_the_model_and_the_tokenizer_that_its_folder_is(ours, file):
    assert torch.equal(logits(file), logits(ours))
    model, chat = quant.load(file, "cpu"), [{"role": "user", "content": "the cat"}]
    assert isinstance(model.model.layers[0].mlp.up_proj, QuantizedLinear)
    assert model.generation_config.eos_token_id == [2]
    own, wanted = open_model(file).tokenizer, tiny.tokenizer()
    assert own(PROBE)["input_ids"] == wanted(PROBE)["input_ids"]
    assert own.apply_chat_template(chat) == wanted.apply_chat_template(chat)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*TEXT_MODELS, "mpt", *range(len(MODELS))])
def test_the_metadata_describes_the_model_of_each_family(run, tmp_path, family):
    """The folder's config is the source's, and other tests run the same files in llama.cpp."""
    if family == "mpt":
        folder = tiny.save_mpt_with_biases(tmp_path / "source", attn_config={"clip_qkv": 0.5})
    elif family in TEXT_MODELS:
        folder = save(family)
    else:
        folder = tiny.save(MODELS[family][0], tmp_path / "source", **MODELS[family][1])
    checkpoint = run(folder, target="gguf_q8_0", **QUICKLY)["checkpoint"]
    torch.testing.assert_close(logits(alone(checkpoint)), logits(checkpoint), rtol=0, atol=2e-4)
    if family not in TEXT_MODELS or "moe" not in family:  # which would take long
        assert not quant.diagnose("lone.gguf", folder)["findings"]


FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@pytest.mark.slow
def test_the_converters_other_layouts_hold_the_same_model(run):
    """It fuses matrices that share an input, and leaves a shared expert's gate as a matrix."""
    folder = save("qwen3_5_moe_text", num_experts=4)
    file = alone(run(folder, target="gguf_q8_0", **QUICKLY)["checkpoint"])
    stored, changes = {each.name: each for each in gguf.GGUFReader(file).tensors}, {}
    for block in range(4):
        gate = stored[f"blk.{block}.ffn_gate_inp_shexp.weight"]
        changes[gate.name] = gate.data[None], gate.tensor_type
        for fused, modules in FUSED.items():
            parts = [stored.get(f"blk.{block}.{module}.weight") for module in modules]
            if None not in parts:
                changes |= dict.fromkeys(part.name for part in parts)
                data = np.concatenate([part.data for part in parts], -2)
                changes[f"blk.{block}.{fused}.weight"] = data, parts[0].tensor_type
    assert {name.split(".")[2] for name in changes} > set(FUSED)
    assert torch.equal(logits(rewritten(file, tensors=changes)), logits(file))


@pytest.mark.slow
@needs_llama_cpp
def test_experts_in_mxfp4_are_read_as_llama_cpp_decodes_them(run, command):
    file = alone(run(save("gpt_oss"), target="gguf_q8_0", **QUICKLY)["checkpoint"])
    tool("quantize", "--allow-requantize", file, "theirs.gguf", "mxfp4_moe", 1)
    tool("quantize", "--allow-requantize", "theirs.gguf", "decoded.gguf", "f32", 1)
    assert set(open_model("theirs.gguf").weights.store.decoded.values()) == {"mxfp4"}
    torch.testing.assert_close(logits("theirs.gguf"), logits("decoded.gguf"), rtol=0, atol=1e-4)
    code, _, err = command(export, "checkpoint=theirs.gguf", "target=gguf_q8_0", "out=copy")
    assert code == 1 and "No target holds the MXFP4" in err


@pytest.mark.slow
def test_a_file_is_compared_with_the_language_part_of_a_padded_reference(run, command):
    """The converter leaves out Gemma 3's vision tower, and the rows that no token has."""
    folder = save("gemma3")
    file = alone(run(folder, target="gguf_q8_0", **QUICKLY)["checkpoint"])
    table = next(each for each in gguf.GGUFReader(file).tensors if "token_embd" in each.name)
    cut = rewritten(file, tensors={table.name: (table.data[:304], table.tensor_type)})
    assert not quant.diagnose(cut, folder)["findings"]
    _, results, err = command(
        evaluate, f"checkpoint={cut}", f"reference={folder}", *SCORING, "json=true"
    )
    assert results["eval"]["pydoc"]["kl"] < 1e-3 and "The rest is padding" in err


KINDS = ["f16", "bf16", "q2_k", "q4_k_m", "q5_k_m", "iq4_nl", "iq4_xs", "iq2_xxs", "tq2_0"]


@needs_llama_cpp
@pytest.mark.parametrize(
    "kind", ["iq3_s", *(pytest.param(each, marks=pytest.mark.slow) for each in KINDS)]
)
def test_llama_quantizes_files_are_read_as_transformers_reads_them(file, source, capsys, kind):
    """llama.cpp itself decodes them for transformers, whose reader lacks some of the types."""
    options = ["--allow-requantize"]
    if kind == "iq2_xxs":  # which needs an importance matrix
        Path("text").write_text(TEXT, encoding="utf-8")
        tool("imatrix", "-m", file, "-f", "text", "-c", 64, "-t", 1, "-o", "imatrix.gguf")
        with pytest.raises(quant.Refusal, match="an importance matrix"):
            quant.load("imatrix.gguf")
        options += ["--imatrix", "imatrix.gguf"]
    tool("quantize", *options, file, "theirs.gguf", kind, 1)
    tool("quantize", "--allow-requantize", "theirs.gguf", "decoded.gguf", "f32", 1)
    wanted = AutoModelForCausalLM.from_pretrained(".", gguf_file="decoded.gguf", dtype="float32")
    capsys.readouterr()
    torch.testing.assert_close(logits("theirs.gguf"), wanted(TOKENS).logits, rtol=0, atol=1e-4)
    assert ("No kernel here" in capsys.readouterr().err) == kind.startswith(("iq2", "iq3", "tq"))
    found = {each["kind"] for each in quant.diagnose("theirs.gguf", source)["findings"]}
    assert found <= {"too_coarse"}


@needs_llama_cpp
@pytest.mark.parametrize(
    "kind", ["byte_level", pytest.param("sentencepiece", marks=pytest.mark.slow)]
)
def test_text_is_split_as_llama_cpp_splits_it(run, file, tmp_path, kind):
    if kind == "sentencepiece":
        folder = tiny.save_as_old_llama(tmp_path / "old")
        file = alone(run(folder, target="gguf_q8_0", **QUICKLY)["checkpoint"])
    text = f"{PROBE}</s> the cat<s>sat"
    wanted = json.loads(llama_cpp("tokenize", ".", text, "--ids"))
    assert open_model(file).tokenizer(text)["input_ids"] == wanted


@needs_llama_cpp
def test_a_split_file_is_named_by_any_part_here_or_on_the_hub(file, hub):
    Path("parts").mkdir()
    tool("gguf-split", "--split-max-tensors", 7, file, "parts/big")
    first, second = sorted(Path("parts").iterdir())
    files = {f"q8/{part.name}": part.read_bytes() for part in (first, second)}
    hub.add("model", "org/split", files | {"other.gguf": b"unwanted"})
    wanted = logits(file)
    for name in (second, "parts", f"org/split/q8/{first.name}"):
        assert torch.equal(logits(name), wanted)
    assert not any("other.gguf" in request for request in hub.requests)
    second.unlink()
    with pytest.raises(quant.Refusal, match=f"{second.name} must lie beside it"):
        quant.load(first)
    with pytest.raises(quant.Refusal, match="one of 2 parts"):
        quant.load(first.rename("renamed.gguf"))


def test_a_file_on_the_hub_is_named_within_its_repository(file, hub):
    files = {"a-Q8_0.gguf": Path(file).read_bytes(), "mmproj-F16.gguf": b"unwanted"}
    hub.add("model", "org/a-GGUF", {"b-Q8_0.gguf": b"unwanted"})
    hub.tag("model", "org/a-GGUF", "v1", "ab" * 20, files)
    assert torch.equal(logits("org/a-GGUF/a-Q8_0.gguf@v1"), logits(file))
    with pytest.raises(quant.Refusal, match=r"Name one: org/a-GGUF/a-Q8_0\.gguf\.$"):
        quant.load("org/a-GGUF", revision="v1")
    with pytest.raises(quant.Refusal, match=r"has no a-Q8_0\.gguf\. Its GGUF models: b-Q8_0"):
        quant.load("org/a-GGUF/a-Q8_0.gguf")


def test_one_command_compares_a_download_with_our_file(command, ours, source, file):
    values = gguf.GGUFReader(file).tensors
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    coarser = {
        each.name: (gguf.quantize(gguf.dequantize(each.data, each.tensor_type), q4_0), q4_0)
        for each in values
        if each.tensor_type.name == "Q8_0"
    }
    shutil.copytree(ours, "run")
    download = rewritten(file, tensors=coarser, name="run/model-Q4_0.gguf")  # beside model.gguf
    code, out, err = command(
        evaluate, "-m", f"checkpoint=run,{download}", f"reference={source}", *SCORING
    )
    assert code == 0, err
    rows = re.findall(
        r"^(\S+): .* ([\d.]+) bits per weight.*\n.*float (\S+)\), KL (\S+)", out, re.M
    )
    names, bits, floats, divergences = zip(*rows, strict=True)
    assert names == ("run", download) and floats[0] == floats[1]
    assert [round(float(each)) for each in bits] == [9, 5]
    assert float(divergences[0]) < float(divergences[1]) < 0.01


def test_generate_chats_by_the_files_template(command, ours, file):
    settings = "prompt=the cat", "chat=true", "max_new_tokens=6", "json=true"
    own, wanted = (command(generate, f"checkpoint={name}", *settings)[1] for name in (file, ours))
    assert own["text"] == wanted["text"] != ""


@pytest.mark.slow
def test_the_doctor_finds_faults_in_tensors_and_metadata(command, source, file):
    assert command(doctor, f"checkpoint={file}", f"reference={source}")[0] == 0
    up = next(each for each in gguf.GGUFReader(file).tensors if "ffn_up" in each.name)
    faults = {
        "damaged_tensor": {"tensors": {up.name: (up.data[::-1].copy(), up.tensor_type)}},
        "missing_tensor": {"tensors": {"blk.0.ffn_norm.weight": None}},
        "wrong_config": {"keys": {"llama.rope.freq_base": 5e5}},
        "bos": {"keys": {"tokenizer.ggml.add_bos_token": False}},
        "chat_template": {"keys": {"tokenizer.chat_template": None}},
    }
    for kind, changes in faults.items():
        broken = rewritten(file, name=f"{kind}.gguf", **changes)
        report = quant.diagnose(broken, source, repair="repaired")
        assert [each["kind"] for each in report["findings"]] == [kind]
        assert "is not repaired" in report["unchecked"][-1] and not Path("repaired").exists()
    Path(file).write_bytes(Path(file).read_bytes()[:-999])
    assert [each["kind"] for each in quant.diagnose(file)["findings"]] == ["damaged_file"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "rwkv7"}, "architecture rwkv7, and only .*llama"),
        ({"general.architecture": "clip"}, r"\(mmproj\)"),
        ({"general.type": "adapter"}, "llama-export-lora"),
        ({"general.type": "imatrix"}, "an importance matrix"),
        ({"llama.pooling_type": 1}, "an embedding model"),
        ({"llama.block_count": None}, "lacks 'block_count'"),
        ({"llama.feed_forward_length": 512}, "mlp"),
        ({"tokenizer.ggml.pre": "novel"}, "the rule novel"),
        ({"tokenizer.ggml.model": "t5"}, "of the kind t5"),
    ],
)
def test_other_kinds_of_file_are_refused_as_what_they_are(file, keys, message):
    with pytest.raises(quant.Refusal, match=message):
        quant.load(rewritten(file, keys))


def test_damaged_files_are_refused(file):
    stray = {"blk.0.novel.weight": (np.ones(4, np.float32), None)}
    with pytest.raises(quant.Refusal, match=r"blk\.0\.novel\.weight, which .* has no place"):
        quant.load(rewritten(file, tensors=stray))
    data = Path(file).read_bytes()
    damaged = {data[:end]: "cut short" for end in (6, 30, 300, 3000, 9000, len(data) // 2, -40)}
    damaged |= {b"": "cut short", b"<!DOCTYPE html>": "does not start as a GGUF"}
    damaged |= {b"version https://git-lfs.github.com/spec/v1": "git lfs pull"}
    for content, message in damaged.items():
        Path("bad.gguf").write_bytes(content)
        with pytest.raises(quant.Refusal, match=message):
            quant.load("bad.gguf")
    with pytest.raises(quant.Refusal, match=r"There is no file absent\.gguf"):
        quant.load("absent.gguf")


@pytest.mark.slow
@needs_llama_cpp
def test_a_float_file_is_a_source_and_a_quantized_one_only_if_asked(run, file):
    with pytest.raises(quant.Refusal, match="dequantize=true"):
        run(file)
    tool("quantize", "--allow-requantize", file, "f16.gguf", "f16", 1)
    wanted = logits("f16.gguf")
    made = [
        run("f16.gguf", target="gguf_q8_0", out="a", **QUICKLY)["checkpoint"],
        run(file, dequantize=True, wbits=8, out="b", **QUICKLY)["checkpoint"],
    ]
    Path(file).unlink(), Path("f16.gguf").unlink()
    for checkpoint in made:
        torch.testing.assert_close(logits(checkpoint), wanted, rtol=0, atol=0.03)


def test_a_quantized_file_computes_in_bfloat16_on_a_gpu(file):
    assert open_model(str(file), "cpu").runtime.dtype == torch.float32
    with fake_cuda():
        assert open_model(str(file), "cuda", backend="reference").runtime.dtype == torch.bfloat16
