"""From a file's bytes to its text, whichever way it was saved."""

import bz2
import gzip
import json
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
# Windows-1252 has lone accents among ASCII. Other scripts, and damaged UTF-8, have runs.
_NOT_WESTERN = re.compile(
    rb"""[\x00\x81\x8d\x8f\x90\x9d]  # no characters in Windows-1252
       | [\x80-\xff]{4}              # a word in another script
       | [\xc2-\xc5][\x80-\xbf]      # an accented letter in UTF-8
       | \xe2\x80[\x80-\xbf]         # a quotation mark or a dash in UTF-8""",
    re.VERBOSE,
)


def read_text(path: Path, encoding: str | None, fallbacks: Fallbacks) -> str:
    """The file's text, with "\\n" for every line end and without byte order marks."""
    data = _read_bytes(path)
    try:
        # JSON's rule tells UTF-8, -16 and -32 apart, by a byte order mark or the first NULs.
        text = data.decode(encoding or json.detect_encoding(data))
    except LookupError:
        raise Refusal(f"There is no encoding {encoding}. Try utf-8, cp1252 or gb18030.") from None
    except UnicodeDecodeError as error:
        if encoding or _NOT_WESTERN.search(data):
            line = data.count(b"\n", 0, error.start) + 1
            raise Refusal(
                f"{path} is not valid {error.encoding} at line {line}. Save it as UTF-8, or name "
                "its encoding, as in dataset.encoding=cp1251."
            ) from None
        fallbacks.add("encoding", f"{path} is not UTF-8, so it was read as Windows-1252.")
        text = data.decode("cp1252")
    if "\0" in text:
        raise Refusal(f"{path} holds NUL bytes, so it is not text. Export it as UTF-8 text or CSV.")
    text = text.replace("\ufeff", "")  # files that were joined have marks in their middle
    text = text.removesuffix("\x1a")  # how DOS ends a file
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path) -> bytearray:
    """The file's bytes, unpacked in pieces so that a small archive cannot fill the memory."""
    data = bytearray()
    opener = DECOMPRESSORS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as handle:
            while len(data) <= MAX_BYTES and (piece := handle.read(2**24)):
                data += piece
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise Refusal(f"Cannot read {path}: {first_line(error)}. Copy it again.") from error
    if len(data) > MAX_BYTES:
        raise Refusal(f"{path} unpacks to over {size(MAX_BYTES)}. A few MiB of it are enough.")
    return data
