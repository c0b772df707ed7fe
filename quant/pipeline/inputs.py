"""What a run is made from, and the earlier run that the same command may have begun."""

from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from quant import methods
from quant.config import RunConfig
from quant.data.calibration import Calibration, load_calibration
from quant.data.evaluation import TestSet
from quant.errors import Refusal
from quant.model import LazyModel, ModelSpec
from quant.pipeline.identity import differences, folder_name, identity_of
from quant.pipeline.journal import Journal, begun_runs
from quant.pipeline.phase import Phase
from quant.pipeline.plan import Workload
from quant.pipeline.schemes import Schemes
from quant.solver import Method
from quant.utils.cache import tensor_digest
from quant.utils.console import Fallbacks
from quant.utils.distributed import ProcessGroup


@dataclass(frozen=True)
class Inputs:
    """What preflight has opened so far. Whatever was refused is None."""

    config: RunConfig
    method: Method | None
    phases: dict[str, Phase]  # those that the user adds
    out_is_parent: bool  # whether the run gets a folder of its own within `out`
    group: ProcessGroup
    model: ModelSpec | None = None  # the source, or what is known of it without its weights
    schemes: Schemes | None = None
    calibration: Calibration | None = None
    test_sets: dict[str, TestSet] = field(default_factory=dict)
    is_released: bool = False  # whether the identity is written as the first release wrote it

    @property
    def source(self) -> LazyModel | None:
        return self.model if isinstance(self.model, LazyModel) else None

    @property
    def out(self) -> Path:
        return Path(self.config.out or "outputs").expanduser()

    def load_calibration(self, fallbacks: Fallbacks) -> Calibration:
        assert self.model is not None
        shapes, ranks = self.model.shapes, self.group.world_size
        widest = max(shapes[name][1] for name in (self.schemes.by_name if self.schemes else shapes))
        how = self.is_released, bool(self.schemes and self.schemes.has_static_scales)
        calibration = load_calibration(self.config, self.model, widest, fallbacks, *how)
        if 0 < (count := len(calibration.windows)) < ranks:
            raise Refusal(f"{ranks} ranks cannot share {count} windows. Raise nsamples.")
        return calibration

    def workload(self) -> Workload | None:
        """Without a calibration it has none, so that memory and disk can still be checked."""
        if not (self.model and self.method and self.schemes):
            return None
        data = self.augmented() or Calibration.empty(), self.test_sets
        ranks = self.group.world_size
        return Workload(self.config, self.model, self.method, self.schemes, *data, ranks)

    def augmented(self) -> Calibration | None:
        """The calibration, with room for the windows that the method has the model generate."""
        calibration, part = self.calibration, self.method and self.method.augmentation
        if calibration and part and len(calibration.given):
            return calibration.with_room(part.added(*calibration.given.shape))
        return calibration

    def journal(self) -> Journal | None:
        if not (self.source and self.method and self.schemes and (tokens := self.augmented())):
            return None
        model, scheme = self.source.original.fingerprint, self.schemes.default
        how = self.is_released, self.phases
        identity = identity_of(self.config, model, self.method, scheme, tokens, *how)
        name = folder_name(self.config.model, identity) if self._has_subfolder else ""
        return Journal(self.out / name, identity, self.group)

    @property
    def _has_subfolder(self) -> bool:
        return self.out_is_parent or self.config.out is None

    def begun_runs(self) -> list[Journal]:
        return [*begun_runs(sorted(self.out.glob("*/")) if self._has_subfolder else [self.out])]

    def matching(self, found: list[Journal]) -> list[Journal]:
        """The runs that have this identity, whatever their calibration is."""
        if not (own := replace(self, calibration=Calibration.empty()).journal()):
            return []
        ignored = dict.fromkeys(("calibration", "seed"))
        return [each for each in found if each.identity | ignored == own.identity | ignored]


def as_begun(inputs: Inputs, given: RunConfig, fallbacks: Fallbacks) -> Inputs:
    """With the method and the tokens of a run that the same command began, if it began one.

    `given` is the config as the command gave it. Defaults and the reading of text change between
    releases, and finished blocks hold only for the method and the tokens that they were solved on.
    """
    released = _released(inputs, given)
    found = inputs.group.on_rank_zero(lambda: _find(inputs, released))
    base = released if found and found["is_released"] else inputs
    if not (found and base):
        return inputs
    begun = replace(base, calibration=Calibration(**found["calibration"]))
    journal = begun.journal()
    today = replace(inputs, calibration=begun.calibration).journal()
    if not (journal and today):
        return inputs
    if changed := differences(journal.identity, today.identity):
        fallbacks.add(
            "method",
            f"{journal.out} was begun by an earlier release, and keeps the method that it "
            f"recorded: {', '.join(changed)}. For today's method, choose another out.",
        )
    if not inputs.calibration or inputs.calibration.fingerprint != journal.identity["calibration"]:
        fallbacks.add(
            "dataset",
            f"{journal.out} was begun when this text gave other tokens, and keeps those. For "
            "today's tokens, choose another out.",
        )
    return begun


def _released(inputs: Inputs, given: RunConfig) -> Inputs | None:
    """What the command meant in the first release; None if that would have refused it."""
    with suppress(Refusal):
        if config := given.as_released():
            method = methods.build_method(config)
            model, own = inputs.model, inputs.schemes
            schemes = own.as_released(model) if own and model else None
            return replace(inputs, config=config, method=method, schemes=schemes, is_released=True)
    return None


def _find(inputs: Inputs, released: Inputs | None) -> dict[str, Any] | None:
    """Which release began the run, and its calibration's fields. Only plain values go to ranks."""
    candidates, begun = [], inputs.begun_runs()
    old = released and released.matching([run for run in begun if run.is_from_first_release()])
    if released and old:  # only then is the text worth reading a second time
        with suppress(Refusal):
            calibration = released.load_calibration(Fallbacks(quiet=True))
            candidates += [(released, journal, calibration) for journal in old]
    if today := inputs.calibration:
        for journal in inputs.matching(begun):
            if (given := journal.stored_tokens(today.recipe)) is not None:
                stored = replace(today, given=given, fingerprint=tensor_digest(given))
                candidates.append((inputs, journal, stored))
    for base, journal, calibration in candidates:
        own = replace(base, calibration=calibration).journal()
        if own and (own.out, own.identity) == (journal.out, journal.identity):
            values = {each.name: getattr(calibration, each.name) for each in fields(calibration)}
            return {"is_released": base.is_released, "calibration": values}
    return None
