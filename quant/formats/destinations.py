"""Where a checkpoint runs, and the lossless export that takes it to more runtimes."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from quant.errors import Refusal
from quant.formats.base import Contents, Format
from quant.formats.converter import Converter, Lossy, contents_of
from quant.formats.reader import Reader
from quant.formats.runtimes import EXLLAMA_3, VLLM, Verdict, verdicts
from quant.formats.traits import Files
from quant.model import LazyModel
from quant.results import Conversion, Runtimes, RuntimeVerdict
from quant.utils.console import Fallbacks, command
from quant.utils.files import folder_bytes, read_json

# Where they can, these hold another format's weights exactly. The smallest files come first.
_CONVERSIONS = (
    *("compressed_tensors", "vllm", "gptq", "gguf_q4_0", "gguf_q5_0", "gguf_q8_0"),
    *("awq", "mlx", "exl3"),
)
_ONE_FILE = "1TiB"  # as a `max_shard_size`


def destinations(model: LazyModel[Reader], shards: int = 1) -> Runtimes:
    """The verdict of each runtime on the files of a checkpoint of ours."""
    reader = model.packed
    assert reader is not None
    names = [path.name for path in model.folder.iterdir()]
    config = read_json(model.folder / "config.json")
    files = Files(model, reader.format, reader.schemes, config, names, _bias_dtypes(reader), shards)
    found = verdicts(files)
    gguf = min((name for name in names if name.endswith(".gguf")), default="")
    return Runtimes(
        verdicts=[_record(verdict, gguf, shards) for verdict in found],
        conversion=next(_conversions(model, reader, found), None),
        can_chat=model.can_chat,
    )


def check_destination(format: Format, contents: Contents, notes: Fallbacks) -> None:
    """Say before any work if the runtime that a format is meant for will not take the model."""
    if format.name == "gptq":  # which is meant for quant itself
        return
    found = verdicts(_planned(format, contents, ()))
    if meant := {"vllm": VLLM, "exl3": EXLLAMA_3}.get(format.name):
        found = [each for each in found if each.runtime.name == meant]
    if not found or any(each.is_accepted for each in found):
        return
    reasons = " ".join(f"Not in {each.runtime.name}: {each.reason}." for each in found)
    if format.name == "vllm" and any(each.is_misread for each in found):
        raise Refusal(f"target=vllm would not serve. {reasons} Use target=gptq, which quant runs.")
    notes.add("target", f"The checkpoint will not run where {format.name} is meant to. {reasons}")


def _record(verdict: Verdict, gguf: str, shards: int) -> RuntimeVerdict:
    runtime = verdict.runtime
    record = RuntimeVerdict(runtime=runtime.name, status=verdict.status, reason=verdict.reason)
    if verdict.is_accepted:
        record.command = runtime.command.replace("{gguf}", gguf)
        if runtime.name == VLLM and shards > 1:
            record.command += f" --tensor-parallel-size {shards}"
    return record


def _bias_dtypes(reader: Reader) -> set[torch.dtype]:
    stored = reader.store.stored
    keys = (f"{name}.bias" for name in reader.on_disk.values())
    return {stored[key].dtype for key in keys if key in stored}


def _conversions(model: LazyModel, reader: Reader, found: list[Verdict]) -> Iterator[Conversion]:
    """The exports that lose nothing and reach a further runtime.

    The checkpoint's own format comes first, since that adds what an earlier release left out.
    """
    reached = {verdict.runtime.name for verdict in found if verdict.is_accepted}
    own, folder = reader.format.name, model.folder
    kindred = own, "exl3"  # formats for which a runtime's rules are reason enough
    for name in dict.fromkeys([own, *_CONVERSIONS]):
        converter = Converter.to(model, reader, name)
        try:
            schemes = converter.sampled_schemes()
            contents = contents_of(model, reader, schemes)
            gained = {
                verdict.runtime.name: verdict.status
                for verdict in verdicts(_planned(converter.format, contents, _bias_dtypes(reader)))
                if verdict.is_accepted and verdict.runtime.name not in reached
                if verdict.runtime.checked != "rules only" or verdict.runtime.method in kindred
            }
            if not gained:
                continue
            converter.format.check(model, schemes, Fallbacks(quiet=True))
        except (Lossy, Refusal):
            continue
        settings = {"target": name}
        is_large = 2 * folder_bytes(folder) > converter.format.default_shard_bytes or name == own
        if converter.format.method == "gguf" and is_large:
            settings["max_shard_size"] = _ONE_FILE
        out = folder.with_name(f"{folder.name}-{name}") if folder.name else Path("..", name)
        line = command("export", checkpoint=folder, **settings, out=out).strip("`")
        yield Conversion(runtimes={**gained}, settings=settings, command=line)


def _planned(format: Format, contents: Contents, bias_dtypes: Iterable[torch.dtype]) -> Files:
    """The files as they will be written, unsharded. `bias_dtypes` are those of the source."""
    source = contents.source
    names = {path.name for path in source.folder.glob("tokenizer*")} | {"model.gguf"}
    names |= format.documents(contents).keys()
    biases = {format.stored_bias(torch.zeros(1, dtype=dtype)).dtype for dtype in bias_dtypes}
    return Files(source, format, contents.schemes, format.config(contents), names, biases)
