"""Writing safetensors shards with only a few tensors in memory."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from pathlib import Path

import torch
from safetensors.torch import _TYPES
from torch import Tensor

from quant.files import to_json

_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}

Parts = Callable[[], Iterable[dict[str, Tensor]]]  # the tensors, a few at a time; called twice


def _shards(parts: Parts, limit: int) -> Iterator[dict[str, Tensor]]:
    """Each shard's tensors, without their values."""
    shard: dict[str, Tensor] = {}
    size = 0
    for part in map(_without_values, parts()):
        for name, tensor in part.items():
            if shard and size + tensor.nbytes > limit:
                yield shard
                shard, size = {}, 0
            shard[name], size = tensor, size + tensor.nbytes
    yield shard


def _without_values(part: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("meta") for name, tensor in part.items()}


def write_safetensors(folder: Path, parts: Parts, limit: int) -> None:
    """The library would hold a whole shard in memory, so headers come first and then each part."""
    shards = list(_shards(parts, limit))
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
