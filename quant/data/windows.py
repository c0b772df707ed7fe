"""Tokenize a corpus, and draw seeded windows of tokens from it."""

import random
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from quant.data.corpus import Corpus, Documents, cut
from quant.data.spool import Scratch
from quant.data.templates import ChatTemplate
from quant.errors import Refusal
from quant.model import ModelSpec
from quant.model.tokenizer import Tokenizer, encode, leading_tokens, separator, tokens_around

POOL = 4  # windows are drawn from this many times their tokens, so that no document dominates
AUTO_LENGTH = 2048  # tokens in a window, unless the model's context is less
CONTEXT = 1000  # characters on each side of a cut that may decide the tokens beside it
_TRIES = 32  # places that are tried for one cut
_COMPARED = 8  # tokens before a cut that must come out alike from the context and from the text


def packed_windows(
    corpus: Corpus, template: ChatTemplate, count: int, length: int, seed: int
) -> Tensor:
    """Up to `count` disjoint windows [count, length] of shuffled documents, joined by EOS."""
    rng, corpus = random.Random(seed), _in_documents(corpus)
    tokenizer, order = template.tokenizer, partial(_shuffled, rng=rng)
    encoded = (
        encode(tokenizer, piece) if isinstance(piece, str) else template.encode(piece)
        for index in order(len(corpus.documents()))
        for piece in corpus.pieces(index, order)
    )
    pool = pack(encoded, tokenizer, POOL * count, length)
    return pool[rng.sample(range(len(pool)), min(count, len(pool)))]


def pack(documents: Iterable[list[int]], tokenizer: Tokenizer, count: int, length: int) -> Tensor:
    """Join documents and cut up to `count` windows, each with BOS if the tokenizer uses one."""
    bos = leading_tokens(tokenizer)
    eos = separator(tokenizer)
    body = length - len(bos)
    tokens: list[int] = []
    for ids in documents:
        if not tokens and ids[: len(bos)] == bos:  # the first window's own BOS stands for it
            ids = ids[len(bos) :]
        tokens += ids
        if tokens[-len(eos) :] != eos:  # a chat's template may have ended it
            tokens += eos
        if len(tokens) >= count * body:
            break
    count = min(count, len(tokens) // body)
    rows = [bos + tokens[index * body : (index + 1) * body] for index in range(count)]
    return torch.tensor(rows, dtype=torch.int64).view(count, length)


def _in_documents(corpus: Corpus) -> Corpus:
    """A corpus whose rows are the lines of one text has one document."""
    if not corpus.continuous:
        return corpus
    whole = Documents()
    whole.add_text(corpus.chunks())
    return replace(corpus, documents=lambda: whole)


def _shuffled(count: int, rng: random.Random) -> Iterable[int]:
    """The draws of `rng.sample(range(count), count)`, in a tenth of its memory."""
    order = array("I", range(count))
    rng.shuffle(order)
    if count:
        rng.randrange(1)  # `sample` also draws the last
    return reversed(order)


def _encoded(corpus: Corpus, index: int, template: ChatTemplate) -> Iterator[list[int]]:
    """One document's tokens, in runs."""
    first = next(corpus.pieces(index), "")
    if isinstance(first, str):
        return encode_in_pieces(template.tokenizer, corpus.pieces(index))
    return iter([template.encode(first)])


def paper_windows(
    corpus: Corpus, template: ChatTemplate, count: int, length: int, seed: int
) -> Tensor:
    """Windows [count, length] by the GPTQ paper's draws: each lies inside one document."""
    rng, corpus = random.Random(seed), _in_documents(corpus)
    total = len(corpus.documents())
    tokens, itemsize = Scratch(), array("i").itemsize
    long: dict[int, range] = {}  # where the tokens of a document that fills a window are, in bytes
    short: set[int] = set()  # the numbers of the documents that fill none
    rows: list[list[int]] = []
    while len(rows) < count:
        if len(short) == total:
            raise Refusal(
                f"No document of {corpus.name} has {length:,} tokens. Lower seqlen, or use "
                "dataset.sampling=pack, which joins short documents."
            )
        index = 0 if corpus.continuous else rng.randint(0, total - 1)
        if index in short:
            continue
        if (places := long.get(index)) is None:
            first = tokens.size
            for ids in _encoded(corpus, index, template):
                tokens.append(array("i", ids).tobytes())
            places = range(first, tokens.size, itemsize)
        if len(places) < length:
            short.add(index)
            continue
        long[index] = places
        last = max(len(places) - length - 1, 0)  # the paper's code fails at equality
        start = places[rng.randint(0, last)]
        rows.append(array("i", tokens.read(start, start + length * itemsize)).tolist())
    return torch.tensor(rows)


def tokenize_corpus(
    corpus: Corpus, template: ChatTemplate, rows: int | None, limit: int | None
) -> Tensor:
    """The first `rows` rows as one text, up to `limit` tokens: int64 [tokens]. None is all."""
    documents = corpus.documents()
    if isinstance(documents, Documents) and documents.has_chats:
        numbers = range(len(documents))[:rows]
        runs: Iterable[list[int]] = (ids for n in numbers for ids in _encoded(corpus, n, template))
    else:
        runs = encode_in_pieces(template.tokenizer, corpus.chunks(rows))
    tokens = array("q")
    for ids in runs:
        tokens.extend(ids)
        if limit is not None and len(tokens) >= limit:
            break
    return torch.from_numpy(np.frombuffer(tokens, np.int64))[:limit]


def window_length(wanted: int | str, spec: ModelSpec, key: str) -> int:
    """The setting `key`, resolved and checked against the model's context."""
    if isinstance(wanted, str):
        return min(AUTO_LENGTH, spec.context or AUTO_LENGTH)
    if spec.context and wanted > spec.context:
        raise Refusal(f"{key}={wanted} exceeds the model's context. Use at most {spec.context}.")
    return wanted


def check_tokens(windows: Tensor, spec: ModelSpec, name: str) -> None:
    """Refuse windows that the model cannot take."""
    if spec.context and windows.shape[-1] > spec.context:
        raise Refusal(
            f"{name} has {windows.shape[-1]:,} tokens in a row, and the model's context is "
            f"{spec.context:,}. Make it shorter."
        )
    strays = windows[(windows < 0) | (windows >= spec.vocab_size)]
    if len(strays):
        token = int(strays[0])
        known = 0 <= token < len(spec.tokenizer)
        spelling = f" ({spec.tokenizer.convert_ids_to_tokens(token)!r})" if known else ""
        raise Refusal(
            f"{name} holds token {token}{spelling}, but the model has embeddings for 0 to "
            f"{spec.vocab_size - 1} only. Use the tokenizer that belongs to this model."
        )


def encode_in_pieces(tokenizer: Tokenizer, chunks: Iterable[str]) -> Iterator[list[int]]:
    """Runs of token ids that together are those of the whole text, special tokens included.

    Tokenizers take about 100 bytes for each character, so the text is cut between two tokens. Each
    piece is tokenized behind the end of the one before, so that it does not get the space or the
    token that starts a text.
    """
    plain = partial(encode, tokenizer, special=False)
    context = text = ""
    known = 0  # tokens in the context
    for piece in cut(chunks):
        if end := _boundary(tokenizer, text):
            ids, next_context = plain(context + text[:end]), text[end - CONTEXT : end]
            tail = plain(next_context)
            if ids[-_COMPARED:] == tail[-_COMPARED:]:
                yield ids[known:] if context else tokens_around(tokenizer)[0] + ids
                context, text, known = next_context, text[end:], len(tail)
        text += piece
    if context:
        yield plain(context + text)[known:] + tokens_around(tokenizer)[1]
    else:
        yield encode(tokenizer, text)


def _boundary(tokenizer: Tokenizer, text: str) -> int | None:
    """A place near the end of `text` where what follows does not change the tokens before."""
    places = range(len(text) - CONTEXT, max(len(text) - 2 * CONTEXT, CONTEXT), -1)
    word_ends = (end for end in places if text[end].isspace() and not text[end - 1].isspace())
    for end in [*islice(word_ends, _TRIES), *places[:_TRIES]]:
        before = encode(tokenizer, text[end - CONTEXT : end], special=False)
        around = encode(tokenizer, text[end - CONTEXT : end + CONTEXT], special=False)
        if around[: len(before)] == before:
            return end
    return None
