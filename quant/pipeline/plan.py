"""What a run will do. Preflight settles all of it, and nothing changes it afterwards."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from quant.blockwise import BlockStructure
from quant.config import RunConfig
from quant.data.calibration import Calibration
from quant.data.evaluation import TestSet
from quant.model import LazyModel, ModelSpec
from quant.pipeline.schemes import Schemes
from quant.results import Forecast
from quant.solver import Method
from quant_kernels import Backend

if TYPE_CHECKING:
    from quant.pipeline.phase import Phase


@dataclass(frozen=True)
class Workload:
    """The size of a run, from which phases estimate their costs. It needs no weights."""

    config: RunConfig
    source: ModelSpec
    method: Method
    schemes: Schemes  # with `bpw`, a stand-in of about the right size
    calibration: Calibration  # zeros stand for the windows that the model will generate
    test_sets: dict[str, TestSet]
    world_size: int = 1

    @property
    def seqlen(self) -> int:
        return max(self.calibration.windows.shape[1], 1)

    @property
    def backend(self) -> Backend:
        """The one that was asked for, unless it has no kernels for these codebooks."""
        codebooks = (scheme.codebook for scheme in self.schemes.by_name.values())
        return self.source.runtime.backend.for_codebooks(*codebooks)

    @property
    def rank_windows(self) -> Tensor:
        """As many calibration windows [windows, length] as the busiest rank gets."""
        return self.calibration.windows[: -(-len(self.calibration.windows) // self.world_size)]


@dataclass(frozen=True, kw_only=True)
class Plan(Workload):
    source: LazyModel
    phases: "tuple[Phase, ...]"  # in order; the last one evaluates
    structures: list[BlockStructure]  # of each block; empty if nothing will be quantized
    identity: dict[str, Any]  # all that decides the weights
    out: Path
    forecast: Forecast
