"""Compare every tensor with the reference's, allowing for rounding and for folded scales."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quant.diagnosis.checkpoint import CAST_ERROR, Checkpoint, float_tensors, stored_module
from quant.diagnosis.checks.rescaling import Factors, rescale, rescaling_plans
from quant.diagnosis.findings import Findings
from quant.model import LazyModel
from quant.solver import MinMaxGrid, Scheme, Trellis, round_to_nearest
from quant.utils.console import progress
from quant_eval.diagnosis import UNRELATED, cosine, damage, relative_error

_RESCALED_ERROR = 0.3  # the relative error allowed where a tensor's factors are only estimated
_EMBEDDING_ROWS = 4096  # rows of the embedding or the LM head that are compared at once


def check_weights(checkpoint: Checkpoint, reference: LazyModel, findings: Findings) -> Factors:
    """Compare one block at a time. Returns the factors that the quantizer folded."""
    model = checkpoint.open()
    schemes = checkpoint.decoded | (model.packed.schemes if model.packed else {})
    comparison = _Comparison(checkpoint, model, reference, findings, schemes)
    plans = rescaling_plans(checkpoint, model, reference)
    factors = Factors()

    is_tied = model.shares_embedding and reference.shares_embedding
    for name in reference.tensor_names(None):  # one at a time, since embeddings are large
        if not (model.in_tower(name) or (is_tied and name == f"{model.head_name}.weight")):
            own, wanted = float_tensors(model, [name]), float_tensors(reference, [name])
            comparison.compare(name, own[name], wanted[name], is_original=True)
            del own, wanted

    for index, block in enumerate(progress(model.block_names, "Weights")):
        names = [name for name in reference.tensor_names(index) if not model.in_tower(name)]
        own = float_tensors(model, names)
        wanted = float_tensors(reference, names)
        rescaled = rescale(own, wanted, plans[index], block, factors) if plans else {}
        wanted |= rescaled
        for name in names:
            may_be_rescaled = name in rescaled or (plans is not None and name.endswith("weight"))
            comparison.compare(name, own[name], wanted[name], is_original=not may_be_rescaled)
    return factors


@dataclass
class _Comparison:
    """Reports how a tensor differs from what it should be, and restores it from the reference."""

    checkpoint: Checkpoint
    model: LazyModel
    reference: LazyModel
    findings: Findings
    schemes: Mapping[str, Scheme]  # of the packed modules

    def compare(self, name: str, own: Tensor, wanted: Tensor, is_original: bool) -> None:
        """`is_original` says that `wanted` is the reference's own tensor, and no estimate."""
        module, _, attribute = name.rpartition(".")
        if any(module in finding.modules for finding in self.findings.unrepaired()):
            return
        if attribute == "weight" and stored_module(self.model, module) in self.schemes:
            self._compare_packed(module, own, wanted)
        else:
            self._compare_float(name, own, wanted, is_original)

    def _compare_packed(self, module: str, own: Tensor, wanted: Tensor) -> None:
        scheme = self.schemes[stored_module(self.model, module)]
        if isinstance(scheme.codebook, Trellis):  # a grid is no finer, and needs no search
            scheme = Scheme(scheme.bits, -1, symmetric=False)
        least_bits = min(each.bits for each in self.schemes.values())
        rows = _EMBEDDING_ROWS if self.model.in_block(module, None) else len(own)
        for q, w in zip(own.split(rows), wanted.split(rows), strict=True):
            rounded = round_to_nearest(w, MinMaxGrid(), scheme).dequantize()
            reason = damage(q, w, rounded, least_bits)
            if reason is None:
                continue
            kind = "damaged_tensor"
            if _is_square(q) and cosine(q.T, w) > 2 * UNRELATED:
                kind = "transposed_tensor"
                reason = "it holds the reference's transpose"
            evidence = f"{module} is no rounding of its float matrix: {reason}."
            self.findings.add(kind, module, evidence)
            return

    def _compare_float(self, name: str, own: Tensor, wanted: Tensor, is_original: bool) -> None:
        module, _, attribute = name.rpartition(".")
        error = relative_error(own, wanted) if wanted.any() else float(own.abs().max())
        if error <= (CAST_ERROR if is_original else _RESCALED_ERROR):
            return
        if _is_square(own) and relative_error(own.T, wanted) <= CAST_ERROR:
            evidence = f"{name} is the reference's transpose."
            self.findings.add("transposed_tensor", module, evidence, repaired=True)
            self.checkpoint.tensors.change(self.checkpoint.keys[name], torch.t)
            return
        if attribute == "bias" and not own.any():
            kind, evidence = "lost_bias", f"{name} is all zeros, and the reference's is not."
        elif attribute == "bias" and not wanted.any():
            kind, evidence = "spurious_bias", f"{name} is all zeros in the reference, and not here."
        else:
            kind = "damaged_tensor"
            evidence = f"{name} is {error:.0%} from the reference's, and is not packed."
        self.findings.add(kind, module, evidence, repaired=is_original)
        if is_original:
            self.checkpoint.restore(name, self.reference)


def _is_square(tensor: Tensor) -> bool:
    return tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1]
