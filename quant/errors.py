"""The one exception that users are meant to see, and the wording of its messages."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class Refusal(Exception):
    """Something cannot be done. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """A library's message, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(". ") if lines else type(error).__name__


def some(names: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return separator.join(listed[:limit]) + rest


def did_you_mean(typed: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice most like `typed`; empty if none is like it."""
    close = difflib.get_close_matches(typed, list(choices), n=1)
    return f"Did you mean {close[0]}?" if close else ""


class Problems:
    """Refusals that are held back, so that the user can fix them all at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def attempt(self, check: Callable[..., T], *arguments: Any) -> T | None:
        """What `check` returns, or None if it refuses."""
        try:
            return check(*arguments)
        except Refusal as refusal:
            self.found.append(str(refusal))
            return None

    def message(self) -> str:
        """One problem as it is, or several as a list."""
        distinct = list(dict.fromkeys(self.found))
        if len(distinct) < 2:
            return "".join(distinct)
        return "\n- ".join([f"There are {len(distinct)} problems.", *distinct])
