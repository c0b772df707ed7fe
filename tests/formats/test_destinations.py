"""What cards and summaries say of other runtimes, and what we write for those runtimes."""

import json
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
import torch
from test_gguf import LLAMA3
from test_runtime_table import COMPRESSED, FOR_VLLM, source, status
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

import naive
import quant
import tiny
from outcomes import logits, matrices
from quant import export
from quant.formats import runtimes
from quant.results import RunResults
from quant.summary import describe_run
from sources import ROOT


def config_of(checkpoint):
    return json.loads(Path(checkpoint, "config.json").read_text())


def card_of(checkpoint):
    return Path(checkpoint, "README.md").read_text()


def converted(command, text):
    """Runs the one conversion in a summary or a card, as a shell would read it."""
    [line] = re.findall(r"^ *quant export (.*)", text, re.MULTILINE)
    code, results, error = command(export, *shlex.split(line), "json=true")
    assert code == 0, error
    return results


def test_the_docs_show_the_table():
    page = ROOT / "docs" / "formats.md"
    assert runtimes.markdown() in page.read_text(encoding="utf-8")


def test_a_run_ends_with_where_it_runs_and_a_conversion_that_works(run, command, monkeypatch):
    results = run(out="my run; $x", method="rtn")
    summary, card = describe_run(RunResults(**results)), card_of(results["checkpoint"])
    assert "It runs in quant, transformers, GPTQModel.\n" in summary
    for text in (summary, card):
        assert "Not in vLLM" in text and "Not in onnxruntime-genai: it silently" in text
    assert "vllm serve" not in card and "my run" not in card
    exported = converted(command, summary)
    assert status(exported, "vLLM") == "runs" and "vllm serve ." in card_of(exported["checkpoint"])
    assert torch.equal(logits(exported["checkpoint"]), logits(results["checkpoint"]))
    monkeypatch.chdir(results["checkpoint"])
    assert converted(command, card)["target"] == "compressed_tensors"


@pytest.mark.slow
def test_the_conversion_is_one_that_the_model_can_take(run, command, gpt2):
    assert (
        converted(command, describe_run(RunResults(**run(gpt2, method="rtn"))))["target"]
        == "gguf_q5_0"
    )
    assert run(static_groups=False, out="reordered")["runtimes"]["conversion"] is None
    split = run(target="gguf_q8_0", method="rtn", max_shard_size=50_000, out="split")
    assert status(split, "Ollama") == "no" and "-m model-00001" in card_of(split["checkpoint"])
    assert not Path(split["checkpoint"], "Modelfile").exists()
    assert status(converted(command, describe_run(RunResults(**split))), "Ollama") == "runs"


def test_nobody_is_sent_where_experts_would_be_lost(run):
    assert "pipeline(" not in card_of(run(source("qwen3_moe"), method="rtn")["checkpoint"])
    results = run(source("gpt_oss"), method="rtn", out="oss", **COMPRESSED)
    assert {each["status"] for each in results["runtimes"]["verdicts"]} == {"no"}
    assert set(results["runtimes"]["conversion"]["runtimes"]) == {"llama.cpp", "Ollama"}
    assert "will not run where" in str(results["fallbacks"])
    with pytest.raises(quant.Refusal, match="vLLM: it silently misreads gpt_oss"):
        run(source("gpt_oss"), out="refused", **FOR_VLLM)


@pytest.mark.slow
def test_an_untried_family_gets_a_caveat_unless_it_has_experts(run):
    dense = run(tiny.save("granite", Path("dense")), method="rtn", **FOR_VLLM)
    assert "In vLLM (only its rules were checked" in card_of(dense["checkpoint"])
    moe = tiny.save("olmoe", Path("moe"), num_experts=2, num_experts_per_tok=1)
    assert status(run(moe, method="rtn", out="other", **FOR_VLLM), "vLLM") == "no"


@pytest.mark.slow
def test_vllm_is_told_of_routers_and_the_head_also_by_an_older_file(run, command):
    settings = COMPRESSED | {"method": "rtn", "head_bits": 4}
    checkpoint = Path(run(source("qwen3_moe"), **settings)["checkpoint"])
    written = config_of(checkpoint)["quantization_config"]
    assert written["ignore"] == ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
    assert written["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]
    tiny.edit_json(checkpoint / "config.json", quantization_config=written | {"ignore": []})
    again = run(source("qwen3_moe"), **settings)
    assert status(again, "vLLM") == "no"
    assert status(converted(command, describe_run(RunResults(**again))), "vLLM") == "runs"


def test_vllm_finds_the_rules_of_a_family_that_it_renames(run):
    results = run(source("gpt_neox"), method="rtn", overrides="layers.0:8", **FOR_VLLM)
    rules = config_of(results["checkpoint"])["quantization_config"]["dynamic"]
    for prefix in ("gpt_neox", "model"):
        name = f"{prefix}.layers.0.attention.dense"
        assert [own["bits"] for rule, own in rules.items() if re.match(rule[2:], name)] == [8]


@pytest.mark.parametrize("states_it", [True, False])
def test_scales_have_the_models_dtype_and_not_the_runs(run, states_it):
    folder = source("llama")
    if not states_it:
        tiny.edit_json(folder / "config.json", dtype=None)
    stored = naive.tensors(run(folder, method="rtn", dtype="float32", **COMPRESSED)["checkpoint"])
    assert {t.dtype for name, t in stored.items() if name.endswith("scale")} == {torch.bfloat16}


@pytest.mark.parametrize("target", ["exl2", "vllm"])
def test_exllamav2_gets_the_older_rope_keys_and_float16_biases(run, target):
    folder = tiny.save("qwen2", Path("source"), dtype=torch.bfloat16, rope_parameters=LLAMA3)
    checkpoint = run(folder, target=target, method="rtn")["checkpoint"]
    config = config_of(checkpoint)
    assert config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == LLAMA3
    assert AutoConfig.from_pretrained(checkpoint).rope_parameters == LLAMA3
    name = "model.layers.0.self_attn.q_proj.bias"
    bias = naive.tensors(checkpoint)[name]
    assert bias.dtype == torch.float16 and torch.equal(bias.bfloat16(), naive.tensors(folder)[name])


def test_a_zero_point_of_0_goes_to_version_1_mirrored(run, command):
    model = tiny.model("llama")
    model.model.layers[0].mlp.up_proj.weight.data.abs_()
    checkpoint = run(model, tokenizer=tiny.tokenizer(), method="rtn")["checkpoint"]
    code, _, error = command(export, f"checkpoint={checkpoint}", "target.version=1", "out=v1")
    assert code == 0, error
    stored, decoded = naive.tensors("v1"), naive.dequantized("v1")
    assert naive.unpack(stored["model.layers.0.mlp.up_proj.qzeros"].T, 4, 96).max() < 15
    for name, weight in matrices(checkpoint).items():
        assert torch.equal(decoded[f"{name}.weight"], weight)


@pytest.mark.parametrize("target", ["mlc_q4f16_1", "exl2"])
def test_a_tokenizer_json_that_is_read_alone_gives_the_sources_ids(run, target):
    folder = tiny.save("llama", Path("source"))
    added = {"300": {"content": "<end>", "special": True}}
    tiny.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    checkpoint = run(folder, target=target, method="rtn")["checkpoint"]
    ids = AutoTokenizer.from_pretrained(folder).encode("a<end>b")
    assert Tokenizer.from_file(f"{checkpoint}/tokenizer.json").encode("a<end>b").ids == ids
    assert 300 in ids
    if target != "exl2":
        chat = json.loads(Path(checkpoint, "mlc-chat-config.json").read_text())
        assert chat["conv_template"]["stop_token_ids"] == [2, 300]
        assert chat["model_config"]["max_batch_size"] == 128


def test_a_tokenizer_whose_file_would_be_left_behind_is_refused(run, monkeypatch):
    monkeypatch.setattr("quant.formats.side_files.MAX_SIDE_FILE_BYTES", 2000)
    with pytest.raises(quant.Refusal, match="needs a file that no checkpoint takes along"):
        run()


def test_a_template_that_no_modelfile_holds_keeps_ollama_off_the_card(run):
    folder = tiny.save("llama", Path("source"))
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}</s>{% endfor %}"
    (folder / "chat_template.jinja").write_text(numbered)
    results = run(folder, target="gguf_q8_0", method="rtn")
    assert not Path(results["checkpoint"], "Modelfile").exists()
    assert "ollama create" not in card_of(results["checkpoint"])


def test_an_edited_card_stays(run):
    card = Path(run(method="rtn")["checkpoint"], "README.md")
    assert "README.md" not in str(run(method="rtn")["fallbacks"])
    card.write_text("mine")
    assert "README.md was edited" in str(run(method="rtn")["fallbacks"])
    assert card.read_text() == "mine"


def test_export_fills_the_current_folder_and_one_behind_a_link(run, command, monkeypatch):
    checkpoint = Path(run(method="rtn")["checkpoint"]).absolute()
    for name in ("here", "there"):
        Path(name).mkdir()
    Path("link").symlink_to("there")
    monkeypatch.chdir("here")
    for out in (".", "../link"):
        code, _, error = command(export, f"checkpoint={checkpoint}", f"out={out}")
        assert code == 0, error
        assert {f.name for f in Path(out).iterdir()} == {f.name for f in checkpoint.iterdir()}
        assert torch.equal(logits(out), logits(checkpoint))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("target", ["gguf_q8_0", "mlc_q4f16_1", "gptq"])
def test_a_disk_that_refuses_the_last_bytes_leaves_nothing(run, command, target):
    import resource

    checkpoint = Path(run(target=target, method="rtn")["checkpoint"])
    largest = max(file.stat().st_size for file in checkpoint.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest - 200, limits[1]))
    try:
        code, _, error = command(export, f"checkpoint={checkpoint}", f"target={target}", "out=copy")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert code == 1 and "Cannot write" in error
    assert not list(Path().glob("*copy*"))
