"""Backpropagation through a whole model, with one block in memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from quant.blockwise.activations import BatchStore
from quant.blockwise.replay import Activations, ModelEnds
from quant.blockwise.shared_state import SharedState
from quant.errors import Refusal
from quant.model import LazyModel
from quant.utils.console import progress
from quant_kernels.dense import is_finite

LogitGradient = Callable[[Tensor], Tensor]  # from each chunk of logits [tokens, vocabulary] in turn
OUTPUT = ""  # the name of a block's own output, beside those of its matrices


class Tape:
    """Each block's inputs, kept on the way forward so that the way back can run it again."""

    def __init__(
        self, ends: ModelEnds, windows: Tensor, new_store: Callable[[], BatchStore]
    ) -> None:
        self.ends, self._new_store = ends, new_store
        self.activations = ends.embed(windows, new_store())  # on the way back, their gradients
        self._inputs: list[Activations] = []

    @torch.no_grad()
    def forward(self, blocks: Iterable[nn.Module]) -> None:
        for index, block in enumerate(blocks):
            now = self.activations
            kept = Activations(self._new_store(), now.calls, SharedState(now.shared.new_store))
            for batch, hidden in enumerate(now.hidden):
                kept.hidden.append(hidden)
                kept.shared.put(batch, now.call(batch, index).given)
            self._inputs.append(kept)
            self.activations.advance(block, index)

    def seed_gradient(self, gradient_of: LogitGradient) -> None:
        """Replace the last block's outputs by the gradient there."""

        def through_head(chunk: Tensor) -> Tensor:
            with torch.enable_grad():
                chunk = chunk.detach().requires_grad_()
                logits = self.ends.logits(chunk[None])[0]
            at_logits = gradient_of(logits.detach()).to(logits.dtype)
            return torch.autograd.grad(logits, chunk, at_logits)[0]

        for batch, hidden in enumerate(self.activations.hidden):
            chunks = [chunk for window in hidden for chunk in window.split(self.ends.chunk_length)]
            self.activations.hidden[batch] = torch.cat([*map(through_head, chunks)]).view_as(hidden)

    def backward(self, block: nn.Module) -> Iterator[Tensor]:
        """Step back through the last block not yet done. After each batch, yields the gradient
        that was at its output."""
        inputs = self._inputs.pop()
        for batch in range(len(inputs)):
            gradient = self.activations.hidden[batch]
            call, hidden = inputs.call(batch, len(self._inputs)), inputs.hidden[batch]
            made = {key: value for key, value in call.given.items() if key[0].kind != "input"}
            for leaf in (hidden, *_floats(made)):
                leaf.requires_grad_()
            # Blocks that were given what this one leaves have left their gradients in its place.
            shared, slots = self.activations.shared, call.slots | call.returns
            later = shared.take(batch, slots)
            with torch.enable_grad():
                output, left = call.step(block, hidden.clone())
            pairs = [(output, gradient)]
            for key in [key for key in left if key in later]:
                pairs += zip(_floats(left[key]), later.pop(key), strict=True)
            outputs, gradients = zip(*(p for p in pairs if p[0].requires_grad), strict=True)
            torch.autograd.backward(outputs, gradients)
            for key, value in made.items():
                own = [torch.zeros_like(x) if x.grad is None else x.grad for x in _floats(value)]
                later[key] = [*map(torch.add, own, later[key])] if key in later else own
            shared.put(batch, later, drop=slots)
            assert hidden.grad is not None
            self.activations.hidden[batch] = hidden.grad
            yield gradient


def _floats(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]


@dataclass(frozen=True)
class InputsAndGradient:
    """What one matrix sees of one batch."""

    inputs: Tensor  # [tokens, n]
    gradient: Tensor  # [tokens, m], at its output


def fisher_gradients(
    source: LazyModel, windows: Tensor, scratch: Path, label: str
) -> Iterator[tuple[int, Iterator[dict[str, InputsAndGradient]]]]:
    """For each float block from last to first: its index, and each batch's gradients by matrix.

    The gradients are those of a random loss whose mean square is the Fisher information, which is
    the curvature of the KL divergence from the model. Use up a block's batches before the next.
    """
    device, count = source.runtime.device, len(source.block_names)
    tape = Tape(ModelEnds(source), windows, partial(BatchStore, None, device, scratch))
    tape.forward(map(source.block, progress(range(count), f"{label}, forward")))
    tape.seed_gradient(_FisherProbe(tape.ends.chunk_length, source.vocab_size, device))

    def batches(index: int) -> Iterator[dict[str, InputsAndGradient]]:
        block, seen = source.block(index), dict[str, InputsAndGradient]()
        with ExitStack() as hooks:
            for name in source.matrices(index):
                layer = block.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(_watch, seen, name)))
            for gradient in tape.backward(block):
                gradient = gradient.flatten(0, -2)
                yield seen | {OUTPUT: InputsAndGradient(gradient[:, :0], gradient)}
                seen.clear()

    for index in progress(range(count)[::-1], f"{label}, backward"):
        yield index, batches(index)


def check_gradients(source: LazyModel, index: int, sums: Iterable[Tensor]) -> None:
    """Refuse if anything that was accumulated from a block's gradients has overflowed."""
    if not all(map(is_finite, sums)):
        raise Refusal(f"The gradients in {source.block_names[index]} overflow. Use dtype=float32.")


def _watch(
    seen: dict[str, InputsAndGradient], name: str, _: nn.Module, args: tuple[Tensor], output: Tensor
) -> None:
    """A forward hook, by which the backward pass leaves in `seen` what this matrix saw."""
    if not output.requires_grad:  # as in the indexer of sparse attention, which only picks tokens
        return
    x = args[0].detach().flatten(0, -2)
    output.register_hook(lambda g: seen.update({name: InputsAndGradient(x, g.flatten(0, -2))}))


class _FisherProbe:
    """v = √p·ε − p (√p·ε) for random signs ε. Its covariance is diag(p) − p pᵀ, like that of the
    gradient for a label drawn from p, and its size varies far less."""

    def __init__(self, tokens: int, vocabulary: int, device: torch.device) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._device = device
        self._bank = self._signs(min(tokens, 1024), vocabulary)

    def _signs(self, *shape: int) -> Tensor:
        bits = torch.randint(2, shape, generator=self._generator)
        return (2.0 * bits - 1).to(self._device)

    def __call__(self, logits: Tensor) -> Tensor:
        p = logits.float().softmax(-1)
        rows = torch.randperm(max(len(p), len(self._bank)), generator=self._generator)[: len(p)]
        v = self._bank[rows % len(self._bank)].mul_(self._signs(p.shape[1])).mul_(p.sqrt())
        return v.sub_(p.mul_(v.sum(-1, keepdim=True)))
