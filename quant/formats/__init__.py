"""Checkpoint formats, one module each, and the opening of a folder in any of them."""

from collections import Counter
from typing import Any

import torch

from quant.devices import choose_runtime
from quant.errors import Refusal
from quant.formats import gptq
from quant.formats.dequantized import FromFloat8, FromPacked, is_float8
from quant.source.folder import locate, read_config
from quant.source.model import Source
from quant.source.outline import Outline
from quant.source.shards import Shards


def open_model(
    name: str, device: str = "auto", dtype: str = "auto", backend: str = "auto"
) -> Source:
    """Check a float model or a checkpoint, given by folder or Hub id, without loading it."""
    folder = locate(name)
    config, settings = read_config(folder)
    shards = Shards(folder)
    if (kind := _quantized_as(settings, shards)) not in (None, "gptq"):
        raise Refusal(
            f"{name} is already quantized, as {kind}, which is not run here. "
            "Name its float original, or a GPTQ checkpoint."
        )
    packed = None if settings is None else gptq.Reader(shards, settings)
    runtime = choose_runtime(device, dtype, backend, _main_dtype(shards))
    return Source(folder, config, shards, runtime, packed)


def open_float(name: str, device: str, dtype: str, backend: str, dequantize: bool) -> Source:
    """A float model. With `dequantize`, a GPTQ or FP8 one is read as floats."""
    folder = locate(name)
    config, settings = read_config(folder)
    shards = Shards(folder)
    kind = _quantized_as(settings, shards)
    if kind and not (dequantize and kind in ("gptq", "fp8")):
        again = ", or add dequantize=true to round it again" if kind in ("gptq", "fp8") else ""
        raise Refusal(f"{name} is already quantized, as {kind}. Name its float original{again}.")
    if kind == "gptq":
        shards = FromPacked(open_model(name, "cpu"), _main_dtype(shards))
    elif kind == "fp8":
        shards = FromFloat8(folder, settings or {})
    runtime = choose_runtime(device, dtype, backend, _main_dtype(shards))
    return Source(folder, config, shards, runtime, None)


def open_outline(name: str) -> Outline:
    """What can still be checked of a model whose weights cannot be opened."""
    folder = locate(name)
    config, _ = read_config(folder)
    return Outline(folder, config, choose_runtime("cpu", "auto", "auto", config.dtype))


def _quantized_as(settings: dict[str, Any] | None, shards: Shards) -> str | None:
    if any(is_float8(stored.dtype) for stored in shards.stored.values()):
        return "fp8"
    if settings is not None:
        return str(settings.get("quant_method"))
    is_packed = any(key.endswith(".qweight") for key in shards.stored)
    return "packed tensors with no quantization_config" if is_packed else None


def _main_dtype(shards: Shards) -> torch.dtype:
    """The type of most float weights, which a config often misstates."""
    sizes: Counter[torch.dtype] = Counter()
    for name, stored in shards.stored.items():
        if stored.dtype.is_floating_point and not name.endswith(".scales"):
            sizes[stored.dtype] += stored.nbytes
    return max(sizes, key=sizes.__getitem__, default=torch.float32)
