"""Find the per-channel scales that `plus` and AWQ fold into the module before a linear layer.

These factors change the weights and not the model's function, so a comparison must allow for them.
"""

from dataclasses import dataclass, field, replace

from torch import Tensor

from quant.blockwise import BlockStructure, Fold
from quant.blockwise.verify import verify
from quant.diagnosis.checkpoint import Checkpoint, float_tensors
from quant.model import LazyModel
from quant_eval.diagnosis import UNRELATED, cosine

Tensors = dict[str, Tensor]


@dataclass
class Factors:
    """What a module's inputs [K] and outputs [N] were divided by, under its full name."""

    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)

    def undone(self, name: str, weight: Tensor) -> Tensor:
        """The checkpoint's matrix [N, K] with the factors taken out, as in the reference."""
        if name in self.inputs:
            weight = weight / self.inputs[name]
        if name in self.outputs:
            weight = weight * self.outputs[name][:, None]
        return weight


def rescaling_plans(
    checkpoint: Checkpoint, model: LazyModel, reference: LazyModel
) -> list[BlockStructure] | None:
    """Where each block's factors can be folded; None if the quantizer folded none."""
    if not checkpoint.is_rescaled(reference):
        return None
    plans = verify(reference, with_folds=True)
    if checkpoint.was_solved_with("scaling") or _matrices_follow_norms(model, reference, plans[0]):
        return plans
    return None


def _matrices_follow_norms(model: LazyModel, reference: LazyModel, plan: BlockStructure) -> bool:
    """Whether a changed norm of the first block has matching factors in a matrix that reads it."""
    names = reference.tensor_names(0)
    own = float_tensors(model, names)
    original = float_tensors(reference, names)
    matrices = reference.matrices(0)
    folds = {stage: fold for stage, fold in plan.folds.items() if fold.producer not in matrices}
    factors = Factors()
    rescaled = rescale(own, original, replace(plan, folds=folds), model.block_names[0], factors)
    keys = (f"{name}.weight" for name in factors.inputs)
    return any(cosine(own[k], rescaled[k]) > cosine(own[k], original[k]) + 1e-4 for k in keys)


def rescale(
    own: Tensors, original: Tensors, plan: BlockStructure, block: str, factors: Factors
) -> Tensors:
    """Fold into `original` the factors that were folded into `own`, and add them to `factors`.

    Both hold the tensors of the named block. Returns those that change.
    """

    def is_made_by_matrix(stage: tuple[str, ...]) -> bool:
        return own[f"{block}.{plan.folds[stage].producer}.weight"].dim() > 1

    changed: Tensors = {}
    for stage in sorted(plan.folds, key=is_made_by_matrix):  # norms first: they are not rounded
        fold = plan.folds[stage]
        producer = f"{block}.{fold.producer}"
        readers = [f"{block}.{name}" for name in stage]
        wanted = original | changed
        found = _find_factors(fold, f"{producer}.weight", f"{readers[0]}.weight", own, wanted)
        if found is None:
            continue
        for name in readers:
            factors.inputs[name] = found
            changed[f"{name}.weight"] = wanted[f"{name}.weight"] * found
        for attribute in ("weight", "bias"):
            key = f"{producer}.{attribute}"
            if key in wanted:
                changed[key] = fold.divided(attribute, changed.get(key, wanted[key]), found)
        factors.outputs[producer] = fold.spread(found, len(own[f"{producer}.weight"]))
    return changed


def _find_factors(
    fold: Fold, producer: str, reader: str, own: Tensors, wanted: Tensors
) -> Tensor | None:
    """The factors [K] that the `producer`'s weights show, if those of the `reader` agree."""
    channels = fold.channels.cpu()
    if own[producer].dim() == 1:
        ratios = (wanted[producer] + fold.offset) / (own[producer] + fold.offset)
        options = [ratios.nan_to_num(1.0, 1e6, -1e6)[channels]]
    else:
        if cosine(own[producer], wanted[producer]) > UNRELATED:
            overlaps = (own[producer] * wanted[producer]).sum(1)
            found = (wanted[producer].square().sum(1) / overlaps)[channels]
        else:  # the producer is damaged, so only the reader can tell
            found = (own[reader] * wanted[reader]).sum(0) / wanted[reader].square().sum(0)
        found = found.nan_to_num(1.0, 1.0, 1.0)
        options = [found / found.median(), found]  # a gain on one matrix alone is damage

    def misfit(factors: Tensor | float) -> float:
        return float((own[reader] - wanted[reader] * factors).norm())

    best = min(options, key=misfit)
    is_reader_damaged = cosine(own[reader], wanted[reader]) < UNRELATED
    return best if is_reader_damaged or misfit(best) <= 1.2 * misfit(1.0) else None
