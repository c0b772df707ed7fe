"""The phases of a run, one in each module, and their order."""

from collections.abc import Mapping

from quant.errors import Refusal
from quant.pipeline import Phase, Revision, Workload
from quant.pipeline.phases.distillation import Distill
from quant.pipeline.phases.embeddings import Embeddings
from quant.pipeline.phases.evaluate import Evaluate
from quant.pipeline.phases.gradients import Gradients
from quant.pipeline.phases.head_check import HeadCheck
from quant.pipeline.phases.mixed_precision import MixedPrecision
from quant.pipeline.phases.save import Save
from quant.pipeline.phases.self_calibration import SelfCalibration
from quant.pipeline.phases.sequential import Sequential

BUILT_IN = (
    SelfCalibration(),
    HeadCheck(),
    MixedPrecision(),
    Gradients(),
    Sequential(),
    Embeddings(),
    Distill(),
    Save(),
    Evaluate(),
)


def phases_of(work: Workload, added: Mapping[str, Phase]) -> tuple[Phase, ...]:
    """The phases that apply, with each of the user's `added` ones before the one that it names."""
    names = [phase.name for phase in BUILT_IN]
    for key, phase in added.items():
        allowed = names[names.index("distillation") : -1] if isinstance(phase, Revision) else names
        if phase.before not in allowed:
            raise Refusal(f"phases.{key}: `before` must be one of {', '.join(allowed)}.")
    ordered: list[Phase] = []
    for phase in BUILT_IN:
        ordered += [*(each for each in added.values() if each.before == phase.name), phase]
    return tuple(phase for phase in ordered if phase.applies(work))
