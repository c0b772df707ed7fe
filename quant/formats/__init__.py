"""Checkpoint formats, one module each, and the opening of a folder in any of them."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch

from quant.config import TargetConfig
from quant.devices import choose_runtime
from quant.errors import Refusal
from quant.formats.base import Format
from quant.formats.compressed_tensors import CompressedTensors
from quant.formats.dequantized import FromFloat8, FromPacked, is_float8
from quant.formats.exl2 import Exl2
from quant.formats.gguf import Gguf
from quant.formats.gptq import Gptq
from quant.formats.mlc import Mlc
from quant.formats.reader import Reader
from quant.formats.vllm import Vllm
from quant.source.folder import locate, read_config
from quant.source.model import Source
from quant.source.outline import Outline
from quant.source.shards import Shards

_KINDS: tuple[type[Format], ...] = (Gptq, Vllm, CompressedTensors, Gguf, Mlc, Exl2)
TARGETS = {name: kind for kind in _KINDS for name in kind.targets}
_READERS = {kind.method: kind for kind in reversed(_KINDS)}


def format_of(target: TargetConfig, model: Outline) -> Format:
    kind = TARGETS.get(target.name)
    if kind is None:
        raise Refusal(f"There is no target {target.name}. Choose from {', '.join(TARGETS)}.")
    if target.shards > 1 and not kind.splits:
        raise Refusal(f"target.shards is for vllm and the mlc targets, not for {target.name}.")
    if target.version != "auto" and kind is not Gptq:
        raise Refusal(f"target.version is for target=gptq, not for {target.name}.")
    return kind(target.name, target.shards, target.version, model.skeleton.config.dtype)


def stored_format(folder: Path, settings: dict[str, Any] | None) -> Format | None:
    """The format that a config's `quantization_config` names, if it is one that is read here."""
    kind = _READERS.get(str((settings or {}).get("quant_method")))
    return kind.of_settings(settings, folder) if kind and settings else None


def open_model(
    name: str, device: str = "auto", dtype: str = "auto", backend: str = "auto"
) -> Source:
    """Check a float model or a checkpoint, given by folder or Hub id, without loading it."""
    folder = locate(name)
    config, settings = read_config(folder)
    stored = stored_format(folder, settings)
    shards = stored.open(folder, config) if stored else Shards(folder)
    if not stored and (kind := _quantized_as(settings, shards)):
        raise Refusal(
            f"{name} is already quantized, as {kind}, which is not run here. "
            f"Name its float original, or a checkpoint in one of {', '.join(_READERS)}."
        )
    packed = Reader(stored, shards, settings) if stored and settings else None
    runtime = choose_runtime(device, dtype, backend, _main_dtype(shards, packed))
    return Source(folder, config, shards, runtime, packed)


def open_float(name: str, device: str, dtype: str, backend: str, dequantize: bool) -> Source:
    """A float model. With `dequantize`, a packed or FP8 one is read as floats."""
    folder = locate(name)
    config, settings = read_config(folder)
    kind = str(settings.get("quant_method")) if settings else None
    is_readable = kind in _READERS and not (kind == "compressed-tensors" and _is_fp8(folder))
    shards = None if is_readable else Shards(folder)
    kind = kind if shards is None else _quantized_as(settings, shards)
    if kind and not (dequantize and (is_readable or kind == "fp8")):
        again = ", or add dequantize=true to round it again" if is_readable or kind == "fp8" else ""
        raise Refusal(f"{name} is already quantized, as {kind}. Name its float original{again}.")
    if shards is None:
        packed = open_model(name, "cpu")
        assert isinstance(packed.packed, Reader)
        shards = FromPacked(packed, _main_dtype(packed.weights.shards, packed.packed))
    elif kind == "fp8":
        shards = FromFloat8(folder, settings or {})
    runtime = choose_runtime(device, dtype, backend, _main_dtype(shards))
    return Source(folder, config, shards, runtime, None)


def _is_fp8(folder: Path) -> bool:
    return _quantized_as(None, Shards(folder)) == "fp8"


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


def _main_dtype(shards: Shards, packed: Reader | None = None) -> torch.dtype:
    """The type of most float weights, which a config often misstates."""
    sizes: Counter[torch.dtype] = Counter()
    for name, stored in shards.stored.items():
        if stored.dtype.is_floating_point and not (packed and name in packed.keys):
            sizes[stored.dtype] += stored.nbytes
    return max(sizes, key=sizes.__getitem__, default=torch.float32)
