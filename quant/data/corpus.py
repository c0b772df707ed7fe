"""A corpus, and its documents, which are kept in a temporary file when they are large."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from quant.data.chats import Chat
from quant.data.spool import Spool
from quant.utils.files import digest

Document = str | Chat

PIECE = 50_000  # characters: longer texts are cut up, so that only what is drawn is tokenized
READER_VERSION = 2  # raise it when the same rows would give other documents or tokens


def cut(chunks: Iterable[str]) -> Iterator[str]:
    """A text in pieces of one to two times `PIECE`, cut at a line end where there is one."""
    text, start = "", 0

    def pieces(rest: int) -> Iterator[str]:
        nonlocal start
        while len(text) - start > rest:
            line_end = text.find("\n", start + PIECE, start + 2 * PIECE)
            end = line_end + 1 if line_end >= 0 else start + 2 * PIECE
            yield text[start:end]
            start = end

    for chunk in chunks:
        text, start = text[start:] + chunk, 0
        yield from pieces(rest=2 * PIECE)
    yield from pieces(rest=0)


class Documents(Sequence[Document]):
    """Chats, and texts as their pieces, so that neither many nor long ones fill the memory."""

    def __init__(self, documents: Iterable[Document] = ()) -> None:
        self.has_chats = False
        self._spool, self._starts = Spool(), array("I", [0])
        for document in documents:
            if isinstance(document, str):
                self.add_text([document])
            else:
                self.has_chats = True
                self._spool.append([document, document.tools, document.system])
                self._starts.append(len(self._spool))

    def add_text(self, chunks: Iterable[str]) -> None:
        """Add one document, unless it is empty."""
        for piece in cut(chunks):
            self._spool.append(piece)
        if len(self._spool) > self._starts[-1]:
            self._starts.append(len(self._spool))

    def piece_numbers(self, index: int) -> range:
        return range(self._starts[index], self._starts[index + 1])

    def piece(self, number: int) -> Document:
        stored = self._spool[number]
        return stored if isinstance(stored, str) else Chat(*stored)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: Any) -> Any:
        numbers = self.piece_numbers(range(len(self))[index])
        pieces: list[Any] = [self.piece(number) for number in numbers]
        return pieces[0] if len(pieces) == 1 else "".join(pieces)


@dataclass(frozen=True)
class Corpus:
    name: str
    digest: str  # of the stored data and of the settings that select from it
    documents: Callable[[], Sequence[Document]]  # reads them at its first call
    joiner: str = "\n\n"  # what stands between rows when they are read as one text
    continuous: bool = False  # whether the rows are lines of one text, rather than documents
    released: Callable[[], "Corpus"] | None = None  # the first release's reading, if it may differ
    commit: str | None = None  # of its repository, if it is from the Hub

    @property
    def key(self) -> str:
        """The documents' cache key, which is known without reading them."""
        return digest(self.digest, READER_VERSION) if self.released else self.digest

    def pieces(self, index: int, order: Callable[[int], Iterable[int]] = range) -> Iterator[Any]:
        """A chat, or the pieces of a text. Given their count, `order` says which to take."""
        documents = self.documents()
        if isinstance(documents, Documents) and len(numbers := documents.piece_numbers(index)) > 1:
            return (documents.piece(numbers[each]) for each in order(len(numbers)))
        if isinstance(document := documents[index], Chat):
            return iter([document])
        pieces = list(cut([document or ""]))
        return (pieces[each] for each in order(len(pieces)))

    def chunks(self, limit: int | None = None) -> Iterator[str]:
        """The first `limit` rows, or all, as one text."""
        documents = self.documents()
        if isinstance(documents, Documents):
            rows: Iterable[Iterable[str]] = map(self.pieces, range(len(documents)))
        else:
            rows = ([str(row)] for row in documents)
        for number, row in enumerate(islice(rows, limit)):
            yield self.joiner if number else ""
            yield from row
