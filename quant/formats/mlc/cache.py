"""MLC's tensor cache: raw shards, and an index of where each tensor lies in them."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quant.errors import Refusal, first_line
from quant.model import Stored
from quant.utils.files import read_json, to_json

INDEX = "tensor-cache.json"
SHARD_BYTES = 2**25
_TYPES = {"uint32": torch.int32, "float16": torch.float16, "float32": torch.float32}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def write(folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int, weights: int) -> None:
    """Write the shards and the index of a model that has `weights` parameters.

    A tensor is never split, so a shard may exceed the `limit`, in bytes.
    """
    shards: list[dict[str, Any]] = []
    for name, tensor in tensors:
        if not shards or shards[-1]["nbytes"] + tensor.nbytes > min(limit, SHARD_BYTES):
            path = f"params_shard_{len(shards)}.bin"
            shards.append({"dataPath": path, "format": "raw-shard", "nbytes": 0, "records": []})
        shard = shards[-1]
        with (folder / shard["dataPath"]).open("ab") as file:
            file.write(tensor.contiguous().numpy().data)
        record = {
            "name": name,
            "shape": list(tensor.shape),
            "dtype": _NAMES[tensor.dtype],
            "format": "raw",
            "nbytes": tensor.nbytes,
            "byteOffset": shard["nbytes"],
        }
        shard["records"].append(record)
        shard["nbytes"] += tensor.nbytes
    for shard in shards:
        with (folder / shard["dataPath"]).open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        shard["md5sum"] = digest.hexdigest()
    size = sum(shard["nbytes"] for shard in shards)
    metadata = {
        "ParamSize": sum(len(shard["records"]) for shard in shards),
        "ParamBytes": size,
        "BitsPerParam": 8 * size / weights,
    }
    index = {"metadata": metadata, "records": shards}
    (folder / INDEX).write_text(to_json(index), encoding="utf-8")


def read_headers(folder: Path) -> dict[str, Stored]:
    """Where each tensor lies, by the index."""
    headers = {}
    try:
        for shard in read_json(folder / INDEX)["records"]:
            file = folder / Path(shard["dataPath"]).name
            if not file.is_file():
                raise ValueError(f"{file.name} is missing")
            for record in shard["records"]:
                if record["format"] != "raw" and record["dtype"] == "float32":
                    raise ValueError(f"{record['name']} is stored as {record['format']}")
                shape = tuple(map(int, record["shape"]))
                dtype = _TYPES[record["dtype"]]
                headers[record["name"]] = Stored(file, shape, dtype, int(record["byteOffset"]))
        if not headers:
            raise ValueError("it lists no tensors")
    except (KeyError, TypeError, ValueError) as error:
        raise Refusal(
            f"Cannot use {folder / INDEX}: {first_line(error)}. Copy the model again."
        ) from error
    return headers
