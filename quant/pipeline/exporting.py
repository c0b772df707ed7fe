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
    source, out = open_model(config.checkpoint, "cpu"), Path(config.out).expanduser()
    fallbacks = Fallbacks()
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
        schemes = _schemes(source, reader, config.target, fallbacks)
        target.check(source, schemes, fallbacks)
    except Lossy as reason:
        others = [name for name in TARGETS if name != target.name and _takes(source, reader, name)]
        raise Refusal(
            f"{target.name} would round this model a second time: {reason}. {instead} solves on "
            f"that target's own grid. Judged by one matrix, it goes without loss to "
            f"{', '.join(others) or 'no other target'}."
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
    """A packed model's own tensors, with `change` applied to each matrix.

    A table that has no scheme becomes float32, which holds it exactly.
    """
    floats = source.weights.expected.keys() - source.weights.aliases

    def parts() -> Iterator[Part]:
        for index in (None, *range(len(source.block_names))):
            part: Part = {**source.weights.read(floats.intersection(source.tensor_names(index)))}
            for name, weight in reader.read(
                k for k in reader.names if source.in_block(k, index)
            ).items():
                if name in schemes:
                    part[name] = change(name, weight)
                else:
                    part[f"{name}.weight"] = weight.dequantize()
            yield part

    maps = (reader.read([name])[name].g_idx for name in reader.names)
    reordered = any(bool((g_idx.diff() < 0).any()) for g_idx in maps)
    meta = reader.settings.get("meta")
    details = {
        k: meta[k] for k in ("method", "calibration") if isinstance(meta, dict) and k in meta
    }
    default = Counter(v for k, v in schemes.items() if k in source.block_shapes).most_common(1)[0][
        0
    ]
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
    inputs = source.shapes[name][1]
    finer = [size for size in (128, 64, 32) if old.group_length(inputs) % size == 0]
    schemes = [
        target.scheme(w, size, symmetric) for w in widths for size in (old.group_size, *finer)
    ]
    return [s for s in dict.fromkeys(schemes) if not target.obstacle(source, name, s)] or schemes[
        :1
    ]


def _fitting(source: Source, reader: Reader, target: Format, bits: int | None, name: str) -> Scheme:
    """The first candidate that holds the matrix exactly."""
    [weight], reasons = reader.read([name]).values(), []
    for scheme in _candidates(source, reader, target, bits, name):
        try:
            convert(weight, reader.schemes[name], scheme, target.reorders)
        except Lossy as reason:
            reasons.append(reason)
        else:
            return scheme
    raise Lossy(f"in {name}, {reasons[0]}")


def _schemes(
    source: Source,
    reader: Reader,
    settings: TargetConfig,
    fallbacks: Fallbacks,
    most: int | None = None,
) -> dict[str, Scheme]:
    """Each matrix's scheme in the target. Only the first `most` in the blocks are checked."""
    target, schemes = format_of(settings, source), {}
    names = [name for name in source.block_shapes if name in reader.names]
    for number, name in enumerate(names if most else progress(names, "Checking")):
        if most is None or number < most:
            schemes[name] = _fitting(source, reader, target, settings.bits, name)
        else:
            schemes[name] = _candidates(source, reader, target, settings.bits, name)[0]
    for name in sorted(set(reader.names) - source.block_shapes.keys()):
        if name in target.table_widths(source) or target.name == reader.format.name:
            with suppress(Lossy):
                schemes[name] = _fitting(source, reader, target, settings.bits, name)
        if name not in schemes:
            fallbacks.add("tensors", f"{name} is written as float32, which holds it exactly.")
    if (
        any(scheme.storage.bfloat16 for scheme in schemes.values())
        and target.name != reader.format.name
    ):
        fallbacks.add(
            "target",
            "The file is exact, but a runtime in bfloat16 rounds its float16 scales by up to 0.4%. "
            f"Run it in float16, or solve for it with target={target.name}.",
        )
    return schemes


def _takes(source: Source, reader: Reader, name: str) -> bool:
    """Whether that target takes the model, as far as its first matrix shows."""
    given, quiet = {"checkpoint": ".", "out": ".", "target": name}, Fallbacks(quiet=True)
    settings = compose("export", ExportConfig, given).target
    try:
        format_of(settings, source).check(
            source, _schemes(source, reader, settings, quiet, 1), quiet
        )
    except (Lossy, Refusal):
        return False
    return True
