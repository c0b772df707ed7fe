"""The `export` command: the same weights in another target's files."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from quant.config import ExportConfig, TargetConfig
from quant.console import Fallbacks, progress
from quant.errors import Refusal
from quant.files import read_json
from quant.formats import TARGETS, format_of, open_model
from quant.formats.base import Contents, Format, Part
from quant.formats.card import write_card
from quant.formats.conversion import Lossy, convert
from quant.formats.reader import Reader
from quant.overrides import compose
from quant.pipeline.journal import check_apart
from quant.solver import Scheme
from quant.source.model import Source
from quant_kernels import PackedWeight


def export_checkpoint(config: ExportConfig) -> dict[str, Any]:
    source, out, fallbacks = (
        open_model(config.checkpoint, "cpu"),
        Path(config.out).expanduser(),
        Fallbacks(),
    )
    reader = source.packed
    if not isinstance(reader, Reader):
        raise Refusal(
            f"{config.checkpoint} is a float model. Use {_run(config.checkpoint, config)}."
        )
    check_apart(out, source.folder)
    check_empty(out)
    target, results = format_of(config.target, source), _results(source)
    instead = _run(results.get("config", {}).get("model", "ORIGINAL"), config)
    try:
        schemes = _schemes(source, reader, config.target, progress)
        target.check(source, schemes, fallbacks)
    except Lossy as reason:
        others = [name for name in TARGETS if _takes(source, reader, name)]
        raise Refusal(
            f"{target.name} would round this model a second time: {reason}. {instead} solves on "
            f"that target's own grid. The first matrix goes without loss to "
            f"{', '.join(others) or 'no target'}."
        ) from None
    except Refusal as refusal:
        raise Refusal(f"{refusal}\nTo make that target's files, start from {instead}.") from None

    def converted(name: str, weight: PackedWeight) -> PackedWeight:
        return convert(weight, reader.schemes[name], schemes[name], target.reorders)

    target.write(out, contents_of(source, reader, schemes, config.max_shard_size, converted))
    size = {"bits_per_weight": target.bits_per_weight(source, schemes)}
    write_card(out, target, results | size)
    return {"checkpoint": str(out), "target": target.name, **size, "fallbacks": fallbacks.records}


def check_empty(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise Refusal(f"{out} is not an empty folder. Choose another, or delete that one.")


def contents_of(
    source: Source,
    reader: Reader,
    schemes: dict[str, Scheme],
    max_shard_size: int,
    change: Callable[[str, PackedWeight], PackedWeight],
) -> Contents:
    """A packed model's own tensors, with `change` applied to each matrix."""
    floats = source.weights.expected.keys() - source.weights.aliases

    def parts() -> Iterator[Part]:
        for index in (None, *range(len(source.block_names))):
            part: Part = {**source.weights.read(floats.intersection(source.tensor_names(index)))}
            packed = reader.read(name for name in reader.names if source.in_block(name, index))
            yield part | {name: change(name, weight) for name, weight in packed.items()}

    maps = (reader.read([name])[name].g_idx for name in reader.names)
    reordered = any(bool((g_idx.diff() < 0).any()) for g_idx in maps)
    meta = reader.settings.get("meta")
    details = {
        k: meta[k] for k in ("method", "calibration") if isinstance(meta, dict) and k in meta
    }
    default = Counter(schemes.values()).most_common(1)[0][0]
    return Contents(source, default, schemes, parts, reordered, details, max_shard_size)


def _run(model: str, config: ExportConfig) -> str:
    return f"`quant run model={model} target={config.target.name}`"


def _results(source: Source) -> dict[str, Any]:
    """Those of the run whose folder holds the checkpoint, if one does."""
    with suppress(Refusal):
        if source.folder.resolve().name == "model":
            results = read_json(source.folder.resolve().parent / "results.json")
            return results if results.get("schema") == 1 else {}
    return {}


def _candidates(
    source: Source, reader: Reader, target: Format, bits: int | None, name: str
) -> list[Scheme]:
    """A target whose name implies a width has that in its blocks. Any other keeps the width."""
    old, symmetric = reader.schemes[name], all(s.symmetric for s in reader.schemes.values())
    if bits and name in source.block_shapes and reader.format.name != target.name:
        widths = [bits]
    else:
        widths = [width for width in target.widths if width >= old.bits] or [target.widths[-1]]
        widths = widths if bits else widths[:1]
    return [target.scheme(width, old.group_size, symmetric) for width in widths]


def _fitting(weight: PackedWeight, old: Scheme, candidates: list[Scheme], target: Format) -> Scheme:
    for scheme in candidates[:-1]:
        with suppress(Lossy):
            convert(weight, old, scheme, target.reorders)
            return scheme
    convert(weight, old, candidates[-1], target.reorders)
    return candidates[-1]


def _schemes(
    source: Source, reader: Reader, settings: TargetConfig, watch: Any
) -> dict[str, Scheme]:
    """Each matrix's scheme in the target."""
    target, schemes = format_of(settings, source), {}
    for name in watch(sorted(reader.names, key=lambda k: k not in source.block_shapes), "Checking"):
        [weight] = reader.read([name]).values()
        candidates = _candidates(source, reader, target, settings.bits, name)
        try:
            schemes[name] = _fitting(weight, reader.schemes[name], candidates, target)
        except Lossy as reason:
            raise Lossy(f"in {name}, {reason}") from None
    return schemes


def _takes(source: Source, reader: Reader, name: str) -> bool:
    """Whether that target holds the first matrix exactly."""
    settings = compose(
        "export", ExportConfig, {"checkpoint": ".", "out": ".", "target": name}
    ).target
    try:
        _schemes(source, reader, settings, lambda names, _: names[:1])
    except Lossy:
        return False
    return True
