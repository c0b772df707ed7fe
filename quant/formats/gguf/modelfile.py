"""Ollama's Modelfile. Without one, Ollama swaps the chat template for the nearest of its own."""

from datetime import date, timedelta

from quant.formats.chat_form import SYSTEM, TURNS, Chat, around_messages, chat_stops
from quant.formats.gguf.general import SAMPLING, sampling
from quant.model import ModelSpec
from quant.model.tokenizer import Tokenizer, leading_tokens
from quant.utils.console import Fallbacks

NAME = "Modelfile"
_MORE_TURNS = [
    {"role": "assistant", "content": "ANSWERTEXT"},
    {"role": "user", "content": "THIRDTEXT"},
]
_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n"}
# A template is rendered on this day, and Ollama's own date then takes its place.
_DAY = date(2087, 11, 23)
_QWEN_TURNS = "<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n<|im_start|>user\n"
_GEMMA4_TURN = "<turn|>\n<|turn>user\n"


def modelfile(model: ModelSpec, fallbacks: Fallbacks) -> str | None:
    """The file for a `model.gguf` beside it; None if it cannot hold the chat template."""
    tokenizer = model.tokenizer
    lines = ["FROM ./model.gguf"]
    if name := built_in(model):
        lines += ["TEMPLATE {{ .Prompt }}", f"RENDERER {name}", f"PARSER {name}"]
    elif tokenizer.chat_template:
        if (template := _template(tokenizer, fallbacks)) is None:
            return None
        lines.append(f'TEMPLATE """{template}"""')
    stops = [tokenizer.decode([stop]) for stop in chat_stops(model) if stop < len(tokenizer)]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if _is_plain(stop)]
    lines += [f"PARAMETER {SAMPLING[key][1]} {value}" for key, value in sampling(model).items()]
    return "\n".join(lines) + "\n"


def built_in(model: ModelSpec) -> str | None:
    """The name of Ollama's own code for the chat template, if the model has its family's.

    That code also serves tools, and sets thoughts apart from the answer.
    """
    tokenizer, family = model.tokenizer, model.skeleton.config.model_type
    pieces = (around_messages(tokenizer, TURNS) if tokenizer.chat_template else None) or [""] * 4
    if family.startswith("qwen3_5") and "".join(pieces[1:3]) == _QWEN_TURNS and "<think>" in pieces[3]:
        return "qwen3.5"
    return "gemma4" if family.startswith("gemma4") and pieces[2] == _GEMMA4_TURN else None


def _is_plain(text: str) -> bool:
    """Whether a parameter, which has no escapes, can hold it."""
    return bool(text) and text.isprintable() and '"' not in text


def _template(tokenizer: Tokenizer, fallbacks: Fallbacks) -> str | None:
    """In Go's template language: each message, and then all up to the start of the next."""
    dates = {str(_DAY): "currentDate", str(_DAY - timedelta(1)): "yesterdayDate"}

    def strftime_now(form: str) -> str:
        if "%d" not in form or "%Y" not in form:
            return date.today().strftime(form)
        dates[_DAY.strftime(form)] = "currentDate"
        return _DAY.strftime(form)

    def around(chat: Chat) -> list[str] | None:
        return around_messages(tokenizer, chat, strftime_now=strftime_now)

    pieces = around(TURNS)
    if pieces is None:
        return None
    preamble, after_user, after_reply, after_last = pieces
    longer = [preamble, after_user, after_reply, after_user, after_reply, after_last]
    if around(TURNS + _MORE_TURNS) != longer:
        return None
    framed = around(SYSTEM + TURNS)
    if framed and framed[2:] == pieces[1:]:
        before_system, after_system = framed[:2]
    else:
        before_system, after_system = preamble, "\n\n"
        fallbacks.add("target", "In Ollama, a system message will open the user's first message.")
    added = tokenizer.decode(leading_tokens(tokenizer))  # Ollama adds it as it tokenizes
    preamble, before_system = preamble.removeprefix(added), before_system.removeprefix(added)
    template = (
        "{{ if .System }}" + _text(before_system) + "{{ .System }}" + _text(after_system)
        + "{{ else }}" + _text(preamble) + "{{ end }}"
        + "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        + '{{ if eq .Role "assistant" }}{{ .Content }}'
        + "{{ if not $last }}" + _text(after_reply) + "{{ end }}"
        + '{{ else if ne .Role "system" }}{{ .Content }}'
        + "{{ if $last }}" + _text(after_last) + "{{ else }}" + _text(after_user) + "{{ end }}"
        + "{{ end }}{{ end }}"
    )  # fmt: skip
    for text, function in dates.items():
        if text in template and text != str(_DAY) and function == "currentDate":
            fallbacks.add("target", "In Ollama, the chat template's date is written as YYYY-MM-DD.")
        template = template.replace(text, '" }}{{ ' + function + ' }}{{ "')
    return template


def _text(text: str) -> str:
    """An action that prints `text`. It is ASCII, since Ollama's parser drops some characters."""
    escaped = (_ESCAPES.get(c, c if " " <= c <= "~" else f"\\U{ord(c):08x}") for c in text)
    return '{{ "' + "".join(escaped) + '" }}'
