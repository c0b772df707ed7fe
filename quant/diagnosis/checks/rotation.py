"""Rotate the reference as the checkpoint was rotated, so that their weights can be compared."""

from typing import Any

from quant.blockwise.rotation import rotated
from quant.diagnosis.checkpoint import Checkpoint, float_matrix
from quant.errors import Refusal
from quant.model import LazyModel
from quant.solver import HadamardRotation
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
    if arguments.pop("_target_", None) != f"quant.solver.{HadamardRotation.__name__}":
        raise Refusal(_UNKNOWN)
    try:
        rotation = HadamardRotation(**arguments)
    except (TypeError, ValueError) as error:
        raise Refusal(_UNKNOWN) from error
    return rotated(reference, rotation)


def as_inferred(reference: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    """For a lone GGUF file, which records no method: with the default rotation, if it has that.

    A rotated model's final norm has lost its gains, and its embedding is unlike the reference's.
    """
    expected = reference.weights.expected
    outer = (name for name in reference.tensor_names(None) if name in checkpoint.keys)
    norms = [name for name in outer if expected[name].shape == (reference.hidden_size,)]
    if not norms or any(checkpoint.tensors.one(checkpoint.keys[n]).diff().any() for n in norms):
        return reference
    if not any(gains.diff().any() for gains in reference.weights.read(norms).values()):
        return reference
    name = reference.embedding_name
    own = float_matrix(checkpoint.open(), name)
    if cosine(own, float_matrix(reference, name)) > UNRELATED:
        return reference
    candidate = rotated(reference, HadamardRotation())
    if cosine(own, float_matrix(candidate, name)) <= UNRELATED:
        raise Refusal(_UNKNOWN)
    return candidate
