"""The `export` command: the same weights in another target's files."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quant.config import ExportConfig, TargetConfig
from quant.console import Fallbacks, progress
from quant.errors import Refusal
from quant.files import read_json
from quant.formats import TARGETS, format_of, open_model
from quant.formats.base import Contents, Format, Part, Unsound
from quant.formats.card import write_card
from quant.formats.conversion import Lossy, convert
from quant.formats.reader import Reader, reader_of
from quant.overrides import compose
from quant.pipeline.journal import check_apart
from quant.solver import Scheme
from quant.source.model import Source
from quant_eval.runs import SCHEMA
from quant_kernels import PackedWeight

_FINER_GROUPS = (128, 64, 32)
_KEPT_DETAILS = ("method", "calibration")  # of how the checkpoint was made


def export_checkpoint(config: ExportConfig) -> dict[str, Any]:
    """Check that every matrix fits the target exactly, and only then write."""
    source = open_model(config.pinned(config.checkpoint), "cpu")
    reader = reader_of(source)
    if reader is None:
        command = _run_command({"model": config.checkpoint}, config.target)
        raise Refusal(f"{config.checkpoint} is a float model. Use {command}.")
    out = Path(config.out).expanduser()
    check_apart(out, source.folder)
    check_empty(out)

    target = format_of(config.target, source)
    move = _Move(source, reader, target, config.target.bits)
    results = _run_results(source.folder)
    instead = _run_command(results.get("config", {"model": "ORIGINAL"}), config.target)
    fallbacks = Fallbacks()
    try:
        schemes = {name: move.fitting(name) for name in progress(move.block_matrices, "Checking")}
        schemes |= move.table_schemes(fallbacks)
        target.check(source, schemes, fallbacks)
    except Lossy as reason:
        others = [name for name in TARGETS if name != target.name and _takes(source, reader, name)]
        raise Refusal(
            f"{target.name} would round this model a second time: {reason}. {instead} solves on "
            f"that target's own grid. Judged by a matrix of each width, it goes without loss to "
            f"{', '.join(others) or 'no other target'}."
        ) from None
    except Unsound:  # a fault of the checkpoint, which no other target would cure
        raise
    except Refusal as refusal:
        raise Refusal(f"{refusal}\nTo make that target's files, start from {instead}.") from None
    if move.changes_target and any(scheme.storage.bfloat16 for scheme in schemes.values()):
        fallbacks.add(
            "target",
            "The file is exact, but a runtime in bfloat16 rounds its float16 scales by up to 0.4%. "
            f"Run it in float16, or solve for it with target={target.name}.",
        )

    def converted(name: str, weight: PackedWeight) -> PackedWeight:
        return convert(weight, reader.schemes[name], schemes[name], target.reorders)

    target.write(out, contents_of(source, reader, schemes, config.max_shard_size, converted))
    size = {"bits_per_weight": target.bits_per_weight(source, schemes)}
    write_card(out, target, results | size, source.can_chat)
    return {"checkpoint": str(out), "target": target.name, **size, "fallbacks": fallbacks.records}


def check_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Refusal(f"{out} is not an empty folder. Choose another, or delete that one.")


def export_defaults(target: str) -> ExportConfig:
    """The command's settings where only the target is given."""
    return compose("export", ExportConfig, {"checkpoint": ".", "out": ".", "target": target})


def contents_of(
    source: Source,
    reader: Reader,
    schemes: dict[str, Scheme],
    max_shard_size: int,
    change: Callable[[str, PackedWeight], PackedWeight] | None = None,
) -> Contents:
    """A packed model's own tensors, with any `change` applied to each matrix.

    A table that has no scheme becomes float32, which holds it exactly.
    """
    floats = source.weights.expected.keys() - source.weights.aliases

    def parts() -> Iterator[Part]:
        for index in (None, *range(len(source.block_names))):
            part: Part = {**source.weights.read(floats.intersection(source.tensor_names(index)))}
            names = [name for name in reader.names if source.in_block(name, index)]
            for name, weight in reader.read(names).items():
                if name in schemes:
                    part[name] = change(name, weight) if change else weight
                else:
                    part[f"{name}.weight"] = weight.dequantize()
            yield part

    in_blocks = [scheme for name, scheme in schemes.items() if name in source.block_shapes]
    [(default, _)] = Counter(in_blocks or schemes.values()).most_common(1)
    details = {key: value for key, value in reader.meta.items() if key in _KEPT_DETAILS}
    return Contents(source, default, schemes, parts, reader.is_reordered(), details, max_shard_size)


@dataclass(frozen=True)
class _Move:
    """The choice of each matrix's scheme, on its way from a checkpoint to a target."""

    source: Source
    reader: Reader
    target: Format
    bits: int | None  # the width that the target's name implies

    @property
    def changes_target(self) -> bool:
        return self.target.name != self.reader.format.name

    @property
    def block_matrices(self) -> list[str]:
        return [name for name in self.source.block_shapes if name in self.reader.names]

    def fitting(self, name: str) -> Scheme:
        """The first candidate that holds the matrix exactly. Raises `Lossy` if none does."""
        weight = self.reader.matrix(name)
        reasons = []
        for scheme in self.candidates(name):
            try:
                convert(weight, self.reader.schemes[name], scheme, self.target.reorders)
            except Lossy as reason:
                reasons.append(reason)
            else:
                return scheme
        raise Lossy(f"in {name}, {reasons[0]}")

    def candidates(self, name: str) -> list[Scheme]:
        """The schemes to try, smallest first. If the target allows none, the one to refuse."""
        old = self.reader.schemes[name]
        length = old.group_length(self.source.shapes[name][1])
        sizes = [old.group_size, *(size for size in _FINER_GROUPS if length % size == 0)]
        schemes = [
            self.target.scheme(bits, size, self.reader.is_symmetric)
            for bits in self._widths(name)
            for size in sizes
        ]
        allowed = [
            scheme
            for scheme in dict.fromkeys(schemes)
            if not self.target.obstacle(self.source, name, scheme)
        ]
        return allowed or schemes[:1]

    def _widths(self, name: str) -> list[int]:
        """A target whose name implies a width has that in its blocks. Any other keeps the width."""
        if self.bits and self.changes_target and name in self.source.block_shapes:
            return [self.bits]
        old = self.reader.schemes[name]
        wide_enough = [bits for bits in self.target.widths if bits >= old.bits]
        if not wide_enough:
            return [self.target.widths[-1]]
        return wide_enough if self.bits else wide_enough[:1]

    def table_schemes(self, fallbacks: Fallbacks) -> dict[str, Scheme]:
        """Those of the packed tables that the target's runtime reads, and that fit exactly."""
        schemes = {}
        for name in sorted(set(self.reader.names) - self.source.block_shapes.keys()):
            if name in self.target.table_widths(self.source) or not self.changes_target:
                with suppress(Lossy):
                    schemes[name] = self.fitting(name)
            if name not in schemes:
                fallbacks.add("tensors", f"{name} is written as float32, which holds it exactly.")
        return schemes


def _takes(source: Source, reader: Reader, name: str) -> bool:
    """Whether the named target takes the model, as far as one matrix of each scheme shows."""
    settings = export_defaults(name).target
    quiet = Fallbacks(quiet=True)
    move = _Move(source, reader, format_of(settings, source), settings.bits)
    tried = {reader.schemes[matrix]: matrix for matrix in move.block_matrices}.values()
    try:
        schemes = {matrix: move.candidates(matrix)[0] for matrix in move.block_matrices}
        schemes |= {matrix: move.fitting(matrix) for matrix in tried}
        move.target.check(source, schemes | move.table_schemes(quiet), quiet)
    except (Lossy, Refusal):
        return False
    return True


def _run_command(earlier: dict[str, Any], target: TargetConfig) -> str:
    """The run that solves for `target`, on the model and the text of an `earlier` run's config."""
    words = [f"model={earlier.get('model')}", f"target={target.name}"]
    for key, value in earlier.get("dataset", {}).items():
        if value not in (None, "auto", "pack", "train"):  # the defaults
            words.append(f"dataset={value}" if key == "name" else f"dataset.{key}={value}")
    return f"`quant run {shlex.join(words)}`"


def _run_results(checkpoint: Path) -> dict[str, Any]:
    """The results of the run whose folder holds the checkpoint; empty if none does."""
    folder = checkpoint.resolve()
    if folder.name != "model":
        return {}
    try:
        results = read_json(folder.parent / "results.json")
    except Refusal:
        return {}
    return results if results.get("schema") == SCHEMA else {}
