"""Running a model one block at a time, with no knowledge of its architecture.

The model's own forward pass runs with stubs for blocks. Run from the front, it yields the first
block's input and every block's other arguments. With stubs that return given hidden states, it
yields their logits.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from quant.blockwise.activations import BatchStore
from quant.model import LazyModel
from quant.model.skeleton import use_fast_head
from quant.utils.transfers import upload

LOGITS_AT_ONCE = 6 * 2**20
_EXTRAS: WeakKeyDictionary[nn.Module, int | None] = WeakKeyDictionary()  # found once for a model


class _Captured(Exception):
    """Ends a forward pass that has reached its last stub."""


@dataclass(frozen=True)
class Call:
    """What a block is given besides the hidden states: masks, positions, rotary tables."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def split(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, "Call"]:
        rest = {key: value for key, value in kwargs.items() if key != "hidden_states"}
        return args[0] if args else kwargs["hidden_states"], cls(args[1:], rest)

    def run(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return hidden_of(block(hidden, *self.args, **self.kwargs))


def hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


@dataclass
class Activations:
    """The hidden states as they enter a block, in batches [windows, length, hidden_size]."""

    hidden: BatchStore
    calls: dict[torch.Size, list[Call]]  # each block's arguments, by the shape of the batch
    expert_place: torch.device | None = None  # where a MoE layer's inputs wait; None is a file

    def __len__(self) -> int:
        return len(self.hidden)

    def call(self, batch: int, index: int) -> Call:
        return self.calls[self.hidden.shape(batch)[:2]][index]

    def token_spans(self) -> list[slice]:
        """Which of all the windows' tokens each batch holds."""
        counts = (self.hidden.shape(batch)[:-1].numel() for batch in range(len(self)))
        return [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    def holds_first_tokens(self, batch: int) -> bool:
        return self.hidden.shape(batch)[1] == 1

    def advance(self, block: nn.Module, index: int) -> None:
        """Pass every batch through the block that has that index."""
        for batch in range(len(self)):
            self.hidden[batch] = self.call(batch, index).run(block, self.hidden[batch])


class ModelEnds:
    """The parts of a model before and after its blocks. Holds their weights while it lives.

    With only the `front` it can embed tokens; with only the `back` it gives logits.
    """

    def __init__(self, source: LazyModel, end: str = "both") -> None:
        self.source = source
        self._stub: list[Any] = [None]  # a cell: a bound method would keep the weights in a cycle
        self._head_is_last: bool | None = None  # not known yet
        cell = self._stub
        self.model = source.without_blocks(lambda *args, **kwargs: cell[0](*args, **kwargs), end)
        use_fast_head(self.model)

    def run(self, tokens: Tensor, stub: Any) -> Tensor:
        """Logits [windows, length, vocabulary], with `stub(index, ...)` as the blocks."""
        self._stub[0] = stub
        try:
            return self.model(upload(tokens, self.source.runtime.device), use_cache=False).logits
        finally:
            self._stub[0] = None

    @property
    def _extras(self) -> int | None:
        """How many values a block returns behind the hidden states; None if it returns no tuple."""

        def first_block(index: int, *args: Any, **kwargs: Any) -> None:
            hidden, call = Call.split(args, kwargs)  # without the front, it is NaN
            block = self.source.load_block(index)
            output = block(hidden.nan_to_num(1.0), *call.args, **call.kwargs)
            _EXTRAS[self.source.skeleton] = None if isinstance(output, Tensor) else len(output) - 1
            raise _Captured

        if self.source.skeleton not in _EXTRAS:
            with suppress(_Captured):
                self.run(torch.zeros(1, 2, dtype=torch.int64), first_block)
        return _EXTRAS[self.source.skeleton]

    def embed_batch(self, tokens: Tensor) -> tuple[Tensor, list[Call]]:
        """The first block's input for `tokens` [windows, length], and each block's arguments."""
        inputs, calls, extras = [], [], self._extras

        def record(index: int, *args: Any, **kwargs: Any) -> Any:
            hidden, call = Call.split(args, kwargs)
            inputs.append(hidden)
            calls.append(call)
            if len(calls) == len(self.source.block_names):
                raise _Captured
            return _as_output(hidden, extras)

        with suppress(_Captured):
            self.run(tokens, record)
        return inputs[0], calls

    def embed(
        self, windows: Tensor, store: BatchStore, first_tokens: Tensor | None = None
    ) -> Activations:
        """Fill `store` with the first block's inputs for `windows` [windows, length].

        `first_tokens` [count] become a last batch, of windows of one token.
        """
        activations = Activations(store, {})
        batches = [*windows.split(self.source.runtime.batch_size(windows.shape[1]))]
        if first_tokens is not None and len(first_tokens):
            batches.append(first_tokens[:, None])
        for tokens in batches:
            hidden, calls = self.embed_batch(tokens)
            store.append(hidden)
            activations.calls.setdefault(tokens.shape, calls)
        return activations

    def logit_chunks(self, hidden: Tensor, length: int | None = None) -> Iterator[Tensor]:
        """The logits [tokens, vocabulary] of the last block's output [tokens, hidden_size], in
        chunks of `length` tokens."""
        length = length or self.chunk_length
        if len(hidden) > length and self._head_is_last is None:
            self._head_is_last = self._ends_with_head(hidden[None, :1])
        if len(hidden) > length and self._head_is_last:
            head = self.model.get_output_embeddings()
            return map(head, self.head_inputs(hidden[None]).split(length))
        return (self.logits(chunk[None])[0] for chunk in hidden.split(length))

    def _ends_with_head(self, hidden: Tensor) -> bool:
        """Whether the head's outputs are the logits, with no scale or cap behind it.

        Chunks then need no forward pass each, in which transformers would wait for the GPU.
        """
        given = []

        def replace(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            values = torch.linspace(-1000, 1000, output.shape[-1], device=output.device)
            given.append(values.to(output.dtype).expand_as(output))
            return given[-1].clone()

        with self.model.get_output_embeddings().register_forward_hook(replace):
            logits = self.logits(hidden)
        return len(given) == 1 and torch.equal(logits.float(), given[0].float())

    @property
    def chunk_length(self) -> int:
        return max(16, LOGITS_AT_ONCE // self.source.vocab_size)

    def logits(self, hidden: Tensor) -> Tensor:
        """All the logits of the last block's output [windows, length, hidden_size]."""
        output = _as_output(hidden, self._extras)
        return self.run(torch.zeros(hidden.shape[:2], dtype=torch.int64), lambda *_, **__: output)

    def head_inputs(self, hidden: Tensor) -> Tensor:
        """What the head is given [tokens, hidden_size], for the last block's output."""
        seen = []

        def capture(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0])
            raise _Captured

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(capture), suppress(_Captured):
            self.logits(hidden)
        return seen[0].flatten(0, -2)


def _as_output(hidden: Tensor, extras: int | None) -> Any:
    return hidden if extras is None else (hidden, *[None] * extras)
