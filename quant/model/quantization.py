"""A folder's quantization settings, however a tool spells them, and whether its tensors agree."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from quant.errors import Refusal
from quant.utils.files import read_json

if TYPE_CHECKING:
    from quant.model.store import TensorStore

Settings = dict[str, Any]

AUTO_ROUND_AWQ = "auto-round-awq"  # our name for the method of that packing
_SETTINGS_FILES = ("quantize_config.json", "quant_config.json")  # AutoGPTQ reads both
_OLDER_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
_OLDER_KEYS |= {"groupsize": "group_size"}
_QUANTIZED_PART = re.compile(
    r"\.(qweight|qzeros|scales|B|SCB|absmax|W_q|weight_(packed|scale\w*)|input_scale)$|_blocks$"
)
# These store other tensors in the place of float weights. Others round them as the model runs.
_PACKING_METHODS = re.compile(r"gptq|awq|auto-round|bitsandbytes|mlx|fp8|mxfp4|hqq|compressed-")


def read_settings(folder: Path) -> Settings | None:
    """The quantization settings, if any. GPTQ's come in today's keys, whichever tool wrote them."""
    document = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    text = document.get("text_config")
    settings = document.get("quantization_config")
    if settings is None and isinstance(text, dict):
        settings = text.get("quantization_config")
    if settings is None:  # a format may have a key of its own
        objects = (value for value in document.values() if isinstance(value, dict))
        settings = next((value for value in objects if "quant_method" in value), None)
    if not isinstance(settings, dict | None):
        raise Refusal(f"quantization_config in {folder / 'config.json'} is not an object.")
    if isinstance(document.get("quantization"), dict) and "quant_method" not in (settings or {}):
        return document["quantization"] | {"quant_method": "mlx"}
    for name in _SETTINGS_FILES:
        if settings is None and (folder / name).exists():
            settings = read_json(folder / name)
    return None if settings is None else _normalized(settings)


def _normalized(given: Settings) -> Settings:
    settings = {_OLDER_KEYS[key]: given[key] for key in _OLDER_KEYS if key in given} | given
    if "quant_method" not in settings:
        settings["quant_method"] = _unnamed_method(settings)
    for key in ("quant_method", "checkpoint_format", "format"):
        if isinstance(settings.get(key), str):
            settings[key] = settings[key].lower()
    if settings["quant_method"] in ("auto-round", "intel/auto-round", "auto_round"):
        return _from_auto_round(settings)
    if settings["quant_method"] == "gptq":
        settings.setdefault("group_size", -1)
        if settings.get("is_marlin_format"):
            settings["checkpoint_format"] = "marlin"
    return settings


def _unnamed_method(settings: Settings) -> str:
    """Early configs have no `quant_method`."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    is_awq = "zero_point" in settings or str(settings.get("version")).lower() in ("gemm", "gemv")
    return "awq" if is_awq else "gptq"


def _from_auto_round(settings: Settings) -> Settings:
    """In GPTQ's keys, where the grids are GPTQ's; or else a method that says what they are.

    AutoRound's own packing, and the one for GPTQModel, hold the zero points themselves (version
    2). The one for AutoGPTQ holds them minus one. Early releases name the packing in `backend`.
    """
    packing = str(settings.get("packing_format") or settings.get("backend") or "auto")
    layers = settings.get("extra_config") or {}
    if not (isinstance(layers, dict) and all(isinstance(own, dict) for own in layers.values())):
        return {"quant_method": "auto-round with a malformed extra_config"}
    if unread := _unread_in_auto_round(packing, [settings, *layers.values()]):
        return {"quant_method": f"auto-round with {unread}"}
    is_first = packing == "auto" or "gptq" in packing.replace("gptqmodel", "")
    grid = ("bits", "group_size", "sym")
    rules = {}
    for name in sorted(layers, key=_is_pattern):  # a module's own entry overrules a pattern
        pattern = f".*(?:{name})" if _is_pattern(name) else f"{re.escape(name)}$"
        own = {key: layers[name][key] for key in grid if key in layers[name]}
        is_float = own.get("bits") in (16, 32)
        rules[f"{'-' if is_float else '+'}:{pattern}"] = {} if is_float else own
    return {
        "quant_method": AUTO_ROUND_AWQ if "awq" in packing else "gptq",
        "checkpoint_format": "gptq" if is_first else "gptq_v2",
        "desc_act": False,
        "lm_head": "lm_head" in layers and layers["lm_head"].get("bits") not in (16, 32),
        **{key: settings.get(key) for key in grid},
        **({"dynamic": rules} if rules else {}),
    }


def _is_pattern(name: str) -> bool:
    return not re.fullmatch(r"[\w.]+", name)


def _unread_in_auto_round(packing: str, schemes: list[Settings]) -> str | None:
    """What the checkpoint has beyond integer weights in a layout that is read here."""
    if not re.fullmatch(
        r"(auto|auto_round|(auto_)?(gptq|awq)|gptqmodel|exllamav2|triton(v2)?|:)+", packing
    ):
        return f"{packing} packing"
    for scheme in schemes:
        if scheme.get("act_bits") not in (None, 16, 32):
            return "quantized activations"
        if scheme.get("rotation_config") or scheme.get("hadamard_config"):
            return "rotated weights"
        kind = str(scheme.get("data_type") or "int")
        if "int" not in kind and scheme.get("bits") not in (16, 32):
            return f"{kind} weights"
    return None


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def quantized_as(settings: Settings | None, store: "TensorStore") -> str | None:
    """How the stored tensors are quantized, in words for a refusal; None for floats.

    Settings outlive the packing when a model is dequantized, or is merged with a QLoRA adapter.
    """
    dtypes = {key: stored.dtype for key, stored in store.stored.items()}
    has_fp4 = any(key.endswith(".weight_packed") for key in dtypes)  # whose scales may be FP8
    if any(map(is_float8, dtypes.values())) and not has_fp4:
        return "fp8"
    if settings is None:
        is_packed = any(key.endswith((".qweight", ".absmax", ".SCB", ".suh")) for key in dtypes)
        return "packed tensors with no quantization_config" if is_packed else None
    method = str(settings.get("quant_method") or "a method without a name")
    is_plain = not any(
        _QUANTIZED_PART.search(key) or (key.endswith(".weight") and not dtype.is_floating_point)
        for key, dtype in dtypes.items()
    )
    # compressed-tensors may rotate activations at run time, which float weights would need too.
    is_stale = is_plain and _PACKING_METHODS.match(method) and not settings.get("transform_config")
    return None if is_stale else method
