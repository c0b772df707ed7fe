"""Writing safetensors shards with only a few tensors in memory."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import TensorSpec
from torch import Tensor

from quant.utils.devices import dtype_name
from quant.utils.files import to_json

Blocks = Callable[[], Iterable[dict[str, Tensor]]]  # the tensors, a few at a time; called twice


def write_safetensors(folder: Path, blocks: Blocks, limit: int) -> None:
    """Write `model.safetensors`, or above `limit` bytes several shards and their index.

    The library would hold a whole shard in memory. So a first pass writes the headers, and a
    second puts each tensor in its place.
    """
    shards = list(_shards(blocks, limit))
    files: dict[str, Path] = {}
    offsets: dict[str, int] = {}
    for number, shard in enumerate(shards, start=1):
        stem = "model" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}"
        file = folder / f"{stem}.safetensors"
        offsets |= _write_header(file, shard)
        files |= dict.fromkeys(shard, file)
    for block in blocks():
        while block:  # emptied as it goes, so that it is gone when the next is made
            name, tensor = block.popitem()
            with files[name].open("r+b") as handle:
                handle.seek(offsets[name])
                handle.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            del tensor
    if len(shards) > 1:
        total = sum(tensor.nbytes for shard in shards for tensor in shard.values())
        weight_map = {name: files[name].name for name in offsets}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(to_json(index), encoding="utf-8")


def _shards(blocks: Blocks, limit: int) -> Iterator[dict[str, Tensor]]:
    """Each shard's tensors, without their values."""
    shard: dict[str, Tensor] = {}
    size = 0
    for block in map(_without_values, blocks()):
        for name, tensor in block.items():
            if shard and size + tensor.nbytes > limit:
                yield shard
                shard, size = {}, 0
            shard[name] = tensor
            size += tensor.nbytes
    yield shard


def _without_values(block: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("meta") for name, tensor in block.items()}


def _write_header(file: Path, shard: dict[str, Tensor]) -> dict[str, int]:
    """Returns each tensor's offset in the file. Large dtypes come first, so all are aligned."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts = {}
    end = 0
    for name in sorted(shard, key=lambda name: (-shard[name].dtype.itemsize, name)):
        tensor = shard[name]
        starts[name] = end
        end += tensor.nbytes
        code = TensorSpec(dtype=dtype_name(tensor.dtype), shape=[], data_ptr=0, data_len=0).dtype
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + start for name, start in starts.items()}
