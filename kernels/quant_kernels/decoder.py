"""The blocks of a Llama-family model as one native call, with a static float16 cache.

On a small model a step through transformers is mostly Python. This one is all products.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_float, c_int64, c_void_p
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import native
from quant_kernels.cpu import TILE, Arena, CpuProduct, Weight
from quant_kernels.packing import PackedWeight

HEAD_DIMS = range(TILE, 256 + 1, TILE)
_MATRICES, _SLAB = 7, 2**26
Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class BlockWeights:
    """Matrices and biases are in the order q, k, v, o, gate, up, down."""

    matrices: Sequence[PackedWeight]
    biases: Sequence[Tensor | None]
    gains: Sequence[Tensor | None]  # of the norms before attention and the MLP, and on q and k
    window: int | None  # the positions that a token sees


class _Block(ctypes.Structure):
    _fields_ = (
        ("weights", Weight * _MATRICES),
        ("biases", c_void_p * _MATRICES),
        ("gains", c_void_p * 4),
        ("window", c_int64),
    )


class _Decoder(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("blocks", "final_gains", "cache")),
        *((name, c_int64) for name in ("count", "width", "heads", "shared", "head_width")),
        *((name, c_int64) for name in ("capacity", "widest", "most_steps")),
        ("epsilon", c_float),
    )


class Decoder:
    """RMSNorm, rotary attention with shared keys, and a SiLU gate; then the final norm."""

    def __init__(
        self, blocks: Iterable[BlockWeights], final_gains: Tensor, head_width: int, epsilon: float
    ) -> None:
        """`blocks` are taken one at a time, so only one is ever held in two layouts."""
        if head_width not in HEAD_DIMS:
            raise ValueError(f"A head's width must be in {HEAD_DIMS}, which {head_width} is not.")
        self._held: list[object] = []  # all that the structures point to
        self._arena, self._head_width, self._epsilon = Arena(_SLAB), head_width, epsilon
        self._width, self._final_gains = len(final_gains), self._address(final_gains)
        made = [self._block(block) for block in blocks]
        self._blocks = (_Block * len(made))(*made)

    def _address(self, values: Tensor | None) -> int | None:
        if values is None:
            return None
        self._held.append(held := F.pad(values.float(), (0, -len(values) % TILE)).contiguous())
        return held.data_ptr()

    def _block(self, block: BlockWeights) -> _Block:
        products = [CpuProduct(matrix, self._arena) for matrix in block.matrices]
        self._held += products
        return _Block(
            tuple(product.description() for product in products),
            tuple(map(self._address, block.biases)),
            tuple(map(self._address, block.gains)),
            block.window or 0,
        )

    def start(self, cosines: Tensor, sines: Tensor, embed: Step, head: Step) -> Step:
        """A new text, with room for as many tokens as the rotary tables [positions, head width].

        The function takes the next tokens [count], and gives the logits [1, vocabulary] after them.
        `embed` takes tokens to [count, width], and `head` takes [1, width] to logits.
        """
        library, kernels = native.kernels()
        turns, position = torch.stack([cosines, sines], dim=1).float(), 0
        weights = [weight for block in self._blocks for weight in block.weights]
        heads, shared = (weight.tiles * TILE // self._head_width for weight in weights[:2])
        capacity = -(-len(turns) // TILE) * TILE
        shape = len(self._blocks), shared, 2, capacity, self._head_width
        cache = torch.empty(shape, dtype=torch.half)
        sizes = len(self._blocks), self._width, heads, shared, self._head_width, capacity
        widest = max(weight.tiles * TILE for weight in weights)
        steps = max(weight.groups * weight.steps for weight in weights)

        def step(tokens: Tensor) -> Tensor:
            nonlocal position
            hidden, end = embed(tokens).to(torch.float32, copy=True), position + tokens.shape[0]
            if hidden.shape[1:] != (self._width,) or end > turns.shape[0]:
                raise ValueError(f"There is room for [{len(turns) - position}, {self._width}].")
            hidden = hidden.contiguous()
            addresses = ctypes.addressof(self._blocks), self._final_gains, cache.data_ptr()
            model = _Decoder(*addresses, *sizes, widest, steps, self._epsilon)
            pointers = kernels, ctypes.byref(model), hidden.data_ptr(), turns[position:].data_ptr()
            threads = torch.get_num_threads()
            if not library.quant_decode(*pointers, position, end - position, threads):
                raise MemoryError("no memory for a step's activations")
            position = end
            return head(hidden[-1:])

        return step
