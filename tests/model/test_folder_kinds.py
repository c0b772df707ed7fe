"""Intact folders of other kinds, or with leftovers: each is read, or refused as what it is."""

import codecs
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

import naive
import quant
import tiny
from damage import UP, change_tensors, changed, other_config
from quant import Refusal
from quant.formats import open_float
from quant.formats.side_files import carried_config, folder_notes, side_contents, side_files

TOKENS = torch.arange(5, 37)[None]
CHAT = [{"role": "user", "content": "the cat"}]


@pytest.fixture
def folder(llama):
    return shutil.copytree(llama, Path("source"))


def opened(folder):
    return open_float(str(folder), "cpu", "auto", "auto", False)


def notes(source):
    return " ".join(message for _, message in folder_notes(source))


def renamed(how):
    def change(state):
        for name in list(state):
            state[how(name)] = state.pop(name)

    return lambda folder: change_tensors(folder, change)


def holding(*removed, **files):
    """Remove some files, and write others; `_` in a keyword's end stands for a dot."""

    def change(folder):
        for name in removed:
            (folder / name).unlink()
        for name, text in files.items():
            (folder / ".".join(name.rsplit("_", 1))).write_text(text)

    return change


def adapter(*removed):
    def change(folder):
        holding("model.safetensors", *removed, adapter_config_json="{}")(folder)
        tensors = {f"base_model.model.{UP}.lora_A.weight": torch.ones(4, 64)}
        save_file(tensors, folder / "adapter_model.safetensors")

    return change


def saved_as(kind, family="llama", **changes):
    def change(folder):
        kind.from_config(tiny.model(family, **changes).config).save_pretrained(folder)

    return change


def both(*changes):
    return lambda folder: [change(folder) for change in changes]


OWN_CODE = other_config(auto_map={"AutoModelForCausalLM": "modeling_mine.MineForCausalLM"})
KINDS = {
    "adapter": (adapter("config.json"), "PEFT adapter"),
    "adapter with a config": (adapter(), "PEFT adapter"),
    "unmerged adapter": (changed(f"{UP}.lora_A.weight", lambda _: torch.ones(4, 64)), "PEFT"),
    "classifier": (saved_as(AutoModelForSequenceClassification), "classifier.*score.weight"),
    "tied tagger": (
        saved_as(AutoModelForTokenClassification, "gpt2"),
        "classifier.*classifier.weight",
    ),
    "backbone": (saved_as(AutoModel), "no LM head.*embedding model"),
    "sentence-transformers": (holding(modules_json="[]"), "embedding model"),
    "encoder": (saved_as(AutoModelForMaskedLM, "bert"), "encoder"),
    "bidirectional": (other_config(is_causal=False), "bidirectional"),
    "T5": (lambda f: AutoConfig.for_model("t5").save_pretrained(f), "encoder-decoder"),
    "ViT": (lambda f: AutoConfig.for_model("vit").save_pretrained(f), "decoder-only"),
    "own weights": (both(OWN_CODE, changed("gate", lambda _: torch.ones(1))), "own modelling code"),
    "own names": (both(OWN_CODE, renamed(lambda n: n.replace("up_", "u_"))), "own modelling code"),
    "other names": (renamed(lambda name: f"trainer.net.{name}"), "named trainer.net"),
    "other config": (other_config(vocab_size=321), "does not describe these weights"),
    "TensorFlow": (holding("model.safetensors", tf_model_h5=""), "only TensorFlow"),
    "Meta's format": (holding("config.json", params_json="{}"), "Meta's or Mistral's"),
    "two models": (holding("model.safetensors", a_pt="", b_pt=""), "several sets.*a.pt, b.pt"),
    "bitsandbytes": (
        both(
            other_config(quantization_config={"load_in_8bit": True}),
            changed(f"{UP}.weight", torch.Tensor.char),
        ),
        "as bitsandbytes",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_another_kind_of_folder_is_named_and_not_called_damaged(folder, kind):
    change, message = KINDS[kind]
    change(folder)
    with pytest.raises(Refusal, match=message) as refusal:
        opened(folder)
    assert "again" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["adapter with a config", "classifier", "encoder"])
def test_the_doctor_finds_no_damage_in_another_kind(folder, kind):
    change, message = KINDS[kind]
    change(folder)
    with pytest.raises(Refusal, match=message):
        quant.diagnose(folder, device="cpu")


@pytest.mark.parametrize(
    "wrap",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        "_orig_mod.module.{}".format,
        "base_model.model.{}".format,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp."),
    ],
)
def test_the_prefixes_of_wrappers_are_dropped(folder, wrap):
    renamed(wrap)(folder)
    assert opened(folder).weights.unused == []
    assert torch.equal(quant.load(folder, "cpu")(TOKENS).logits, tiny.model("llama")(TOKENS).logits)


@pytest.mark.slow
def test_a_wrapped_model_gives_the_checkpoint_of_the_bare_one(run, llama, folder):
    renamed("module.{}".format)(folder)
    compiled = torch.compile(tiny.model("llama"), backend="eager")
    expected, *found = (
        naive.tensors(run(model, None, method="rtn", out=f"out-{n}", **more)["checkpoint"])
        for n, (model, more) in enumerate(
            [(llama, {}), (folder, {}), (compiled, {"tokenizer": tiny.tokenizer()})]
        )
    )
    torch.testing.assert_close(found, [expected] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        other_config(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}),
        other_config(quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32}),
        other_config(quantization_config={"quant_method": "fp8"}),
        other_config(quantization={"bits": 4, "group_size": 64}),
        holding(quantize_config_json='{"bits": 4, "group_size": 128}'),
        holding(quant_config_json='{"w_bit": 4, "zero_point": true}'),
    ],
)
def test_stale_quantization_settings_are_ignored_with_a_note(folder, change):
    change(folder)
    source = opened(folder)
    assert "stale" in notes(source)
    assert "quant" not in json.dumps([*carried_config(source), *side_contents(source)])
    assert torch.equal(quant.load(folder, "cpu")(TOKENS).logits, tiny.model("llama")(TOKENS).logits)


def test_only_files_that_are_true_of_the_checkpoint_are_copied(run, folder, text_file):
    private = ["private.txt", "train.jsonl", "notice_board.txt", "trainer_state.json", "train.py"]
    stale = ["adapter_config.json", "recipe.yaml", "modeling_mine.py", "eval_results.json"]
    kept = ["LICENSE.txt", "USE_POLICY.md", "Notice", "preprocessor_config.json", "helper.py"]
    for name in [*private, *stale, *kept]:
        (folder / name).write_text("{}")
    shutil.copy(text_file, folder / "private.txt")
    (folder / "tokenization_mine.py").write_text("from .helper import x\nopen('sprung', 'w')")
    own_tokenizer = {"AutoTokenizer": ["tokenization_mine.Mine", None]}
    tiny.edit_json(folder / "tokenizer_config.json", auto_map=own_tokenizer)
    OWN_CODE(folder)
    tiny.edit_json(folder / "config.json", architectures=["MineForCausalLM"])

    results = run(folder, folder / "private.txt")
    written = {path.name for path in Path(results["checkpoint"]).iterdir()}
    assert written.isdisjoint([*private, *stale]) and written >= {*kept, "tokenization_mine.py"}
    assert side_files(opened(folder))[1] == sorted([*private, *stale])
    said = " ".join(note["message"] for note in results["fallbacks"])
    assert "MineForCausalLM, in auto_map) is not run" in said and "adapter beside" in said
    config = json.loads(Path(results["checkpoint"], "config.json").read_text())
    assert (config.get("auto_map"), config["architectures"]) == (None, ["LlamaForCausalLM"])
    assert not Path("sprung").exists()


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_serves_where_the_tokenizer_has_none(folder, name):
    (folder / name).write_text(json.dumps({"chat_template": "the processor's"}))
    assert opened(folder).tokenizer.chat_template == tiny.TEMPLATE
    (folder / "chat_template.jinja").unlink()
    source = opened(folder)
    assert source.tokenizer.apply_chat_template(CHAT, tokenize=False) == "the processor's"
    assert name in side_contents(source)


@pytest.mark.slow
def test_a_processors_template_does_not_rename_a_run_with_self_calibration(run, folder):
    (folder / "chat_template.jinja").unlink()
    before = run(folder, "self", dry_run=True)["identity"]
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert run(folder, "self", dry_run=True)["identity"] == before


def written_out(source):
    out = Path("copied")
    out.mkdir()
    for name, data in side_contents(source).items():
        (out / name).write_bytes(data)
    return out


def test_tokenizer_files_that_disagree_are_named_and_reconciled(folder):
    assert notes(opened(folder)) == ""
    (folder / "tokenizer.model").write_bytes(tiny.sentencepiece_model())
    holding(vocab_json='{"a": 250}', merges_txt="", added_tokens_json='{"<x>": 310}')(folder)
    holding(special_tokens_map_json='{"eos_token": "<unk>"}')(folder)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="old", add_bos_token=False)
    source = opened(folder)
    for words in ("tokenizer.model gives", "vocab.json gives 1 ", "'<x>' the id 310", "eos_token"):
        assert words in notes(source)
    out = written_out(source)
    assert not {"tokenizer.model", "vocab.json", "merges.txt"} & {p.name for p in out.iterdir()}
    stated = json.loads((out / "tokenizer_config.json").read_text())
    assert (stated["chat_template"], stated["add_bos_token"]) == (tiny.TEMPLATE, True)
    theirs, saved = (AutoTokenizer.from_pretrained(each) for each in (folder, out))
    assert stated["eos_token"] == saved.eos_token == theirs.eos_token
    assert saved("the <x> cat") == theirs("the <x> cat")


def test_a_sentencepiece_model_beside_its_own_conversion_is_kept(tmp_path):
    folder = tiny.save_as_old_llama(tmp_path / "source")
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    source = opened(folder)
    assert notes(source) == "" and {"tokenizer.json", "tokenizer.model"} <= {*side_contents(source)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_with_a_byte_order_mark_read_like_plain_ones(folder, llama, encoding):
    for path in folder.iterdir():
        if path.suffix in (".json", ".jinja"):
            path.write_text(path.read_text(encoding="utf-8"), encoding=encoding)
    source, plain = opened(folder), opened(llama)
    assert source.fingerprint == plain.fingerprint
    assert source.tokenizer.apply_chat_template(CHAT) == plain.tokenizer.apply_chat_template(CHAT)
    assert side_contents(source) == side_contents(plain)
    assert not side_contents(source)["tokenizer.json"].startswith(codecs.BOM_UTF8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_key_value_heads": 0}, "num_key_value_heads=0 must be positive"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3 must divide num_attention_heads=4"),
        ({"num_attention_heads": 0, "head_dim": None}, "num_attention_heads=0 must be positive"),
        ({"num_hidden_layers": 0}, "num_hidden_layers=0"),
        ({"attention_dropout": 2.0}, "attention_dropout=2.0 must be from 0 to 1"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps=-1.0"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "rope_theta=0"),
        ({"hidden_act": "swoosh"}, "does not know hidden_act=swoosh"),
        ({"pad_token_id": 320}, "pad_token_id=320 must be below vocab_size=320"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window=0"),
        ({"model_type": "gemma2", "sliding_window": None}, "sliding_window is null"),
        ({"model_type": "qwen3_moe", "num_experts_per_tok": -1}, "num_experts_per_tok=-1"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "from 1 to num_local_experts=8"),
    ],
)
def test_an_impossible_config_is_refused_by_its_key(folder, changes, message):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(Refusal, match=message):
        quant.load(folder, "cpu")


def test_mistakes_of_editing_by_hand(folder):
    tiny.edit_json(folder / "generation_config.json", eos_token_id=["2", 7])
    assert quant.load(folder, "cpu").generation_config.eos_token_id == [2, 7]
    tiny.edit_json(folder / "tokenizer_config.json", model_max_length="2048")
    with pytest.raises(Refusal, match="model_max_length='2048'"):
        _ = opened(folder).tokenizer
    (folder / "tokenizer.json").write_text('{"version": "1.0",}')
    with pytest.raises(Refusal, match=r"tokenizer\.json: Expecting"):
        _ = opened(folder).tokenizer


def test_a_key_that_the_model_never_reads_may_hold_anything(gpt2):
    folder = shutil.copytree(gpt2, Path("source"))
    tiny.edit_json(folder / "config.json", num_key_value_heads=3, head_dim=0)
    assert torch.equal(quant.load(folder, "cpu")(TOKENS).logits, quant.load(gpt2)(TOKENS).logits)


def test_a_null_epsilon_is_refused_by_its_key():
    folder = tiny.save("falcon", Path("falcon"))
    tiny.edit_json(folder / "config.json", layer_norm_epsilon=None)
    with pytest.raises(Refusal, match="layer_norm_epsilon"):
        quant.load(folder, "cpu")


def test_missing_weights_are_named_when_the_config_has_no_dtype(folder, run):
    tiny.edit_json(folder / "config.json", dtype=None)
    (folder / "model.safetensors").unlink()
    with pytest.raises(Refusal, match="weights"):
        run(folder)
