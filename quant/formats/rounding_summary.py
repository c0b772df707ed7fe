"""What results say of rounded activations."""

from collections.abc import Iterable

from quant.config import ActivationBits
from quant.model import LazyModel
from quant.model.quantizers import Quantizers, cache_scheme, input_scheme
from quant.results import RoundedActivations, Rounding
from quant.solver import ActivationScheme


def describe_rounding(
    inputs: Iterable[ActivationScheme | None],
    cache: ActivationScheme | None,
    abits: ActivationBits,
    kv_bits: ActivationBits,
) -> RoundedActivations | None:
    """For a file that holds those schemes, scored under those keys. None if nothing is rounded."""

    def named(scheme: ActivationScheme | None) -> str | None:
        return str(scheme) if scheme else None

    def of_cache(scheme: ActivationScheme | None) -> str | None:
        return f"{scheme} and head" if scheme and not scheme.is_calibrated else named(scheme)

    in_file = ", ".join(dict.fromkeys(str(scheme) for scheme in inputs if scheme)) or None
    scored = named(input_scheme(abits)) if abits else in_file
    scored_cache = cache_scheme(kv_bits) if kv_bits else cache
    if not (in_file or scored or cache or scored_cache):
        return None
    return RoundedActivations(
        inputs=Rounding(in_file=in_file, scored=scored),
        kv_cache=Rounding(in_file=of_cache(cache), scored=of_cache(scored_cache)),
    )


def rounding_in_file(
    model: LazyModel, abits: ActivationBits = None, kv_bits: ActivationBits = None
) -> RoundedActivations | None:
    """`describe_rounding`, for a model that has been opened."""
    stored = model.packed.quantizers if model.packed else Quantizers()
    inputs = (quantizer.scheme for quantizer in stored.inputs.values())
    return describe_rounding(inputs, stored.cache_scheme, abits, kv_bits)


def after_export(old: RoundedActivations, written: LazyModel) -> RoundedActivations:
    """The scores are still those of the `old` rounding, but the file may hold less of it."""
    new = rounding_in_file(written)
    inputs, cache = (new.inputs.in_file, new.kv_cache.in_file) if new else (None, None)
    return RoundedActivations(
        inputs=Rounding(in_file=inputs, scored=old.inputs.scored),
        kv_cache=Rounding(in_file=cache, scored=old.kv_cache.scored),
    )
