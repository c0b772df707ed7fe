"""How a row of a table or a JSON record becomes a document."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from quant.data.chats import Chat, folded, is_chat, read_chat, unpacked
from quant.data.corpus import Document, Documents
from quant.data.decoding import encodable
from quant.errors import Refusal, some
from quant.utils.console import Fallbacks

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
_PLAIN_COLUMNS = ("text", "content", "sentence", "document", "body", "article")
_USUAL_COLUMNS = (  # by preference. A row needs a group's first and last; they are joined
    ("text",),
    *((name,) for name in CHAT_COLUMNS + _PLAIN_COLUMNS[1:]),
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)


def to_documents(
    rows: Iterable[Any], column: str | None, name: str, fallbacks: Fallbacks
) -> Documents:
    """The document in each row that is not blank. `name` is the rows' source, for messages."""
    skipped, first = 0, 0  # rows that are not blank, but have no document

    def read() -> Iterator[Document]:
        nonlocal skipped, first
        for number, row in enumerate(rows, start=1):
            if document := _document(row, column, f"Row {number} of {name}"):
                yield document
            elif isinstance(row, Mapping) and any(map(_is_filled, row.values())):
                skipped, first = skipped + 1, first or number

    documents = Documents(read())
    if not documents:
        raise Refusal(f"{name} holds no text. Name a file or dataset that does.")
    if skipped:
        fallbacks.add(
            "dataset",
            f"Rows of {name} that have nothing in {column or 'their text column'} are left out: "
            f"{skipped:,}, from row {first:,} on.",
        )
    return documents


def _is_filled(value: Any) -> bool:
    """Whether a field holds more than a number."""
    if isinstance(value, str):
        return any(map(str.isalpha, value))
    return isinstance(value, list | dict) and bool(value)


def text_columns(names: Iterable[Any], wanted: str | None) -> list[Any]:
    """Those of `names` that hold a row's text, in any letter case; [] if that is not clear."""
    return next(iter(_column_groups(tuple(names), wanted)), [])


@lru_cache(maxsize=64)
def _column_groups(names: tuple[Any, ...], wanted: str | None) -> list[list[Any]]:
    by_name = {folded(name): name for name in names if folded(name)}
    return [
        [by_name[column] for column in group if column in by_name]
        for group in ([(folded(wanted),)] if wanted else _USUAL_COLUMNS)
        if group[0] in by_name and group[-1] in by_name
    ]


def _document(row: Any, column: str | None, where: str) -> Document:
    """A row's text or chat; empty if it is blank."""
    if row is None or row in ([], {}) or row != row:  # NaN is how pandas writes a missing value
        return ""
    if isinstance(row, str):
        return encodable(row).strip()
    if is_chat(row):
        return read_chat(row, {}, where)
    if isinstance(row, Mapping):
        return _record_document(row, column, where)
    raise Refusal(
        f"{where} holds {type(row).__name__} where text or a list of messages belongs. Name the "
        "text with dataset.column=NAME; token ids go in a .npy file."
    )


def _record_document(record: Mapping[Any, Any], column: str | None, where: str) -> Document:
    """The document in a record's first text fields that are filled, or in its only field."""
    groups = _column_groups(tuple(record), column)
    if not groups and not column and len(record) == 1:
        groups = [[name] for name, value in record.items() if not isinstance(value, int | float)]
    if not groups:
        raise Refusal(
            f"{where} has no field named {column or 'text or messages'}; it has "
            f"{some(map(str, record), 12)}. Name the right one with the `column` key, as in "
            "dataset.column=NAME."
        )
    return next(filter(None, (_joined(record, group, where) for group in groups)), "")


def _joined(record: Mapping[Any, Any], columns: list[Any], where: str) -> Document:
    values = [
        record[name] if folded(name) in _PLAIN_COLUMNS else _field(record[name], name, where)
        for name in columns
    ]
    turns = [turn for value in values if is_chat(value) for turn in value]
    rest = [_document(value, None, where) for value in values if not is_chat(value)]
    texts = [each for each in rest if each and isinstance(each, str)]
    chats = [read_chat(turns, record, where)] if turns else []
    chats += [each for each in rest if each and isinstance(each, Chat)]
    if chats and len(texts + chats) > 1:
        raise Refusal(f"{where} mixes text and messages. Choose one with dataset.column=NAME.")
    return chats[0] if chats else "\n".join(texts)


def _field(value: Any, name: Any, where: str) -> Any:
    """A field's chat. Outside the columns for chats, "[]" is a text like any other."""
    found = unpacked(value, where)
    if folded(name) in CHAT_COLUMNS:
        return None if found == "null" else found
    return found or value
