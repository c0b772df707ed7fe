"""The end loss's view of each block, measured in one backward pass before the walk."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quant import solver, team
from quant.errors import Refusal
from quant.pipeline.backward import fisher_flows
from quant.pipeline.journal import Entry
from quant.pipeline.plan import Plan
from quant.pipeline.pooling import pooled
from quant.pipeline.probes import Stage

MAX_ROWS = 2  # in widths of the model: taller matrices feed an elementwise gate, so S is diagonal


@dataclass(frozen=True)
class Guide:
    """`norms.NAME` [tokens] and `fisher.NAME` [m, m], for each matrix and for `OUTPUT`."""

    method: solver.Method
    tensors: dict[str, Tensor]

    def token_weights(self, stage: Stage, tokens: slice, base: Tensor | None) -> Tensor | None:
        """Factors on some tokens' errors at a stage: the weighting's `base`, and the gradients."""
        guidance = self.method.guidance
        found = [self.tensors.get(f"norms.{name}") for name in stage]
        norms = [norm[tokens] for norm in found if norm is not None]
        return (
            guidance.weights(torch.stack(norms).norm(dim=0), base) if guidance and norms else base
        )

    def fisher(self, name: str) -> Tensor | None:
        return self.tensors.get(f"fisher.{name}")


def measure_guides(plan: Plan) -> None:
    """Journal a guide for each block, unless an earlier run has."""
    source, guidance, journal = plan.source, plan.method.guidance, plan.journal
    if guidance is None or team.lead(
        lambda: all(journal.holds(i, "guide") for i in range(len(plan.blocks)))
    ):
        return
    for index, batches in fisher_flows(source, plan.own_windows, journal.scratch, "Gradients"):
        experts = {name for stage in plan.blocks[index].mixtures for name in stage}
        norms: dict[str, list[Tensor]] = {}
        sums: dict[str, solver.Statistics] = {}
        for flows in batches:
            for name in [name for name in flows if name not in experts]:
                gradient = flows[name].gradient
                norm = gradient.float().norm(dim=1)
                norms.setdefault(name, []).append(norm)
                if gradient.shape[1] <= MAX_ROWS * source.width:
                    if name not in sums:
                        sums[name] = solver.Statistics(gradient.shape[1], gradient.device)
                    sums[name].add(gradient, weights=norm.clamp(min=1e-12) ** (guidance.power - 1))
        shares = team.gather({name: torch.cat(parts) for name, parts in norms.items()})
        joined = {k: torch.cat([share[k] for share in shares if k in share]) for k in shares[0]}
        # A matrix that sees only some tokens will see others once quantized: no weights for it.
        tensors = {
            f"norms.{k}": v for k, v in joined.items() if len(v) == plan.calibration.windows.numel()
        }
        tensors |= {
            f"fisher.{k}": s.hessian() for k, s in pooled(sums, source.runtime.device).items()
        }
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise Refusal(
                f"The gradients in {source.block_names[index]} overflow. Use dtype=float32."
            )
        journal.write(index, Entry(tensors, {}), "guide")


def read_guide(plan: Plan, index: int) -> Guide:
    """A block's guide, which is empty if the method has no guidance."""
    entry = plan.journal.read(index, "guide") if plan.method.guidance else None
    tensors, (count, length) = entry.tensors if entry else {}, plan.calibration.windows.shape
    for name in [name for name in tensors if name.startswith("norms.")]:
        tensors[name] = tensors[name].view(count, length)[team.share(count)].flatten()
    return Guide(plan.method, {k: v.to(plan.source.runtime.device) for k, v in tensors.items()})
