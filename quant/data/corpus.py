"""A corpus, and how a row of a table or a JSON record becomes one of its documents."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from quant.errors import Refusal, first_line, some
from quant.source.tokenizer import Tokenizer, encode

Message = dict[str, Any]  # with `role` and `content`
Chat = list[Message]
Document = str | Chat

_CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
TEXT_COLUMNS = ("text", *_CHAT_COLUMNS, "content", "sentence", "document", "body", "article")
PAIRED_COLUMNS = (  # a row with the first and the last of these is their lines, joined
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)
_ROLES = {  # as people write them, in lower case, and as chat templates know them
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}
_MESSAGE_KEYS = {"role": "role", "content": "content"}
_SHARE_GPT_KEYS = {"from": "role", "value": "content"}


@dataclass(frozen=True)
class Corpus:
    name: str
    digest: str  # of the content, which can be had without parsing it
    documents: Callable[[], Sequence[Document]]
    joiner: str = "\n\n"  # what stands between rows when they are read as one text
    continuous: bool = False  # whether the rows are lines of one text, rather than documents

    def text(self, limit: int | None = None) -> str:
        """The first `limit` rows, or all, as one text."""
        return self.joiner.join(map(str, self.documents()[:limit]))


def to_documents(rows: Iterable[Any], column: str | None, name: str) -> list[Document]:
    """The document in each row that is not blank. `name` is the rows' source, for messages."""
    documents = []
    for number, row in enumerate(rows, start=1):
        if document := _document(row, column, f"Row {number} of {name}"):
            documents.append(document)
    if not documents:
        raise Refusal(f"{name} holds no text. Name a file or dataset that does.")
    return documents


def encode_document(tokenizer: Tokenizer, document: Document, reply: bool = False) -> list[int]:
    """Token ids of a text, or of a chat in the model's template; `reply` opens the model's turn."""
    if isinstance(document, str):
        return encode(tokenizer, document)
    if not tokenizer.chat_template:
        raise Refusal("This model has no chat template. Use plain text, or an instruct model.")
    try:
        text = tokenizer.apply_chat_template(document, tokenize=False, add_generation_prompt=reply)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise Refusal(f"The model's chat template rejects a chat: {first_line(error)}.") from error
    return encode(tokenizer, text, special=False)  # the template has added them


def text_columns(names: Iterable[Any], wanted: str | None) -> list[Any]:
    """Those of `names` that hold a row's text, in any letter case; [] if that is not clear."""
    by_name = {_folded(name): name for name in names if _folded(name)}
    candidates: list[tuple[str, ...]]
    if wanted:
        candidates = [(_folded(wanted),)]
    else:
        candidates = [(column,) for column in TEXT_COLUMNS]
        candidates += PAIRED_COLUMNS
    for columns in candidates:
        if columns[0] in by_name and columns[-1] in by_name:
            return [by_name[column] for column in columns if column in by_name]
    return []


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(_folded(key) in ("role", "from") for key in value)


def _folded(name: Any) -> str:
    return str(name).strip().casefold()


def _document(row: Any, column: str | None, where: str) -> Document:
    """A row's text or chat; empty if it is blank."""
    if row is None or row in ([], {}):
        return ""
    if isinstance(row, str):
        return _encodable(row).strip()
    if is_chat(row):
        return [_message(turn, where) for turn in row]
    if isinstance(row, Mapping):
        return _record_document(row, column, where)
    raise Refusal(
        f"{where} holds {type(row).__name__} where text or a list of messages belongs. Name the "
        "text with dataset.column=NAME; token ids go in a .npy file."
    )


def _record_document(record: Mapping[Any, Any], column: str | None, where: str) -> Document:
    """The document in a record's text fields, or in its only field, whatever that is called."""
    columns = text_columns(record, column)
    if not columns and not column and len(record) == 1:
        columns = [name for name, value in record.items() if not isinstance(value, int | float)]
    if not columns:
        raise Refusal(
            f"{where} has no field named {column or 'text or messages'}; it has "
            f"{some(map(str, record), 12)}. Name the right one with the `column` key, as in "
            "dataset.column=NAME."
        )
    fields = [_document(_field(record, name), None, where) for name in columns]
    texts = [field for field in fields if field and isinstance(field, str)]
    chats = [field for field in fields if isinstance(field, list)]
    if texts and chats:
        raise Refusal(
            f"{where} mixes text and messages. Choose one field with dataset.column=NAME."
        )
    return [message for chat in chats for message in chat] or "\n".join(texts)


def _field(record: Mapping[Any, Any], name: Any) -> Any:
    """A field's value. A table's cell can hold a chat only as JSON, which is parsed."""
    value = record[name]
    if not (isinstance(value, str) and _folded(name) in _CHAT_COLUMNS):
        return value
    try:
        parsed = json.loads(value, strict=False)
    except (ValueError, RecursionError):
        return value
    return parsed if is_chat(parsed) else value


def _message(turn: dict[str, Any], where: str) -> Message:
    """A turn as chat templates expect it. They drop or misprint one that is spelled otherwise."""
    has_role = any(_folded(key) == "role" for key in turn)
    known = _MESSAGE_KEYS if has_role else _SHARE_GPT_KEYS
    fields = {known.get(_folded(key), key): value for key, value in turn.items()}
    if not fields.keys() & {"content", "tool_calls", "function_call"}:
        raise Refusal(
            f"{where} has a message with no content; it has {some(turn, 12)}. "
            "Put its text under `content`."
        )
    message = {"content": ""} | {key: value for key, value in fields.items() if value is not None}
    message["role"] = _ROLES.get(_folded(fields["role"]), fields["role"])
    if isinstance(message["content"], str):
        message["content"] = _encodable(message["content"])
    return message


def _encodable(text: str) -> str:
    """With "\\n" for "\\r\\n", and "?" for half a surrogate pair, which JSON can spell."""
    return text.replace("\r\n", "\n").encode("utf-8", "replace").decode()
