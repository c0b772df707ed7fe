"""Convert the chat formats of datasets and APIs to the one that transformers' templates take.

A message has a `role`, a `content` that is text or a list of parts, and perhaps `tool_calls`.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from quant.data.decoding import encodable
from quant.data.spool import Spool
from quant.errors import Refusal, some

Message = dict[str, Any]

# From the names in datasets, in lower case, to those that all chat templates know.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant"}
_MESSAGE_KEYS = {"role": "role", "content": "content", "parts": "content"}
SHARE_GPT_KEYS = {"from": "role", "value": "content"}
_CALL_ROLES = ("function_call", "tool_call")  # roles of a turn whose content is a tool call in JSON
_PART_TYPE = re.compile(
    "text|image|audio|video|file|document|tool_use|tool_result|thinking|refusal"
)
_LOOKS_LIKE_A_CHAT = re.compile(r"""\s*\[\s*\{.*?['"](role|from)['"]\s*:""", re.DOTALL | re.I)
# NumPy prints an array with no commas between its items, and an inner one as `array([...], dtype)`.
_NUMPY_SYNTAX = re.compile(
    r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(\}\s+(?=\{))|\barray(?=\()|,\s*dtype=object"""
)


class Chat(list[Message]):
    """Messages, with the tools and the system prompt that their row keeps in other fields."""

    def __init__(
        self, messages: Iterable[Message] = (), tools: Iterable[Any] = (), system: str = ""
    ) -> None:
        super().__init__(messages)
        self.tools, self.system = list(tools), system


def folded(name: Any) -> str:
    return str(name).strip().casefold()


def is_chat(value: Any) -> bool:
    return isinstance(value, list | Spool) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(folded(key) in ("role", "from") for key in value)


def unpacked(value: Any, where: str) -> Any:
    """The list of messages in a field, however a table has stored it; else the field as it is."""
    found = parsed(value)
    if isinstance(found, str) and _LOOKS_LIKE_A_CHAT.match(found):
        raise Refusal(
            f"{where} holds a list of messages that is cut short or misspelt. Save the chats "
            "as JSON Lines, as with to_json(path, orient='records', lines=True)."
        )
    if _is_message(found) and all(isinstance(each, list) for each in found.values()):
        found = [dict(zip(found, turn, strict=True)) for turn in zip(*found.values(), strict=False)]
    if isinstance(found, list):
        found = [parsed(turn) for turn in found]
    return found if found == [] or is_chat(found) else value


def parsed(value: Any) -> Any:
    """The list or object that a text spells in JSON, or as pandas prints it; else the value."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    literal = _NUMPY_SYNTAX.sub(lambda found: found[1] or (found[2] and "},") or "", value.strip())
    errors = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    with suppress(*errors), warnings.catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(literal)))
    return value


def read_chat(turns: Iterable[Message], row: Mapping[Any, Any], where: str) -> Chat:
    """The chat of `turns`, with what the other fields of their `row` add to it."""
    turns, fields = list(turns), {folded(name): value for name, value in row.items()}
    tools = parsed(fields.get("tools") or fields.get("functions"))
    is_filled = _is_null_filled(turns, tools)
    messages = [message for turn in turns for message in _messages(turn, is_filled, where)]
    prompt = fields.get("system") or fields.get("system_prompt")
    system = text_of(_content(prompt, "system")) if isinstance(prompt, str | list) else ""
    has_system = any(message["role"] == "system" for message in messages)
    listed = _listed(_without_nulls(tools) if is_filled else tools)
    return Chat(messages, map(_tool, listed), "" if has_system else system)


def _is_null_filled(turns: list[Message], tools: Any) -> bool:
    """Whether the row has been through Arrow, which gives each object the keys of all others."""
    in_turns = {key for turn in turns for key, value in turn.items() if value is None}
    return bool(in_turns - {"content"} or set(_null_keys(tools)) - {"default", "const"})


def _null_keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (key for key, inner in value.items() if inner is None)
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from _null_keys(inner)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _listed(value: Any) -> list[Any]:
    """One item or several, any of which may be JSON text, as a list."""
    value = parsed(value)
    if not value or value == "null" or value != value:  # NaN is how pandas writes a missing value
        return []
    return [parsed(item) for item in value] if isinstance(value, list) else [value]


def _messages(turn: Message, is_filled: bool, where: str) -> Iterator[Message]:
    """A turn as one message. Each tool result among its parts comes first, as a message too."""
    has_role = any(folded(key) == "role" and value is not None for key, value in turn.items())
    known = _MESSAGE_KEYS if has_role else SHARE_GPT_KEYS
    names = {key: known.get(folded(key), key) for key in turn}
    if not {*names.values()} & {"content", "tool_calls", "function_call"}:
        raise Refusal(
            f"{where} has a message with no content; it has {some(turn, 12)}. "
            "Put its text under `content`."
        )
    turn = _without_nulls(turn) if is_filled else turn
    message = {names[key]: value for key, value in turn.items() if value is not None}
    if not isinstance(role := message.get("role"), str):
        raise Refusal(f"{where} has a message with no role. Name one, such as user or assistant.")
    message["role"] = _ROLES.get(folded(role), role)
    calls = _listed(message.pop("tool_calls", None)) + _listed(message.pop("function_call", None))
    if folded(role) in _CALL_ROLES and all(map(_is_call, own := _listed(message.get("content")))):
        message, calls = message | {"role": "assistant", "content": ""}, calls + own
    content = _content(message.get("content"), message["role"])
    if isinstance(content, list):  # Anthropic's API keeps calls and results among the parts
        results = [part for part in content if part["type"] == "tool_result"]
        calls += [part for part in content if part["type"] == "tool_use"]
        if thoughts := [str(part["thinking"]) for part in content if part.get("thinking")]:
            message.setdefault("reasoning_content", "".join(thoughts))
        content = [p for p in content if p["type"] not in ("tool_result", "tool_use", "thinking")]
        for result in results:
            text = _content(result.get("content"), "tool")
            yield {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": text}
        if results and not content:
            return
    if not all(map(_is_call, calls)):
        raise Refusal(f"{where} has a tool call with no name. Give each a `name` and `arguments`.")
    message["content"] = content
    yield message | {"tool_calls": list(map(_call, calls))} if calls else message


def _content(value: Any, role: str) -> str | list[dict[str, Any]]:
    """Text, or parts that each have a `type`. Other data, such as a tool's result, is its JSON."""
    is_dumped = role != "tool" and isinstance(value, str) and value.startswith('[{"')
    items = parsed(value) if is_dumped else [value] if isinstance(value, dict) else value
    if isinstance(items, list):
        is_texts = role != "tool" and not is_dumped and all(isinstance(i, str) for i in items)
        if is_texts or any(map(_is_part, items)):
            return [_part(item) for item in items]
    if value is None or isinstance(value, str):
        return encodable(value or "")
    return encodable(json.dumps(value, ensure_ascii=False, default=str))


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return item.keys() == {"text"} or bool(_PART_TYPE.search(str(item.get("type"))))


def _part(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        item = {"text": str(item)}
    kind = str(item.get("type") or ("text" if "text" in item else "media"))
    text = item.get("text") or item.get(kind) or item.get("content") or item.get("value") or ""
    if kind.endswith(("text", "refusal")) and isinstance(text, str):
        return {"type": "text", "text": encodable(text)}
    return item if kind in ("tool_result", "tool_use", "thinking") else {"type": kind}


def text_of(content: str | list[dict[str, Any]]) -> str:
    """The text parts, joined."""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def _function(call: dict[str, Any]) -> Any:
    """What is under `function` in OpenAI's format, and at the top in others."""
    return parsed(call.get("function")) or call


def _is_call(call: Any) -> bool:
    function = isinstance(call, dict) and _function(call)
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = _function(call)
    given = function.get("arguments") or function.get("input") or function.get("parameters")
    inner = {"name": function["name"], "arguments": parsed(given) or {}}
    outer = {"id": call["id"]} if call.get("id") else {}
    return outer | {"type": "function", "function": inner}


def _tool(tool: Any) -> Any:
    """A tool's definition in OpenAI's format, which templates expect."""
    if not _is_call(tool):
        return tool
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in _function(tool).items()
        if key != "type"
    }
    if "parameters" in function:
        function["parameters"] = parsed(function["parameters"])
    return {"type": "function", "function": function}
