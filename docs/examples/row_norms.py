"""A phase from outside the package: give each quantized row the norm of its float row.

PYTHONPATH=. python -m quant.run phases.norms._target_=row_norms.MatchRowNorms
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from quant.pipeline import Revision, Run
from quant.solver import Solution


@dataclass
class MatchRowNorms(Revision):
    power: float = 1.0  # 0 changes nothing

    def revise(self, run: Run) -> Iterator[dict[str, Solution]]:
        for index in range(len(run.source.block_names)):
            block, solutions = run.block(index), run.solutions(index)
            weights = block.load()
            for local, scheme in block.schemes.items():
                old = solutions[name := block.full_name(local)]
                wanted = weights.get_submodule(local).weight.float().norm(dim=1, keepdim=True)
                gains = wanted / old.weight().norm(dim=1, keepdim=True).clamp(min=1e-12)
                quantized = old.quantized.rescaled(gains**self.power, scheme)
                solutions[name] = replace(old, quantized=quantized)
            yield solutions
