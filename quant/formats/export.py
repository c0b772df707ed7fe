"""The `export` command: the same weights in another format."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import torch

from quant.config import ExportConfig
from quant.errors import Refusal, first_line, some
from quant.formats import TARGETS, format_of, open_model
from quant.formats.base import InvalidCheckpoint, is_fixed_folder
from quant.formats.card import Converted, write_card
from quant.formats.converter import Converter, Lossy, contents_of
from quant.formats.destinations import check_destination, destinations
from quant.formats.gguf.store import GgufStore
from quant.formats.rounding_summary import after_export, rounding_in_file
from quant.model.lazy import Matrix
from quant.results import RunResults
from quant.solver import Scheme
from quant.utils.checksums import note_changed_weights
from quant.utils.console import Fallbacks, command, progress
from quant.utils.files import check_apart


class _Spool:
    """Converted matrices, kept in a temporary file until all are known to fit.

    A file's header must list every tensor, so nothing can be written before that.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._spooled: dict[str, tuple[int, Matrix]] = {}  # its offset, and it without values

    def put(self, name: str, weight: Matrix) -> None:
        self._spooled[name] = self._file.tell(), weight.to(torch.device("meta"))
        for tensor in weight.tensors().values():
            self._file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)

    def get(self, name: str) -> Matrix:
        offset, like = self._spooled[name]
        self._file.seek(offset)
        tensors: dict[str, Any] = {}
        for key, each in like.tensors().items():
            data = bytearray(self._file.read(each.nbytes))
            tensors[key] = torch.frombuffer(data, dtype=each.dtype).view(each.shape)
        return replace(like, **tensors)


@contextmanager
def _spool_beside(out: Path) -> Iterator[_Spool]:
    """On the disk of `out`, since the system's temporary folder may be small, or in memory."""
    folder = out if is_fixed_folder(out) else next(filter(Path.is_dir, out.parents))
    try:
        with TemporaryFile(dir=folder) as file:
            yield _Spool(file)
    except OSError as error:
        reason = error.strerror or first_line(error)
        raise Refusal(f"Cannot write {out}: {reason}. Fix that, and run again.") from error


def export_checkpoint(config: ExportConfig) -> dict[str, Any]:
    """Read and convert each matrix once, and write only if all fit the format exactly."""
    source = open_model(config.pinned(config.checkpoint), "cpu")
    if isinstance(store := source.weights.store, GgufStore) and store.decoded:
        kinds = some(sorted({kind.upper() for kind in store.decoded.values()}))
        instead = _run_command({"model": "ORIGINAL"}, config.target.name)
        raise Refusal(f"No target holds the {kinds} tensors of {config.checkpoint}. Use {instead}.")
    if source.packed is None:
        instead = _run_command({"model": config.checkpoint}, config.target.name)
        raise Refusal(f"{config.checkpoint} is a float model. Use {instead}.")
    out = Path(config.out).expanduser()
    check_apart(out, source.folder)
    check_empty(out)

    format = format_of(config.target, source)
    converter = Converter(source, source.packed, format, config.target.bits)
    run = _run_results(source.folder)
    instead = _run_command(run.config if run else {"model": "ORIGINAL"}, format.name)
    fallbacks = Fallbacks()
    note_changed_weights(source.folder, fallbacks)
    with _spool_beside(out.resolve()) as spool:
        schemes = _convert_all(converter, spool, instead, fallbacks)
        shard_bytes = format.shard_bytes(config.max_shard_size)
        contents = contents_of(source, source.packed, schemes, shard_bytes, spool.get)
        check_destination(format, contents, fallbacks)
        format.write(out, contents)
    exported = open_model(str(out), "cpu")
    if (held := rounding_in_file(source)) and held != rounding_in_file(exported):
        note = f"{format.name} does not round activations as the source does, whose weights were "
        fallbacks.add("target", note + "solved for that. The scores on its card are the source's.")
    if run and run.activations:
        run.activations = after_export(run.activations, exported)
    converted = Converted(
        bits_per_weight=format.bits_per_weight(source, schemes),
        runtimes=destinations(exported, format.shards),
    )
    results = run.model_copy(update=dict(converted)) if run else converted
    write_card(out, format, results, source.can_chat, fallbacks)
    written = {"checkpoint": str(out), "target": format.name}
    return written | converted.as_dict() | {"fallbacks": fallbacks.records}


def _convert_all(
    converter: Converter, spool: _Spool, instead: str, fallbacks: Fallbacks
) -> dict[str, Scheme]:
    """Fill the `spool`, and return the schemes. A refusal recommends the command `instead`."""
    format, schemes = converter.format, {}
    try:
        for name in progress(converter.block_matrices + converter.outer_matrices, "Converting"):
            scheme, weight = converter.convert(name)
            spool.put(name, weight)
            if scheme:
                schemes[name] = scheme
            else:
                fallbacks.add("tensors", f"{name} is written as float32, which holds it exactly.")
        format.check(converter.source, schemes, fallbacks)
    except Lossy as reason:
        others = [name for name in TARGETS if name != format.name and _takes(converter, name)]
        raise Refusal(
            f"{format.name} would round this model a second time: {reason}. {instead} solves on "
            "that format's own grid. Judged by a matrix of each bit-width, it goes without loss "
            f"to {', '.join(others) or 'no other format'}."
        ) from None
    except InvalidCheckpoint:  # which no other format would cure
        raise
    except Refusal as refusal:
        raise Refusal(f"{refusal}\nTo make that format's files, start from {instead}.") from None
    if converter.changes_format and (note := format.conversion_note(schemes)):
        fallbacks.add("target", note)
    return schemes


def check_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Refusal(f"{out} is not an empty folder. Choose another, or delete that one.")


def _takes(converter: Converter, target: str) -> bool:
    """Whether another format takes the model, as far as one matrix of each scheme shows."""
    other = Converter.to(converter.source, converter.reader, target)
    try:
        other.format.check(other.source, other.sampled_schemes(), Fallbacks(quiet=True))
    except (Lossy, Refusal):
        return False
    return True


def _run_command(earlier: dict[str, Any], target: str) -> str:
    """The run that solves for `target`, on the model and the text of an `earlier` run's config."""
    settings = {"model": earlier.get("model"), "target": target}
    if earlier.get("revision"):
        settings["revision"] = earlier["revision"]
    for key, value in earlier.get("dataset", {}).items():
        if value not in (None, "auto", "pack", "train"):  # the defaults
            settings["dataset" if key == "name" else f"dataset.{key}"] = value
    return command("run", **settings)


def _run_results(checkpoint: Path) -> RunResults | None:
    """The results of the run whose folder holds the checkpoint, if one does."""
    if (folder := checkpoint.resolve()).name == "model":
        with suppress(Refusal):
            return RunResults.read(folder.parent / "results.json")
    return None
