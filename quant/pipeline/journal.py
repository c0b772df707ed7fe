"""A run's folder: who may write it, and the finished work that lets a killed run go on.

Of several ranks, rank zero reads and writes it, and tells the others.

journal/run.json                the version of this layout and of the defaults, and the identity
journal/tokens.safetensors      the calibration's tokens, with a hash of what they were made from
journal/text-0000.safetensors   the self-generated calibration windows
journal/widths.json             the bit-widths that were chosen for `bpw`
journal/guide-N.safetensors     a block's `GradientStats`
journal/block-N.safetensors     a quantized block with its record; after them, embeddings and head
journal/revisionK-N.safetensors the matrices that the Kth `Revision` replaced in that entry
journal/files.json              digests of the source's other files, as the checkpoint has them
journal/records.json            the entries' records, which outlast their tensors
model/                          the checkpoint, which appears whole or not at all

Version 1 had no revisions; phases/distillation.py reads what it held in their place.
"""

import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar

import torch
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, StrictFloat
from torch import Tensor

from quant.data.calibration import Calibration
from quant.errors import Refusal, some
from quant.results import Layer, Note, Record
from quant.utils import checksums
from quant.utils.cache import load_tensors, save_tensors
from quant.utils.distributed import ProcessGroup
from quant.utils.files import atomic_write, flatten, partial_files, read_record, remove, write_json
from quant.utils.transfers import Background

P = ParamSpec("P")
T = TypeVar("T")
VERSION = 2
DEFAULTS = 2  # the edition of the methods' defaults; the first release wrote none

# A user may keep files of their own in the folder, so only these names are read or deleted.
_ENTRIES = r"(block|guide|text|revision\d+)-\d{4,}\.safetensors"
_FILES = rf"{_ENTRIES}|tokens\.safetensors|(run|widths|files|records)\.json"
_OUTPUTS = rf"model|results\.json|{re.escape(checksums.NAME)}"
_REMEDY = "Choose another out, or delete that folder."


class EntryRecord(Record):
    layers: list[Layer]
    fallbacks: list[Note]
    seconds: StrictFloat


class _Header(BaseModel):
    version: int
    defaults: int | None = None
    identity: dict[str, Any] = {}


class _Records(BaseModel):
    blocks: Annotated[list[EntryRecord], Field(min_length=1)]


@dataclass(frozen=True)
class Entry:
    """A piece of finished work, which is on the disk whole or not at all."""

    tensors: dict[str, Tensor]
    record: dict[str, Any]  # any plain values; for quantized matrices, an `EntryRecord`'s


def _on_rank_zero(
    method: Callable[Concatenate["Journal", P], T],
) -> Callable[Concatenate["Journal", P], T]:
    @wraps(method)
    def shared(journal: "Journal", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return journal.group.on_rank_zero(partial(method, journal, *args, **kwargs))

    return shared


def begun_runs(folders: Iterable[Path]) -> Iterator["Journal"]:
    """The journal of each folder that holds work, with the identity that it records."""
    for folder in folders:
        with suppress(Refusal):
            if (journal := Journal(folder, {}))._has_work():
                yield Journal(folder, journal._read_header().identity)


class Journal:
    def __init__(
        self, out: Path, identity: dict[str, Any], group: ProcessGroup | None = None
    ) -> None:
        self.out, self.identity = out, json.loads(json.dumps(identity))
        self.group = group or ProcessGroup()
        self.checkpoint, self._folder = out / "model", out / "journal"
        self._header, self._records = self._folder / "run.json", self._folder / "records.json"

    @property
    def scratch(self) -> Path:
        """Where activations may wait. On another machine than rank zero's, `out` is absent."""
        return self.out if self.out.is_dir() else Path(tempfile.gettempdir())

    def _own(self, names: str) -> list[Path]:
        return sorted(path for path in self._folder.glob("*") if re.fullmatch(names, path.name))

    def _has_work(self) -> bool:
        return self._records.exists() or bool(self._own(_ENTRIES))

    def _read_header(self) -> _Header:
        return read_record(self._header, _Header, f"Restore it. {_REMEDY}")

    def is_from_first_release(self) -> bool:
        """A later run that asked for that release's parts one by one does not count."""
        return self._read_header().defaults is None

    @_on_rank_zero
    def check(self) -> None:
        """Refuse a folder that holds the work of anything but this very run, or that is damaged."""
        self._check_owner()
        if changed := checksums.changed_weights(self.checkpoint):
            raise Refusal(
                f"{some(changed)} in {self.checkpoint} fails its checksum: it is damaged, or "
                f"was edited. Restore it, or move {self.checkpoint} away to quantize again."
            )

    def _check_owner(self) -> None:
        header = self._read_header() if self._header.exists() else None
        if header is None or not self._has_work():
            strays = [] if header else self._own(_FILES)
            for path in (*strays, self.checkpoint, self.out / "results.json"):
                if path.exists():
                    raise Refusal(f"{path} exists, and is not from this run. {_REMEDY}")
            return
        if not 1 <= header.version <= VERSION:
            remedy = "Upgrade, or choose another out."
            raise Refusal(f"{self.out} was written by a newer release. {remedy}")
        theirs, ours = dict(flatten(header.identity)), dict(flatten(self.identity))
        if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            raise Refusal(f"{self.out} holds a run with another {some(changed)}. {_REMEDY}")
        if self.checkpoint.exists() and not self._records.exists():
            raise Refusal(
                f"{self.checkpoint} exists, but {self._records} does not. Restore that file, or "
                f"move {self.checkpoint} away to quantize again."
            )

    @contextmanager
    def claimed(self, waits: bool = False) -> Iterator[None]:
        """Hold the folder against other runs. A multirun's jobs may be one run, so each `waits`."""
        with ExitStack() as held:
            self._claim(held, waits)
            yield

    @_on_rank_zero
    def _claim(self, held: ExitStack, waits: bool) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(self._folder / "lock", timeout=-1 if waits else 0))
        except Timeout:
            remedy = "Wait, or choose another out."
            raise Refusal(f"Another run is writing {self.out}. {remedy}") from None
        self._check_owner()
        for path in partial_files(self.out, _OUTPUTS) + partial_files(self._folder, _FILES):
            remove(path)
        if not self._has_work():
            for name in ("widths.json", "tokens.safetensors"):
                self._folder.joinpath(name).unlink(missing_ok=True)
            header = _Header(version=VERSION, defaults=DEFAULTS, identity=self.identity)
            write_json(self._header, header.model_dump())

    @_on_rank_zero
    def store_tokens(self, calibration: Calibration) -> None:
        """So that the run resumes on them even if a later release reads the same text otherwise."""
        if len(calibration.given) and not self._has_work():
            tensors, details = {"windows": calibration.given.int()}, {"recipe": calibration.recipe}
            save_tensors(self._folder / "tokens.safetensors", tensors, details)

    def stored_tokens(self, recipe: str) -> Tensor | None:
        """The run's calibration, int64 [windows, length], if it was made by this recipe."""
        found = load_tensors(self._folder / "tokens.safetensors")
        return found[0]["windows"].long() if found and found[1] == {"recipe": recipe} else None

    @_on_rank_zero
    def take_over(self, folders: Iterable[Path]) -> str | None:
        """Share the finished checkpoint of this same run in one of `folders`, and say which."""
        for other in () if self._has_work() else begun_runs(folders):
            is_done = other.identity == self.identity and other.checkpoint.exists()
            if is_done and not checksums.changed_weights(other.checkpoint):
                for path in other._own(_FILES):
                    with atomic_write(self._folder / path.name) as aside:
                        shutil.copyfile(path, aside)
                with atomic_write(self.checkpoint) as aside:
                    shutil.copytree(other.checkpoint, aside, copy_function=_link_weights)
                return str(other.out)
        return None

    def _path(self, kind: str, index: int) -> Path:
        return self._folder / f"{kind}-{index:04}.safetensors"

    def holds(self, index: int, kind: str = "block") -> bool:
        """Whether this machine has that entry, whole."""
        return load_tensors(self._path(kind, index)) is not None

    @_on_rank_zero
    def holds_all(self, count: int, kind: str) -> bool:
        return all(self.holds(index, kind) for index in range(count))

    def read(self, index: int, kind: str = "block") -> Entry | None:
        """None if the entry is absent or damaged."""
        found = self.group.on_rank_zero(partial(load_tensors, self._path(kind, index)))
        return Entry(*found) if found else None

    def read_finished(self, index: int, kind: str = "block") -> Entry:
        """An entry that an earlier phase has left."""
        if (entry := self.read(index, kind)) is None:
            raise Refusal(f"{self._path(kind, index)} has vanished. Run again, to redo it.")
        return entry

    @_on_rank_zero
    def write(self, index: int, entry: Entry, kind: str = "block") -> None:
        save_tensors(self._path(kind, index), entry.tensors, entry.record)

    @_on_rank_zero
    def forget(self, first_block: float = math.inf, first_revision: int = 1) -> None:
        """Drop the entries from these on, which were computed from one that is lost."""
        stale = []
        for path in self._own(_ENTRIES):
            kind, index = path.stem.split("-")
            if kind == "block" and int(index) >= first_block:
                stale.append(((0, int(index)), path))
            elif kind.startswith("revision") and (number := int(kind[8:])) >= first_revision:
                stale.append(((number, int(index)), path))
        for _, path in sorted(stale, reverse=True):  # so that a kill leaves no gap
            path.unlink()

    def remember(self, name: str, value: dict[str, Any]) -> None:
        write_json(self._folder / f"{name}.json", value)

    @_on_rank_zero
    def remembered(self, name: str, decide: Callable[[], dict[str, Any]], kind: Any) -> Any:
        """A decision of that type, which a resumed run keeps, even on another machine."""
        path = self._folder / f"{name}.json"
        if not path.exists():
            self.remember(name, decide())
        return read_record(path, kind, f"Restore it. {_REMEDY}")

    @_on_rank_zero
    def finished(self) -> list[dict[str, Any]] | None:
        """Every entry's record, if the checkpoint has been saved."""
        if not (self.checkpoint.exists() and self._records.exists()):
            return None
        remedy = f"{self.checkpoint} can be used as it is. Move it away to quantize again."
        return [record.as_dict() for record in read_record(self._records, _Records, remedy).blocks]

    @_on_rank_zero
    def close(self, records: list[EntryRecord], save: Callable[[], None]) -> None:
        """`save` the checkpoint, which makes the entries' tensors redundant."""
        write_json(self._records, {"blocks": [record.as_dict() for record in records]})
        self._folder.joinpath("files.json").unlink(missing_ok=True)
        save()
        for path in self._own(_ENTRIES):
            if not path.name.startswith("text"):
                path.unlink()


class BackgroundWriter:
    """Writes blocks' entries in order; from a GPU, while it works on the next block.

    A kill then costs at most one block more. Several ranks must agree on each entry, and wait.
    """

    def __init__(self, journal: Journal, device: torch.device) -> None:
        self._journal = journal
        can_overlap = device.type == "cuda" and journal.group.world_size == 1
        self._background = Background(device) if can_overlap else None
        self._writing: Future[None] | None = None

    def write(self, index: int, entry: Entry) -> None:
        self.close()
        if self._background:
            self._writing = self._background.submit(partial(self._journal.write, index, entry))
        else:
            self._journal.write(index, entry)

    def close(self) -> None:
        """Wait until the last entry is on the disk. Raises what kept it from getting there."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def _link_weights(old: str, new: str) -> None:
    """Weights take no more room where the disk has hard links. What people edit is copied."""
    with suppress(OSError):
        if old.endswith(checksums.WEIGHT_SUFFIXES):
            return os.link(old, new)
    shutil.copyfile(old, new)
