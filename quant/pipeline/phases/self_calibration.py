"""The model generates its part of the calibration: all of it, or more beside the dataset's."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from quant.data import self_sampled
from quant.errors import Refusal
from quant.memory import Budget
from quant.model import ModelSpec
from quant.pipeline import Phase, Run, Workload
from quant.pipeline.journal import Entry, Journal
from quant.utils.cache import cached


class SelfCalibration(Phase):
    """The journal keeps the windows, since other hardware would sample other tokens."""

    name, always_runs = "self_calibration", True

    def applies(self, work: Workload) -> bool:
        return len(work.calibration.generated) > 0

    def check(self, work: Workload, journal: Journal) -> None:
        is_needed = work.calibration.dataset == "self" and not journal.holds(0, "text")
        if is_needed and (reason := _obstacle(work, work.source)):
            raise Refusal(
                f"dataset=self {reason}. Use dataset=c4, dataset=wikitext2, or your own text with "
                "dataset.path=FILE."
            )

    def memory(self, work: Workload, budget: Budget) -> None:
        budget.reserve_if_it_fits(self_sampled.memory_needed(work.source))

    def seconds(self, work: Workload) -> float:
        return self_sampled.seconds_needed(work.source, work.calibration.generated.numel())

    def run(self, run: Run) -> None:
        if (entry := run.journal.read(0, "text")) is None:
            earlier = len(run.fallbacks.records)
            windows = run.group.on_rank_zero(partial(_sample, run))
            entry = Entry({"windows": windows}, {"notes": run.fallbacks.records[earlier:]})
            run.journal.write(0, entry, "text")
        for note in entry.record["notes"]:
            run.fallbacks.add(**note)
        run.calibration = replace(run.calibration, generated=entry.tensors["windows"])


def _obstacle(work: Workload, source: ModelSpec) -> str | None:
    free = Budget.measure(work.config, source.runtime).on_device
    return self_sampled.obstacle(source, work.calibration.generated.numel(), free)


def _sample(run: Run) -> Tensor:
    source, calibration, seed = run.source, run.calibration, run.plan.config.seed
    given, own = calibration.given, calibration.generated
    if len(given) and (reason := _obstacle(run.plan, source)):
        run.fallbacks.add("dataset", f"No text is added to the calibration: the model {reason}.")
        return own[:0]
    key = [source.fingerprint, calibration.fingerprint, len(own), seed]
    sample = partial(self_sampled.self_sampled_windows, source, given, len(own), seed)
    return cached("tokens", key, sample, run.fallbacks)
