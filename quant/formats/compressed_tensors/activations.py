"""A group's `input_activations`, the config's `kv_cache_scheme`, and their static scales."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quant.formats.base import InvalidCheckpoint, StoredScales
from quant.model import ModelSpec
from quant.model.quantizers import Quantizers, cache_argument, find_caches
from quant.solver import ActivationScheme, Scheme
from quant.solver.activations import FP8_STATIC, NVFP4, Quantizer

_DYNAMIC = {"dynamic": True, "local": "local", "static": False}  # by a scheme's `scales`
_INPUT_SUFFIXES = {"local": "input_global_scale", "static": "input_scale"}
_CACHE_SUFFIXES = ("k_scale", "v_scale")
_CACHE_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")


def settings_of(scheme: ActivationScheme) -> dict[str, Any]:
    """The package's quantization arguments."""
    is_grouped = scheme.group_size != -1
    strategies = {"local": "tensor_group", "static": "tensor"}
    settings = {
        "num_bits": scheme.bits,
        "type": "float" if scheme.floating else "int",
        "symmetric": scheme.symmetric,
        "strategy": strategies.get(scheme.scales, "group" if is_grouped else "token"),
        "group_size": scheme.group_size if is_grouped else None,
        "dynamic": _DYNAMIC[scheme.scales],
    }
    return settings | ({"scale_dtype": "torch.float8_e4m3fn"} if scheme.scales == "local" else {})


def scheme_of(settings: Any, key: str) -> ActivationScheme | None:
    """The inverse of `settings_of`, for what a config holds under `key`."""
    if not settings:
        return None
    own = settings if isinstance(settings, Mapping) else {}
    bits, kind, size = own.get("num_bits"), own.get("type", "int"), own.get("group_size")
    strategy, dynamic = own.get("strategy"), own.get("dynamic", False)
    symmetric, has_groups = bool(own.get("symmetric", True)), type(size) is int and size > 0
    match kind, bits, strategy, dynamic:
        case "float", 4, "tensor_group", "local" if symmetric and size == NVFP4.group_size:
            return NVFP4
        case "float" | "int", 8, "tensor", False if symmetric:
            return ActivationScheme(8, kind == "float", scales="static")
        case "float", 8, "token", True if symmetric:
            return ActivationScheme(8, True)
        case "float", 8, "group", True if symmetric and has_groups and not own.get("scale_dtype"):
            return ActivationScheme(8, True, own["group_size"])
        case "int", int(), "token", True if bits in range(2, 9):
            return ActivationScheme(bits, symmetric=symmetric)
    how = f"{bits}-bit {kind}, {'dynamic' if dynamic else 'static'} by {strategy}"
    raise InvalidCheckpoint(f"its config's {key} ({how}) is not run here")


def stores_cache(model: ModelSpec, scheme: ActivationScheme) -> bool:
    """The package passes over an attention whose matrices, or whose cache, have other names."""
    modules = map(model.skeleton.get_submodule, find_caches(model))
    return scheme == FP8_STATIC and all(
        cache_argument(each) == "cache" and any(hasattr(each, n) for n in _CACHE_PROJECTIONS)
        for each in modules
    )


def scale_tensors(quantizers: Quantizers, schemes: Mapping[str, Scheme]) -> dict[str, Tensor]:
    """Float32 [1] each, by name. An export may have taken a matrix's rounding out of `schemes`."""
    scales = {}
    for name, scheme in schemes.items():
        if scheme.activations and (suffix := _INPUT_SUFFIXES.get(scheme.activations.scales)):
            scales[f"{name}.{suffix}"] = quantizers.inputs[name].static_scale
    for name, pair in quantizers.caches.items():
        for suffix, quantizer in zip(_CACHE_SUFFIXES, pair, strict=True):
            scales[f"{name}.{suffix}"] = quantizer.static_scale
    return {key: torch.tensor([scale], dtype=torch.float32) for key, scale in scales.items()}


def read_quantizers(
    settings: Mapping[str, Any], schemes: Mapping[str, Scheme], stored: StoredScales
) -> Quantizers:
    """The inverse of `scale_tensors`, with the quantizers that need no scale."""
    rounded = {name: each.activations for name, each in schemes.items() if each.activations}
    scales: dict[str, float] = {}
    for kind, suffix in _INPUT_SUFFIXES.items():
        if names := [name for name, scheme in rounded.items() if scheme.scales == kind]:
            scales |= stored.read(suffix, names, "input_activations")
    inputs = {name: Quantizer(scheme, scales.get(name)) for name, scheme in rounded.items()}
    if not (cache := scheme_of(settings.get("kv_cache_scheme"), "kv_cache_scheme")):
        return Quantizers(inputs)
    if cache != FP8_STATIC:
        raise InvalidCheckpoint(f"its config's kv_cache_scheme ({cache}) is not run here")
    names = find_caches(stored.model)
    keys, values = (stored.read(suffix, names, "kv_cache_scheme") for suffix in _CACHE_SUFFIXES)
    caches = {n: (Quantizer(cache, keys[n]), Quantizer(cache, values[n])) for n in names}
    return Quantizers(inputs, caches)
