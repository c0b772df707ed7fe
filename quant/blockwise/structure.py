"""Experiments on a float32 block, which find its structure without knowing its architecture."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from quant.blockwise.calls import Call
from quant.model.experts import Experts, find_experts
from quant.model.skeleton import Dense
from quant.solver.strips import WEIGHTS_AT_ONCE, row_spans

TOLERANCE = 1e-3  # relative to what the block adds to its input

Stage = tuple[str, ...]  # matrices that read the same input, by their names within the block


@dataclass(frozen=True)
class Fold:
    """Where a stage's inputs can be divided by any factors at no cost: in a norm or a matrix."""

    producer: str  # the module whose output channels are divided
    channels: Tensor  # [n]: the producer's channel behind each of the stage's inputs
    offset: float  # 1 for a norm that multiplies by 1 + weight

    def spread(self, factors: Tensor, count: int) -> Tensor:
        """Factors [n] on the stage's inputs, as factors on the producer's `count` channels."""
        spread = torch.ones(count, device=factors.device)
        spread[self.channels.to(factors.device)] = factors
        return spread

    def divided(self, attribute: str, tensor: Tensor, factors: Tensor) -> Tensor:
        """The producer's `weight` or `bias` [channels, ...], changed to divide its output."""
        offset = self.offset if attribute == "weight" else 0
        spread = self.spread(factors, len(tensor)).view(-1, *[1] * (tensor.dim() - 1))
        return ((tensor.float() + offset) / spread - offset).to(tensor.dtype)


@dataclass(frozen=True)
class BlockStructure:
    """How a block's matrices are wired, as far as the probes have confirmed it."""

    stages: list[Stage]  # in the order in which they run
    writers: list[str]  # matrices whose outputs are added straight into the residual stream
    folds: dict[Stage, Fold]
    bypassed: list[str]  # matrices whose weights the block reads itself
    moe_layers: dict[Stage, str]  # for each expert's stages, the name of its `Experts`


@dataclass(frozen=True)
class _Trace:
    inputs: dict[str, Tensor]  # of each matrix that ran, in order
    outputs: dict[str, Tensor]
    added: Tensor  # the block's output less its input
    left: list[Tensor]  # what else it leaves for later blocks


def probe(block: nn.Module, call: Call, hidden: Tensor, with_folds: bool) -> BlockStructure:
    """Learn the structure of `block`, which is used up, from one batch `hidden`."""
    dense = {name: layer for name, layer in block.named_modules() if isinstance(layer, Dense)}
    for layer in dense.values():
        if layer.weight.numel() <= WEIGHTS_AT_ONCE["cpu"] // 4:  # a block may read it directly
            layer.weight = layer.weight.float()
        layer.forward = partial(_widened, weakref.proxy(layer))  # type: ignore[method-assign]
    experts = find_experts(block)
    inside = tuple(f"{name}." for name in experts)
    matrices = {name: layer for name, layer in dense.items() if not name.startswith(inside)}
    call = in_float32(call)
    trace = partial(_trace, block.float(), matrices | experts, call, hidden.float())
    seen = trace()

    by_input: dict[Any, Stage] = {}
    for name in [*seen.inputs, *(name for name in matrices if name not in seen.inputs)]:
        key = id(seen.inputs[name]) if name in seen.inputs and name not in experts else name
        by_input[key] = (*by_input.get(key, ()), name)
    with watching_weights(block, matrices) as bypassed:
        call.run(block, hidden.float().clone())

    stages: list[Stage] = []
    folds: dict[Stage, Fold] = {}
    owners: dict[Stage, str] = {}
    for stage in by_input.values():
        if stage[0] in experts:
            found = _expert_stages(stage[0], experts[stage[0]])
            owners |= dict.fromkeys(found, stage[0])
        else:
            taken = {fold.producer for fold in folds.values()}
            candidates = _candidates(block, stage, seen, trace) if with_folds else ()
            free = (fold for fold in candidates if fold.producer not in taken)
            harmless = (fold for fold in free if _is_harmless(block, stage, fold, seen, trace))
            found = {stage: next(harmless, None)}
        stages += found
        folds |= {each: fold for each, fold in found.items() if fold and with_folds}
    writers = [name for name in _writers(seen) if (name,) in by_input.values()]
    return BlockStructure(stages, writers, folds, sorted(bypassed), owners)


class _Opaque(nn.Module):
    """A matrix as it is once packed, when it has no `weight`; but this notes who asks for that."""

    def __init__(self, layer: Any, on_read: Callable[[], None]) -> None:
        super().__init__()
        self.layer, self.bias, self._on_read = layer, layer.bias, on_read

    @property
    def weight(self) -> Tensor:
        self._on_read()
        return self.layer.weight

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


@contextmanager
def watching_weights(module: nn.Module, names: Iterable[str]) -> Iterator[set[str]]:
    """Collects those of the named matrices whose weights anything but they themselves reads."""
    read: set[str] = set()
    layers = {name: module.get_submodule(name) for name in names}
    for name, layer in layers.items():
        module.set_submodule(name, _Opaque(layer, partial(read.add, name)))
    yield read
    for name, layer in layers.items():
        module.set_submodule(name, layer)


def _expert_stages(prefix: str, experts: Experts) -> dict[Stage, Fold | None]:
    """Each expert's two stages. With the usual gate, `up` scales the second one's inputs."""
    stages: dict[Stage, Fold | None] = {}
    for expert in range(experts.num_experts):
        readers = tuple(f"{prefix}.{expert}.{name}" for name in experts.readers)
        fold = None
        if experts.has_plain_gate:
            fold = Fold(readers[-1], torch.arange(experts.intermediate_size), 0.0)
        stages |= {readers: None, (f"{prefix}.{expert}.{experts.writer}",): fold}
    return stages


def _widened(layer: Any, x: Tensor) -> Tensor:
    """A matrix's output in float32, with no float32 copy of the whole of it."""
    y = torch.cat([x @ layer.weight[rows].float().T for rows in row_spans(layer.weight)], dim=-1)
    return y if layer.bias is None else y + layer.bias


def in_float32(call: Call) -> Call:
    widen = partial(tree_map_only, Tensor, lambda x: x.float() if x.is_floating_point() else x)
    return replace(call, arguments=widen(call.arguments), given=widen(call.given))


def _trace(
    block: nn.Module, matrices: Mapping[str, nn.Module], call: Call, hidden: Tensor
) -> _Trace:
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}

    def note(name: str, _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        inputs.setdefault(name, args[0] if args else output)
        outputs.setdefault(name, output.clone())

    with ExitStack() as hooks:
        for name, layer in matrices.items():
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        output, left = call.step(block, hidden.clone())
    tensors = [leaf.float() for leaf in tree_leaves(left) if isinstance(leaf, Tensor)]
    return _Trace(inputs, outputs, output - hidden, tensors)


def close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= TOLERANCE * expected.norm())


def _writers(seen: _Trace) -> list[str]:
    """The matrices whose outputs sum to all that the block adds; none, if no such set exists."""
    added = seen.added.flatten()
    names = [name for name, output in seen.outputs.items() if output.numel() == len(added)]
    if not names:
        return []
    outputs = torch.stack([seen.outputs[name].flatten() for name in names], dim=1)
    shares = torch.linalg.lstsq(outputs.cpu().double(), added.cpu().double()).solution
    chosen = (shares > 0.5).to(added)
    explained = close(outputs @ chosen, added)
    return [name for name, flag in zip(names, chosen, strict=True) if flag and explained]


@contextmanager
def _changed(
    module: Any, change: Callable[[str, Tensor], Tensor], attributes: tuple[str, ...]
) -> Iterator[None]:
    """`module` with `change` applied to those of the named tensors that it has."""
    tensors = {k: v for k in attributes if isinstance(v := getattr(module, k, None), Tensor)}
    originals = {name: tensor.data for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        tensor.data = change(name, tensor.data)
    yield
    for name, tensor in tensors.items():
        tensor.data = originals[name]


def _folded(block: nn.Module, fold: Fold, factors: Tensor) -> Any:
    producer = block.get_submodule(fold.producer)
    if isinstance(producer, Dense):
        spread = fold.spread(factors, len(producer.weight))
        return producer.register_forward_hook(lambda _, __, y: y / spread, prepend=True)
    return _changed(producer, partial(fold.divided, factors=factors), ("weight", "bias"))


def _candidates(
    block: nn.Module, stage: Stage, seen: _Trace, trace: Callable[[], _Trace]
) -> Iterator[Fold]:
    """Give each channel of a producer a factor of its own, and look for those in the inputs."""
    if stage[0] not in seen.inputs:
        return
    before = seen.inputs[stage[0]].flatten(0, -2).double()
    inputs, order = before.shape[1], list(seen.inputs)
    options: list[tuple[str, int, int, float]] = []  # producer, first channel, channels, offset
    earlier = order[: order.index(stage[0])]
    for name in (n for n in reversed(earlier) if isinstance(block.get_submodule(n), Dense)):
        count = seen.outputs[name].shape[-1]
        options.append((name, max(count - inputs, 0), count, 0.0))  # a fused matrix ends in v or up
    for name, module in block.named_modules():
        weight = getattr(module, "weight", None)
        if isinstance(weight, Tensor) and weight.shape == (inputs,):
            options += [(name, 0, inputs, 0.0), (name, 0, inputs, 1.0)]

    for name, first, count, offset in options:
        channels = torch.arange(first, count, device=before.device)
        marks = 1 + torch.arange(1, len(channels) + 1).to(before) / len(channels)
        with _folded(block, Fold(name, channels, offset), marks.float()):
            after = trace().inputs.get(stage[0])
        if after is None or after.numel() != before.numel():
            continue
        after = after.flatten(0, -2).double()
        ratios = (before.square().sum(0) / (before * after).sum(0)).nan_to_num(0, 0, 0)
        which = ((ratios - 1) * len(channels) - 1).round().clamp(0, len(channels) - 1).long()
        if close(after * marks[which], before):
            yield Fold(name, channels[which].cpu(), offset)


def _is_harmless(
    block: nn.Module, stage: Stage, fold: Fold, seen: _Trace, trace: Callable[[], _Trace]
) -> bool:
    """Whether dividing the producer and multiplying the stage's columns leaves the block alone."""
    generator = torch.Generator().manual_seed(0)
    factors = 0.5 + torch.rand(int(fold.channels.max()) + 1, generator=generator)
    factors = factors[fold.channels].to(seen.added)
    with ExitStack() as changes:
        changes.enter_context(_folded(block, fold, factors))
        for name in stage:
            layer = block.get_submodule(name)
            changes.enter_context(layer.register_forward_pre_hook(lambda _, x: (x[0] * factors,)))
        after = trace()
    return all(map(close, [after.added, *after.left], [seen.added, *seen.left]))
