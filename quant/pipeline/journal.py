"""A run's folder: who may write it, and the finished blocks that let a killed run go on.

Of several processes the leader reads and writes it, and tells the others.

journal/run.json              the version of this layout and of the defaults, and the run's identity
journal/tokens.safetensors    the calibration's tokens, with a hash of what they were made from
journal/block-N.safetensors   a finished block's tensors, with its records
journal/guide-N.safetensors   the end loss's gradients at a block, for `method=tuned`
journal/text-0000.safetensors the calibration windows that the model wrote
journal/widths.json           the widths that were chosen for `bpw`
journal/files.json            digests of the source's other files, as the checkpoint has them
journal/records.json          all blocks' records, which outlast their tensors
model/                        the checkpoint, which appears whole or not at all, with its checksums
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, StrictFloat
from torch import Tensor

from quant.data.calibration import Calibration
from quant.errors import Refusal, some
from quant.utils import checksums, distributed
from quant.utils.cache import load_tensors, save_tensors
from quant.utils.files import (
    flatten,
    leftovers,
    read_record,
    remove,
    write_json,
    written_aside,
)

VERSION = 1
DEFAULTS = 2  # the edition of the methods' defaults; the first release wrote none

# A user may keep files of their own in the folder, so only these names are read or deleted.
_ENTRIES = r"(block|guide|text)-\d{4,}\.safetensors"
_FILES = rf"{_ENTRIES}|tokens\.safetensors|(run|widths|files|records)\.json"
_OUTPUTS = rf"model|results\.json|{re.escape(checksums.NAME)}"
_REMEDY = "Choose another out, or delete that folder."


class _Header(BaseModel):
    version: int
    identity: dict[str, Any] = {}


class _Note(BaseModel, extra="forbid"):
    kind: str
    message: str


class _Layer(BaseModel):
    name: str
    bits: int
    error: float | None


class _Block(BaseModel):
    layers: list[_Layer]
    fallbacks: list[_Note]
    seconds: StrictFloat


class _Records(BaseModel):
    blocks: Annotated[list[_Block], Field(min_length=1)]


@dataclass(frozen=True)
class Entry:
    """A finished block."""

    tensors: dict[str, Tensor]  # those that the checkpoint holds in place of the source's
    record: dict[str, Any]  # `layers`, `fallbacks` and `seconds`


def begun_runs(folders: Iterable[Path]) -> Iterator["Journal"]:
    """The journal of each folder that holds work, with the identity that it records."""
    for folder in folders:
        with suppress(Refusal):
            if (journal := Journal(folder, {}))._has_work():
                yield Journal(folder, journal._read_header().get("identity", {}))


class Journal:
    def __init__(self, out: Path, identity: dict[str, Any]) -> None:
        self.out, self.identity = out, json.loads(json.dumps(identity))
        self.checkpoint, self._folder = out / "model", out / "journal"
        self._header, self._records = self._folder / "run.json", self._folder / "records.json"

    @property
    def scratch(self) -> Path:
        """Where activations may wait. On another machine than the leader's, `out` is absent."""
        return self.out if self.out.is_dir() else Path(tempfile.gettempdir())

    def _own(self, names: str) -> list[Path]:
        return sorted(path for path in self._folder.glob("*") if re.fullmatch(names, path.name))

    def _has_work(self) -> bool:
        return self._records.exists() or bool(self._own(_ENTRIES))

    def _read_header(self) -> dict[str, Any]:
        return _checked(self._header, _Header, f"Restore it. {_REMEDY}")

    def is_from_first_release(self) -> bool:
        """A later run that asked for that release's parts one by one does not count."""
        return "defaults" not in self._read_header()

    def stored_tokens(self, recipe: str) -> Tensor | None:
        """The run's calibration, int64 [windows, length], if it was made by this recipe."""
        found = load_tensors(self._folder / "tokens.safetensors")
        return found[0]["windows"].long() if found and found[1] == {"recipe": recipe} else None

    def check(self) -> None:
        """Refuse a folder that holds the work of anything but this very run, or that is damaged."""

        def work() -> None:
            self._check()
            if changed := checksums.changed_weights(self.checkpoint):
                raise Refusal(
                    f"{some(changed)} in {self.checkpoint} fails its checksum: it is damaged, or "
                    f"was edited. Restore it, or move {self.checkpoint} away to quantize again."
                )

        distributed.on_rank_zero(work)

    def _check(self) -> None:
        header = self._read_header() if self._header.exists() else None
        if header is None or not self._has_work():
            strays = [] if header else self._own(_FILES)
            for path in (*strays, self.checkpoint, self.out / "results.json"):
                if path.exists():
                    raise Refusal(f"{path} exists, and is not from this run. {_REMEDY}")
            return
        if header["version"] != VERSION:
            raise Refusal(
                f"{self.out} was written by a newer release. Upgrade, or choose another out."
            )
        theirs, ours = dict(flatten(header.get("identity", {}))), dict(flatten(self.identity))
        if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            raise Refusal(f"{self.out} holds a run with another {some(changed)}. {_REMEDY}")
        if self.checkpoint.exists() and not self._records.exists():
            raise Refusal(
                f"{self.checkpoint} exists, but {self._records} does not. Restore that file, or "
                f"move {self.checkpoint} away to quantize again."
            )

    @contextmanager
    def claimed(self, waits: bool = False) -> Iterator[None]:
        """Hold the folder against other runs. A sweep's jobs may be one run, so each `waits`."""
        with ExitStack() as held:
            distributed.on_rank_zero(partial(self._claim, held, waits))
            yield

    def _claim(self, held: ExitStack, waits: bool) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(self._folder / "lock", timeout=-1 if waits else 0))
        except Timeout:
            raise Refusal(
                f"Another run is writing {self.out}. Wait, or choose another out."
            ) from None
        self._check()
        for path in leftovers(self.out, _OUTPUTS) + leftovers(self._folder, _FILES):
            remove(path)
        if not self._has_work():
            for name in ("widths.json", "tokens.safetensors"):
                self._folder.joinpath(name).unlink(missing_ok=True)
            header = {"version": VERSION, "defaults": DEFAULTS, "identity": self.identity}
            write_json(self._header, header)

    def store_tokens(self, calibration: Calibration) -> None:
        """So that the run resumes on them even if a later release reads the same text otherwise."""

        def work() -> None:
            if len(calibration.given) and not self._has_work():
                tensors, details = (
                    {"windows": calibration.given.int()},
                    {"recipe": calibration.recipe},
                )
                save_tensors(self._folder / "tokens.safetensors", tensors, details)

        distributed.on_rank_zero(work)

    def take_over(self, folders: Iterable[Path]) -> Path | None:
        """Share the finished checkpoint of this same run in one of `folders`, and say which."""
        for other in () if self._has_work() else begun_runs(folders):
            is_done = other.identity == self.identity and other.checkpoint.exists()
            if is_done and not checksums.changed_weights(other.checkpoint):
                for path in other._own(_FILES):
                    with written_aside(self._folder / path.name) as aside:
                        shutil.copyfile(path, aside)
                with written_aside(self.checkpoint) as aside:
                    shutil.copytree(other.checkpoint, aside, copy_function=_link_weights)
                return other.out
        return None

    def _entry_path(self, index: int, kind: str) -> Path:
        return self._folder / f"{kind}-{index:04}.safetensors"

    def holds(self, index: int, kind: str) -> bool:
        """Whether this machine has that entry, whole."""
        return load_tensors(self._entry_path(index, kind)) is not None

    def forget(self, first: int) -> None:
        """Drop the blocks from `first` on, which were solved on the outputs of one that is lost."""

        def work() -> None:
            for path in reversed(self._own(_ENTRIES)):
                if path.name.startswith("block") and path >= self._entry_path(first, "block"):
                    path.unlink()

        distributed.on_rank_zero(work)

    def read(self, index: int, kind: str = "block") -> Entry | None:
        found = distributed.on_rank_zero(partial(load_tensors, self._entry_path(index, kind)))
        return Entry(*found) if found else None

    def write(self, index: int, entry: Entry, kind: str = "block") -> None:
        distributed.on_rank_zero(
            partial(save_tensors, self._entry_path(index, kind), entry.tensors, entry.record)
        )

    def remember(self, name: str, value: dict[str, Any]) -> None:
        write_json(self._folder / f"{name}.json", value)

    def remembered(
        self, name: str, decide: Callable[[], dict[str, Any]], shape: Any
    ) -> dict[str, Any]:
        """A decision of that type, which a resumed run keeps, even on another machine."""
        path = self._folder / f"{name}.json"
        distributed.on_rank_zero(lambda: None if path.exists() else self.remember(name, decide()))
        return distributed.on_rank_zero(partial(_checked, path, shape, f"Restore it. {_REMEDY}"))

    def finished(self) -> list[dict[str, Any]] | None:
        """Every block's record, if the checkpoint has been written."""

        def read() -> Any:
            done = self.checkpoint.exists() and self._records.exists()
            remedy = f"{self.checkpoint} can be used as it is. Move it away to quantize again."
            return _checked(self._records, _Records, remedy)["blocks"] if done else None

        return distributed.on_rank_zero(read)

    def close(self, records: list[dict[str, Any]], save: Callable[[], None]) -> None:
        """`save` the checkpoint, which makes the blocks' files redundant."""

        def work() -> None:
            write_json(self._records, {"blocks": records})
            self._folder.joinpath("files.json").unlink(missing_ok=True)
            save()
            for path in self._own(_ENTRIES):
                if not path.name.startswith("text"):
                    path.unlink()

        distributed.on_rank_zero(work)


def _checked(path: Path, kind: Any, remedy: str) -> dict[str, Any]:
    read_record(path, kind, remedy)
    return json.loads(path.read_bytes())


def _link_weights(old: str, new: str) -> None:
    """Weights take no more room where the disk has hard links. What people edit is copied."""
    with suppress(OSError):
        if old.endswith(checksums.WEIGHT_SUFFIXES):
            return os.link(old, new)
    shutil.copyfile(old, new)
