"""Data that moves to a temporary file once it is large, so that memory does not grow with it."""

import json
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from quant.errors import Refusal

MEMORY_BYTES = 2**23
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


class Scratch:
    """Bytes that are appended to, and read at any position."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> None:
        try:
            self._file.seek(self.size)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise Refusal(
                f"Cannot keep the text in {tempfile.gettempdir()}: {error.strerror}. Make room "
                "there, set TMPDIR, or use a smaller file."
            ) from error
        self.size += len(data)

    def read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)


class Spool(Sequence[Any]):
    """A list of JSON values that takes 8 bytes of memory for each."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        self._scratch, self._offsets = Scratch(), array("Q", [0])
        for value in values:
            self.append(value)

    def append(self, value: Any) -> None:
        self._scratch.append(_ENCODER.encode(value).encode("utf-8", "surrogatepass"))
        self._offsets.append(self._scratch.size)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        data = self._scratch.read(self._offsets[place], self._offsets[place + 1])
        return json.loads(data.decode("utf-8", "surrogatepass"))
