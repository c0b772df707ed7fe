"""Checkpoint formats, one module each, and the opening of a folder in any of them."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from quant.config import TargetConfig
from quant.errors import Refusal, some
from quant.formats.awq_reading import AwqReading
from quant.formats.base import Format
from quant.formats.compressed_tensors import CompressedTensors
from quant.formats.dequantized import FromFloat8, FromPacked
from quant.formats.exl2 import Exl2
from quant.formats.gguf import Gguf
from quant.formats.gptq import Gptq
from quant.formats.mlc import Mlc
from quant.formats.reader import Reader, reader_of
from quant.formats.vllm import Vllm
from quant.model.folder import locate, read_config
from quant.model.kinds import (
    WrongKind,
    check_not_embedding_model,
    needs_own_code,
    own_code_refusal,
)
from quant.model.lazy import LazyModel
from quant.model.quantization import quantized_as
from quant.model.spec import ModelSpec
from quant.model.store import Shards
from quant.utils.devices import choose_runtime

_KINDS: tuple[type[Format], ...] = (Gptq, Vllm, CompressedTensors, Gguf, Mlc, Exl2)
TARGETS = {name: kind for kind in _KINDS for name in kind.targets}
_READ: tuple[type[Format], ...] = (AwqReading, *_KINDS)
_READERS = {kind.method: kind for kind in reversed(_READ)}  # of one method, the first listed


def format_of(target: TargetConfig, model: ModelSpec) -> Format:
    """The format that writes `model` for a target."""
    kind = TARGETS.get(target.name)
    if kind is None:
        raise Refusal(f"There is no target {target.name}. Choose from {', '.join(TARGETS)}.")
    if target.shards > 1 and not kind.splits:
        raise Refusal(f"target.shards is for vllm and the mlc targets, not for {target.name}.")
    if target.version != "auto" and kind is not Gptq:
        raise Refusal(f"target.version is for target=gptq, not for {target.name}.")
    stored = (
        _main_dtype(model.weights.store, reader_of(model)) if isinstance(model, LazyModel) else None
    )
    return kind(target.name, target.shards, target.version, model.stated_dtype or stored)


def stored_format(folder: Path, settings: dict[str, Any] | None) -> Format | None:
    """The format that a config's `quantization_config` names, if it is one that is read here."""
    if not settings or _method(settings) not in _READERS:
        return None
    return _READERS[_method(settings)].of_settings(settings, folder)


def open_model(
    name: str, device: str = "auto", dtype: str = "auto", backend: str = "auto"
) -> LazyModel:
    """Check a float model or a checkpoint, given by folder or Hub id, without loading it."""
    folder = locate(name)
    config, settings = read_config(folder)
    stored, shards, kind = _open_shards(folder, config, settings)
    if kind and not stored:
        raise WrongKind(
            f"{name} is already quantized, as {kind}, which is not run here. "
            f"Name its float original, or a checkpoint in one of {', '.join(_READERS)}."
        )
    reader = Reader(stored, shards, settings) if stored and settings else None
    runtime = choose_runtime(device, dtype, backend, _main_dtype(shards, reader))
    return LazyModel(folder, config, shards, runtime, reader)


def open_float(name: str, device: str, dtype: str, backend: str, dequantize: bool) -> LazyModel:
    """A float model. With `dequantize`, a packed or FP8 one is read as floats."""
    folder = locate(name)
    config, settings = read_config(folder)
    check_not_embedding_model(folder)
    shards = _float_shards(name, folder, settings, dequantize)
    runtime = choose_runtime(device, dtype, backend, _main_dtype(shards))
    source = LazyModel(folder, config, shards, runtime, None)
    if needs_own_code(source.skeleton) and (unused := source.weights.unused):
        built = type(source.skeleton).__name__
        raise own_code_refusal(folder, f"transformers' {built} has no place for {some(unused, 3)}")
    return source


def open_spec(name: str) -> ModelSpec:
    """What can still be checked of a model whose weights cannot be opened."""
    folder = locate(name)
    config, _ = read_config(folder)
    stored = config.dtype or torch.float32  # as transformers takes a config that names none
    return ModelSpec(folder, config, choose_runtime("cpu", "auto", "auto", stored))


def _open_shards(
    folder: Path, config: PreTrainedConfig, settings: dict[str, Any] | None
) -> tuple[Format | None, Shards, str | None]:
    """The format if it is read here, the tensors, and how they are quantized if they are."""
    stored = stored_format(folder, settings)
    shards = stored.open(folder, config) if stored else Shards(folder)
    kind = quantized_as(settings, shards.dtypes)
    return stored if kind else None, shards, kind


def _float_shards(
    name: str, folder: Path, settings: dict[str, Any] | None, dequantize: bool
) -> Shards:
    kind: str | None = _method(settings or {})
    if kind not in _READERS or kind in (Gptq.method, AwqReading.method, CompressedTensors.method):
        shards = Shards(folder)  # it may hold FP8, or floats beside stale settings
        kind = quantized_as(settings, shards.dtypes)
        if kind is None:
            return shards
    refusal = f"{name} is already quantized, as {kind}. Name its float original"
    if kind != "fp8" and kind not in _READERS:
        raise Refusal(f"{refusal}.")
    if not dequantize:
        raise Refusal(f"{refusal}, or add dequantize=true to round it again.")
    if kind == "fp8":
        return FromFloat8(folder, settings or {})
    model = open_model(name, "cpu")
    reader = reader_of(model)
    assert reader
    return FromPacked(reader, model.skeleton, _main_dtype(reader.store, reader))


def _method(settings: dict[str, Any]) -> str:
    return str(settings.get("quant_method"))


def _main_dtype(shards: Shards, reader: Reader | None = None) -> torch.dtype:
    """The type of most float weights, which a config often misstates."""
    packed_keys = reader.keys if reader else set()
    sizes: Counter[torch.dtype] = Counter()
    for key, stored in shards.stored.items():
        if stored.dtype.is_floating_point and key not in packed_keys:
            sizes[stored.dtype] += stored.nbytes
    return sizes.most_common(1)[0][0] if sizes else torch.float32
