"""A command's messages and progress bars, which go to standard error, and its streamed text."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def is_rank_zero() -> bool:
    """Whether this is the only process, or the first of those that a launcher started."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def say(message: str, always: bool = False) -> None:
    """Print a message on rank zero only, or `always` on every rank."""
    if always or is_rank_zero():
        tqdm.write(printable(message), file=sys.stderr)


def stream(text: str) -> None:
    """Print a piece of generated text at once, on standard output."""
    print(printable(text), end="", flush=True)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """A progress bar, which redraws rarely when it is written to a log."""
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(items, printable(label), total, mininterval=interval, disable=not is_rank_zero())


def printable(text: str) -> str:
    """Text from a model or a file, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def command(name: str, **settings: object) -> str:
    """One of our commands for a message: in backticks, and quoted so that it can be pasted."""
    words = [f"{key}={shlex.quote(str(value))}" for key, value in settings.items()]
    return f"`quant {' '.join([name, *words])}`"


def size(count: float) -> str:
    """A number of bytes, for people."""
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


class Fallbacks:
    """Every retry, substitution and omission: printed when it happens, and kept for the results."""

    def __init__(self, quiet: bool = False) -> None:
        """`quiet` prints nothing, for work that repeats a check whose notes have been printed."""
        self.records: list[dict[str, str]] = []
        self._quiet = quiet

    def add(self, kind: str, message: str) -> None:
        record = {"kind": kind, "message": message}
        if record not in self.records:
            self.records.append(record)
            if not self._quiet:
                say(f"note: {message}")
