"""Checkpoint formats, one module each, and the opening of a folder in any of them."""

from collections import Counter

import torch

from quant.devices import choose_runtime
from quant.errors import Refusal
from quant.formats import gptq
from quant.source.folder import locate, read_config
from quant.source.model import Source
from quant.source.shards import Shards


def open_model(
    name: str, device: str = "auto", dtype: str = "auto", backend: str = "auto"
) -> Source:
    """Check a float model or a checkpoint, given by folder or Hub id, without loading it."""
    folder = locate(name)
    config, settings = read_config(folder)
    if settings is not None and settings.get("quant_method") != "gptq":
        raise Refusal(
            f"{name} is already quantized, as {settings.get('quant_method')}, which is not read. "
            "Name its float original, or a GPTQ checkpoint."
        )
    shards = Shards(folder)
    packed = None if settings is None else gptq.Reader(shards, settings)
    runtime = choose_runtime(device, dtype, backend, _main_dtype(shards))
    return Source(folder, config, shards, runtime, packed)


def _main_dtype(shards: Shards) -> torch.dtype:
    """The type of most float weights, which a config often misstates."""
    sizes: Counter[torch.dtype] = Counter()
    for name, stored in shards.stored.items():
        if stored.dtype.is_floating_point and not name.endswith(".scales"):
            sizes[stored.dtype] += stored.nbytes
    return max(sizes, key=sizes.__getitem__, default=torch.float32)
