"""Seeded windows of tokens from a corpus."""

import random
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from quant.data.corpus import Corpus, Document, encode_document
from quant.errors import Refusal
from quant.source.outline import Outline
from quant.source.tokenizer import Tokenizer, encode, leading_tokens, separator

POOL = 4  # windows are drawn from this many times their tokens, so that no document dominates
PIECE = 50_000  # characters: longer texts are cut up, so that only what is drawn is tokenized
AUTO_LENGTH = 2048  # tokens in a window, unless the model's context is less


def packed_windows(
    corpus: Corpus, tokenizer: Tokenizer, count: int, length: int, seed: int
) -> Tensor:
    """Up to `count` disjoint windows [count, length] of shuffled documents, joined by EOS."""
    rng = random.Random(seed)
    encoded = (encode_document(tokenizer, piece) for piece in _shuffled(corpus, rng))
    pool = pack(encoded, tokenizer, POOL * count, length)
    drawn = rng.sample(range(len(pool)), min(count, len(pool)))
    return pool[drawn]


def pack(documents: Iterable[list[int]], tokenizer: Tokenizer, count: int, length: int) -> Tensor:
    """Join documents and cut up to `count` windows, each with BOS if the tokenizer uses one."""
    bos = leading_tokens(tokenizer)
    eos = separator(tokenizer)
    body = length - len(bos)
    stream: list[int] = []
    for ids in documents:
        if not stream and ids[: len(bos)] == bos:  # the first window's own BOS stands for it
            ids = ids[len(bos) :]
        stream += ids
        if stream[-len(eos) :] != eos:  # a chat's template may have ended it
            stream += eos
        if len(stream) >= count * body:
            break
    count = min(count, len(stream) // body)
    rows = [bos + stream[index * body : (index + 1) * body] for index in range(count)]
    return torch.tensor(rows, dtype=torch.int64).view(count, length)


def _documents(corpus: Corpus) -> Sequence[Document]:
    """A corpus whose rows are the lines of one text is one document."""
    return [corpus.text()] if corpus.continuous else corpus.documents()


def _shuffled(corpus: Corpus, rng: random.Random) -> Iterator[Document]:
    """The documents in random order, and each long text as its pieces in random order."""
    documents = _documents(corpus)
    for index in rng.sample(range(len(documents)), len(documents)):
        document = documents[index]
        if isinstance(document, str):
            pieces = list(_pieces(document))
            yield from rng.sample(pieces, len(pieces))
        elif document:
            yield document


def _pieces(text: str) -> Iterator[str]:
    """`text` in pieces of one to two times `PIECE`, cut at a line end where there is one."""
    start = 0
    while start < len(text):
        line_end = text.find("\n", start + PIECE, start + 2 * PIECE)
        end = line_end + 1 if line_end >= 0 else start + 2 * PIECE
        yield text[start:end]
        start = end


def paper_windows(
    corpus: Corpus, tokenizer: Tokenizer, count: int, length: int, seed: int
) -> Tensor:
    """Windows [count, length] by the GPTQ paper's draws: each lies inside one document."""
    rng = random.Random(seed)
    documents = _documents(corpus)
    long: dict[int, list[int]] = {}  # the tokens of the documents that fill a window, by number
    short: set[int] = set()  # the numbers of those that do not
    rows: list[list[int]] = []
    while len(rows) < count:
        if len(short) == len(documents):
            raise Refusal(
                f"No document of {corpus.name} has {length:,} tokens. Lower seqlen, or use "
                "dataset.sampling=pack, which joins short documents."
            )
        index = 0 if corpus.continuous else rng.randint(0, len(documents) - 1)
        if index in short:
            continue
        ids = long.get(index) or encode_document(tokenizer, documents[index])
        if len(ids) < length:
            short.add(index)
            continue
        long[index] = ids
        start = rng.randint(0, max(len(ids) - length - 1, 0))  # the paper's code fails at equality
        rows.append(ids[start : start + length])
    return torch.tensor(rows)


def all_tokens(corpus: Corpus, tokenizer: Tokenizer, rows: int | None) -> Tensor:
    """The first `rows` rows, or all, tokenized once as one text: int64 [tokens]."""
    documents = corpus.documents()[:rows]
    if all(isinstance(document, str) for document in documents):
        return torch.tensor(encode(tokenizer, corpus.text(rows)), dtype=torch.int64)
    tokens = [token for document in documents for token in encode_document(tokenizer, document)]
    return torch.tensor(tokens, dtype=torch.int64)


def window_length(wanted: int | str, source: Outline, key: str) -> int:
    """The setting `key`, resolved and checked against the model's context."""
    if isinstance(wanted, str):
        return min(AUTO_LENGTH, source.context or AUTO_LENGTH)
    if source.context and wanted > source.context:
        raise Refusal(
            f"{key}={wanted} is more than the model's context. Use at most {source.context}."
        )
    return wanted


def check_tokens(windows: Tensor, source: Outline, name: str) -> None:
    """Refuse windows that the model cannot take."""
    if source.context and windows.shape[-1] > source.context:
        raise Refusal(
            f"{name} has {windows.shape[-1]:,} tokens in a row, and the model's context is "
            f"{source.context:,}. Make it shorter."
        )
    strays = windows[(windows < 0) | (windows >= source.vocabulary)]
    if len(strays):
        token = int(strays[0])
        known = 0 <= token < len(source.tokenizer)
        spelling = f" ({source.tokenizer.convert_ids_to_tokens(token)!r})" if known else ""
        raise Refusal(
            f"{name} holds token {token}{spelling}, but the model has embeddings for 0 to "
            f"{source.vocabulary - 1} only. Use the tokenizer that belongs to this model."
        )
