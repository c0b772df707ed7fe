"""Writing a transformers folder: safetensors shards, the config and the tokenizer."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from quant.files import read_json, to_json, written_aside
from quant.source.model import Source
from quant.tensor_files import save_tensors

_TOKENIZER_FILES = (
    *("tokenizer*", "*.model", "*.tiktoken", "vocab.*", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "*processor_config.json"),
)


def write_folder(
    path: Path,
    source: Source,
    parts: Iterable[dict[str, Tensor]],
    changes: dict[str, Any],
    shard_bytes: int,
) -> None:
    """Write the tensors of `parts`, one shard at a time, and the config with its `changes`."""
    config = read_json(source.folder / "config.json") | changes
    settings = changes["quantization_config"]
    generation = source.skeleton.generation_config.to_diff_dict()
    generation.pop("_from_model_config", None)  # or transformers may derive it afresh
    with written_aside(path) as aside:
        aside.mkdir()
        _write_weights(aside, parts, shard_bytes)
        for file in {file for name in _TOKENIZER_FILES for file in source.folder.glob(name)}:
            if file.is_file():
                shutil.copyfile(file, aside / file.name)
        documents = {"config": config, "quantize_config": settings, "generation_config": generation}
        for name, document in documents.items():
            (aside / f"{name}.json").write_text(to_json(document), encoding="utf-8")


def _shards(parts: Iterable[dict[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for part in parts:
        if shard and sum(tensor.nbytes for tensor in (shard | part).values()) > limit:
            yield shard
            shard.clear()
        shard |= part
    yield shard


def _write_weights(folder: Path, parts: Iterable[dict[str, Tensor]], limit: int) -> None:
    contents, total = [], 0
    for number, shard in enumerate(_shards(parts, limit), start=1):
        save_tensors(folder / str(number), shard)
        contents.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
    if len(contents) == 1:
        (folder / "1").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents, start=1):
        file = f"model-{number:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(to_json(index), encoding="utf-8")
