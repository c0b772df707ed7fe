"""From a file's bytes to its text, whichever way it was saved."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quant.console import Fallbacks, size
from quant.errors import Refusal, first_line

MAX_BYTES = 2 * 2**30
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_MARKS = (  # UTF-32's mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, encoding: str | None, fallbacks: Fallbacks) -> str:
    """The file's text, with "\\n" for every line end and without byte order marks."""
    data = _read_bytes(path)
    try:
        text = data.decode(encoding or _unicode_encoding(data))
    except LookupError:
        raise Refusal(f"There is no encoding {encoding}. Try utf-8, cp1252 or gb18030.") from None
    except UnicodeDecodeError as error:
        if encoding or not _looks_western(data):
            line = data.count(b"\n", 0, error.start) + 1
            raise Refusal(
                f"{path} is not valid {error.encoding} at line {line}. Save it as UTF-8, or name "
                "its encoding, as in dataset.encoding=cp1251."
            ) from None
        fallbacks.add("encoding", f"{path} is not UTF-8, so it was read as Windows-1252.")
        text = data.decode("cp1252")
    if "\0" in text:
        raise Refusal(f"{path} holds NUL bytes, so it is not text. Export it as UTF-8 text or CSV.")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _read_bytes(path: Path) -> bytearray:
    data = bytearray()
    try:
        with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as handle:
            while len(data) <= MAX_BYTES and (piece := handle.read(2**24)):
                data += piece
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise Refusal(f"Cannot read {path}: {first_line(error)}. Copy it again.") from error
    if len(data) > MAX_BYTES:
        raise Refusal(f"{path} unpacks to over {size(MAX_BYTES)}. A few MiB of it are enough.")
    return data


def _unicode_encoding(data: bytearray) -> str:
    """By the byte order mark; else UTF-16 if NULs keep to one side of each pair; else UTF-8."""
    if marked := [name for mark, name in _MARKS if data.startswith(mark)]:
        return marked[0]
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > 10 * min(even, odd) + min(len(data), 4096) / 20:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _looks_western(data: bytearray) -> bool:
    """Windows-1252 has lone accents in ASCII; other scripts, and damaged UTF-8, have runs."""
    other = rb"[\x00\x81\x8d\x8f\x90\x9d]|[\x80-\xff]{4}|[\xc2-\xc5][\x80-\xbf]|\xe2\x80[\x80-\xbf]"
    return re.search(other, data) is None
