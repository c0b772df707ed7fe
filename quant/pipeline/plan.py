"""What a run will do, as preflight has settled it."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from quant.blockwise.structure import BlockPlan, Fold, Stage
from quant.config import RunConfig
from quant.data.calibration import Calibration
from quant.data.evaluation import TestSet
from quant.model.lazy import LazyModel
from quant.pipeline.journal import Journal
from quant.pipeline.schemes import Choice
from quant.solver import Method, Scheme
from quant.utils import distributed
from quant.utils.devices import Runtime


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    source: LazyModel
    method: Method
    choice: Choice
    blocks: list[BlockPlan]  # empty until the survey has run
    calibration: Calibration
    test_sets: dict[str, TestSet]
    journal: Journal
    forecast: dict[str, Any]  # of memory and time; see forecast.py

    def on(self, runtime: Runtime) -> "Plan":
        return replace(self, source=self.source.on(runtime))

    @property
    def own_windows(self) -> Tensor:
        """This process's share of the calibration."""
        return self.calibration.windows[distributed.shard(len(self.calibration.windows))]

    @property
    def schemes(self) -> dict[str, Scheme]:
        """Of each matrix to quantize, by full name."""
        return self.choice.schemes

    def fold(self, index: int, stage: Stage) -> Fold | None:
        """Where a stage's inputs are scaled. A matrix that is left in float is left untouched."""
        fold = self.blocks[index].folds.get(stage)
        if fold is None:
            return None
        touched = {*stage, fold.producer} & self.source.matrices(index).keys()
        if fold.producer in touched and self.choice.default.storage.shares_rows:
            return None
        prefix = self.source.block_names[index]
        return fold if all(f"{prefix}.{name}" in self.schemes for name in touched) else None

    def unties(self) -> bool:
        """Whether a head that shares the embedding's weights gets its own."""
        return self.source.is_tied and self.source.head_name in self.schemes

    def float_names(self) -> set[str]:
        """The tensors that the checkpoint holds in float."""
        weights = self.source.weights
        packed = {f"{name}.weight" for name in self.schemes}
        return weights.expected.keys() - weights.aliases - packed

    def stored_bits(self) -> int:
        return self.choice.stored_bits(self.source)

    def weight_count(self) -> int:
        return sum(math.prod(self.source.shapes[name]) for name in self.schemes)

    def summary(self) -> dict[str, Any]:
        weights = self.source.weights
        floats = sum(weights.expected[name].numel() for name in self.float_names())
        itemsize = max(weights.store.stored.values(), key=lambda s: s.nbytes).dtype.itemsize
        packed = self.choice.stored_bits(self.source, with_indices=True) // 8
        widths = Counter(scheme.bits for scheme in self.schemes.values())
        return {
            "blocks": len(self.source.block_names),
            "matrices": len(self.schemes),
            "groupsize": self.choice.default.group_size,
            "symmetric": self.choice.default.symmetric,
            "widths": {str(bits): count for bits, count in sorted(widths.items())},
            "skipped": [name for name in self.source.block_shapes if name not in self.schemes],
            "float_share": floats / (floats + self.weight_count()),
            "checkpoint_bytes": packed + floats * itemsize,
            "modules": self._modules(),
            **self.forecast,
        }

    def _modules(self) -> list[dict[str, Any]]:
        """The matrices, with those that differ only in their numbers as one entry."""
        source, found = self.source, defaultdict(list)
        for name in source.block_shapes | self.schemes:
            scheme, pattern = self.schemes.get(name), re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
            grid = (scheme.bits, scheme.group_size) if scheme else (None, None)
            found[pattern, source.shapes[name], *grid].append(name)
        numbers = {
            name: int(re.findall(r"\d+", name.removeprefix(source.block_names[0][:-1]))[0])
            for name in source.block_shapes
        }
        return [
            {
                "name": pattern,
                "shape": list(shape),
                "bits": bits,
                "groupsize": group_size,
                "count": len(names),
                "blocks": sorted({numbers[name] for name in names if name in numbers}),
            }
            for (pattern, shape, bits, group_size), names in found.items()
        ]
