"""Running a model one block at a time, with no knowledge of its architecture.

The model's own forward pass runs with stubs for blocks. Run from the front, it yields the first
block's input and every block's other arguments. With stubs that return given hidden states, it
yields their logits. Here hidden states are always rows [windows, length, width]; see `Layout`.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from quant.blockwise.activations import BatchStore
from quant.blockwise.calls import Call, Place, Recorder, SlotValues, split
from quant.blockwise.shared_state import SharedState
from quant.errors import some
from quant.model import LazyModel
from quant.model.block_inputs import Captured, block_inputs, cannot_quantize, run_without_weights
from quant.model.skeleton import use_fast_head
from quant.utils.transfers import upload

LOGITS_AT_ONCE = 6 * 2**20
REPEATS = "It runs its blocks more than once, or out of order"
_EXTRAS: WeakKeyDictionary[nn.Module, int | None] = WeakKeyDictionary()  # found once for a model
_OWN: WeakKeyDictionary[nn.Module, set[Place]] = WeakKeyDictionary()


@dataclass
class Activations:
    """The hidden states as they enter a block, in batches [windows, length, width]."""

    hidden: BatchStore
    calls: dict[torch.Size, list[Call]]  # each block's arguments, by the shape of the batch
    shared: SharedState  # the values of their slots
    expert_place: torch.device | None = None  # where a MoE layer's inputs wait; None is a file

    def __len__(self) -> int:
        return len(self.hidden)

    def call(self, batch: int, index: int) -> Call:
        call = self._call(batch, index)
        return call.giving(self.shared.take(batch, call.slots))

    def _call(self, batch: int, index: int) -> Call:
        return self.calls[self.hidden.shape(batch)[:2]][index]

    def put(self, batch: int, index: int, hidden: Tensor, left: SlotValues) -> None:
        """Move a batch past the block that has that index, with what its `Call.step` returned."""
        self.shared.put(batch, left, self._call(batch, index).ends)
        self.hidden[batch] = hidden

    def token_spans(self) -> list[slice]:
        """Which of all the windows' tokens each batch holds."""
        counts = (self.hidden.shape(batch)[:-1].numel() for batch in range(len(self)))
        return [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]

    def holds_first_tokens(self, batch: int) -> bool:
        return self.hidden.shape(batch)[1] == 1

    def advance(self, block: nn.Module, index: int) -> None:
        """Pass every batch through the block that has that index."""
        for batch in range(len(self)):
            self.put(batch, index, *self.call(batch, index).step(block, self.hidden[batch]))


class ModelEnds:
    """The parts of a model before and after its blocks. Holds their weights while it lives.

    With only the `front` it can embed tokens; with only the `back` it gives logits.
    """

    def __init__(self, source: LazyModel, end: str = "both") -> None:
        self.source, self.layout = source, block_inputs(source).layout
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
            hidden, (args, kwargs) = split(args, kwargs)  # without the front, it is NaN
            block = self.source.load_block(index)
            output = block(hidden.nan_to_num(1.0), *args, **kwargs)
            _EXTRAS[self.source.skeleton] = None if isinstance(output, Tensor) else len(output) - 1
            raise Captured

        if self.source.skeleton not in _EXTRAS:
            with suppress(Captured):
                self.run(torch.zeros(1, 2, dtype=torch.int64), first_block)
        return _EXTRAS[self.source.skeleton]

    def _record(self, run: Callable[[Tensor, Any], Any], tokens: Tensor) -> Recorder:
        """A `run` up to the last block. Refuses a model that does not take its blocks in order."""
        recorder, names = Recorder(self._extras), self.source.block_names

        def record(index: int, *args: Any, **kwargs: Any) -> Any:
            output = recorder(index, *args, **kwargs)
            if index == len(names) - 1:
                raise Captured
            return output

        with suppress(Captured):
            run(tokens, record)
        if skipped := [name for index, name in enumerate(names) if index not in recorder.order]:
            raise cannot_quantize(f"Text alone does not pass through {some(skipped, 1)}")
        if recorder.order != list(range(len(names))):
            raise cannot_quantize(REPEATS)
        return recorder

    @property
    def _own(self) -> set[Place]:
        """The blocks' arguments that change with the tokens, or are NaN without the weights."""
        if self.source.skeleton not in _OWN:
            tokens = random_tokens(self.source, length=4, seed=1)
            run = partial(run_without_weights, self.source)
            first, second = (self._record(run, each).tensors() for each in tokens)
            pairs = {(id(x), id(second[at])): (x, second[at]) for at, x in first.items()}
            changed = {ids[0] for ids, (x, y) in pairs.items() if not torch.equal(x, y)}
            _OWN[self.source.skeleton] = {at for at, x in first.items() if id(x) in changed}
        return _OWN[self.source.skeleton]

    def embed_batch(self, tokens: Tensor) -> tuple[Tensor, list[Call], SlotValues]:
        """For `tokens` [windows, length]: the first block's input, each block's call, and what
        the batch sets out with."""
        own, recorder = self._own, self._record(self.run, tokens)
        return self.layout.to_rows(recorder.hidden[0]), *recorder.calls(self.layout, own)

    def embed(
        self, windows: Tensor, store: BatchStore, first_tokens: Tensor | None = None
    ) -> Activations:
        """Fill `store` with the first block's inputs for `windows` [windows, length].

        `first_tokens` [count] become a last batch, of windows of one token.
        """
        batches = [*windows.split(self.source.runtime.batch_size(windows.shape[1]))]
        if first_tokens is not None and len(first_tokens):
            batches.append(first_tokens[:, None])
        # Memory is planned for the hidden states, so more than one batch's shared waits in a file.
        place = store.place if len(batches) == 1 else None
        shared = SharedState(partial(BatchStore, place, store.device, store.folder))
        activations = Activations(store, {}, shared)
        for batch, tokens in enumerate(batches):
            hidden, calls, inputs = self.embed_batch(tokens)
            store.append(hidden)
            shared.put(batch, inputs)
            activations.calls.setdefault(tokens.shape, calls)
        return activations

    def logit_chunks(self, hidden: Tensor, length: int | None = None) -> Iterator[Tensor]:
        """The logits [tokens, vocabulary] of the last block's output [tokens, width], in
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
        """All the logits of the last block's output [windows, length, width]."""
        own, extras = self.layout.from_rows(hidden), self._extras
        output = own if extras is None else (own, *[None] * extras)
        return self.run(torch.zeros(hidden.shape[:2], dtype=torch.int64), lambda *_, **__: output)

    def head_inputs(self, hidden: Tensor) -> Tensor:
        """What the head is given [tokens, hidden_size], for the last block's output."""
        seen = []

        def capture(_: nn.Module, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0])
            raise Captured

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(capture), suppress(Captured):
            self.logits(hidden)
        return seen[0].flatten(0, -2)


def random_tokens(source: LazyModel, length: int, seed: int) -> Tensor:
    """Two batches [2, 2, length], or shorter if the context is."""
    count = max(2, source.vocab_size * 9 // 10)  # special tokens, as for images, come last
    shape = 2, 2, min(length, source.context or length)
    return torch.randint(count, shape, generator=torch.Generator().manual_seed(seed))
