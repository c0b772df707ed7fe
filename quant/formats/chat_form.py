"""A chat template as fixed text around its messages, for runtimes that do not run Jinja."""

import re

from jinja2 import TemplateError

from quant.model import ModelSpec
from quant.model.tokenizer import Tokenizer
from quant_eval.generation import end_of_turn_tokens, stop_tokens

Chat = list[dict[str, str]]

SYSTEM = [{"role": "system", "content": "SYSTEMTEXT"}]
TURNS = [
    {"role": "user", "content": "FIRSTTEXT"},
    {"role": "assistant", "content": "REPLYTEXT"},
    {"role": "user", "content": "SECONDTEXT"},
]


def around_messages(tokenizer: Tokenizer, chat: Chat) -> list[str] | None:
    """What the template writes before, between and after the messages.

    None unless it writes each of them once, and in their order.
    """
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    except (TemplateError, ValueError, TypeError):
        return None
    contents = [message["content"] for message in chat]
    pieces = re.split(f"({'|'.join(contents)})", text)
    return pieces[::2] if pieces[1::2] == contents else None


def chat_stops(model: ModelSpec) -> list[int]:
    """The ids that end a text, and the one with which the chat template ends a turn."""
    declared = stop_tokens(model.skeleton, model.tokenizer)
    return list(dict.fromkeys(declared + end_of_turn_tokens(model.tokenizer)))
