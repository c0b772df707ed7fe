"""A corpus, and how a row of a table or a JSON record becomes one of its documents."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from quant.errors import Refusal, first_line, some
from quant.source.tokenizer import Tokenizer, encode

Chat = list[dict[str, Any]]
Document = str | Chat

TEXT_COLUMNS = (
    *("text", "messages", "conversations", "conversation", "chat"),
    *("content", "sentence", "document", "body", "article"),
)
PAIRED_COLUMNS = (  # a row with the first and the last of these is their lines, joined
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
)
_ROLES = {"human": "user", "gpt": "assistant"}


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


def _folded(name: Any) -> str:
    return str(name).strip().casefold()


def text_columns(names: Iterable[Any], wanted: str | None) -> list[Any]:
    """Those of `names` that hold a row's text, in any letter case; [] if that is not clear."""
    by_name = {_folded(name): name for name in names if _folded(name)}
    candidates = [(_folded(wanted),)] if wanted else [*zip(TEXT_COLUMNS), *PAIRED_COLUMNS]
    for columns in candidates:
        if columns[0] in by_name and columns[-1] in by_name:
            return [by_name[column] for column in columns if column in by_name]
    return []


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in value)
    )


def _document(row: Any, column: str | None, where: str) -> Document:
    if isinstance(row, Mapping) and row:
        columns = text_columns(row, column) or ([*row] if len(row) == 1 and not column else [])
        if not columns:
            raise Refusal(
                f"{where} has no field named {column or 'text or messages'}; it has "
                f"{some(map(str, row), 12)}. Name the right one with the `column` key, as in "
                "dataset.column=NAME."
            )
        parts = [part for name in columns if (part := _document(row[name], None, where))]
        return parts[0] if len(parts) == 1 else _joined(parts, where)
    if is_chat(row):
        return [_turn(turn) for turn in row]
    if isinstance(row, str):
        text = row.replace("\r\n", "\n").strip()
        return text.encode("utf-8", "replace").decode()  # JSON can spell half a surrogate pair
    if row is None or row in ([], {}):
        return ""
    raise Refusal(
        f"{where} holds {type(row).__name__} where text or a list of messages belongs. Name the "
        "text with dataset.column=NAME; token ids go in a .npy file."
    )


def _joined(parts: list[Any], where: str) -> Document:
    if all(isinstance(part, str) for part in parts):
        return "\n".join(parts)
    if all(isinstance(part, list) for part in parts):
        return [turn for part in parts for turn in part]
    raise Refusal(f"{where} mixes text and messages. Choose one field with dataset.column=NAME.")


def _turn(turn: dict[str, Any]) -> dict[str, Any]:
    """A message with `role` and `content`, also from ShareGPT's `from` and `value`."""
    if "role" in turn:
        return {"content": ""} | {key: value for key, value in turn.items() if value is not None}
    return {"role": _ROLES.get(str(turn["from"]), turn["from"]), "content": turn.get("value", "")}


def to_documents(rows: Iterable[Any], column: str | None, name: str) -> list[Document]:
    """The rows that are not blank."""
    found = (_document(row, column, f"Row {n} of {name}") for n, row in enumerate(rows, start=1))
    if documents := [document for document in found if document]:
        return documents
    raise Refusal(f"{name} holds no text. Name a file or dataset that does.")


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
