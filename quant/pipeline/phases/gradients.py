"""The end loss's view of each block, measured in one backward pass before the walk."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from quant import solver
from quant.blockwise.backward import InputsAndGradient, check_gradients, fisher_flows
from quant.blockwise.structure import Stage
from quant.pipeline.journal import Entry
from quant.pipeline.phases.pooling import pooled
from quant.pipeline.plan import Plan
from quant.utils import distributed

MAX_ROWS = 2  # in widths of the model: taller matrices feed an elementwise gate, so S is diagonal


@dataclass(frozen=True)
class GradientStats:
    """`norms.NAME` [tokens] and `fisher.NAME` [m, m], for each matrix and for `OUTPUT`."""

    method: solver.Method
    tensors: dict[str, Tensor]

    def token_weights(self, stage: Stage, tokens: slice, base: Tensor | None) -> Tensor | None:
        """Factors on some tokens' errors at a stage: the weighting's `base`, and the gradients."""
        guidance = self.method.guidance
        found = [self.tensors.get(f"norms.{name}") for name in stage]
        norms = [norm[tokens] for norm in found if norm is not None]
        if not (guidance and norms):
            return base
        return guidance.weights(torch.stack(norms).norm(dim=0), base)

    def fisher(self, name: str) -> Tensor | None:
        return self.tensors.get(f"fisher.{name}")


def measure_guides(plan: Plan) -> None:
    """Journal a guide for each block, unless an earlier run has."""
    guidance, journal = plan.method.guidance, plan.journal
    if guidance is None:
        return
    if distributed.on_rank_zero(
        lambda: all(journal.holds(index, "guide") for index in range(len(plan.blocks)))
    ):
        return
    for index, batches in fisher_flows(plan.source, plan.own_windows, journal.scratch, "Gradients"):
        tensors = _measure_block(plan, index, batches, guidance.power)
        check_gradients(plan.source, index, tensors.values())
        journal.write(index, Entry(tensors, {}), "guide")


def _measure_block(
    plan: Plan, index: int, batches: Iterable[dict[str, InputsAndGradient]], power: float
) -> dict[str, Tensor]:
    """The tensors of a block's `GradientStats`, from all processes' windows."""
    experts = {name for stage in plan.blocks[index].mixtures for name in stage}
    norms: dict[str, list[Tensor]] = {}
    sums: dict[str, solver.Statistics] = {}
    for flows in batches:
        for name in [name for name in flows if name not in experts]:
            gradient = flows[name].gradient
            norm = gradient.float().norm(dim=1)
            norms.setdefault(name, []).append(norm)
            if gradient.shape[1] <= MAX_ROWS * plan.source.hidden_size:
                if name not in sums:
                    sums[name] = solver.Statistics(gradient.shape[1], gradient.device)
                sums[name].add(gradient, weights=norm.clamp(min=1e-12) ** (power - 1))

    tensors = {}
    shares = distributed.all_gather({name: torch.cat(parts) for name, parts in norms.items()})
    for name in shares[0]:
        joined = torch.cat([share[name] for share in shares if name in share])
        # A matrix that sees only some tokens will see others once quantized: no weights for it.
        if len(joined) == plan.calibration.windows.numel():
            tensors[f"norms.{name}"] = joined
    for name, statistics in pooled(sums, plan.source.runtime.device).items():
        tensors[f"fisher.{name}"] = statistics.hessian()
    return tensors


def read_guide(plan: Plan, index: int) -> GradientStats:
    """A block's guide, which is empty if the method has no guidance."""
    entry = plan.journal.read(index, "guide") if plan.method.guidance else None
    tensors = entry.tensors if entry else {}
    count, length = plan.calibration.windows.shape
    for name in [name for name in tensors if name.startswith("norms.")]:
        tensors[name] = tensors[name].view(count, length)[distributed.shard(count)].flatten()
    return GradientStats(
        plan.method, {k: v.to(plan.source.runtime.device) for k, v in tensors.items()}
    )
