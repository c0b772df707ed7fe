"""The `export` command: the same weights in another target's files."""

from pathlib import Path
from typing import Any

from quant.config import ExportConfig, TargetConfig
from quant.errors import Refusal
from quant.formats import TARGETS, format_of, open_model
from quant.formats.base import InvalidCheckpoint
from quant.formats.card import write_card
from quant.formats.conversion import Lossy, convert
from quant.formats.destinations import check_destination, destinations
from quant.formats.moves import Move, contents_of
from quant.formats.reader import Reader
from quant.model.lazy import LazyModel
from quant.utils.checksums import note_changed_weights
from quant.utils.console import Fallbacks, command, progress
from quant.utils.files import check_apart, read_json
from quant_eval.runs import SCHEMA
from quant_kernels import PackedWeight


def export_checkpoint(config: ExportConfig) -> dict[str, Any]:
    """Check that every matrix fits the target exactly, and only then write."""
    source = open_model(config.pinned(config.checkpoint), "cpu")
    reader = source.packed
    if reader is None:
        instead = _run_command({"model": config.checkpoint}, config.target)
        raise Refusal(f"{config.checkpoint} is a float model. Use {instead}.")
    out = Path(config.out).expanduser()
    check_apart(out, source.folder)
    check_empty(out)

    target = format_of(config.target, source)
    move = Move(source, reader, target, config.target.bits)
    results = _run_results(source.folder)
    instead = _run_command(results.get("config", {"model": "ORIGINAL"}), config.target)
    fallbacks = Fallbacks()
    note_changed_weights(source.folder, fallbacks)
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
    except InvalidCheckpoint:  # a fault of the checkpoint, which no other target would cure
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

    contents = contents_of(source, reader, schemes, config.max_shard_size, converted)
    check_destination(target, contents, fallbacks)
    target.write(out, contents)
    own = {
        "bits_per_weight": target.bits_per_weight(source, schemes),
        "runtimes": destinations(open_model(str(out), "cpu"), target.shards),
    }
    write_card(out, target, results | own, source.can_chat, fallbacks)
    return {"checkpoint": str(out), "target": target.name, **own, "fallbacks": fallbacks.records}


def check_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Refusal(f"{out} is not an empty folder. Choose another, or delete that one.")


def _takes(source: LazyModel, reader: Reader, name: str) -> bool:
    """Whether the named target takes the model, as far as one matrix of each scheme shows."""
    move = Move.to(source, reader, name)
    try:
        move.target.check(source, move.sampled_schemes(), Fallbacks(quiet=True))
    except (Lossy, Refusal):
        return False
    return True


def _run_command(earlier: dict[str, Any], target: TargetConfig) -> str:
    """The run that solves for `target`, on the model and the text of an `earlier` run's config."""
    settings = {"model": earlier.get("model"), "target": target.name}
    if earlier.get("revision"):
        settings["revision"] = earlier["revision"]
    for key, value in earlier.get("dataset", {}).items():
        if value not in (None, "auto", "pack", "train"):  # the defaults
            settings["dataset" if key == "name" else f"dataset.{key}"] = value
    return command("run", **settings)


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
