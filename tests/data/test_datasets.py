"""Saved datasets, guessed encodings, large texts, and the tokens that the first release made."""

import json
import random
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors
from transformers import LlamaTokenizer

import tiny
from quant import Refusal
from quant.cli.overrides import compose
from quant.config import RunConfig
from quant.data import corpus, decoding, json_stream, readers, spool
from quant.data.calibration import load_calibration
from quant.data.evaluation import load_test_sets
from quant.data.windows import encode_in_pieces
from quant.formats import open_spec
from quant.utils.console import Fallbacks

DOCUMENTS = tiny.documents()
POLISH = "Wczoraj byłem w Łodzi i kupiłem książkę o pięknych miastach, które leżą nad rzeką. " * 60


@pytest.fixture(scope="module")
def model(llama):
    return open_spec(str(llama))


def configured(path, **settings):
    usual = {"model": "-", "dataset.path": path, "nsamples": 4, "seqlen": 32, "eval.seqlen": 32}
    return compose("run", RunConfig, usual | {"eval.datasets": [path]} | settings)


@pytest.fixture
def calibration(model):
    def load(path, as_released=False, notes=None, **settings):
        config = configured(path, **settings)
        return load_calibration(config, model, 64, notes or Fallbacks(), as_released)

    return load


def json_lines(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read(path):
    notes = Fallbacks()
    documents = readers.file_corpus(Path(path), None, None, notes).documents()
    return list(documents), [note["message"] for note in notes.records]


def test_saved_datasets_and_arrow_files(calibration, model):
    whole = datasets.Dataset.from_dict({"id": range(120), "text": DOCUMENTS})
    whole.save_to_disk("one", num_shards=3)
    datasets.load_from_disk("one").map(lambda row: {"text": "in the folder's cache"})
    datasets.DatasetDict(train=whole, test=whole.select(range(60, 120))).save_to_disk("both")
    whole.to_pandas().to_feather("a.arrow")
    expected = calibration(json_lines(DOCUMENTS)).fingerprint
    for path in ("one", "both", "both/train", "both/train/data-00000-of-00001.arrow", "a.arrow"):
        assert calibration(path).fingerprint == expected, path
    assert calibration("one", dataset="hub").fingerprint == expected
    half = calibration(json_lines(DOCUMENTS[60:])).fingerprint
    assert calibration("both", **{"dataset.split": "test"}).fingerprint == half
    with pytest.raises(Refusal, match=r"dataset\.split to one of train, test"):
        calibration("both", **{"dataset.split": "dev"})

    config = configured("both", **{"eval.datasets": ["both", "both:train", "one", "rows.jsonl"]})
    scored = {
        k: v.windows.tolist() for k, v in load_test_sets(config.eval, model, Fallbacks()).items()
    }
    assert scored["both:test"] == scored["rows"] != scored["both:train"] == scored["one"]

    shard = Path("one/data-00001-of-00003.arrow")
    shard.write_bytes(shard.read_bytes()[:999])
    with pytest.raises(Refusal, match=f"Cannot read {shard}"):
        calibration("one")
    shard.unlink()
    with pytest.raises(Refusal, match=f"lacks {shard.name}"):
        calibration("one")


def test_a_dataset_over_the_size_limit_is_read_in_part(monkeypatch):
    datasets.Dataset.from_dict({"text": DOCUMENTS}).save_to_disk("saved", num_shards=3)
    monkeypatch.setattr(readers, "MAX_BYTES", 100)
    assert read("saved") == (DOCUMENTS[:40], ["Only the first 1 of 3 files of saved are read."])


@pytest.mark.parametrize("path", ["a.txt", "a.npy"])
@pytest.mark.parametrize("key", ["column", "split", "subset"])
def test_a_setting_that_does_not_apply_is_noted(calibration, path, key):
    Path("a.txt").write_text(" ".join(DOCUMENTS), encoding="utf-8")
    np.save("a.npy", np.ones((4, 32), int))
    calibration(path, notes=(notes := Fallbacks()), **{f"dataset.{key}": "other"})
    [note] = notes.records
    assert note["message"].startswith(f"dataset.{key} does not apply")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("plain text\n" * 500 + "it’s plain text\n" * 2, "cp1252"),
        ("Die Größe der Straße ist für die Bürger nicht wichtig. " * 60, "cp1252"),
        ("Вчера я купил книгу о городах, которые стоят на реке. " * 60, "cp1251"),
        ("昨天我去了北京，买了一本关于城市的书。" * 60, "gb18030"),
        ("昨日は東京で本を買いました。" * 60, "cp932"),
        ("plain text\n" * 100_000 + "Un café à côté de l'hôtel, très animé. " * 60, "cp1252"),
    ],
    ids=lambda value: value[:9],
)
def test_a_guessed_encoding_is_right_and_noted(text, encoding):
    Path("a.txt").write_text(text, encoding=encoding)
    documents, [note] = read("a.txt")
    assert documents == [text.strip()]
    assert "dataset.encoding" in note


@pytest.mark.parametrize(
    "text",
    [
        "plain",
        "ÀÉÎÕÜ éèêë ┌──┐",
        "書 " * 300_000 + "書",
        "\x1b[1mbold\x1b[0m",
        '<meta charset="cp1251"> café',
    ],
    ids=len,
)
def test_utf_8_gets_no_note(text):
    Path("a.txt").write_text(text, encoding="utf-8")
    assert read("a.txt") == ([text], [])


@given(st.text("é😀a \r\n\x1a"), st.sampled_from(["utf-8", "utf-16"]), st.integers(1, 5))
def test_blocks_may_end_anywhere(text, encoding, size):
    Path("a.txt").write_bytes(text.encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "BLOCK_BYTES", size)
        found = "".join(decoding.read_text(Path("a.txt"), encoding))
    assert found == text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


json_values = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('ab"\\'), inner),
    max_leaves=12,
)


@given(st.lists(json_values), st.integers(1, 40), st.sampled_from([None, 2]))
def test_streamed_json_is_what_was_written(values, size, indent):
    text = "\n".join(json.dumps(value, indent=indent) for value in values)
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "LARGE", 4)
        found = list(json_stream.json_values(chunks, Path("a.json")))
    assert json.dumps(found, default=list) == json.dumps(values)


def test_a_mistake_deep_in_a_large_array_is_named_by_its_line(monkeypatch):
    monkeypatch.setattr(json_stream, "LARGE", 100)
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 64)
    lines = json.dumps(DOCUMENTS, indent=1).splitlines()
    lines[99] = lines[99].removesuffix(",")
    Path("a.json").write_text("\n".join(lines))
    with pytest.raises(Refusal, match="at line 101"):
        read("a.json")


@pytest.mark.parametrize("kind", ["bytes", "with an end token", "sentencepiece"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(monkeypatch, kind):
    monkeypatch.setattr(corpus, "PIECE", 300)
    monkeypatch.setattr("quant.data.windows.CONTEXT", 60)
    tokenizer = tiny.tokenizer()
    if kind == "sentencepiece":
        Path("tokenizer.model").write_bytes(tiny.sentencepiece_model())
        tokenizer = LlamaTokenizer.from_pretrained(".", add_bos_token=True)
    elif kind == "with an end token":
        around = processors.TemplateProcessing(
            "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
        )
        tokenizer.backend_tokenizer.post_processor = around
    awkward = ["\n\n\n", "   ", "</s>", "1234567" * 40, "thecat" * 200, "日本語" * 300, " " * 200]
    rng = random.Random(0)
    text = "".join(document + rng.choice(awkward) for document in DOCUMENTS)
    runs = list(encode_in_pieces(tokenizer, [text]))
    assert [token for run in runs for token in run] == tokenizer(text).input_ids
    assert len(runs) > len(text) / 1000


LARGE_FILES = ["a.jsonl", "a.json", "wrapped.json", "columns.json", "a.csv"]


@pytest.mark.parametrize(
    "name", ["a.txt", *(pytest.param(name, marks=pytest.mark.slow) for name in LARGE_FILES)]
)
def test_memory_does_not_grow_with_the_file(calibration, model, monkeypatch, name):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 2**16)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 2**16)
    monkeypatch.setattr(json_stream, "LARGE", 2**16)
    frame = pd.DataFrame({"text": [" ".join(DOCUMENTS)] * 600})
    save = {
        "a.txt": lambda: "\n".join(frame.text),
        "a.jsonl": lambda: frame.to_json(orient="records", lines=True),
        "a.json": lambda: frame.to_json(orient="records"),
        "wrapped.json": lambda: frame.to_json(orient="table"),
        "columns.json": frame.to_json,
        "a.csv": frame.to_csv,
    }
    size = Path(name).write_text(save[name](), encoding="utf-8")
    config = configured(name, **{"eval.windows": 2})
    calibration(json_lines(DOCUMENTS))  # which imports what is needed
    tracemalloc.start()
    try:
        windows = load_calibration(config, model, 64, Fallbacks()).windows
        [scored] = load_test_sets(config.eval, model, Fallbacks()).values()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 2
    assert windows.shape == (4, 32)
    assert scored.windows.flatten().tolist() == model.tokenizer(frame.text[0]).input_ids[:64]


def save_released_file(name):
    chats = [{"messages": [{"role": "user", "content": text}]} for text in DOCUMENTS]
    parts = [[{"role": "user", "content": [{"type": "text", "text": t}]}] for t in DOCUMENTS]
    texts = [{"text": text, "messages": None} for text in DOCUMENTS]
    if name == "long.txt":
        Path(name).write_text("\n".join(DOCUMENTS * 12), encoding="utf-8")
    elif name == "latin2.txt":
        Path(name).write_text(POLISH, encoding="iso8859_2")
    elif name == "printed.csv":
        pd.DataFrame(chats).to_csv(name, lineterminator="\n")
    else:
        mixed = texts + [chat | {"text": None} for chat in chats]
        rows = {"texts.jsonl": texts, "chats.jsonl": chats, "parts.jsonl": parts}
        json_lines(rows.get(name, mixed), name)


RELEASED = {  # the fingerprints that commit 7fe0cd7 gives, and whether it read the file correctly
    "long.txt": ("32e04b1d9b30d50f27588a0881e04af6", True),
    "texts.jsonl": ("f05004eb2f29cf510d22559f2357c681", True),
    "chats.jsonl": ("ce18c034bf6ef658872e07e9159dedfc", True),
    "latin2.txt": ("c708056f7012e09d6bb92a98fe8ae661", False),
    "printed.csv": ("d5430703c3eec886000be687ebf21575", False),
    "parts.jsonl": ("2c9a88d6bf5349a947ad6814298a0bb5", False),
    "mixed.jsonl": ("f05004eb2f29cf510d22559f2357c681", False),
}


@pytest.mark.parametrize("name", RELEASED)
def test_the_first_releases_tokens_can_be_made_again(calibration, name):
    fingerprint, was_right = RELEASED[name]
    save_released_file(name)
    then, now = calibration(name, as_released=True), calibration(name)
    assert then.fingerprint == fingerprint
    assert (now.fingerprint == fingerprint) == was_right
    assert now.recipe == then.recipe != calibration(name, seed=1).recipe
