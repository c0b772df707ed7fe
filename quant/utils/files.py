"""Atomic writes, JSON files and content hashes."""

import hashlib
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from pydantic import TypeAdapter, ValidationError

from quant.errors import Refusal, first_line

T = TypeVar("T")
MAX_JSON_BYTES = 2**28  # of a config, an index or our own records
_LARGE_BYTES = 2**28  # from here on, hashing a file takes long enough to keep the hash


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A temporary name for a file or folder, which is renamed to `path` once it is on disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        _flush(temporary)
        temporary.replace(path)
    except OSError as error:
        reason = error.strerror or first_line(error)
        raise Refusal(f"Cannot write {path}: {reason}. Fix that, and run again.") from error
    finally:
        if temporary.exists():
            remove(temporary)


def partial_files(folder: Path, names: str) -> list[Path]:
    """What a killed `atomic_write` left in `folder`, for the names that match this expression."""
    pattern = re.compile(rf"\.(?:{names})\.[0-9a-f]{{8}}\.partial")
    return [path for path in folder.iterdir() if pattern.fullmatch(path.name)]


def _flush(path: Path) -> None:
    """Wait until a file, or every file under a folder, is on the disk."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


def remove(path: Path) -> None:
    """Delete a file or a whole folder."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def to_json(value: Any) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2) + "\n"


def write_json(path: Path, value: Any) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(to_json(value), encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES // 2**20} MiB")
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal(f"Cannot read {path}: {first_line(error)}. Restore the file.") from error
    if not isinstance(value, dict):
        raise Refusal(f"{path} should hold a JSON object. Restore the file.")
    return value


def read_record(path: Path, kind: type[T], remedy: str = "") -> T:
    """One of our own JSON files, as that type. A refusal names what is wrong, and the `remedy`."""
    try:
        return TypeAdapter(kind).validate_python(read_json(path))
    except Refusal as refusal:
        reason = first_line(refusal.__cause__) if refusal.__cause__ else "it is no JSON object"
    except ValidationError as error:
        reason = f"it has no usable {'.'.join(map(str, error.errors()[0]['loc']))}"
    raise Refusal(f"{path} is damaged: {reason}. {remedy}".strip())


def digest(*values: Any) -> str:
    """A hash of values that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def file_digest(path: Path) -> str:
    """A hash of a file's bytes."""
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, xxhash.xxh3_128).hexdigest()


def file_stamp(path: Path) -> list[int]:
    """What changes when a file is written or replaced; empty if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def remembered_digest(path: Path) -> str:
    """`file_digest`, which for a large file is kept in the cache for as long as it is untouched."""
    status = path.stat()
    if status.st_size < _LARGE_BYTES:
        return file_digest(path)
    key = digest(path.resolve(), file_stamp(path), status.st_ctime_ns)  # no program can set ctime
    note = cache_folder() / "digests" / f"{key}.json"
    with suppress(Refusal, KeyError):
        return read_json(note)["xxh3_128"]
    value = file_digest(path)
    with suppress(Refusal):
        write_json(note, {"xxh3_128": value})
    return value


def cache_folder() -> Path:
    """`$QUANT_CACHE_DIR`, or our folder in the user's cache."""
    from platformdirs import user_cache_path  # here, so that `--help` answers at once

    if chosen := os.environ.get("QUANT_CACHE_DIR"):
        return Path(chosen).expanduser()
    if sys.platform == "darwin":  # platformdirs would follow $XDG_CACHE_HOME; releases have not
        return Path.home() / "Library" / "Caches" / "quant"
    return user_cache_path("quant", appauthor=False, opinion=False)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def check_apart(out: Path, source: Path, key: str = "out") -> None:
    """Refuse a folder, given as `key`, that would write into the model's own."""
    here, there = out.resolve(), source.resolve()
    if here.is_relative_to(there) or there.is_relative_to(here / "model"):
        raise Refusal(f"{key}={out} would write into the source model, {source}. Choose another.")
    blocker = next((path for path in (here, *here.parents) if path.exists()), here)
    if not blocker.is_dir():
        raise Refusal(f"{key}={out} cannot be a folder, since {blocker} is a file. Choose another.")


def flatten(
    values: Mapping[Any, Any], prefix: str = "", separator: str = "."
) -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, under dotted keys."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value
