"""Rotate the reference as the checkpoint was rotated, so that their weights can be compared."""

from typing import Any

import torch
from torch import Tensor

from quant.blockwise.rotation import rotated
from quant.diagnosis.checkpoint import Checkpoint, float_matrix
from quant.errors import Refusal
from quant.model import LazyModel
from quant.solver import HadamardRotation, SortedChannels
from quant_eval.diagnosis import UNRELATED, cosine

_UNKNOWN = (
    "The checkpoint's weights are rotated in a way that cannot be repeated here, so they are not "
    "compared with a float model. Leave reference unset."
)


def as_recorded(reference: LazyModel, settings: dict[str, Any]) -> LazyModel:
    """With the rotation that the quantization `settings` record. They never choose code to run."""
    record: Any = settings
    for key in ("meta", "method", "rotation"):
        record = record.get(key) if isinstance(record, dict) else None
    if not isinstance(record, dict):
        return reference
    arguments = dict(record)
    kinds = {f"quant.solver.{kind.__name__}": kind for kind in (HadamardRotation, SortedChannels)}
    try:
        rotation = kinds[arguments.pop("_target_")](**arguments)
    except (KeyError, TypeError, ValueError) as error:
        raise Refusal(_UNKNOWN) from error
    return rotated(reference, rotation)


def _is_reordered(values: Tensor, original: Tensor) -> bool:
    def agree(a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and torch.allclose(a, b, atol=1e-6)

    return agree(values.sort().values, original.sort().values) and not agree(values, original)


def as_inferred(reference: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    """For a lone GGUF file, which records no method: with the default rotation, if it has that.

    A rotated model's final norm has lost its gains, and its embedding is unlike the reference's.
    With sorted channels, that norm has the reference's gains in another order.
    """
    expected = reference.weights.expected
    outer = (name for name in reference.tensor_names(None) if name in checkpoint.keys)
    norms = [name for name in outer if expected[name].shape == (reference.hidden_size,)]
    originals = reference.weights.read(norms)
    pairs = [(checkpoint.tensors.one(checkpoint.keys[n]), originals[n]) for n in norms]
    if any(_is_reordered(own.float(), original.float()) for own, original in pairs):
        return rotated(reference, SortedChannels())
    if any(own.diff().any() for own, _ in pairs) or not any(x.diff().any() for _, x in pairs):
        return reference
    name = reference.embedding_name
    own = float_matrix(checkpoint.open(), name)
    if cosine(own, float_matrix(reference, name)) > UNRELATED:
        return reference
    candidate = rotated(reference, HadamardRotation())
    if cosine(own, float_matrix(candidate, name)) <= UNRELATED:
        raise Refusal(_UNKNOWN)
    return candidate
