"""Having the model write its share of the calibration, once for a run."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from quant.data import self_sampled
from quant.errors import Refusal
from quant.memory.budget import Budget
from quant.pipeline.journal import Entry
from quant.pipeline.plan import Plan
from quant.utils import distributed
from quant.utils.cache import cached
from quant.utils.console import Fallbacks


def check_own_text(plan: Plan) -> None:
    """Refuse `dataset=self` if the text is still to be written, and cannot be."""
    if plan.calibration.dataset != "self" or plan.journal.holds(0, "text"):
        return
    if reason := _obstacle(plan):
        raise Refusal(
            f"dataset=self {reason}. Use dataset=c4, dataset=wikitext2, or your own text with "
            "dataset.path=FILE."
        )


def _obstacle(plan: Plan) -> str | None:
    free = Budget.measure(plan.config, plan.source.runtime).on_device
    return self_sampled.obstacle(plan.source, plan.calibration.own.numel(), free)


def with_own_text(plan: Plan, fallbacks: Fallbacks) -> Plan:
    """The plan with its sampled windows. The journal keeps them, as other hardware draws others."""
    if not len(plan.calibration.own):
        return plan
    if (entry := plan.journal.read(0, "text")) is None:
        earlier = len(fallbacks.records)
        windows = distributed.on_rank_zero(partial(_sample, plan, fallbacks))
        entry = Entry({"windows": windows}, {"notes": fallbacks.records[earlier:]})
        plan.journal.write(0, entry, "text")
    for note in entry.record["notes"]:
        fallbacks.add(**note)
    return replace(plan, calibration=replace(plan.calibration, own=entry.tensors["windows"]))


def _sample(plan: Plan, fallbacks: Fallbacks) -> Tensor:
    source, calibration, seed = plan.source, plan.calibration, plan.config.seed
    given, own = calibration.given, calibration.own
    if len(given) and (reason := _obstacle(plan)):
        fallbacks.add("dataset", f"No text is added to the calibration: the model {reason}.")
        return own[:0]
    key = [source.fingerprint, calibration.fingerprint, len(own), seed]
    sample = partial(self_sampled.self_sampled_windows, source, given, len(own), seed)
    return cached("tokens", key, sample, fallbacks)
