"""The native decoder: all blocks of a Llama-family model in one call, with a float16 KV cache.

On a small model a step through transformers is mostly Python. This one is all matmuls.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_float, c_int64, c_void_p
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import native
from quant_kernels.cpu import TILE, Arena, CpuProduct, Weight
from quant_kernels.cpu_table import CpuTableProduct
from quant_kernels.cpu_trellis import CpuTrellisProduct
from quant_kernels.packing import PackedWeight
from quant_kernels.trellis import TrellisWeight

HEAD_DIMS = range(TILE, 256 + 1, TILE)
_MATRICES, _SLAB = 7, 2**26
Step = Callable[[Tensor], Tensor]


class CachedStep(Protocol):
    """From a text's next tokens to the logits after them, by way of a KV cache."""

    def __call__(self, tokens: Tensor, keep: int | None = None) -> Tensor:
        """With `keep`, the tokens follow the first `keep` cached ones, and replace the rest."""


@dataclass(frozen=True)
class BlockWeights:
    """Matrices and biases are in the order q, k, v, o, gate, up, down."""

    matrices: Sequence[PackedWeight | TrellisWeight]
    biases: Sequence[Tensor | None]
    gammas: Sequence[Tensor | None]  # RMSNorm weights: before attention and the MLP, on q and k
    window: int | None  # the size of the sliding window


class _Block(ctypes.Structure):
    _fields_ = (
        ("weights", Weight * _MATRICES),
        ("biases", c_void_p * _MATRICES),
        ("gammas", c_void_p * 4),
        ("window", c_int64),
    )


class _Decoder(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("blocks", "final_gamma", "cache")),
        *((name, c_int64) for name in ("count", "hidden_size", "heads", "kv_heads", "head_dim")),
        ("capacity", c_int64),
        ("epsilon", c_float),
    )


class Decoder:
    """Blocks of RMSNorm, grouped-query attention with RoPE, and SwiGLU; then the final norm."""

    def __init__(
        self, blocks: Iterable[BlockWeights], final_gamma: Tensor, head_dim: int, epsilon: float
    ) -> None:
        """`blocks` are taken one at a time, so only one is ever held in two layouts."""
        if head_dim not in HEAD_DIMS:
            raise ValueError(f"head_dim must be in {HEAD_DIMS}, which {head_dim} is not.")
        self._held: list[object] = []  # all that the structures point to
        self._arena, self._head_dim, self._epsilon = Arena(_SLAB), head_dim, epsilon
        self._hidden_size, self._final_gamma = len(final_gamma), self._address(final_gamma)
        made = [self._block(block) for block in blocks]
        self._blocks = (_Block * len(made))(*made)

    def _address(self, values: Tensor | None, length: int = 0) -> int | None:
        """Of a float32 copy, padded to at least `length`."""
        if values is None:
            return None
        held = F.pad(values.float(), (0, max(length - len(values), 0))).contiguous()
        self._held.append(held)
        return held.data_ptr()

    def _product(
        self, matrix: PackedWeight | TrellisWeight
    ) -> CpuProduct | CpuTableProduct | CpuTrellisProduct:
        if isinstance(matrix, TrellisWeight):
            return CpuTrellisProduct(matrix, self._arena)
        return (CpuTableProduct if matrix.codebook.levels else CpuProduct)(matrix, self._arena)

    def _block(self, block: BlockWeights) -> _Block:
        products = [self._product(matrix) for matrix in block.matrices]
        self._held += products
        self._heads = [product.outputs // self._head_dim for product in products[:2]]  # q's and k's
        weights = tuple(product.description() for product in products)
        return _Block(
            weights,
            tuple(map(self._address, block.biases, (weight.tiles * TILE for weight in weights))),
            tuple(map(self._address, block.gammas)),
            block.window or 0,
        )

    def start(self, cosines: Tensor, sines: Tensor, embed: Step, head: Step) -> CachedStep:
        """Start a sequence, with a KV cache as long as RoPE's tables [positions, head_dim].

        The function takes the next tokens [count], and gives the logits [1, vocabulary] after them.
        `embed` takes tokens to [count, hidden_size], and `head` takes [1, hidden_size] to logits.
        """
        kernels = native.kernels()
        rope, position = torch.stack([cosines, sines], dim=1).float(), 0
        heads, kv_heads = self._heads
        capacity = -(-len(rope) // TILE) * TILE
        shape = len(self._blocks), kv_heads, 2, capacity, self._head_dim
        cache = torch.empty(shape, dtype=torch.half)
        sizes = len(self._blocks), self._hidden_size, heads, kv_heads, self._head_dim, capacity

        def step(tokens: Tensor, keep: int | None = None) -> Tensor:
            nonlocal position
            if keep is not None:
                if not 0 <= keep <= position:
                    raise ValueError(f"The KV cache holds {position} tokens.")
                position = keep
            hidden, end = embed(tokens).to(torch.float32, copy=True), position + tokens.shape[0]
            if hidden.shape[1:] != (self._hidden_size,) or end > rope.shape[0]:
                room = [len(rope) - position, self._hidden_size]
                raise ValueError(f"There is room for {room}.")
            hidden = hidden.contiguous()
            addresses = ctypes.addressof(self._blocks), self._final_gamma, cache.data_ptr()
            model = ctypes.byref(_Decoder(*addresses, *sizes, self._epsilon))
            span = position, end - position
            native.run("quant_decode", kernels, model, hidden, rope[position:], *span)
            position = end
            return head(hidden[-1:])

        return step
