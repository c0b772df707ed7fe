"""Apply a model's chat template, and count what the template leaves out."""

import json
import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from quant.data.chats import Chat, Message, folded, text_of
from quant.errors import Refusal, first_line, some
from quant.model.tokenizer import Tokenizer, encode
from quant.utils.console import Fallbacks

DATE = datetime(2025, 1, 1)  # for templates that print today's, which would change the tokens daily
_USUAL_ROLES = {  # for the names that only some templates know
    "developer": "system",
    **dict.fromkeys(("model", "bot", "chatgpt", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PROBE = "PROBETEXT"
_TODAY = re.compile(r"""strftime_now\(\s*(['"][^'"]*['"])\s*\)""")


class ChatTemplate:
    """Gives a tokenizer's template each chat in the form that it takes."""

    def __init__(self, tokenizer: Tokenizer, date: datetime | None = DATE) -> None:
        """`date` is what the template is given as today's date; None is the real one."""
        self.tokenizer, self._date = tokenizer, date
        self._chats = 0
        self._dropped: Counter[str] = Counter()

    def encode(self, chat: Chat, reply: bool = False) -> list[int]:
        """The chat's token ids. `reply` adds the generation prompt."""
        if not self.tokenizer.chat_template:
            raise Refusal("This model has no chat template. Use plain text, or an instruct model.")
        text = self.render(chat, reply)
        return encode(self.tokenizer, text, special=False)  # the template has added them

    def render(self, chat: Chat, reply: bool = False) -> str:
        """The chat's text. The row's tools or system prompt are dropped if they are rejected."""
        system = [{"role": "system", "content": chat.system}] if chat.system else []
        tools = [tool for tool in chat.tools if isinstance(tool, dict)]
        attempts = [(system, tools), (system, []), ([], tools)] if system or tools else []
        for prefix, offered in attempts:
            with suppress(Refusal):
                text = self._render_and_count([*prefix, *chat], offered, reply)
                break
        else:
            prefix, offered, text = [], [], self._render_and_count(chat, [], reply)
        self._chats += 1
        self._dropped["system messages"] += len(system) - len(prefix)
        self._dropped["tools"] += len(chat.tools) - len(offered)
        return text

    def report(self, name: str, kind: str, fallbacks: Fallbacks) -> None:
        """Add a note of that `kind` if anything was left out of the chats of the dataset `name`."""
        if counts := [f"{what}: {count:,}" for what, count in (+self._dropped).most_common()]:
            fallbacks.add(
                kind,
                f"The model's chat template drops parts of the {self._chats:,} chats that were "
                f"read from {name} ({some(counts, 12)}).",
            )

    def apply(self, messages: list[Message], **options: Any) -> str:
        """What transformers makes of the messages as they are."""
        try:
            template = self.tokenizer.get_chat_template(tools=options.get("tools"))
            if date := self._date:  # transformers lets no function be passed to a template
                template = _TODAY.sub(lambda call: date.strftime(call[1]), template)
            return self.tokenizer.apply_chat_template(
                list(messages), chat_template=template, tokenize=False, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise Refusal(
                f"The model's chat template rejects a chat: {first_line(error)}. Change the "
                "chats to suit it, or use plain text."
            ) from error

    def _render_and_count(self, messages: list[Message], tools: list[Any], reply: bool) -> str:
        """Render the chat. A second pass, with a mark in each item, shows which are dropped."""

        def text(messages: list[Message], tools: list[Any]) -> str:
            adapted = [self._adapted(message) for message in messages]
            return self.apply(adapted, tools=tools or None, add_generation_prompt=reply)

        marks = _Marks()
        plain = text(messages, tools)
        marked = text(list(map(marks.message, messages)), [marks.named(t, "tools") for t in tools])
        self._dropped.update(kind for mark, kind in marks.kinds.items() if mark not in marked)
        contents = [each["content"] for each in messages if isinstance(each["content"], list)]
        kinds = (part["type"] for content in contents for part in content)
        self._dropped.update(f"{kind} parts" for kind in kinds if kind != "text")
        return plain.encode("utf-8", "replace").decode()  # JSON can spell half a surrogate pair

    def _adapted(self, message: Message) -> Message:
        adapted = message | {"content": self._content(text_of(message["content"]))}
        usual = _USUAL_ROLES.get(folded(role := message["role"]))
        if usual and (self._mentions(usual) or not self._mentions(role)):
            adapted["role"] = usual
        if "tool_calls" in message and self._takes_json_text:
            adapted["tool_calls"] = list(map(_with_json_text, message["tool_calls"]))
        if thought := next(filter(None, map(message.get, _REASONING_KEYS)), None):
            adapted = dict.fromkeys(_REASONING_KEYS, thought) | adapted
        return adapted

    def _mentions(self, role: str) -> bool:
        template = self.tokenizer.chat_template
        text = "".join(template.values()) if isinstance(template, dict) else template
        return f"'{role}'" in text or f'"{role}"' in text

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._takes_parts else text

    def _probe(self, messages: list[Message]) -> str:
        with suppress(Refusal):
            return self.apply(messages)
        return ""

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether content must be a list, as for some models that also see images."""
        as_text, as_parts = (
            _PROBE in self._probe([{"role": "user", "content": content}])
            for content in (_PROBE, [{"type": "text", "text": _PROBE}])
        )
        return as_parts and not as_text

    @cached_property
    def _takes_json_text(self) -> bool:
        """Whether a call's arguments must be text: an object fails, or is printed as Python's."""
        function = {"name": "find", "arguments": {_PROBE: 1}}
        call = {"id": "call00001", "type": "function", "function": function}
        question = {"role": "user", "content": self._content("Where?")}
        answer = {"role": "assistant", "content": self._content("")}
        as_object, as_text = (
            self._probe([question, answer | {"tool_calls": [each]}])
            for each in (call, _with_json_text(call))
        )
        return _PROBE in as_text and (_PROBE not in as_object or str({_PROBE: 1}) in as_object)


def _with_json_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}


class _Marks:
    """Puts a mark of its own into each item of a chat, in letters that no template escapes."""

    def __init__(self) -> None:
        self.kinds: dict[str, str] = {}  # by mark

    def _new(self, kind: str) -> str:
        mark = f"QZX{len(self.kinds)}XZQ"
        self.kinds[mark] = kind
        return mark

    def message(self, message: Message) -> Message:
        marked, text = dict(message), text_of(message["content"])
        thought, end, answer = text.partition("</think>")
        if end and thought.replace("<think>", "").strip():
            text = thought + self._new("reasoning traces") + end + answer
        if text.strip():
            marked["content"] = text + self._new(f"{message['role']} messages")
        if keys := [key for key in _REASONING_KEYS if message.get(key)]:
            marked |= dict.fromkeys(keys, self._new("reasoning traces"))
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self.named(call, "tool calls") for call in calls]
        return marked

    def named(self, item: dict[str, Any], kind: str) -> dict[str, Any]:
        """A tool or a call, with the mark in its name."""
        if not isinstance(function := item.get("function"), dict):
            return item | {"name": self._new(kind)}
        return item | {"function": function | {"name": self._new(kind)}}
