"""Windows from every source of text, the Hub's included."""

import gzip
import io
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub.constants import HF_HUB_CACHE

import tiny
from quant import Refusal
from quant.data import calibration as calibration_module
from quant.data.chats import Chat
from quant.data.corpus import Corpus
from quant.data.named import CORPORA
from quant.data.templates import ChatTemplate
from quant.data.windows import packed_windows, paper_windows
from quant.utils.cache import load_tensors, tensor_digest

DOCUMENTS = tiny.documents()
C4_SHARD = "en/c4-train.00000-of-01024.json.gz"


def corpus(documents, continuous=False):
    return Corpus("test", "", lambda: documents, continuous=continuous)


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(column):
    out = io.BytesIO()
    pq.write_table(pa.table({column: DOCUMENTS}), out)
    return out.getvalue()


def fingerprint(results):
    return results["calibration"]["fingerprint"]


@pytest.fixture(autouse=True)
def no_earlier_downloads():
    yield
    shutil.rmtree(HF_HUB_CACHE, ignore_errors=True)


@pytest.mark.parametrize(("bos", "eos"), [(True, True), (False, True), (False, False)])
def test_short_documents_are_packed_with_whatever_tokens_exist(bos, eos):
    tokenizer = tiny.tokenizer(bos, eos)
    windows = packed_windows(corpus(DOCUMENTS), ChatTemplate(tokenizer), 6, 100, seed=0)
    assert windows.shape == (6, 100)
    assert bool((windows[:, 0] == 1).all()) == bos
    assert bool((windows == 2).any()) == eos
    assert not (windows == 0).any()
    assert len(windows.unique(dim=0)) == 6
    assert torch.equal(
        windows, packed_windows(corpus(DOCUMENTS), ChatTemplate(tokenizer), 6, 100, seed=0)
    )
    assert not torch.equal(
        windows, packed_windows(corpus(DOCUMENTS), ChatTemplate(tokenizer), 6, 100, seed=1)
    )


@pytest.mark.parametrize("continuous", [False, True])
def test_paper_sampling_makes_the_papers_draws(continuous):
    tokenizer = tiny.tokenizer()
    length = 200 if continuous else 77
    documents = [text for text in DOCUMENTS if len(tokenizer(text).input_ids) != length]
    random.seed(3)
    expected = []
    while len(expected) < 5:
        if continuous:
            text = "\n\n".join(documents)
        else:
            text = documents[random.randint(0, len(documents) - 1)]
        ids = tokenizer(text).input_ids
        if len(ids) >= length:
            start = random.randint(0, len(ids) - length - 1)
            expected.append(ids[start : start + length])
    windows = paper_windows(
        corpus(documents, continuous), ChatTemplate(tokenizer), 5, length, seed=3
    )
    assert windows.tolist() == expected


def test_paper_sampling_ends_at_and_beyond_the_longest_document():
    tokenizer = tiny.tokenizer()
    ids = tokenizer(DOCUMENTS[0]).input_ids
    assert paper_windows(
        corpus(DOCUMENTS[:1]), ChatTemplate(tokenizer), 1, len(ids), 0
    ).tolist() == [ids]
    with pytest.raises(Refusal, match="sampling=pack"):
        paper_windows(corpus(DOCUMENTS[:1]), ChatTemplate(tokenizer), 1, len(ids) + 1, 0)


def test_chats_go_through_the_template():
    turns = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog"}]
    chat = Chat(turns)
    tokenizer = tiny.tokenizer()
    [window] = packed_windows(corpus([chat] * 2), ChatTemplate(tokenizer), 1, 40, 0)
    assert tokenizer.decode(window).startswith("<s>user: the cat</s><s>assistant: a dog</s><s>user")
    tokenizer.chat_template = None
    with pytest.raises(Refusal, match="no chat template"):
        packed_windows(corpus([chat]), ChatTemplate(tokenizer), 1, 8, 0)


def test_c4_is_one_shard_and_serves_again_without_the_hub(run, hub):
    other = "en/c4-train.00001-of-01024.json.gz"
    shard = gzip.compress(json_lines(DOCUMENTS))
    hub.add("dataset", "allenai/c4", {C4_SHARD: shard, other: shard})
    first = run(calibration="c4", dry_run=True)
    asked = {path for path in hub.requests if "c4" in path}
    assert asked == {f"/datasets/allenai/c4/resolve/main/{C4_SHARD}"}
    assert fingerprint(first) == fingerprint(run(calibration=DOCUMENTS, dry_run=True))
    hub.reset()
    assert fingerprint(run(calibration="c4", dry_run=True)) == fingerprint(first)


@pytest.mark.parametrize("name", ["wikitext2", "wikitext", "ptb"])
def test_joined_corpora_from_the_hub(run, hub, name):
    spec = CORPORA["ptb" if name == "ptb" else "wikitext2"]
    hub.add("dataset", spec.repo, {spec.files["train"]: parquet(spec.column)})
    ours = run(calibration=name, dry_run=True)
    joined = run(calibration=[spec.joiner.join(DOCUMENTS)], dry_run=True)
    assert fingerprint(ours) == fingerprint(joined)
    assert any("refs/convert/parquet" in path for path in hub.requests) == (name == "ptb")


def test_any_hub_dataset(run, hub):
    hub.add("dataset", "someone/prose", {"train.jsonl": json_lines(DOCUMENTS)})
    ours = run(calibration="hub", dry_run=True, **{"dataset.path": "someone/prose"})
    assert fingerprint(ours) == fingerprint(run(calibration=DOCUMENTS, dry_run=True))
    with pytest.raises(Refusal, match=r"dataset\.split"):
        run(calibration="hub", **{"dataset.path": "someone/prose", "dataset.split": "nope"})
    with pytest.raises(Refusal, match="someone/else"):
        run(calibration="hub", **{"dataset.path": "someone/else"})


def test_the_cache_goes_by_content(run, monkeypatch):
    shard = Path("mirror/allenai/c4", C4_SHARD)
    shard.parent.mkdir(parents=True)
    monkeypatch.setenv("QUANT_DATA_DIR", "mirror")
    seen = []
    for texts in (DOCUMENTS[:60], DOCUMENTS, DOCUMENTS[:60]):
        shard.write_bytes(gzip.compress(json_lines(texts), mtime=0))
        seen.append(fingerprint(run(calibration="c4", dry_run=True)))
        if len(seen) == 2:
            monkeypatch.setattr(calibration_module, "packed_windows", None)
    assert seen[0] == seen[2] != seen[1]


def test_only_defaults_fall_back(run):
    with pytest.raises(Refusal, match=r"QUANT_DATA_DIR.*dataset\.path.*dataset=self"):
        run(calibration="c4")
    with pytest.raises(Refusal, match="Cannot get wikitext2"):
        run(**{"eval.datasets": ["wikitext2"]})
    results = run(calibration=None, eval="default", **{"eval.windows": 2})
    assert (results["calibration"]["dataset"], results["calibration"]["tokens"]) == ("self", 256)
    assert list(results["eval"]) == ["pydoc"]
    assert {"dataset", "eval"} <= {note["kind"] for note in results["fallbacks"]}


def test_self_sampling_is_seeded(run):
    def sampled(out, seed):
        shutil.rmtree("cache", ignore_errors=True)
        run(calibration="self", seed=seed, out=out)
        return load_tensors(Path(out, "journal/text-0000.safetensors"))[0]["windows"].tolist()

    assert sampled("first", 0) == sampled("again", 0) != sampled("other", 1)


def test_token_ids_are_used_as_given(run):
    ids = torch.randint(300, (3, 20))
    np.save("ids.npy", np.asfortranarray(ids.numpy().astype(">u2")))
    assert fingerprint(run(calibration="ids.npy", dry_run=True)) == tensor_digest(ids)
    assert fingerprint(run(calibration=ids, dry_run=True)) == tensor_digest(ids)
    for tokenized in ({"input_ids": ids}, [{"input_ids": row[None]} for row in ids]):
        assert fingerprint(run(calibration=tokenized, dry_run=True)) == tensor_digest(ids)
    with pytest.raises(Refusal, match="padded"):
        run(calibration={"input_ids": ids, "attention_mask": torch.eye(3, 20)})
    with pytest.raises(Refusal, match="token 320"):
        run(calibration=torch.full((2, 8), tiny.VOCABULARY))


def test_too_little_text(run):
    with pytest.raises(Refusal, match=r"Too little text.*not 500"):
        run(nsamples=500)
    with pytest.raises(Refusal, match="Too little text"):
        run(calibration=["the cat"], nsamples="auto")
    results = run(nsamples="auto", dry_run=True)
    assert f"{results['calibration']['tokens']:,} tokens" in results["fallbacks"][0]["message"]
