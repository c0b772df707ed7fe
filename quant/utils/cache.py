"""Checksummed safetensors files, for the journal's entries and for the cache."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quant.errors import Refusal
from quant.utils.console import Fallbacks
from quant.utils.files import atomic_write, cache_folder, digest

CACHE_VERSION = 1  # part of every key: raise it when a cached value would be computed differently


def tensor_digest(tensor: Tensor) -> str:
    """A hash of a tensor's shape, type and bytes."""
    raw = tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()
    return digest(tensor.shape, tensor.dtype, xxhash.xxh3_128_hexdigest(raw.data))


def save_tensors(path: Path, tensors: Mapping[str, Tensor], details: Any = None) -> None:
    """Write `tensors` to `path`, with any JSON value beside them."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    text = json.dumps(details)
    metadata = {"format": "pt", "details": text, "checksum": _checksum(tensors, text)}
    with atomic_write(path) as temporary:
        temporary.touch()
        usual_mode = temporary.stat().st_mode  # safetensors would let only the owner read it
        try:
            save_file(tensors, temporary, metadata)
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error
        temporary.chmod(usual_mode)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any] | None:
    """What `save_tensors` wrote, or None if the file is absent or damaged."""
    try:
        with safe_open(path, "pt", backend="pread") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except (OSError, SafetensorError, ValueError):
        return None
    text = metadata.get("details", "null")
    is_intact = metadata.get("checksum") in (None, _checksum(tensors, text))
    return (tensors, json.loads(text)) if is_intact else None


def _checksum(tensors: Mapping[str, Tensor], details: str) -> str:
    return digest({name: tensor_digest(tensor) for name, tensor in tensors.items()}, details)


def cache_path(kind: str, key: Any) -> Path:
    return cache_folder() / kind / f"{digest(CACHE_VERSION, key)}.safetensors"


def cached(kind: str, key: Any, compute: Callable[[], Tensor], fallbacks: Fallbacks) -> Tensor:
    """`compute`'s result, from the cache if it is there. Its fallbacks are reported either way."""
    path = cache_path(kind, key)
    if entry := load_tensors(path):
        tensors, records = entry
        for record in records:
            fallbacks.add(**record)
        return tensors["value"]
    earlier = len(fallbacks.records)
    value = compute()
    try:
        save_tensors(path, {"value": value}, fallbacks.records[earlier:])
    except Refusal:
        note = f"Cannot write to {path.parent}; set QUANT_CACHE_DIR to cache {kind}."
        fallbacks.add("cache", note)
    return value
