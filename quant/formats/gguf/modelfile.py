"""Ollama's Modelfile. Without one, Ollama swaps the chat template for the nearest of its own."""

import re
from datetime import date, timedelta

from quant.formats.chat_form import SYSTEM, TURNS, around_messages, chat_stops
from quant.formats.gguf.families import family_of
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
_DATE_FORM = re.compile(r"""strftime_now\(\s*["']([^"']+)""")
# What a family's template writes before the first message, before a reply, and after one
_QWEN_FORM = (
    "<|im_start|>user\n",
    "<|im_end|>\n<|im_start|>assistant\n",
    "<|im_end|>\n<|im_start|>user\n",
)
_GEMMA4_FORM = "<|turn>user\n", "<turn|>\n<|turn>model\n", "<turn|>\n<|turn>user\n"


def modelfile(model: ModelSpec, fallbacks: Fallbacks) -> str | None:
    """The file for a `model.gguf` beside it; None if it cannot hold the chat template."""
    tokenizer = model.tokenizer
    lines = ["FROM ./model.gguf"]
    if names := _built_in(model):
        lines += ["TEMPLATE {{ .Prompt }}", f"RENDERER {names[0]}", f"PARSER {names[1]}"]
    elif tokenizer.chat_template:
        is_ignored = family_of(model.skeleton.config).name == "gemma4"  # for Ollama's own renderer
        if is_ignored or (template := _template(tokenizer, fallbacks)) is None:
            return None
        lines.append(f'TEMPLATE """{template}"""')
    stops = [tokenizer.decode([stop]) for stop in chat_stops(model) if stop < len(tokenizer)]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if _is_plain(stop)]
    lines += [f"PARAMETER {SAMPLING[key][1]} {value}" for key, value in sampling(model).items()]
    return "\n".join(lines) + "\n"


def _built_in(model: ModelSpec) -> tuple[str, str] | None:
    """Ollama's own renderer and parser for the chat template, if the model has its family's.

    They also serve tools, and set thoughts apart from the answer.
    """
    tokenizer, family = model.tokenizer, family_of(model.skeleton.config).name
    pieces = around_messages(tokenizer, TURNS) if tokenizer.chat_template else None
    if pieces is None:
        return None
    preamble, after_user, after_reply, after_last = pieces
    form = preamble.removeprefix(tokenizer.bos_token or ""), after_user, after_reply
    if family.startswith("qwen35") and form == _QWEN_FORM and "<think>" in after_last:
        return "qwen3.5", "qwen3.5"
    if family == "gemma4" and form == _GEMMA4_FORM:  # the large ones open with an empty thought
        return "gemma4-large" if "<channel|>" in after_last else "gemma4-small", "gemma4"
    return None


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
    return _with_live_dates(template, tokenizer.get_chat_template(), fallbacks)


def _with_live_dates(template: str, jinja: str, fallbacks: Fallbacks) -> str:
    """Ollama's functions in place of the dates that the chat template has written today."""
    today, forms = date.today(), _DATE_FORM.findall(jinja)
    written = [today.strftime(form) for form in forms if "%d" in form and "%Y" in form]
    functions = dict.fromkeys((text for text in written if text in template), "currentDate")
    if functions.keys() - {str(today)}:
        fallbacks.add("target", "In Ollama, the chat template's date is written as YYYY-MM-DD.")
    if functions:
        functions[str(today - timedelta(days=1))] = "yesterdayDate"  # as Mistral's work it out
    for text, function in functions.items():
        template = template.replace(text, '" }}{{ ' + function + ' }}{{ "')
    return template


def _text(text: str) -> str:
    """An action that prints `text`. It is ASCII, since Ollama's parser drops some characters."""
    escaped = (_ESCAPES.get(c, c if " " <= c <= "~" else f"\\U{ord(c):08x}") for c in text)
    return '{{ "' + "".join(escaped) + '" }}'
