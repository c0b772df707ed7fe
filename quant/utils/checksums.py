"""Checksums of the files that we wrote, which tell damage and the user's edits from our own work.

Each folder that a command writes to gets a `.quant-checksums.json`. Folders from the first release
have none: they open as before, and no file in them is taken to be ours.
"""

import os
from pathlib import Path

import xxhash

from quant.errors import Refusal, some
from quant.utils.console import Fallbacks
from quant.utils.files import atomic_write, file_digest, read_json, write_json
from quant.utils.keeping import keep_aside

NAME = ".quant-checksums.json"
VERSION = 1
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin")


def recorded(folder: Path) -> dict[str, str]:
    """Each file's checksum, by its path within `folder`; empty if there is no usable record."""
    try:
        record = read_json(folder / NAME)
    except Refusal:
        return {}
    checksums = record.get("xxh3_128")
    return checksums if record.get("version") == VERSION and isinstance(checksums, dict) else {}


def _record(folder: Path, checksums: dict[str, str]) -> None:
    write_json(folder / NAME, {"version": VERSION, "xxh3_128": dict(sorted(checksums.items()))})


def record_all(folder: Path) -> None:
    """Record every file of a folder that has just been written."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != NAME]
    _record(folder, {path.relative_to(folder).as_posix(): file_digest(path) for path in files})


def adopt(folder: Path, checksums: dict[str, str]) -> None:
    """Add checksums that were kept elsewhere, as the first release's journal keeps some."""
    _record(folder, checksums | recorded(folder))


def is_replaceable(folder: Path, name: str, data: bytes) -> bool:
    """Whether writing `data` loses nothing: the file is absent, the same, or as we left it."""
    path, known = folder / name, (recorded(folder).get(name), xxhash.xxh3_128_hexdigest(data))
    return file_digest(path) in known if path.is_file() else not os.path.lexists(path)


def changed_weights(folder: Path) -> list[str]:
    """The checkpoint's weight files that are missing, or are not as they were written.

    Its other files are left out: people have reasons to edit a config or a card.
    """
    return [
        name
        for name, checksum in recorded(folder).items()
        if name.endswith(WEIGHT_SUFFIXES)
        and not ((folder / name).is_file() and file_digest(folder / name) == checksum)
    ]


def note_changed_weights(folder: Path, fallbacks: Fallbacks) -> None:
    """For commands that read any checkpoint, whose weights may have been edited on purpose."""
    if names := changed_weights(folder):
        fallbacks.add(
            "files",
            f"{some(names)} in {folder} fails its checksum: it is damaged, or was edited.",
        )


def write_output(folder: Path, name: str, data: bytes, fallbacks: Fallbacks) -> Path:
    """Write a file whole, and return its path.

    Scripts read our outputs by name, so a file in the way that is not ours as we left it moves to
    a free name beside it, with a note.
    """
    path = folder / name
    with atomic_write(path) as temporary:
        temporary.write_bytes(data)
        if not is_replaceable(folder, name, data):
            kept = keep_aside(path)
            fallbacks.add("files", f"{path} may hold your own work, and is kept as {kept.name}.")
    _record(folder, recorded(folder) | {name: xxhash.xxh3_128_hexdigest(data)})
    return path
