"""Forward passes through a block that stop at a matrix, hand over its input, and later go on.

Sequential quantization needs each stage's inputs for all batches before the next stage can run.
Pausing each batch's pass there, as a greenlet, means that nothing is computed twice. A paused pass
holds its intermediate tensors, so those that do not fit in memory start again for each stage,
with the same result.
"""

from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from quant.blockwise.replay import Activations
from quant.blockwise.structure import BlockStructure


class _Pass(greenlet):
    stop_at: str | None = None
    arguments: tuple[Tensor, ...] = ()  # of the module at which it has paused
    entered: Tensor | None = None  # the block's input, if fetching it again would be slow
    additions: tuple[Tensor, ...] = ()  # what the block has added to the residual stream so far


def _pause_if_wanted(name: str, _: nn.Module, args: tuple[Tensor, ...], *__: Tensor) -> None:
    current = getcurrent()
    if isinstance(current, _Pass) and current.stop_at == name and current.parent is not None:
        current.arguments = args
        current.parent.switch(args)
        current.arguments = ()


def _note_addition(_: nn.Module, __: tuple[Tensor, ...], output: Tensor) -> None:
    current = getcurrent()
    if isinstance(current, _Pass) and current.stop_at is not None:
        current.additions += (output.clone(),)


class InputCapture:
    """The forward passes through one block. The first `keep` batches stay paused between stages.

    With `past`, a pass pauses just after a matrix, which suits a block whose weights stay the same.
    """

    def __init__(
        self,
        block: nn.Module,
        index: int,
        structure: BlockStructure,
        activations: Activations,
        keep: int,
        past: bool = False,
    ) -> None:
        self.block, self.index, self.structure = block, index, structure
        self.activations, self.keep = activations, keep
        self._paused: dict[int, _Pass] = {}
        self._follows_residual = False
        moe_layers = structure.moe_layers
        taps = (f"{moe_layers[s]}.tap" if s in moe_layers else s[0] for s in structure.stages)
        for name in dict.fromkeys(taps):
            layer = block.get_submodule(name)
            register = layer.register_forward_hook if past else layer.register_forward_pre_hook
            register(partial(_pause_if_wanted, name))

    def follow_residual(self) -> None:
        """Note what the block adds to the residual stream from now on, which `residual` needs."""
        if not self._follows_residual:
            self._follows_residual = True
            for name in self.structure.writers:
                layer = self.block.get_submodule(name)
                layer.register_forward_hook(_note_addition, prepend=True)  # ahead of a pause

    def residual(self, batch: int) -> Tensor:
        """The residual stream where the batch is paused, in float32 [tokens, hidden_size]."""
        current, store = self._paused[batch], self.activations.hidden
        entered = store.peek(batch) if current.entered is None else current.entered
        total = entered.flatten(0, -2).to(torch.float32, copy=True)
        for addition in current.additions:
            total += addition.view_as(total)
        return total

    def arguments(self, batch: int, name: str) -> tuple[Tensor, ...]:
        """What the module `name` is called with; nothing if the batch never reaches it."""
        resumed = batch in self._paused
        if resumed and self._paused[batch].stop_at == name:
            return self._paused[batch].arguments
        value = self._run(batch, name)
        if batch in self._paused:
            return value
        return self.arguments(batch, name) if resumed else ()  # it may have been passed earlier

    def inputs(self, batch: int, name: str) -> Tensor | None:
        """The first of those, as [tokens, inputs]."""
        arguments = self.arguments(batch, name)
        return arguments[0].reshape(-1, arguments[0].shape[-1]) if arguments else None

    def release(self, batch: int) -> None:
        """Be done with a batch for now."""
        if batch >= self.keep and batch in self._paused:
            self._paused.pop(batch).throw()

    def restart(self) -> None:
        """Drop every paused pass. The garbage collector cannot free one."""
        while self._paused:
            self._paused.popitem()[1].throw()

    def finish(self) -> None:
        """Run every pass to its end, which moves the activations on to the next block."""
        for batch in range(len(self.activations)):
            self.activations.put(batch, self.index, *self._run(batch, None))

    def _run(self, batch: int, stop_at: str | None) -> Any:
        current = self._paused.pop(batch, None)
        arguments: tuple[Any, ...] = ()
        if current is None:
            store = self.activations.hidden
            current, hidden = _Pass(self.activations.call(batch, self.index).step), store[batch]
            arguments = self.block, hidden
            is_brief = batch >= self.keep and stop_at is not None
            if self._follows_residual and is_brief and store.place != store.device:
                current.entered = hidden.clone()
        current.stop_at = stop_at
        value = current.switch(*arguments)
        if not current.dead:
            self._paused[batch] = current
        return value
