"""Tokenize a long text in pieces, since tokenizers take about 100 bytes for each character."""

from collections.abc import Iterable, Iterator
from itertools import islice

from quant.data.corpus import cut
from quant.model.tokenizer import Tokenizer, encode

CONTEXT = 1000  # characters on each side of a cut that may decide the tokens beside it
_TRIES = 32  # places that are tried for one cut
_COMPARED = 8  # tokens before a cut that must come out alike from the context and from the text


def encode_in_pieces(tokenizer: Tokenizer, chunks: Iterable[str]) -> Iterator[list[int]]:
    """Runs of token ids that together are those of the whole text, special tokens included.

    The text is cut only between two tokens. Each piece is tokenized behind the end of the one
    before, so that it does not get the space or the token that starts a text.
    """

    def plain(text: str) -> list[int]:
        return encode(tokenizer, text, special=False)

    context = text = ""
    known = 0  # tokens in the context
    for piece in cut(chunks):
        if end := _boundary(tokenizer, text):
            ids, next_context = plain(context + text[:end]), text[end - CONTEXT : end]
            tail = plain(next_context)
            if ids[-_COMPARED:] == tail[-_COMPARED:]:
                yield ids[known:] if context else _added(tokenizer)[0] + ids
                context, text, known = next_context, text[end:], len(tail)
        text += piece
    if context:
        yield plain(context + text)[known:] + _added(tokenizer)[1]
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


def _added(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and those after it."""
    whole, inner = (encode(tokenizer, "A short text.", special) for special in (True, False))
    start = [whole[at : at + len(inner)] for at in range(len(whole))].index(inner)
    return whole[:start], whole[start + len(inner) :]
