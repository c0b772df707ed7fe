"""Calibration-based GPTQ quantization of language models."""

from typing import TYPE_CHECKING, Any

from quant.errors import Refusal
from quant.version import __version__ as __version__

if TYPE_CHECKING:
    from quant.api import (
        CapturedLayer,
        QuantizedLayer,
        capture_layer,
        capture_layers,
        diagnose,
        load,
        load_runs,
        quantize,
        quantize_layer,
    )

__all__ = ["Refusal", "diagnose", "load", "load_runs", "quantize"]
__all__ += ["CapturedLayer", "QuantizedLayer", "capture_layer", "capture_layers", "quantize_layer"]


def __getattr__(name: str) -> Any:
    """Import torch and transformers at first use, so that `--help` answers at once."""
    if name in __all__:
        from quant import api

        return getattr(api, name)
    raise AttributeError(f"module 'quant' has no attribute {name!r}")
