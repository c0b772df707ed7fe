"""What a command says while it works. All of it goes to standard error."""

import re
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """A progress bar, which redraws rarely when it is written to a log."""
    return tqdm(items, desc=label, total=total, mininterval=0.2 if sys.stderr.isatty() else 15)


def printable(text: str) -> str:
    """Model output without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def size(count: float) -> str:
    """A number of bytes, for people."""
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


class Fallbacks:
    """Every retry, substitution and omission: printed when it happens, and kept for the results."""

    def __init__(self) -> None:
        self.records: list[dict[str, str]] = []

    def add(self, kind: str, message: str) -> None:
        record = {"kind": kind, "message": message}
        if record not in self.records:
            self.records.append(record)
            say(f"note: {message}")
