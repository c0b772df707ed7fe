"""A run's folder: who may write it, and the finished blocks that let a killed run go on.

Of several processes the leader reads and writes it, and tells the others.

journal/run.json              the version of this layout and of the defaults, and the run's identity
journal/block-N.safetensors   a finished block's tensors, with its records
journal/guide-N.safetensors   the end loss's gradients at a block, for `method=tuned`
journal/text-0000.safetensors the calibration windows that the model wrote
journal/widths.json           the widths that were chosen for `bpw`
journal/files.json            digests of the source's other files, as the checkpoint has them
journal/records.json          all blocks' records, which outlast their tensors
model/                        the checkpoint, which appears whole or not at all
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from quant import team
from quant.errors import Refusal, some
from quant.files import read_json, remove, write_json
from quant.overrides import flatten
from quant.tensor_files import load_tensors, save_tensors

VERSION = 1
DEFAULTS = 2  # the edition of the methods' defaults; the first release wrote none


@dataclass(frozen=True)
class Entry:
    """A finished block."""

    tensors: dict[str, Tensor]  # those that the checkpoint holds in place of the source's
    record: dict[str, Any]  # `layers`, `fallbacks` and `seconds`


def check_apart(out: Path, source: Path, key: str = "out") -> None:
    """Refuse a folder, given as `key`, that would write into the model's own."""
    here, there = out.resolve(), source.resolve()
    if here.is_relative_to(there) or there.is_relative_to(here / "model"):
        raise Refusal(f"{key}={out} would write into the source model, {source}. Choose another.")
    blocker = next((path for path in (here, *here.parents) if path.exists()), here)
    if not blocker.is_dir():
        raise Refusal(f"{key}={out} cannot be a folder, since {blocker} is a file. Choose another.")


class Journal:
    def __init__(self, out: Path, identity: dict[str, Any]) -> None:
        self.out, self.identity = out, json.loads(json.dumps(identity))
        self.checkpoint, self._folder = out / "model", out / "journal"
        self._header, self._records = self._folder / "run.json", self._folder / "records.json"

    @property
    def scratch(self) -> Path:
        """Where activations may wait. On another machine than the leader's, `out` is absent."""
        return self.out if self.out.is_dir() else Path(tempfile.gettempdir())

    def _has_work(self) -> bool:
        return self._records.exists() or any(self._folder.glob("*.safetensors"))

    def is_from_first_release(self) -> bool:
        """Whether this machine's folder holds work of this identity that the first release began.

        A later run that asked for the same parts one by one does not count.
        """
        if not (self._header.exists() and self._has_work()):
            return False
        header = read_json(self._header)
        return "defaults" not in header and header.get("identity") == self.identity

    def check(self) -> None:
        """Refuse a folder that holds the work of anything but this very run."""
        team.lead(self._check)

    def _check(self) -> None:
        remedy = "Choose another out, or delete that folder."
        if not (self._header.exists() and self._has_work()):
            for path in (self.checkpoint, self.out / "results.json"):
                if path.exists():
                    raise Refusal(f"{path} exists, and is not from this run. {remedy}")
            return
        header = read_json(self._header)
        if header.get("version") != VERSION:
            raise Refusal(
                f"{self.out} was written by a newer release. Upgrade, or choose another out."
            )
        theirs, ours = dict(flatten(header.get("identity", {}))), dict(flatten(self.identity))
        if changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            raise Refusal(f"{self.out} holds a run with another {some(changed)}. {remedy}")

    @contextmanager
    def claimed(self, waits: bool = False) -> Iterator[None]:
        """Hold the folder against other runs. A sweep's jobs may be one run, so each `waits`."""
        with ExitStack() as held:
            team.lead(partial(self._claim, held, waits))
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
        for folder in (self.out, self._folder):
            for leftover in folder.glob(".*.????????.partial"):
                remove(leftover)
        if not self._has_work():
            self._folder.joinpath("widths.json").unlink(missing_ok=True)
        if not (self._header.exists() and self._has_work()):
            header = {"version": VERSION, "defaults": DEFAULTS, "identity": self.identity}
            write_json(self._header, header)

    def _entry_path(self, index: int, kind: str) -> Path:
        return self._folder / f"{kind}-{index:04}.safetensors"

    def holds(self, index: int, kind: str) -> bool:
        """Whether this machine has that entry, whole."""
        return load_tensors(self._entry_path(index, kind)) is not None

    def forget(self, first: int) -> None:
        """Drop the blocks from `first` on, which were solved on the outputs of one that is lost."""

        def work() -> None:
            for path in sorted(self._folder.glob("block-*"), reverse=True):
                if path >= self._entry_path(first, "block"):
                    path.unlink()

        team.lead(work)

    def read(self, index: int, kind: str = "block") -> Entry | None:
        found = team.lead(partial(load_tensors, self._entry_path(index, kind)))
        return Entry(*found) if found else None

    def write(self, index: int, entry: Entry, kind: str = "block") -> None:
        team.lead(partial(save_tensors, self._entry_path(index, kind), entry.tensors, entry.record))

    def remember(self, name: str, value: dict[str, Any]) -> None:
        write_json(self._folder / f"{name}.json", value)

    def remembered(self, name: str, decide: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A decision that must not change when the run is resumed, even on another machine."""
        path = self._folder / f"{name}.json"
        team.lead(lambda: None if path.exists() else self.remember(name, decide()))
        return team.lead(partial(read_json, path))

    def finished(self) -> list[dict[str, Any]] | None:
        """Every block's record, if the checkpoint has been written."""

        def read() -> Any:
            done = self.checkpoint.exists() and self._records.exists()
            return read_json(self._records)["blocks"] if done else None

        return team.lead(read)

    def close(self, records: list[dict[str, Any]], save: Callable[[], None]) -> None:
        """`save` the checkpoint, which makes the blocks' files redundant."""

        def work() -> None:
            write_json(self._records, {"blocks": records})
            self._folder.joinpath("files.json").unlink(missing_ok=True)
            save()
            for path in [*self._folder.glob("block-*"), *self._folder.glob("guide-*")]:
                path.unlink()

        team.lead(work)
