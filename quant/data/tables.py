"""Read Parquet and Arrow files, and the folders that `Dataset.save_to_disk` writes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from quant.errors import Refusal, first_line, some
from quant.utils.files import read_json

SUFFIXES = (".parquet", ".pq", ".arrow", ".feather", ".ipc")
_BATCH_ROWS = 64
_SPLITS_FILE, _STATE_FILE = "dataset_dict.json", "state.json"


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder, for a `Dataset` or a `DatasetDict`."""
    is_split = (path / _STATE_FILE).is_file() and (path / "dataset_info.json").is_file()
    return is_split or (path / _SPLITS_FILE).is_file()


def saved_splits(folder: Path) -> list[str]:
    """The names of a `DatasetDict`'s splits; [] for a `Dataset`."""
    if not (folder / _SPLITS_FILE).is_file():
        return []
    return [str(split) for split in _listed(folder / _SPLITS_FILE, "splits")]


def saved_shards(folder: Path) -> list[Path]:
    """A `Dataset`'s files, in the order of its rows. Others there may hold the cache of a `map`."""
    entries = _listed(folder / _STATE_FILE, "_data_files")
    names = [entry.get("filename") if isinstance(entry, dict) else entry for entry in entries]
    shards = [folder / Path(str(name)).name for name in names]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise Refusal(f"{folder} lacks {some(missing)}. Copy or save the dataset again.")
    return shards


def _listed(path: Path, key: str) -> list[Any]:
    value = read_json(path).get(key)
    if not isinstance(value, list):
        raise Refusal(f"{path} does not list its {key}. Save the dataset again.")
    return value


def table_rows(paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """The files' rows by column, a batch at a time."""
    import pyarrow as pa

    for path in paths:
        try:
            with pa.OSFile(str(path)) as file:
                for batch in _batches(file):
                    kind = pa.struct(batch.schema)
                    for start in range(0, len(batch), _BATCH_ROWS):
                        rows = batch.slice(start, _BATCH_ROWS).to_pylist()
                        yield from (_decoded(row, kind) for row in rows)
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise Refusal(f"Cannot read {path}: {first_line(error)}. Export it again.") from error


def _batches(file: Any) -> Iterator[Any]:
    """The record batches of Parquet, of Arrow's file format (Feather) or of its stream format."""
    import pyarrow as pa
    from pyarrow import parquet

    magic = file.read_at(6, 0)
    if magic.startswith(b"PAR1"):
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return table.iter_batches(_BATCH_ROWS, use_threads=False)
    if magic == b"ARROW1":
        reader = pa.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    file.seek(0)
    return iter(pa.ipc.open_stream(file))


def _decoded(value: Any, kind: Any) -> Any:
    """Parse the values of Arrow's JSON type, in which `datasets` stores mixed types."""
    if isinstance(value, str):
        if getattr(kind, "extension_name", "") == "arrow.json":
            with suppress(ValueError):  # `datasets` leaves a text such as "7." unquoted
                return json.loads(value)
        return value
    if isinstance(value, dict) and kind.num_fields:
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _decoded(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        is_numbers = bool(value) and isinstance(value[0], int | float)
        return value if is_numbers else [_decoded(item, kind.value_type) for item in value]
    return value
