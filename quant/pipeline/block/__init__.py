"""Quantizing one transformer block. Nothing here knows the plan, the journal or other blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from quant.blockwise import Activations, BlockStructure, Fold, Stage
from quant.pipeline.block.rounding import ActivationRounding
from quant.solver import EndLoss, Scheme, Solution


@dataclass(frozen=True)
class Block:
    """Its matrices go by their names within it, and their solutions by their full names."""

    index: int
    name: str
    structure: BlockStructure
    shapes: dict[str, tuple[int, int]]  # (outputs, inputs)
    schemes: dict[str, Scheme]  # a matrix that stays in float is absent
    load: Callable[[], nn.Module]  # reads a fresh copy, with the float weights
    copy: Callable[[nn.Module], nn.Module]  # of a loaded one; shares weights until they are set
    rounding: ActivationRounding = field(default_factory=ActivationRounding)

    def full_name(self, name: str) -> str:
        return f"{self.name}.{name}"

    def fold(self, stage: Stage) -> Fold | None:
        """Where a stage's inputs can be scaled. A matrix that stays in float is left untouched."""
        fold = self.structure.folds.get(stage)
        if fold is None or not {*stage, fold.producer} & self.shapes.keys() <= self.schemes.keys():
            return None
        if fold.producer.startswith(tuple(f"{name}." for name in self.rounding.caches)):
            return None  # the cache would be rounded after factors that are chosen behind it
        producer = self.schemes.get(fold.producer)
        return fold if producer is None or producer.storage.rescales_rows else None

    def set_weights(
        self, module: nn.Module, solutions: Mapping[str, Solution], dtype: torch.dtype
    ) -> None:
        """Put dequantized weights in the place of a loaded block's, and round their inputs."""
        for name, solution in solutions.items():
            local = name.removeprefix(f"{self.name}.")
            layer: Any = module.get_submodule(local)
            layer.weight = solution.weight(dtype)
            layer.quantizer = self.rounding.input_quantizer(local, solution.factors)


@dataclass(frozen=True)
class BlockActivations:
    """This rank's calibration windows as they enter a block."""

    quantized: Activations  # through the quantized blocks before it
    original: Activations | None  # through the float blocks, if the method compares the two
    paused_batches: int  # how many of each may stay paused between stages
    first_token_weight: float  # the factor on the errors of a window's first token
    solver_bytes: float  # the GPU memory that is left for the solver


@dataclass(frozen=True)
class GradientStats:
    """Per-token gradient norms and output Fisher matrices, from the loss at the model's end.

    `tensors` has `norms.NAME` [tokens] and `fisher.NAME` [m, m] for each matrix and for `OUTPUT`.
    A tall matrix has no Fisher matrix; for a trellis it has the diagonal [m]. Without `guidance`
    there are no tensors.
    """

    guidance: EndLoss | None
    tensors: dict[str, Tensor]

    def token_weights(self, stage: Stage, tokens: slice, base: Tensor | None) -> Tensor | None:
        """Factors on some tokens' errors at a stage: the weighting's `base`, and the gradients."""
        found = [self.tensors.get(f"norms.{name}") for name in stage]
        norms = [norm[tokens] for norm in found if norm is not None]
        if not (self.guidance and norms):
            return base
        return self.guidance.weights(torch.stack(norms).norm(dim=0), base)

    def fisher(self, name: str) -> Tensor | None:
        return self.tensors.get(f"fisher.{name}")
