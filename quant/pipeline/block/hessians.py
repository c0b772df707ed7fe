"""Accumulating a stage's Hessian, and its other statistics, over the calibration batches."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from quant.blockwise import InputCapture, Rows, Stage
from quant.model.experts import Experts
from quant.pipeline.block import GradientStats
from quant.solver import Method, Statistics
from quant.solver.activations import Quantizer
from quant.utils.distributed import ProcessGroup
from quant_kernels.dense import linear

K = TypeVar("K")


@dataclass(frozen=True)
class Accumulator:
    """The forward passes through one block: with its weights so far, and with the float ones."""

    own: InputCapture
    original: InputCapture | None
    method: Method
    gradients: GradientStats
    first_token_weight: float  # the factor on the errors of a window's first token
    quantizers: dict[Stage, Quantizer] = field(default_factory=dict)  # for the stages' inputs
    with_peaks: bool = False

    def __post_init__(self) -> None:
        method = self.method
        if method.weighting or method.follows_residual:
            self.own.follow_residual()
        if self.original and method.follows_residual:
            self.original.follow_residual()

    def new_statistics(self, inputs: int, place: torch.device) -> Statistics:
        return Statistics(inputs, place, self.with_peaks or self.method.searches_scaling)

    def rounded(self, stage: Stage, y: Tensor) -> Tensor:
        """The inputs as the runtime will multiply them. Their error then counts as drift."""
        return self.quantizers[stage](y) if stage in self.quantizers else y

    def stages(self, places: dict[Stage, torch.device]) -> dict[Stage, Statistics]:
        """The statistics of each stage that a token reaches, from the batches in order."""
        found: dict[Stage, Statistics] = {}
        for batch, tokens in enumerate(self.own.activations.token_spans()):
            for stage, place in places.items():
                if (y := self.own.inputs(batch, stage[0])) is None:
                    continue
                if stage not in found:
                    found[stage] = self.new_statistics(y.shape[1], place)
                y = self.rounded(stage, y)
                if len(y) == tokens.stop - tokens.start:
                    found[stage].add(y, *self._compare(batch, tokens, stage, y))
                else:  # it sees only some tokens, and others in the float model
                    found[stage].add(y)
            self._release(batch)
        return found

    def _compare(
        self, batch: int, tokens: slice, stage: Stage, y: Tensor
    ) -> tuple[Tensor | None, ...]:
        """The x, the output gap and the weights that go with y; see `Statistics.add`."""
        own, original, method = self.own, self.original, self.method
        layer: Any = own.block.get_submodule(stage[0])
        x = original.inputs(batch, stage[0]) if original else None
        if x is not None and x.shape != y.shape:
            x = None
        gap = None
        weights = torch.ones(len(y), device=y.device) if method.weighting else None
        if stage[0] in own.structure.writers and (method.weighting or method.follows_residual):
            before = own.residual(batch)
            after = before + layer.forward(y)
            if original and x is not None and method.follows_residual:
                x, gap = None, original.residual(batch).sub_(after)
            if method.weighting:  # by the larger: some layers make or cancel huge activations
                weights = method.weighting.weights(before.abs_().clamp_(min=after.abs_()))
        if x is not None:
            x, gap = _cheaper(own.block, stage, x, y)
        if weights is not None:
            weights[:: own.activations.hidden.shape(batch)[1]] *= self.first_token_weight
        if not own.activations.holds_first_tokens(batch):
            weights = self.gradients.token_weights(stage, tokens, weights)
        return x, gap, weights

    def _release(self, batch: int) -> None:
        for passes in filter(None, (self.own, self.original)):
            passes.release(batch)

    def routing(self, moe: str) -> "Routing":
        """What reaches the experts of that name. Each one then needs no further pass."""
        experts: Any = self.own.block.get_submodule(moe)
        y, x = _rows(self.own, experts), _rows(self.original, experts) if self.original else None
        choices, shares = [], []
        for batch in range(len(self.own.activations)):
            if arguments := self.own.arguments(batch, f"{moe}.tap"):
                y.extend(arguments[0])
                choices.append(arguments[1])
                shares.append(arguments[2])
                theirs = self.original.inputs(batch, f"{moe}.tap") if self.original else None
                if x is not None and theirs is not None:
                    x.extend(theirs)
            self._release(batch)
        if not choices:
            return Routing(self.own, moe, y, None, torch.empty(0), torch.empty(0), {})
        tokens, weights, spans = experts.sort(torch.cat(choices), torch.cat(shares))
        x = x if x is not None and len(x) == len(y) else None
        return Routing(self.own, moe, y, x, tokens, weights, spans)


def _rows(passes: InputCapture, experts: Experts) -> Rows:
    """Room for what the `experts` are given of all the calibration's tokens."""
    activations, store = passes.activations, passes.activations.hidden
    count = activations.token_spans()[-1].stop * experts.rows_for_a_token
    return Rows(count, activations.expert_place, store.device, store.folder)


@dataclass(frozen=True)
class Routing:
    """A MoE layer's inputs in both models, and the experts that the quantized model chose."""

    own: InputCapture
    moe: str
    y: Rows
    x: Rows | None  # if the method compares
    tokens: Tensor  # these three are from `Experts.sort`, for all batches together
    shares: Tensor
    spans: dict[int, slice]

    def stage(
        self, stage: Stage, place: torch.device, accumulator: Accumulator
    ) -> dict[Stage, Statistics]:
        """The statistics of one expert's stage, on the tokens that were sent to it, if any were."""
        own, original = accumulator.own, accumulator.original
        span = self.spans.get(int(stage[0].split(".")[-2]))
        if span is None:
            return {}
        found = None
        for start in range(span.start, span.stop, self._at_once):
            part = slice(start, min(start + self._at_once, span.stop))
            x = gap = None
            y = self._inputs(own, stage, self._take(self.y, part))
            y = accumulator.rounded(stage, y)
            if original and self.x is not None:
                x = self._inputs(original, stage, self._take(self.x, part))
                x, gap = _cheaper(own.block, stage, x, y)
            # An expert's errors count as much as its outputs do.
            weights = self.shares[part] if accumulator.method.weighting else None
            found = found or accumulator.new_statistics(y.shape[1], place)
            found.add(y, x, gap, weights)
        return {stage: found} if found else {}

    @cached_property
    def _at_once(self) -> int:
        """Tokens that take about the memory of a batch in the block: more, for narrow experts."""
        own = self.own
        experts: Any = own.block.get_submodule(self.moe)
        batch = own.activations.token_spans()[0].stop
        return batch * max(1, min(4, 2 * experts.hidden_size // experts.intermediate_size))

    @cached_property
    def _tokens_on_host(self) -> Tensor:
        return self.tokens.cpu()

    def _take(self, rows: Rows, part: slice) -> Tensor:
        return rows.take((self.tokens if rows.place == rows.device else self._tokens_on_host)[part])

    def _inputs(self, passes: InputCapture, stage: Stage, rows: Tensor) -> Tensor:
        """What the stage is given, when its expert is given `rows`."""
        *_, number, name = stage[0].split(".")
        experts: Any = passes.block.get_submodule(self.moe)
        return experts.inner(int(number), rows) if name == experts.writer else rows


def _cheaper(
    block: nn.Module, stage: Stage, x: Tensor, y: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """x, or else W (x − y), which says the same in a smaller matrix for one wide matrix."""
    weight: Any = block.get_submodule(stage[0]).weight
    is_wide = len(stage) == 1 and len(weight) < y.shape[1]
    return (None, linear(x - y, weight)) if is_wide else (x, None)


def all_reduced(
    found: dict[K, Statistics],
    group: ProcessGroup,
    device: torch.device,
    place: torch.device | None = None,
) -> dict[K, Statistics]:
    """The statistics of all ranks' tokens. A rank that has seen none for a key holds the total at
    `place`, by default on the `device` through which it travels."""
    if group.world_size == 1:
        return found
    own = {k: (s.tokens, {name: v.shape for name, v in s.sums.items()}) for k, s in found.items()}
    ranks, totals = group.all_gather(own), {}
    for key in {key: None for rank in ranks for key in rank}:
        shards = [rank[key] for rank in ranks if key in rank]
        shapes = {name: shape for _, each in shards for name, shape in each.items()}
        total = totals[key] = found.get(key) or Statistics(shapes["inputs"][0], place or device)
        total.tokens = sum(tokens for tokens, _ in shards)
        for name, shape in shapes.items():
            if name not in total.sums:
                total.sums[name] = torch.zeros(shape, device=total.device)
            # In pieces, if it lies on the host: the ranks may have placed it differently.
            for strip in total.sums[name].view(-1).split(2**26):
                group.all_reduce(travelling := strip.to(device), maximum=name == "peaks")
                strip.copy_(travelling)
    return totals
