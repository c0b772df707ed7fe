"""Hold a conversation with an instruct model.

  python -m quant.chat checkpoint=my-run
  python -m quant.chat checkpoint=my-run system="Answer in one sentence." temperature=0

  checkpoint=      a packed checkpoint, a run's folder, a GGUF file, or a float model
  system=          a system message
  prompt=          a first message
  temperature=     0.7 by default, with top_p=0.9; 0 is greedy decoding
  max_new_tokens=  in each reply; 2048 by default
  context=         tokens in the whole conversation; 16384, or the model's context if that is less
  json=            true prints every turn as one JSON object, at the end

Each line of standard input is a message, and a backslash at its end joins the next line to it.
/clear starts a new conversation. Ctrl-C stops a reply, and Ctrl-D or the input's end quits.

`--cfg job` lists every key; docs/configuration.md explains them.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from quant.cli.command import Command
from quant.config import ChatConfig
from quant.errors import Refusal
from quant.utils.console import say, stream

_ENDINGS = {
    "Ctrl-C": "[stopped]",
    "length": "[cut off at max_new_tokens]",
    "context": "[cut off, since the context is full; /clear starts a new conversation]",
    "NaN logits": "[the model's logits are NaN; `quant doctor` looks for the cause]",
}


def _work(config: ChatConfig) -> dict[str, Any]:
    from quant.evaluation.conversation import Conversation

    conversation, is_terminal = Conversation(config), sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):  # Windows has none, and its console edits lines itself
            import readline  # noqa: F401  (gives `input` line editing and a history)
        say("Ctrl-C stops a reply, /clear starts a new conversation, and Ctrl-D quits.")
    for message in chain([config.prompt], _messages(is_terminal)):
        if message.strip() == "/clear":
            conversation.messages.clear()
            say("[a new conversation]")
        elif message.strip():
            try:
                turn = conversation.reply(message, on_text=stream)
            except Refusal as refusal:
                if not is_terminal:  # the later lines were written to follow a reply to this one
                    raise
                say(f"error: {refusal}")
                continue
            stream("\n")
            if ending := _ENDINGS.get(turn["ended_by"]):
                say(ending)
    return conversation.results()


def _messages(is_terminal: bool) -> Iterator[str]:
    """The messages on standard input. At a terminal, Ctrl-C drops the one that is being typed."""
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(errors="replace")
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if is_terminal else "")
        except EOFError:
            yield "\n".join(lines)
            return
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            lines.clear()
            say("\n[Ctrl-D quits]")
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines.clear()


def _describe(results: dict[str, Any]) -> str:
    """The replies have been streamed, so nothing is left for standard output."""
    speeds = [turn["tokens_per_second"] for turn in results["turns"] if turn["tokens_per_second"]]
    if speeds:
        bits = results["head_rounded_to_bits"]
        head = f"; LM head rounded to {bits} bits" if bits else ""
        say(f"\n[{sum(speeds) / len(speeds):.1f} tokens per second{head}]")
    return ""


COMMAND = Command("chat", __doc__, ChatConfig, _work, _describe)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
