"""Quantized matrices as the journal holds them, whatever the checkpoint's format is.

Each matrix is packed, as tensors named MODULE.FIELD, with the factors that divide its inputs.
MODULE.peaks is what the static scales of its activations must cover.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from quant.results import Layer
from quant.solver import Quantized, Scheme, Solution
from quant.solver.trellis import Trellis, TrellisQuantized
from quant_kernels import PackedWeight, TrellisWeight

FACTORS = "input_factors"
PEAKS = "peaks"
_FIELDS = ("qweight", "qzeros", "scales", "g_idx", "units", "trellis", "suh", "svh")


def to_tensors(solutions: dict[str, Solution], schemes: Mapping[str, Scheme]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, solution in solutions.items():
        fields = solution.quantized.pack(schemes[name].bits).tensors()
        tensors |= {f"{name}.{field}": tensor for field, tensor in fields.items()}
        if "trellis" in fields:  # which may be padded
            tensors[f"{name}.shape"] = torch.tensor(solution.quantized.shape)
        if solution.factors is not None:
            tensors[f"{name}.{FACTORS}"] = solution.factors.clone()
    return tensors


def to_packed(
    tensors: dict[str, Tensor], schemes: Mapping[str, Scheme]
) -> dict[str, PackedWeight | TrellisWeight]:
    packed: dict[str, PackedWeight | TrellisWeight] = {}
    for name in filter(_modules(tensors).__contains__, schemes):
        keys = {field: f"{name}.{field}" for field in _FIELDS}
        fields: dict[str, Any] = {field: tensors[k] for field, k in keys.items() if k in tensors}
        if "trellis" in fields:
            outputs, inputs = tensors[f"{name}.shape"].tolist()
            packed[name] = TrellisWeight(**fields, outputs=outputs, inputs=inputs)
        else:
            scheme = schemes[name]
            packed[name] = PackedWeight(**fields, bits=scheme.bits, codebook=scheme.codebook)
    return packed


def to_solutions(
    tensors: dict[str, Tensor], schemes: Mapping[str, Scheme], errors: Mapping[str, float | None]
) -> dict[str, Solution]:
    """For the modules in `errors`, and in that order."""
    packed, solutions = to_packed(tensors, schemes), {}
    for name, error in errors.items():
        weight, codebook = packed[name], schemes[name].codebook
        if isinstance(weight, PackedWeight):
            quantized = Quantized.unpack(weight)
        else:
            assert isinstance(codebook, Trellis)
            quantized = TrellisQuantized.from_packed(weight, codebook)
        solutions[name] = Solution(quantized, tensors.get(f"{name}.{FACTORS}"), error or 0)
    return solutions


def replaced(tensors: dict[str, Tensor], revised: dict[str, Tensor]) -> dict[str, Tensor]:
    """`tensors`, with each matrix of `revised` replaced whole."""
    names = _modules(revised)
    return {k: each for k, each in tensors.items() if k.rpartition(".")[0] not in names} | revised


def _modules(tensors: dict[str, Tensor]) -> set[str]:
    return {key.rpartition(".")[0] for key in tensors}


def to_layers(
    solutions: dict[str, Solution], schemes: Mapping[str, Scheme], writers: Collection[str] = ()
) -> list[Layer]:
    """For results.json. `writers` are the modules that add straight into the residual stream."""
    return [
        Layer(
            name=name,
            bits=schemes[name].bits,
            groupsize=schemes[name].group_size,
            damping=solution.damping,
            attempts=solution.attempts,
            error=solution.error,
            tuning_gain=solution.tuning_gain,
            scaled=solution.factors is not None,
            adds_to_residual=name in writers,
        )
        for name, solution in solutions.items()
    ]
