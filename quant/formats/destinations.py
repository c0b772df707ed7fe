"""Where a checkpoint runs, and the conversion that takes it to more runtimes."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from quant.errors import Refusal
from quant.formats.base import Contents, Format
from quant.formats.conversion import Lossy
from quant.formats.moves import Move, contents_of
from quant.formats.reader import Reader
from quant.formats.runtimes import Verdict, verdicts
from quant.formats.traits import Files
from quant.model.lazy import LazyModel
from quant.utils.console import Fallbacks, command
from quant.utils.files import folder_bytes, read_json

# Where they can, these hold another format's weights exactly. The smallest files come first.
_CONVERSIONS = ("compressed_tensors", "vllm", "gptq", "gguf_q4_0", "gguf_q5_0", "gguf_q8_0")
_ONE_FILE = "1TiB"  # as a `max_shard_size`
_USUAL_SHARD_BYTES = 2**32


def destinations(model: LazyModel, shards: int = 1) -> dict[str, Any]:
    """What the results hold under `runtimes`, judged by the files of a checkpoint of ours."""
    reader = model.packed
    assert reader is not None
    names = [path.name for path in model.folder.iterdir()]
    config = read_json(model.folder / "config.json")
    files = Files(model, reader.schemes, config, names, _bias_types(reader), shards)
    found = verdicts(files)
    gguf = min((name for name in files.names if name.endswith(".gguf")), default="")
    return {
        "verdicts": [_record(verdict, gguf, shards) for verdict in found],
        "conversion": next(_conversions(model, reader, found), None),
    }


def check_destination(target: Format, contents: Contents, notes: Fallbacks) -> None:
    """Say before any work if the runtime that a target is meant for will not take the model."""
    if target.name == "gptq":  # which is meant for quant itself
        return
    files = _planned(target, contents, ())
    found = [
        each for each in verdicts(files) if target.name != "vllm" or each.runtime.name == "vLLM"
    ]
    if any(verdict.status != "no" for verdict in found):
        return
    reasons = " ".join(f"Not in {each.runtime.name}: {each.reason}." for each in found)
    is_misread = any(trait.holds(files) for each in found for trait in each.runtime.misreads)
    if target.name == "vllm" and is_misread:
        raise Refusal(f"target=vllm would not serve. {reasons} Use target=gptq, which quant runs.")
    notes.add("target", f"The checkpoint will not run where {target.name} is meant to. {reasons}")


def _record(verdict: Verdict, gguf: str, shards: int) -> dict[str, Any]:
    runtime = verdict.runtime
    line = runtime.command.replace("{gguf}", gguf)
    if runtime.name == "vLLM" and shards > 1:
        line += f" --tensor-parallel-size {shards}"
    record = {"runtime": runtime.name, "status": verdict.status, "reason": verdict.reason}
    return record if verdict.status == "no" else record | {"command": line}


def _bias_types(reader: Reader) -> set[torch.dtype]:
    stored = reader.store.stored
    keys = (f"{name}.bias" for name in reader.on_disk.values())
    return {stored[key].dtype for key in keys if key in stored}


def _conversions(
    model: LazyModel, reader: Reader, found: list[Verdict]
) -> Iterator[dict[str, Any]]:
    """The exports that lose nothing and reach a further runtime.

    The checkpoint's own target comes first: it mends the files of an earlier release.
    """
    reached = {verdict.runtime.name for verdict in found if verdict.status != "no"}
    own = reader.format.name
    for name in dict.fromkeys([own, *_CONVERSIONS]):
        move = Move.to(model, reader, name)
        try:
            schemes = move.sampled_schemes()
            contents = contents_of(model, reader, schemes, 0)
            gained = [
                verdict
                for verdict in verdicts(_planned(move.target, contents, _bias_types(reader)))
                if verdict.status != "no" and verdict.runtime.name not in reached
                if verdict.runtime.checked != "rules only" or verdict.runtime.method == own
            ]
            if not gained:
                continue
            move.target.check(model, schemes, Fallbacks(quiet=True))
        except (Lossy, Refusal):
            continue
        settings = {"target": name}
        is_large = 2 * folder_bytes(model.folder) > _USUAL_SHARD_BYTES or name == own
        if move.target.method == "gguf" and is_large:
            settings["max_shard_size"] = _ONE_FILE
        folder = model.folder
        out = folder.with_name(f"{folder.name}-{name}") if folder.name else Path("..", name)
        yield {
            "runtimes": {verdict.runtime.name: verdict.status for verdict in gained},
            "settings": settings,
            "command": command("export", checkpoint=folder, **settings, out=out).strip("`"),
        }


def _planned(target: Format, contents: Contents, bias_types: Iterable[torch.dtype]) -> Files:
    """As they will be written, in one file. `bias_types` are those of the source."""
    source = contents.source
    names = {path.name for path in source.folder.glob("tokenizer*")} | {"model.gguf"}
    names |= target.documents(contents).keys()
    biases = {target.stored_bias(torch.zeros(1, dtype=dtype)).dtype for dtype in bias_types}
    return Files(source, contents.schemes, target.config(contents), names, biases)
