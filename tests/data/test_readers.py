"""Files as people save them read like the clean file, or are refused by name."""

import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quant import Refusal
from quant.data import decoding, readers
from quant.utils.console import Fallbacks

TEXTS = ["Café, naïve; déjà vu", 'She said "no"\nand left', "=1+1\tplain | bar"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(name, data, column=None, encoding=None):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(readers.file_corpus(Path(name), column, encoding, Fallbacks()).documents())


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return out.getvalue()


ROWS = [["id", "text"], *enumerate(TEXTS)]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(encoding, ending):
    def saved(text):
        return text.replace("\n", ending).encode(encoding)

    assert read("a.csv", saved(table(ROWS))) == TEXTS
    assert read("a.jsonl", saved(LINES)) == TEXTS
    assert read("a.txt", saved("\n".join(TEXTS) + "\n")) == ["\n".join(TEXTS)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("A.CSV", table([["ID", " Text "], *ROWS[1:]], delimiter=";")),
        ("a.tsv", table(ROWS, delimiter="\t")),
        ("a.csv", "sep=;\n" + table(ROWS, delimiter=";")),
        ("a.csv", table([["My export, final"], [], ROWS[0], ["", ""], *ROWS[1:], []])),
        ("a.csv", table([[*row, "", ""] for row in ROWS], quoting=csv.QUOTE_ALL)),
        ("a.csv", table([["text"], *zip(TEXTS, strict=True)], delimiter=";")),
        ("a.jsonl", "\n\n" + LINES.replace("}\n", "}\n\n") + '{"text": null}'),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", LINES),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"text": TEXTS, "id": [1, 2, 3]})),
        ("a.jsonl", json.dumps({"version": 1, "data": [{"Text": t} for t in TEXTS]}, indent=2)),
    ],
)
def test_layouts(name, data):
    assert read(name, data) == TEXTS


def test_parquet_under_an_awkward_name():
    path = Path("my [best] data.parquet")
    pq.write_table(pa.table({"n": [1, 2, 3, 4], "prose": [*TEXTS, None]}), path)
    assert read(path, path.read_bytes(), column="prose") == TEXTS


def test_chats_and_pairs():
    share_gpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    pair = {"prompt": CHAT[:1], "completion": CHAT[1:]}
    rows = [{"messages": CHAT}, {"conversations": share_gpt}, CHAT, pair]
    assert read("a.jsonl", "\n".join(map(json.dumps, rows))) == [CHAT] * 4
    alpaca = {"instruction": "a", "input": "", "output": "b"}
    assert read("b.json", json.dumps([alpaca])) == ["a\nb"]


def test_chats_as_people_write_them():
    capitals = [{"Role": "User", "Content": "Hi"}, {"role": " ASSISTANT ", "content": "Hello"}]
    share_gpt = [{"from": "Human", "value": "Hi"}, {"from": "GPT", "value": "Hello"}]
    assert read("a.json", json.dumps([capitals, share_gpt])) == [CHAT] * 2
    assert read("a.csv", table([["id", "messages"], [1, json.dumps(CHAT)]])) == [CHAT]
    [[message]] = read("b.json", json.dumps([{"role": "Narrator", "content": "a\r\nb\ud83d"}]))
    assert message == {"role": "Narrator", "content": "a\nb?"}


def test_a_named_encoding():
    assert read("a.txt", "Привет, мир".encode("cp1251"), encoding="cp1251") == ["Привет, мир"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.txt", "café\n".encode() * 200_000 + b"\xff", "not valid utf-8 at line 200001"),
        ("a.txt", b"PK\x03\x04\0\0\0\0", "not text"),
        ("a.xlsx", "x", "Export"),
        ("a.jsonl", LINES + '{"text": "cut', "line 4"),
        ("a.jsonl", '{"a": "x", "b": "y"}', "it has a, b"),
        ("a.jsonl", '{"text": 3}', "holds int"),
        ("a.jsonl", LINES + '{"id": 3}', "Row 4 .* no field named text"),
        ("a.jsonl", '[{"role": "user", "text": "Hi"}]', "no content; it has role, text"),
        ("a.json", "[" * 100_000, "nests too deeply"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "Copy it again"),
        ("a.csv", "a,b\n1,2\n", "dataset.column"),
        ("a.csv", "id,kind,review\n1,article,good\n2,blog,bad\n", "dataset.column"),
        ("a.csv", 'text\n"Hi," she said\n', "after its quote"),
        ("a.jsonl", '{"review": "good", "tags": ["x"]}\n' * 2, "it has review, tags"),
        ("a.json", '{"review": "good", "tags": ["x"]}', "it has review, tags"),
        ("a.json", '{"question": "Who?", "answer": ["Bob"]}', "holds list"),
        ("a.csv", "id,text\n1,one, two\n", "line 2"),
        ("a.csv", 'id,text\n1,"open\n2,two\n', "double quotes"),
        ("a.parquet", "no", "Cannot read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(name, data, message):
    with pytest.raises(Refusal, match=message):
        read(name, data)


def test_the_size_limit_holds_after_unpacking(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_BYTES", 1000)
    with pytest.raises(Refusal, match="unpacks to over"):
        read("a.txt.gz", gzip.compress(b"a" * 2000))


@pytest.mark.parametrize(
    "array", [np.zeros((2, 4)), np.zeros(8, int), np.zeros((0, 4), int), np.array([[{}, {}]])]
)
def test_token_files_of_the_wrong_kind(array):
    np.save("ids.npy", array)
    with pytest.raises(Refusal, match=r"\[windows, length\]"):
        readers.read_token_ids(Path("ids.npy"))


printable = st.text(
    st.characters(exclude_categories=["C"]) | st.sampled_from('\n",;\t'), min_size=1
)


@given(st.lists(printable.filter(str.strip).map(str.strip), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_survives_a_table(texts, delimiter):
    assert read("a.csv", table([["id", "text"], *enumerate(texts)], delimiter=delimiter)) == texts


json_values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["text", "role", "x"]), inner),
)


@given(st.sampled_from(["a.txt", "a.csv", "a.json"]), st.binary() | json_values.map(json.dumps))
def test_anything_is_read_or_refused(name, data):
    try:
        documents = read(name, data)
    except Refusal as refusal:
        assert name in str(refusal)
    else:
        assert documents
        assert all(document and isinstance(document, str | list) for document in documents)
