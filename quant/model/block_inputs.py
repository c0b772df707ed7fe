"""What enters a model's first block, learned from a forward pass that has no weights."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from quant.errors import Refusal, first_line
from quant.model.spec import ModelSpec
from quant.utils.devices import is_oom

_WINDOWS, _LENGTH = 7, 5  # no model has that many residual streams
_CANNOT_RUN = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, AssertionError)


class Captured(Exception):
    """Ends a forward pass that has shown what was wanted of it."""


@dataclass(frozen=True)
class Layout:
    """How blocks arrange their hidden states, which we keep as rows [windows, length, width].

    Gemma 3n's are [streams, windows, length, hidden_size], and DeepSeek-V4's are
    [windows, length, streams, hidden_size]. A row holds all of a token's streams.
    """

    axes: tuple[int, int]  # of the windows and of the positions
    sides: tuple[int, ...]  # of the other axes

    @property
    def width(self) -> int:
        return math.prod(self.sides)

    def to_rows(self, hidden: Tensor) -> Tensor:
        return hidden if self._is_plain else hidden.movedim(self.axes, (0, 1)).flatten(2)

    def from_rows(self, rows: Tensor) -> Tensor:
        if self._is_plain:
            return rows
        return rows.unflatten(2, self.sides).movedim((0, 1), self.axes).contiguous()

    @property
    def _is_plain(self) -> bool:
        return self.axes == (0, 1) and len(self.sides) == 1


@dataclass(frozen=True)
class BlockInputs:
    layout: Layout
    own_width: int  # the numbers that a block is given for each token, besides its hidden state


_KNOWN: WeakKeyDictionary[nn.Module, BlockInputs] = WeakKeyDictionary()


def block_inputs(spec: ModelSpec) -> BlockInputs:
    """Refuses a model whose blocks are not given a hidden state for each token."""
    if spec.skeleton not in _KNOWN:
        hidden, others = _first_arguments(spec)
        shape = list(hidden.shape) if isinstance(hidden, Tensor) else []
        if len(shape) < 3 or _WINDOWS not in shape or _LENGTH not in shape:
            raise cannot_quantize("Its blocks are not given one hidden state for each token")
        axes = shape.index(_WINDOWS), shape.index(_LENGTH)
        sides = tuple(side for axis, side in enumerate(shape) if axis not in axes)
        own = sum(x.numel() for x in others if isinstance(x, Tensor) and x.isnan().any())
        _KNOWN[spec.skeleton] = BlockInputs(Layout(axes, sides), own // (_WINDOWS * _LENGTH))
    return _KNOWN[spec.skeleton]


def _first_arguments(spec: ModelSpec) -> tuple[Any, list[Any]]:
    """The hidden states, and the other arguments."""
    seen: list[Any] = []

    def stub(_: int, *args: Any, **kwargs: Any) -> None:
        first = [] if args else [kwargs.pop("hidden_states", None)]
        seen.extend([*first, *args, *kwargs.values()])
        raise Captured

    run_without_weights(spec, torch.zeros(_WINDOWS, _LENGTH, dtype=torch.int64, device="cpu"), stub)
    return (seen[0], seen[1:]) if seen else (None, [])


@torch.no_grad()
def run_without_weights(spec: ModelSpec, tokens: Tensor, stub: Callable[..., Any]) -> None:
    """A pass on the CPU, with NaNs for weights and `stub(index, ...)` for each block."""
    blocks = map(spec.skeleton.get_submodule, spec.block_names)
    memo: dict[int, Any] = {id(block): copy(block) for block in blocks}  # whole, they copy slowly
    model = deepcopy(spec.skeleton, memo | {id(spec.skeleton.config): spec.skeleton.config})
    for index, name in enumerate(spec.block_names):
        model.get_submodule(name).forward = partial(stub, index)
    stand_in_for_weights(model, spec, torch.device("cpu"))
    with refusing_failures(spec), suppress(Captured):
        model(tokens, use_cache=False)


def stand_in_for_weights(model: nn.Module, spec: ModelSpec, device: torch.device) -> None:
    """Give each weight outside the blocks that has no values NaNs, which take no memory."""
    for name, like in list(model.named_parameters(remove_duplicate=False)):
        if like.is_meta and spec.in_block(name, None):
            owner, _, attribute = name.rpartition(".")
            nan = like.new_full((), torch.nan, device=device)
            stand_in = nn.Parameter(nan.expand_as(like), requires_grad=False)
            setattr(model.get_submodule(owner), attribute, stand_in)


def cannot_quantize(reason: str) -> Refusal:
    return Refusal(f"This architecture cannot be quantized yet. {reason}.")


@contextmanager
def refusing_failures(spec: ModelSpec) -> Iterator[None]:
    """For a model's first passes, in which its code may meet what it was not written for."""
    try:
        yield
    except _CANNOT_RUN as error:
        if is_oom(error):
            raise
        failure = f"{type(error).__name__}: {first_line(error)}"
        kind = type(spec.skeleton).__name__
        raise cannot_quantize(f"{kind} fails when run one block at a time ({failure})") from error
