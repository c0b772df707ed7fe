"""Every tensor against the reference's, allowing for rounding and for factors that were moved."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quant.console import progress
from quant.diagnosis.chart import AGAIN, Chart
from quant.diagnosis.gptq_grids import float_matrix
from quant.diagnosis.intake import Patient
from quant.formats.reader import Reader
from quant.pipeline.probes import BlockPlan, Fold
from quant.pipeline.survey import survey
from quant.solver import MinMaxGrid, round_to_nearest
from quant.source.model import Source
from quant_eval.diagnosis import UNRELATED, cosine, damage, relative_error

Tensors = dict[str, Tensor]
_CAST = 0.02  # the error that a change of float type may leave
_TABLE_ROWS = 4096  # of a vocabulary table that are compared at once


@dataclass
class Factors:
    """What a module's inputs and outputs were divided by, under its full name."""

    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)

    def undone(self, name: str, weight: Tensor) -> Tensor:
        weight = weight / self.inputs[name] if name in self.inputs else weight
        return weight * self.outputs[name][:, None] if name in self.outputs else weight


def check_weights(patient: Patient, model: Source, reference: Source, chart: Chart) -> Factors:
    is_rescaled, factors = patient.is_rescaled(reference), Factors()
    plans = survey(reference, with_folds=True) if is_rescaled else None
    if plans and not patient.says_rescaled and not _readers_agree(model, reference, plans[0]):
        is_rescaled, plans = False, None
    for index in progress([None, *range(len(model.block_names))], "Weights"):
        names = [k for k in reference.tensor_names(index) if not model.in_tower(k)]
        is_shared = model.shares_table and reference.shares_table
        names = [k for k in names if not (is_shared and k == f"{model.head_name}.weight")]
        if index is None:  # the tables are large, so they come one at a time
            for name in names:
                own, wanted = (_read(each, [name])[name] for each in (model, reference))
                _compare(patient, model, reference, name, own, wanted, True, chart)
            continue
        ours, theirs = _read(model, names), _read(reference, names)
        before = dict(theirs)
        if plans:
            _apply_folds(ours, theirs, plans[index], model.block_names[index], factors)
        for name in names:
            is_plain = theirs[name] is before[name] and not (
                is_rescaled and name.endswith("weight")
            )
            _compare(patient, model, reference, name, ours[name], theirs[name], is_plain, chart)
    return factors


def _readers_agree(model: Source, reference: Source, plan: BlockPlan) -> bool:
    """Whether a changed norm of the first block has matching factors in a matrix that reads it."""
    ours, theirs = (_read(each, reference.tensor_names(0)) for each in (model, reference))
    before, factors = dict(theirs), Factors()
    norms = {s: f for s, f in plan.folds.items() if f.producer not in reference.matrices(0)}
    _apply_folds(ours, theirs, replace(plan, folds=norms), model.block_names[0], factors)
    keys = (f"{name}.weight" for name in factors.inputs)
    return any(cosine(ours[k], theirs[k]) > cosine(ours[k], before[k]) + 1e-4 for k in keys)


def _read(model: Source, names: list[str]) -> Tensors:
    matrices = {
        k: k.removesuffix(".weight") for k in names if k.removesuffix(".weight") in model.shapes
    }
    floats = model.weights.read(name for name in names if name not in matrices)
    found = {name: float_matrix(model, module) for name, module in matrices.items()}
    return found | {name: tensor.float() for name, tensor in floats.items()}


def _apply_folds(
    ours: Tensors, theirs: Tensors, plan: BlockPlan, prefix: str, factors: Factors
) -> None:
    """Move the same factors in `theirs` as the quantizer moved in `ours`."""
    by_norms_first = sorted(
        plan.folds.items(), key=lambda f: ours[f"{prefix}.{f[1].producer}.weight"].dim()
    )
    for stage, fold in by_norms_first:
        producer, readers = f"{prefix}.{fold.producer}", [f"{prefix}.{name}" for name in stage]
        keys = f"{producer}.weight", f"{readers[0]}.weight"
        found = _factors(fold, *(tensors[key] for key in keys for tensors in (ours, theirs)))
        if found is None:
            continue
        for name in readers:
            factors.inputs[name], theirs[f"{name}.weight"] = found, theirs[f"{name}.weight"] * found
        for part in ("weight", "bias"):
            if (key := f"{producer}.{part}") in theirs:
                theirs[key] = fold.divided(part, theirs[key], found)
        factors.outputs[producer] = fold.spread(found, len(ours[keys[0]]))


def _factors(
    fold: Fold, maker: Tensor, its_float: Tensor, reader: Tensor, wanted: Tensor
) -> Tensor | None:
    """The factors [n] that the maker of a matrix's inputs shows, if the matrix agrees."""
    channels = fold.channels.cpu()
    if maker.dim() == 1:
        found = ((its_float + fold.offset) / (maker + fold.offset)).nan_to_num(1.0, 1e6, -1e6)[
            channels
        ]
        options = [found]
    else:
        if cosine(maker, its_float) > UNRELATED:
            found = (its_float.square().sum(1) / (maker * its_float).sum(1))[channels]
        else:
            found = (reader * wanted).sum(0) / wanted.square().sum(0)
        found = found.nan_to_num(1.0, 1.0, 1.0)
        options = [found / found.median(), found]  # a gain on one matrix alone is damage
    best = min(options, key=lambda each: float((reader - wanted * each).norm()))
    is_unrelated = cosine(reader, wanted) < UNRELATED
    return (
        best
        if is_unrelated or (reader - wanted * best).norm() <= 1.2 * (reader - wanted).norm()
        else None
    )


def _compare(
    patient: Patient,
    model: Source,
    reference: Source,
    name: str,
    ours: Tensor,
    theirs: Tensor,
    is_plain: bool,
    chart: Chart,
) -> None:
    """`is_plain` says that the reference's own tensor is what should be there."""
    module, _, attribute = name.rpartition(".")
    if chart.names(module, but=("zero_convention", "wrong_bits", "wrong_group_size")):
        return
    reader = model.packed
    stored = model.embedding_name if module == model.head_name and model.shares_table else module
    if (
        attribute == "weight"
        and isinstance(reader, Reader)
        and (scheme := reader.schemes.get(stored))
    ):
        for q, w in zip(
            *(
                x.split(_TABLE_ROWS if model.in_block(name, None) else len(x))
                for x in (ours, theirs)
            ),
            strict=True,
        ):
            if reason := damage(
                q,
                w,
                round_to_nearest(w, MinMaxGrid(), scheme).dequantize(),
                min(s.bits for s in reader.schemes.values()),
            ):
                is_turned = q.shape == w.shape[::-1] and cosine(q.T, w) > 2 * UNRELATED
                reason = "it holds the reference's transpose" if is_turned else reason
                kind = "transposed_tensor" if is_turned else "damaged_tensor"
                chart.add(
                    kind, module, f"{module} is no rounding of its float matrix: {reason}.", AGAIN
                )
                return
        return
    error = relative_error(ours, theirs) if theirs.any() else float(ours.abs().max())
    if error <= (_CAST if is_plain else 0.3):
        return
    if (
        ours.dim() == 2
        and ours.shape == theirs.shape[::-1]
        and relative_error(ours.T, theirs) <= _CAST
    ):
        chart.add("transposed_tensor", module, f"{name} is the reference's transpose.")
        patient.tensors.change(patient.keys[name], torch.t)
        return
    kind, evidence = (
        "damaged_tensor",
        f"{name} is {error:.0%} from the reference's, and is not packed.",
    )
    if attribute == "bias" and not torch.any(ours):
        kind, evidence = "lost_bias", f"{name} is all zeros, and the reference's is not."
    elif attribute == "bias" and not theirs.any():
        kind, evidence = "spurious_bias", f"{name} is all zeros in the reference, and not here."
    chart.add(kind, module, evidence, None if is_plain else AGAIN)
    if is_plain:
        patient.restore(name, reference)
