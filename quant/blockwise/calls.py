"""A block's arguments besides its hidden states.

Most are the same for all batches of one shape: masks, positions, rotary tables. A `Slot` stands for
each of the others, whose values a batch carries along from block to block.
"""

from collections.abc import Collection, Hashable, MutableMapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_leaves_with_path, tree_map, tree_map_with_path

from quant.model.block_inputs import Layout

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Place = tuple[int, Hashable]  # a block's index, and a path within its arguments


@dataclass(frozen=True)
class Slot:
    """An argument that each batch has of its own.

    An `input` is made from the tokens ahead of the blocks, as Gemma's per-layer inputs are. An
    `output` is one that an earlier block has returned. A `mapping` is filled by some blocks and
    read by later ones, as shared keys and values are.
    """

    kind: Literal["input", "output", "mapping"]
    block: int  # the one that returns it, or else the first that is given it
    position: Hashable  # among that block's outputs, or else its path within the arguments
    empty: Any = field(default=None, compare=False)  # a mapping as the model makes it


SlotValues = dict[tuple[Slot, Hashable], Any]  # by slot, and for a mapping by its own key too


@dataclass(frozen=True)
class Call:
    """How one block is called. Hidden states go in and come out as rows; see `Layout`."""

    arguments: Arguments
    layout: Layout
    slots: frozenset[Slot]  # those among the arguments
    returns: frozenset[Slot]  # its outputs that later blocks are given
    ends: frozenset[Slot]  # those that no later block is given
    given: SlotValues = field(default_factory=dict)

    def giving(self, carried: SlotValues) -> "Call":
        """The call for a batch that carries this."""
        return replace(self, given={k: v for k, v in carried.items() if k[0] in self.slots})

    def run(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return self.step(block, hidden)[0]

    def step(self, block: nn.Module, hidden: Tensor) -> tuple[Tensor, SlotValues]:
        """The block's hidden states, and what else it leaves for later blocks."""
        values = {slot: self._value(slot) for slot in self.slots}
        args, kwargs = self.arguments
        if values:
            args, kwargs = tree_map(lambda x: values[x] if type(x) is Slot else x, self.arguments)
        output = block(self.layout.from_rows(hidden), *args, **kwargs)
        outputs = dict[Hashable, Any](enumerate([output] if isinstance(output, Tensor) else output))
        left: SlotValues = {(slot, None): outputs.get(slot.position) for slot in self.returns}
        for slot in (slot for slot in self.slots - self.ends if slot.kind == "mapping"):
            entries = (((slot, key), value) for key, value in values[slot].items())
            left |= {key: value for key, value in entries if value is not self.given.get(key)}
        return self.layout.to_rows(outputs[0]), left

    def _value(self, slot: Slot) -> Any:
        if slot.kind != "mapping":
            return self.given[slot, None]
        mapping = copy(slot.empty)
        mapping.update({key: value for (own, key), value in self.given.items() if own == slot})
        return mapping


def split(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Arguments]:
    """A block's hidden states, and its other arguments."""
    rest = {key: value for key, value in kwargs.items() if key != "hidden_states"}
    return args[0] if args else kwargs["hidden_states"], (args[1:], rest)


def hidden_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


class Recorder:
    """Stands in for the blocks in one forward pass, and notes what each of them is given.

    It returns new tensors, so that it knows one again when the model hands it to a later block.
    """

    def __init__(self, extras: int | None) -> None:
        """`extras` is how many values a block returns behind its hidden states, if a tuple."""
        self._extras = extras
        self.order: list[int] = []  # of the blocks, as they were called
        self.hidden: list[Tensor] = []
        self._arguments: list[Arguments] = []
        self._returned: list[tuple[Tensor, Slot]] = []

    def __call__(self, index: int, *args: Any, **kwargs: Any) -> Any:
        hidden, arguments = split(args, kwargs)
        self.order.append(index)
        self.hidden.append(hidden)
        self._arguments.append(arguments)
        outputs = [hidden.view_as(hidden), *(hidden.new_empty(0) for _ in range(self._extras or 0))]
        self._returned += [(x, Slot("output", index, at)) for at, x in enumerate(outputs)]
        return outputs[0] if self._extras is None else tuple(outputs)

    def tensors(self) -> dict[Place, Tensor]:
        """Each tensor among the arguments."""
        found: dict[Place, Any] = {}
        for index, arguments in enumerate(self._arguments):
            found |= {(index, path): leaf for path, leaf in tree_leaves_with_path(arguments)}
        return {place: leaf for place, leaf in found.items() if isinstance(leaf, Tensor)}

    def calls(self, layout: Layout, own: Collection[Place]) -> tuple[list[Call], SlotValues]:
        """Each block's call, and the values of the `input`s, which are the tensors at `own`."""
        slots = {id(tensor): slot for tensor, slot in self._returned}
        carried: SlotValues = {}

        def marked(index: int, path: Hashable, leaf: Any) -> Any:
            if id(leaf) not in slots and (index, path) in own:
                slots[id(leaf)] = slot = Slot("input", index, path)
                carried[slot, None] = leaf
            elif id(leaf) not in slots and is_unfilled(leaf):
                slots[id(leaf)] = Slot("mapping", index, path, leaf)
            return slots.get(id(leaf), leaf)

        def is_unfilled(value: Any) -> bool:
            is_empty = isinstance(value, MutableMapping) and not value
            return is_empty and not any(value is kwargs for _, kwargs in self._arguments)

        templates = [
            tree_map_with_path(partial(marked, index), arguments, is_leaf=is_unfilled)
            for index, arguments in enumerate(self._arguments)
        ]
        calls, later = [], frozenset[Slot]()
        for index, arguments in reversed(list(enumerate(templates))):
            used = frozenset(leaf for leaf in tree_leaves(arguments) if type(leaf) is Slot)
            returns = frozenset(s for s in later if s.kind == "output" and s.block == index)
            calls.append(Call(arguments, layout, used, returns, used - later))
            later |= used
        return calls[::-1], carried
