"""Decode a file's bytes to text, a chunk at a time."""

import bz2
import codecs
import gzip
import io
import lzma
import math
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import charset_normalizer

from quant.errors import Refusal, first_line
from quant.utils.console import size

MAX_BYTES = 2 * 2**30
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BLOCK_BYTES = 2**20
_ENCODINGS = [  # one for each script: given several, the detector misreads Western text
    *("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *("cp1252", "cp1251", "gb18030", "cp932", "cp949"),
]
_USUAL_NOISE = 0.2  # charset_normalizer's own limit for text that is decoded correctly


def guess_encoding(path: Path) -> str:
    """charset_normalizer's choice, but UTF-8 and then Windows-1252 whenever they are plausible."""
    sample = _sample(path)
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    noise = {name: match.chaos for match in matches for name in match.could_be_from_charset}
    if not noise or ("utf_8" in noise and b"\0" not in sample):  # with NULs it may be UTF-16
        return "utf-8"
    is_western = noise.get("cp1252", math.inf) <= _USUAL_NOISE
    return "cp1252" if is_western else matches[0].encoding.replace("_", "-")


def _sample(path: Path) -> bytes:
    """The first megabyte that is more than ASCII, up to a space so that no character is cut."""
    blocks = _blocks(path)
    first = next(blocks, b"")
    block = next((block for block in chain([first], blocks) if not block.isascii()), first)
    ends = range(len(block) // 4 * 4, 0, -4)  # as UTF-16 and UTF-32 need
    whole = block[: next((end for end in ends if block[end - 1] <= ord(" ")), 0)]
    return block if whole.isascii() else whole


def read_text(path: Path, encoding: str) -> Iterator[str]:
    """The file's text in chunks, with "\\n" for every line end and without byte order marks."""
    try:
        "".encode(encoding)  # which also rejects the codecs that are not for text
    except LookupError:
        raise Refusal(f"There is no encoding {encoding}. Try utf-8, cp1252 or gb18030.") from None
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, held = 1, ""
    for block in chain(_blocks(path), [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            line += block.count(b"\n", 0, getattr(error, "start", 0))
            raise Refusal(
                f"{path} is not valid {encoding} at line {line}. Save it as UTF-8, or name "
                "its encoding, as in dataset.encoding=cp1251."
            ) from None
        if "\0" in text:
            raise Refusal(f"{path} holds NUL bytes, so it is not text. Export it as UTF-8 text.")
        line += text.count("\n")
        text = held + text.replace("\ufeff", "")  # files that were joined have marks inside
        held = "\x1a" if text.endswith("\x1a") else ""  # how DOS ends a file
        yield text.removesuffix(held)


def lines(chunks: Iterable[str]) -> Iterator[str]:
    """The lines of a text, each with its "\\n"."""
    rest = ""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split("\n")
        yield from (line + "\n" for line in whole)
    if rest:
        yield rest


def encodable(text: str) -> str:
    """With "\\n" for "\\r\\n", and "?" for half a surrogate pair, which JSON can spell."""
    return text.replace("\r\n", "\n").encode("utf-8", "replace").decode()


def _blocks(path: Path) -> Iterator[bytes]:
    """The file's bytes, unpacked up to a limit so that a small archive cannot fill the disk."""
    opener = DECOMPRESSORS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as handle:
            while block := handle.read(BLOCK_BYTES):
                if handle.tell() > MAX_BYTES:
                    raise Refusal(f"{path} unpacks to over {size(MAX_BYTES)}. Use a part of it.")
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise Refusal(f"Cannot read {path}: {first_line(error)}. Copy it again.") from error
