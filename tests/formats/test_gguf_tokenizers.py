"""A GGUF gives llama.cpp the source's token ids, or is refused before any block."""

import json
import random
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
from gguf_families import gemma_tokenizer, sentencepiece_rules
from gguf_families import save as save_family
from sentencepiece import sentencepiece_model_pb2
from test_gguf import llama_cpp, needs_llama_cpp
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import quant
import tiny
from quant.formats import open_model
from quant.formats.gguf.splitting import RULES
from quant.formats.gguf.vocabulary import vocabulary
from quant.formats.tokenizer_checks import probes
from quant.utils.console import Fallbacks

TEXT = (
    "He'S sure THEY'll pay $1234567.89 (camelCase, HTTPServer) to naïve users/\n/admins!\r\n\r\n"
    "  x\t= y+z;   猫が好きです。привет мир 2024年 🙂🙂 ...ok\n\n \n end "
)
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    + SPACES
)
RESPELLED = LLAMA3.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)", "'(?i:[sdmt]|ll|ve|re)")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)


@cache
def trained():
    """Its merges cross every boundary, so that each difference in splitting changes the ids."""
    rules = Tokenizer(models.BPE())
    rules.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    rules.decoder = decoders.ByteLevel()
    settings = {"special_tokens": ["<unk>", "<s>", "</s>", "<sep>"], "show_progress": False}
    settings["initial_alphabet"] = pre_tokenizers.ByteLevel.alphabet()
    pairs = [TEXT[start : start + 2] for start in range(len(TEXT))]
    rules.train_from_iterator(pairs, trainers.BpeTrainer(vocab_size=500, **settings))
    return rules.to_str()


def save(*expressions, ignore_merges=False, around=None, added=(), normalizer=None, **special):
    rules = Tokenizer.from_str(trained())
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in expressions or [LLAMA3]]
    rules.pre_tokenizer = pre_tokenizers.Sequence([*splits, rules.pre_tokenizer])
    rules.model.ignore_merges, rules.normalizer = ignore_merges, normalizer
    if around:
        ids = [("<s>", 1), ("</s>", 2), ("<sep>", 3)]
        rules.post_processor = processors.TemplateProcessing(around, special_tokens=ids)
    rules.add_tokens(list(added))
    folder = tiny.save("llama", Path("source"), vocab_size=512, num_hidden_layers=1)
    (folder / "chat_template.jinja").unlink()
    special = {"bos_token": "<s>", "eos_token": "</s>"} | special
    PreTrainedTokenizerFast(tokenizer_object=rules, **special).save_pretrained(folder)
    return folder


def keys_and_notes(folder):
    fallbacks = Fallbacks(quiet=True)
    keys = vocabulary(open_model(str(folder)), fallbacks)
    return keys, " ".join(note["message"] for note in fallbacks.records)


def in_llama_cpp(run, folder, text):
    checkpoint = run(folder, target="gguf_q8_0", method="rtn")["checkpoint"]
    return json.loads(llama_cpp("tokenize", checkpoint, text, "--ids").splitlines()[-1])


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_llama_cpp_splits_by_each_rule_as_its_expressions_do(run, rule):
    folder = save(*rule.expressions, ignore_merges=rule.ignores_merges)
    assert keys_and_notes(folder)[0]["pre"] == rule.name
    text = TEXT + "".join(random.Random(0).choices(TEXT, k=2000))
    text += "" if rule.caveat else "e\u0301\u0301x Éé яЯя"
    assert in_llama_cpp(run, folder, text) == AutoTokenizer.from_pretrained(folder).encode(text)


@pytest.mark.parametrize(
    ("expression", "ignore_merges", "name"),
    [
        (TEKKEN, True, "tekken"),
        (RESPELLED, True, "llama-bpe"),
        (LLAMA3.replace("{1,3}", ""), False, "qwen2"),
    ],
)
def test_a_rule_is_recognized_however_it_is_spelled(expression, ignore_merges, name):
    assert keys_and_notes(save(expression, ignore_merges=ignore_merges))[0]["pre"] == name


@pytest.mark.parametrize(
    ("expression", "settings", "message"),
    [
        (LLAMA3.replace(r"\p{L}+", r"\p{L}{1,24}"), {}, "splitting rules"),
        (LLAMA3.replace("|'ve", ""), {}, "splitting rules"),
        (LLAMA3.replace(r"[\r\n]*", r"[\r\n/]*"), {}, "splitting rules"),
        (LLAMA3, {"normalizer": normalizers.NFKC()}, "changes text by NFKC"),
        (LLAMA3, {"normalizer": normalizers.Strip()}, "changes text by Strip"),
        (LLAMA3, {"added": [AddedToken("<x>", rstrip=True)]}, "'<x>' has rstrip"),
        (LLAMA3, {"around": "<s> <sep> $A"}, r"ids \[1, 3\] before"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_before_any_block(run, expression, settings, message):
    with pytest.raises(quant.Refusal, match=message):
        run(save(expression, **settings), target="gguf_q8_0")
    assert not Path("out").exists()


def test_skipping_the_merges_matters_only_for_a_word_that_they_do_not_build():
    folder = save(TEKKEN, ignore_merges=False)
    document = json.loads((folder / "tokenizer.json").read_text())
    assert keys_and_notes(folder)[0]["pre"] == "tekken"
    document["model"]["vocab"]["zebra"] = len(document["model"]["vocab"])
    (folder / "tokenizer.json").write_text(json.dumps(document))
    with pytest.raises(quant.Refusal, match=r"ignore_merges=false.*'zebra'"):
        keys_and_notes(folder)


def test_composing_accents_gets_a_note():
    assert "NFC" in keys_and_notes(save(normalizer=normalizers.NFC()))[1]
    assert keys_and_notes(save())[1] == ""


def test_a_word_of_the_vocabulary_that_nfc_changes_is_no_reason_to_refuse():
    """Qwen3.5 has such words, among them this ideograph."""
    folder = save(LLAMA3.replace("{1,3}", ""), normalizer=normalizers.NFC())
    document = json.loads((folder / "tokenizer.json").read_text())
    [(word, _)] = pre_tokenizers.ByteLevel(False).pre_tokenize_str("\uf99f")
    vocab = document["model"]["vocab"]
    vocab[word] = len(vocab)
    (folder / "tokenizer.json").write_text(json.dumps(document))
    assert "\uf99f" in probes(AutoTokenizer.from_pretrained(folder))[1]
    assert keys_and_notes(folder)[0]["pre"] == "qwen2"


def test_a_chats_mark_may_swallow_space_unless_the_template_puts_one_there():
    marks = [AddedToken("<|end|>", rstrip=True, special=True)]
    template = "{%% for m in messages %%}{{ m.content }}<|end|>%s{%% endfor %%}"
    assert "keeps a message's" in keys_and_notes(save(added=marks, chat_template=template % ""))[1]
    with pytest.raises(quant.Refusal, match="has rstrip"):
        keys_and_notes(save(added=marks, chat_template=template % " "))


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("around", [None, "<s> $A", "</s> $A </s>", "<sep> $A <sep>"])
def test_llama_cpp_adds_the_same_tokens_at_both_ends(run, around):
    folder = save(ignore_merges=True, around=around)  # this rule adds a BOS unless told otherwise
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[7, 2])
    assert in_llama_cpp(run, folder, TEXT) == AutoTokenizer.from_pretrained(folder).encode(TEXT)


def test_a_token_at_the_end_alone():
    """`llama-tokenize` adds nothing unless the file has a BOS added, so it cannot show this."""
    keys, _ = keys_and_notes(save(around="$A </s>"))
    assert (keys["add_bos_token"], keys["add_eos_token"], keys["eos_token_id"]) == (False, True, 2)


def test_the_end_of_a_turn_stops_and_the_tokenizers_eos_keeps_its_place():
    template = "{% for m in messages %}{{ m.content }}<sep>{% endfor %}"
    folder = save(chat_template=template)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[7, 2])
    keys, _ = keys_and_notes(folder)
    assert [keys[f"{role}_token_id"] for role in ("eos", "eot", "eom")] == [2, 7, 3]


def with_runs_of_spaces():
    """As in Llama 2, they have low ids and the least score, so that they merge last."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(tiny.sentencepiece_model())
    for length in (4, 2):
        proto.pieces.insert(259, proto.SentencePiece(piece="▁" * length, score=-1e9))
    folder = tiny.save_as_old_llama(Path("source"))
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    return folder, sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())


def test_a_lone_sentencepiece_model_keeps_its_scores():
    folder, own = with_runs_of_spaces()
    scores = keys_and_notes(folder)[0]["scores"]
    assert scores[: len(own)] == [own.get_score(token) for token in range(len(own))]


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_gives_sentencepieces_own_ids(run):
    (folder, own), text = with_runs_of_spaces(), f"the  cat\n     sat   on {TEXT}"
    assert [n for n in in_llama_cpp(run, folder, text) if n != own.bos_id()] == own.encode(text)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(("family", "kind"), [("gemma4_text", "gemma4"), ("gemma3_text", "llama")])
def test_llama_cpp_reads_gemmas_tokenizers_alike(run, family, kind):
    tokenizer, text = gemma_tokenizer(), f"the  cat<turn|> sat<|channel>on {TEXT}"
    tokenizer.save_pretrained(folder := save_family(family))
    assert keys_and_notes(folder)[0]["model"] == kind
    assert in_llama_cpp(run, folder, text) == tokenizer.encode(text)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(("name", "strips"), [("tuned", True), ("Phi-3-tuned", False)])
def test_llama_cpp_swallows_space_after_phi3s_marks_whatever_the_folders_name(run, name, strips):
    rules = Tokenizer(models.BPE(**sentencepiece_rules(), byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    rules.normalizer = normalizers.Sequence(steps)
    rules.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    rules.add_special_tokens([AddedToken(mark, rstrip=strips) for mark in ("</s>", "<|user|>")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=rules, eos_token="<|endoftext|>")
    tokenizer.save_pretrained(folder := tiny.save("phi3", Path(name)))
    text = "<|user|>\n the cat</s> sat<|endoftext|> on"
    assert in_llama_cpp(run, folder, text) == tokenizer.encode(text)
