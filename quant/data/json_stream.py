"""Stream the JSON values in a text of any size. The standard library parses each row."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from quant.data.spool import Spool
from quant.errors import Refusal

LARGE = 2**21  # characters from which an array or an object is read member by member
_MARGIN = 16  # characters: a number, a word or an escape this near the buffer's end may be cut off
_NOT_SPACE = re.compile(r"\S")


def json_values(chunks: Iterable[str], path: Path) -> Iterator[Any]:
    """Each top-level value. Large arrays, there or in a top-level object, come as a `Spool`.

    So does a large column that pandas wrote as an object, with the rows' numbers for keys.
    """
    parser = _Parser(iter(chunks), path)
    while parser.peek():
        yield parser.value(levels=2)


class _Parser:
    def __init__(self, chunks: Iterator[str], path: Path) -> None:
        self._chunks, self._path = chunks, path
        self._decoder = json.JSONDecoder(strict=False)  # a text may hold raw tabs and line ends
        self._text, self._position = "", 0
        self._lines_before = 0  # lines that have been dropped from the buffer

    def peek(self) -> str:
        """Skip spaces, and give the next character; "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def value(self, levels: int = 0) -> Any:
        """The next value. It and what is in it, `levels` deep, may be read member by member."""
        bracket = self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _MARGIN or "Unterminated" in error.msg
                is_large = len(self._text) - self._position > LARGE
                if is_cut and is_large and levels and bracket in "[{":
                    return self._array() if bracket == "[" else self._object(levels)
                if not (is_cut and self._read_more()):
                    self._refuse(error.msg.removesuffix(" at"), error.pos)
            except RecursionError:
                self._refuse("it nests too deeply", self._position)
            except ValueError:
                self._refuse("a number is too long", self._position)
            else:
                if end <= len(self._text) - _MARGIN or not self._read_more():
                    self._position = end
                    return value

    def _array(self) -> Spool:
        return Spool(self.value() for _ in self._members("]"))

    def _object(self, levels: int) -> dict[str, Any] | Spool:
        named, numbered = {}, Spool()
        for _ in self._members("}"):
            if self.peek() != '"':
                self._refuse("Expecting a name in double quotes", self._position)
            key = self.value()
            self._take(":")
            if levels == 1 and key.isdecimal():
                numbered.append(self.value())
            else:
                named[key] = self.value(levels - 1)
        for value in named.values() if numbered else ():
            numbered.append(value)
        return numbered or named

    def _members(self, closing: str) -> Iterator[None]:
        """Stop before each member of the array or object that opens here."""
        self._take("[{")
        if self.peek() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def _take(self, expected: str) -> str:
        found = self.peek()
        if not found or found not in expected:
            self._refuse(f"Expecting {' or '.join(map(repr, expected))}", self._position)
        self._position += 1
        return found

    def _read_more(self) -> bool:
        """Drop what has been parsed and at least double the rest, unless the text has ended."""
        rest, more = self._text[self._position :], ""
        for chunk in self._chunks:
            more += chunk
            if len(more) > len(rest):
                break
        if more:
            self._lines_before += self._text.count("\n", 0, self._position)
            self._text, self._position = rest + more, 0
        return bool(more)

    def _refuse(self, reason: str, position: int) -> NoReturn:
        line = self._lines_before + self._text.count("\n", 0, position) + 1
        raise Refusal(f"{self._path} is not valid JSON at line {line}: {reason}. Fix it.") from None
