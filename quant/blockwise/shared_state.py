"""What batches carry from block to block besides their hidden states."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from quant.blockwise.activations import BatchStore
from quant.blockwise.calls import Slot, SlotValues


@dataclass(frozen=True)
class _Stored:
    """Where a tensor is in the store."""

    index: int
    nbytes: int


class SharedState:
    """Each batch's `SlotValues`, with their tensors in a store that is made on first need."""

    def __init__(self, new_store: Callable[[], BatchStore]) -> None:
        self.new_store = new_store
        self._held: dict[int, SlotValues] = defaultdict(dict)
        self._free: dict[int, list[_Stored]] = defaultdict(list)  # by size, so files do not grow

    def take(self, batch: int, slots: Collection[Slot]) -> SlotValues:
        """Copies of the values of those slots, on the device."""
        return {
            key: tree_map_only(_Stored, lambda stored: self._store[stored.index], value)
            for key, value in self._held[batch].items()
            if key[0] in slots
        }

    def put(self, batch: int, values: SlotValues, drop: Collection[Slot] = ()) -> None:
        """Add or replace `values`, and forget those of the slots in `drop`."""
        held = self._held[batch]
        for key in [key for key in held if key in values or key[0] in drop]:
            for leaf in tree_leaves(held.pop(key)):
                if type(leaf) is _Stored:
                    self._free[leaf.nbytes].append(leaf)
        held |= {key: tree_map_only(Tensor, self._keep, value) for key, value in values.items()}

    @cached_property
    def _store(self) -> BatchStore:
        return self.new_store()

    def _keep(self, tensor: Tensor) -> _Stored:
        if free := self._free[tensor.nbytes]:
            self._store[free[-1].index] = tensor.detach()
            return free.pop()
        self._store.append(tensor.detach())
        return _Stored(len(self._store) - 1, tensor.nbytes)
