"""Ollama's Modelfile. Without one, Ollama swaps the chat template for the nearest of its own."""

from quant.formats.chat_form import SYSTEM, TURNS, around_messages, chat_stops
from quant.model import ModelSpec
from quant.model.tokenizer import Tokenizer, leading_tokens
from quant.utils.console import Fallbacks

NAME = "Modelfile"
_MORE_TURNS = [
    {"role": "assistant", "content": "ANSWERTEXT"},
    {"role": "user", "content": "THIRDTEXT"},
]
_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n"}


def modelfile(model: ModelSpec, fallbacks: Fallbacks) -> str | None:
    """The file for a `model.gguf` beside it; None if it cannot hold the chat template."""
    tokenizer = model.tokenizer
    lines = ["FROM ./model.gguf"]
    if tokenizer.chat_template:
        if (template := _template(tokenizer, fallbacks)) is None:
            return None
        lines.append(f'TEMPLATE """{template}"""')
    stops = [tokenizer.decode([stop]) for stop in chat_stops(model) if stop < len(tokenizer)]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if _is_plain(stop)]
    return "\n".join(lines) + "\n"


def _is_plain(text: str) -> bool:
    """Whether a parameter, which has no escapes, can hold it."""
    return bool(text) and text.isprintable() and '"' not in text


def _template(tokenizer: Tokenizer, fallbacks: Fallbacks) -> str | None:
    """In Go's template language: each message, and then all up to the start of the next."""
    pieces = around_messages(tokenizer, TURNS)
    if pieces is None:
        return None
    preamble, after_user, after_reply, after_last = pieces
    longer = [preamble, after_user, after_reply, after_user, after_reply, after_last]
    if around_messages(tokenizer, TURNS + _MORE_TURNS) != longer:
        return None
    framed = around_messages(tokenizer, SYSTEM + TURNS)
    if framed and framed[2:] == pieces[1:]:
        before_system, after_system = framed[:2]
    else:
        before_system, after_system = preamble, "\n\n"
        fallbacks.add("target", "In Ollama, a system message will open the user's first message.")
    added = tokenizer.decode(leading_tokens(tokenizer))  # Ollama adds it as it tokenizes
    preamble, before_system = preamble.removeprefix(added), before_system.removeprefix(added)
    return (
        "{{ if .System }}" + _text(before_system) + "{{ .System }}" + _text(after_system)
        + "{{ else }}" + _text(preamble) + "{{ end }}"
        + "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        + '{{ if eq .Role "assistant" }}{{ .Content }}'
        + "{{ if not $last }}" + _text(after_reply) + "{{ end }}"
        + '{{ else if ne .Role "system" }}{{ .Content }}'
        + "{{ if $last }}" + _text(after_last) + "{{ else }}" + _text(after_user) + "{{ end }}"
        + "{{ end }}{{ end }}"
    )  # fmt: skip


def _text(text: str) -> str:
    """An action that prints `text`. It is ASCII, since Ollama's parser drops some characters."""
    escaped = (_ESCAPES.get(c, c if " " <= c <= "~" else f"\\U{ord(c):08x}") for c in text)
    return '{{ "' + "".join(escaped) + '" }}'
