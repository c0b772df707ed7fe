"""What results say of rounded activations."""

from collections.abc import Iterable

from quant.config import ActivationBits
from quant.model.quantizers import cache_scheme, input_scheme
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
