"""Read rows and chats as the first release did, mistakes included. Never correct this file.

That release's journals name a run by the hash of its tokens and do not store them. To find such a
run and to finish it, the same tokens have to be made again.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from quant.data.chats import SHARE_GPT_KEYS, Chat, Message, folded, is_chat
from quant.data.corpus import Document, Documents
from quant.data.decoding import encodable
from quant.data.rows import CHAT_COLUMNS, text_columns
from quant.data.templates import ChatTemplate
from quant.errors import Refusal

LEGACY_ENCODING = "cp1252"  # assumed for all text that was not Unicode
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}


class VerbatimTemplate(ChatTemplate):
    """Passes on the messages as they are, with no tools. The first release used `date=None`."""

    def render(self, chat: Chat, reply: bool = False) -> str:
        return self.apply(chat, add_generation_prompt=reply)


def to_documents(rows: Iterable[Any], column: str | None) -> Documents:
    return Documents(filter(None, (_document(row, column) for row in rows)))


def _document(row: Any, column: str | None = None) -> Document:
    if row is None or row in ([], {}):
        return ""
    if isinstance(row, str):
        return encodable(row).strip()
    if is_chat(row):
        return Chat(map(_message, row))
    if not (isinstance(row, dict) and (text_columns(row, column) or len(row) == 1)):
        raise Refusal("The first release did not read such rows.")
    fields = [_document(_field(row[name], name)) for name in text_columns(row, column) or row]
    chat = Chat(message for field in fields if isinstance(field, Chat) for message in field)
    return chat or "\n".join(field for field in fields if field and isinstance(field, str))


def _field(value: Any, name: Any) -> Any:
    if isinstance(value, str) and folded(name) in CHAT_COLUMNS:
        with suppress(ValueError, RecursionError):
            if is_chat(chat := json.loads(value, strict=False)):
                return chat
    return value


def _message(turn: dict[str, Any]) -> Message:
    has_role = any(folded(key) == "role" for key in turn)
    known = {"role": "role", "content": "content"} if has_role else SHARE_GPT_KEYS
    fields = {known.get(folded(key), key): value for key, value in turn.items()}
    message = {"content": ""} | {key: value for key, value in fields.items() if value is not None}
    message["role"] = _ROLES.get(folded(fields["role"]), fields["role"])
    if isinstance(message["content"], str):
        message["content"] = encodable(message["content"])
    return message
