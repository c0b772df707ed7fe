"""Checkpoint formats, one module each, and the functions that open a folder in any of them."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from quant.config import TargetConfig
from quant.errors import Refusal, some
from quant.formats.base import Contents, Format, InvalidCheckpoint, Shape, TensorSpecs
from quant.formats.dequantized import FromFloat8, FromMxfp4, FromPacked
from quant.formats.gguf import Gguf
from quant.formats.gguf.finding import find_files
from quant.formats.gguf.lone import lone_folder
from quant.formats.gguf.store import GgufStore
from quant.formats.gptq import Gptq
from quant.formats.reader import Reader, lazy_model, packed_keys
from quant.formats.registry import READERS, TARGETS, register_format
from quant.model import LazyModel, ModelSpec, Shards, TensorStore, kinds
from quant.model import folder as model_folder
from quant.model.quantization import quantized_as
from quant.utils.devices import choose_runtime
from quant.utils.files import read_json

__all__ = ["Contents", "Format", "InvalidCheckpoint", "Shape", "TensorSpecs"]  # to write a format
__all__ += ["TARGETS", "format_of", "register_format", "stored_format"]  # to add or find one
__all__ += ["open_float", "open_model", "open_spec", "read_config"]  # to open a folder


def format_of(target: TargetConfig, model: ModelSpec) -> Format:
    """The format that the `target` settings ask for, set up to write `model`."""
    dtype = model.stated_dtype
    if dtype is None and isinstance(model, LazyModel):
        dtype = _main_dtype(model.weights.store, model.packed.keys if model.packed else ())
    return format_for(target, dtype)


def format_for(target: TargetConfig, dtype: torch.dtype | None) -> Format:
    """`format_of`, for float weights of that dtype."""
    kind = TARGETS.get(target.name)
    if kind is None:
        raise Refusal(f"There is no target {target.name}. Choose from {', '.join(TARGETS)}.")
    if target.shards > 1 and not kind.is_tensor_parallel:
        raise Refusal(f"target.shards is for vllm and the mlc targets, not for {target.name}.")
    if target.version != "auto" and kind is not Gptq:
        raise Refusal(f"target.version is for target=gptq, not for {target.name}.")
    return kind(target.name, target.shards, target.version, dtype)


def locate(name: str) -> Path:
    """A model's folder. For a lone GGUF file, that is one in the cache."""
    files = find_files(name)
    return lone_folder(files) if files else model_folder.locate(name)


def read_config(folder: Path) -> tuple[PreTrainedConfig, dict[str, Any] | None]:
    """The model's config, and its quantization settings under any format's `config_key`."""
    config, settings = model_folder.read_config(folder)
    for kind in READERS.values():
        if kind.config_key != Format.config_key:
            own = read_json(folder / "config.json").get(kind.config_key)
            if isinstance(own, dict) and own.get("quant_method", kind.method) == kind.method:
                return config, own | {"quant_method": kind.method}
    return config, settings


def stored_format(folder: Path, settings: dict[str, Any] | None) -> Format | None:
    """The registered format that a config's quantization settings name, if there is one."""
    kind = _reader_class(settings)
    return kind.of_settings(settings, folder) if kind and settings else None


def open_model(
    name: str, device: str = "auto", dtype: str = "auto", backend: str = "auto"
) -> LazyModel[Reader]:
    """Check a float model or a checkpoint, given by folder or Hub id, without loading it."""
    folder = locate(name)
    config, settings = read_config(folder)
    format = stored_format(folder, settings)
    store = format.open(folder, config) if format else Shards(folder)
    keys = packed_keys(format, store) if format else set()
    quantization = quantized_as(settings, store)
    if quantization and not format:
        raise kinds.WrongKind(
            f"{name} is already quantized, as {quantization}, which is not run here. Name its "
            f"float original, or a checkpoint in one of {', '.join(READERS)}. For a format of "
            "your own, import its module first, or add plugins=MODULE."
        )
    if format and not (quantization or any(key.endswith(format.suffixes[0]) for key in keys)):
        format = None  # the settings are stale, and the weights are floats
    runtime = choose_runtime(device, dtype, backend, _main_dtype(store, keys))
    if isinstance(store, GgufStore) and store.is_quantized and runtime.device.type == "cuda":
        # Its float tensors do not tell the model's dtype: the norms are always float32.
        runtime = choose_runtime(device, dtype, backend, torch.bfloat16)
    spec = ModelSpec(folder, config, runtime, store.stored)
    return lazy_model(spec, format.fitted(store, spec) if format else store, format, settings)


def open_float(name: str, device: str, dtype: str, backend: str, dequantize: bool) -> LazyModel:
    """A float model. With `dequantize`, a packed, FP8 or MXFP4 model is read as floats."""
    folder = locate(name)
    config, settings = read_config(folder)
    kinds.check_not_embedding_model(folder)
    store = _float_store(name, folder, settings, dequantize)
    runtime = choose_runtime(device, dtype, backend, _main_dtype(store))
    source = lazy_model(ModelSpec(folder, config, runtime, store.stored), store)
    if kinds.needs_own_code(source.skeleton) and (unused := source.weights.unused):
        evidence = f"{type(source.skeleton).__name__} has no place for {some(unused, 3)}"
        raise kinds.own_code_refusal(folder, f"transformers' {evidence}")
    return source


def open_spec(name: str) -> ModelSpec:
    """The spec alone, which can be checked even if the weights cannot be opened."""
    folder = locate(name)
    config, _ = read_config(folder)
    stored = config.dtype or torch.float32  # transformers' default for a config that names none
    return ModelSpec(folder, config, choose_runtime("cpu", "auto", "auto", stored))


def _reader_class(settings: dict[str, Any] | None) -> type[Format] | None:
    return READERS.get(str(settings.get("quant_method"))) if settings else None


def _float_store(
    name: str, folder: Path, settings: dict[str, Any] | None, dequantize: bool
) -> TensorStore:
    kind = _reader_class(settings)
    quantization = kind.method if kind else None
    if kind is None or kind.open is Format.open:
        shards = Shards(folder)  # these may hold FP8, or floats beside stale settings
        quantization = quantized_as(settings, shards)
        if quantization is None:
            return shards
    if quantization == "gguf":  # which also holds floats, and types that are read as floats
        store = Gguf("gguf").open(folder, read_config(folder)[0])
        if not store.is_quantized or (dequantize and not packed_keys(Gguf("gguf"), store)):
            return store
    refusal = f"{name} is already quantized, as {quantization}. Name its float original"
    if quantization not in ("fp8", "mxfp4", *READERS):
        raise Refusal(f"{refusal}.")
    if not dequantize:
        raise Refusal(f"{refusal}, or add dequantize=true to round it again.")
    if quantization == "fp8":
        return FromFloat8(Shards(folder), settings or {})
    if quantization == "mxfp4":
        return FromMxfp4(Shards(folder))
    model = open_model(name, "cpu")
    reader = model.packed
    assert reader
    return FromPacked(reader, model.skeleton, _main_dtype(reader.store, reader.keys))


def _main_dtype(store: TensorStore, packed: Collection[str] = ()) -> torch.dtype:
    """The dtype of most float weights, which a config often misstates."""
    sizes: Counter[torch.dtype] = Counter()
    for key, stored in store.stored.items():
        if stored.dtype.is_floating_point and key not in packed:
            sizes[stored.dtype] += stored.nbytes
    return sizes.most_common(1)[0][0] if sizes else torch.float32
