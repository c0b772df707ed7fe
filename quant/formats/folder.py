"""Writing a transformers folder: safetensors shards, the config and the source's other files."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import _TYPES
from torch import Tensor

from quant.files import read_json, to_json, written_aside
from quant.source.model import Source
from quant.source.tokenizer import mended_files

MAX_SHARD_BYTES = 4 * 2**30
MAX_SIDE_FILE_BYTES = 2**27
_WEIGHTS = {
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".h5",
    ".msgpack",
    ".gguf",
    ".onnx",
    ".ot",
    ".tflite",
}
_WRITTEN = {"config.json", "generation_config.json", "quantize_config.json"}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}

Parts = Callable[[], Iterable[dict[str, Tensor]]]  # the tensors, a few at a time; called twice


def side_files(source: Source) -> tuple[list[Path], list[str]]:
    """The source's files that a checkpoint takes along, and the names of those that it does not."""
    copied: list[Path] = []
    left = []
    for path in sorted(source.folder.iterdir()):
        is_read = path.name.endswith(".index.json") or path in source.weights.shards.files
        if path.name.startswith(".") or path.name in _WRITTEN or is_read:
            continue
        if path.name == "additional_chat_templates":
            copied += filter(Path.is_file, sorted(path.iterdir()))
        elif (
            path.is_file()
            and path.suffix not in _WEIGHTS
            and path.stat().st_size <= MAX_SIDE_FILE_BYTES
        ):
            copied.append(path)
        else:
            left.append(path.name)
    return copied, left


def side_contents(source: Source) -> dict[str, bytes]:
    """The checkpoint's files that do not depend on the weights."""
    # The source's model card describes another model, so it goes by another name.
    names = {"README.md": "README.source.md"}
    files = {file.relative_to(source.folder).as_posix(): file for file in side_files(source)[0]}
    generation = source.skeleton.generation_config.to_diff_dict()
    generation.pop("_from_model_config", None)  # or transformers may derive it afresh
    documents = mended_files(source.folder) | {"generation_config.json": generation}
    copied = {names.get(name, name): file.read_bytes() for name, file in files.items()}
    return copied | {name: to_json(document).encode() for name, document in documents.items()}


def write_folder(path: Path, source: Source, parts: Parts, changes: dict[str, Any]) -> None:
    """Write the tensors with one part in memory, and the config with its `changes`."""
    config = read_json(source.folder / "config.json") | changes
    if "tie_word_embeddings" in changes and isinstance(config.get("text_config"), dict):
        config["text_config"]["tie_word_embeddings"] = changes["tie_word_embeddings"]
    documents = {"config.json": config, "quantize_config.json": changes["quantization_config"]}
    contents = side_contents(source) | {k: to_json(v).encode() for k, v in documents.items()}
    with written_aside(path) as aside:
        aside.mkdir()
        _write_weights(aside, parts)
        for name, data in contents.items():
            (aside / name).parent.mkdir(exist_ok=True)
            (aside / name).write_bytes(data)


def _shards(parts: Parts) -> Iterator[dict[str, Tensor]]:
    """Each shard's tensors, without their values."""
    shard: dict[str, Tensor] = {}
    for part in map(_without_values, parts()):
        if shard and sum(tensor.nbytes for tensor in (shard | part).values()) > MAX_SHARD_BYTES:
            yield shard
            shard = {}
        shard |= part
    yield shard


def _without_values(part: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("meta") for name, tensor in part.items()}


def _write_weights(folder: Path, parts: Parts) -> None:
    """The library would hold a whole shard in memory, so headers come first and then each part."""
    shards = list(_shards(parts))
    places: dict[str, tuple[Path, int]] = {}
    for number, shard in enumerate(shards, start=1):
        name = "model" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}"
        file = folder / f"{name}.safetensors"
        places |= {key: (file, offset) for key, offset in _write_header(file, shard).items()}
    for part in parts():
        while part:
            key, tensor = part.popitem()
            with places[key][0].open("r+b") as handle:
                handle.seek(places[key][1])
                handle.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            del tensor
    if len(shards) > 1:
        total = sum(tensor.nbytes for shard in shards for tensor in shard.values())
        files = {key: file.name for key, (file, _) in places.items()}
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(to_json(index), encoding="utf-8")


def _write_header(file: Path, shard: dict[str, Tensor]) -> dict[str, int]:
    """Returns where each tensor belongs in the file. Wide types come first, so all are aligned."""
    names = sorted(shard, key=lambda name: (-shard[name].dtype.itemsize, name))
    starts = dict(zip(names, accumulate((shard[k].nbytes for k in names), initial=0), strict=False))
    header = {"__metadata__": {"format": "pt"}} | {
        name: {
            "dtype": _TYPE_NAMES[shard[name].dtype],
            "shape": shard[name].shape,
            "data_offsets": [start, start + shard[name].nbytes],
        }
        for name, start in starts.items()
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + start for name, start in starts.items()}
