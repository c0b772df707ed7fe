"""The native CPU matmul: weights interleaved for integer dot instructions, activations in int8.

A step (see columns.py) of one output is `bits` words. A word's four bytes belong to four
consecutive inputs (a *quad*), and each byte holds the codes of several quads, so that one shift and
one mask give a dot instruction its operand. The words of 16 outputs (a *tile*) make a cache line.
A group is one line of float16 scales and zero points and then its steps. A tile's groups follow
one another, so a matmul reads memory once, in long runs.
"""

import ctypes
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import native
from quant_kernels.columns import STEP, is_in_order, sorted_columns, unsorted
from quant_kernels.packing import PackedWeight, pack

TILE, LINE = 16, 64
CODES_AT_ONCE = 2**23  # bounds the scratch memory of repacking a matrix


class Weight(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("lines", "columns")),
        *((name, ctypes.c_int64) for name in ("inputs", "tiles", "groups", "steps", "bits")),
        *((name, ctypes.c_void_p) for name in ("suh", "svh")),  # a table takes `svh` too
        *((name, ctypes.c_int64) for name in ("suh_length", "svh_length")),
    )


class Arena:
    """Memory for large tensors, handed out in order from slabs of at least `slab` bytes.

    It comes from numpy, which asks Linux for huge pages: they are read faster.
    """

    def __init__(self, slab: int = 0) -> None:
        self._slab, self._free = slab, torch.empty(0, dtype=torch.uint8)

    def take(self, count: int) -> Tensor:
        """uint8 [count], for a count of whole lines."""
        if count > len(self._free):
            import numpy as np  # here, so that the GPU's kernels need only torch and Triton

            fresh = np.empty(max(count, self._slab) + LINE, np.uint8)
            self._free = torch.from_numpy(fresh[-fresh.ctypes.data % LINE :])
        taken, self._free = self._free[:count], self._free[count:]
        return taken


def _fields(quads: Tensor, bits: int) -> Tensor:
    """uint8 [steps, 8 quads, ...] to [steps, bits, ...].

    At 3 bits each byte holds two whole codes. Quads 6 and 7 have their low bits on top of words 0
    and 1, and their high bits on top of word 2.
    """
    each = 8 // bits
    fields = quads[:, : bits * each].unflatten(1, (bits, each))
    words = fields[:, :, 0].clone()
    for position in range(1, each):
        words |= fields[:, :, position] << (position * bits)
    if bits == 3:
        words[:, :2] |= quads[:, 6:] << 6
        words[:, 2] |= (quads[:, 6] >> 2 << 6) | (quads[:, 7] >> 2 << 7)
    return words


def _quads(words: Tensor, bits: int) -> Tensor:
    """The inverse of `_fields`."""
    fields = [words >> shift & (2**bits - 1) for shift in range(0, 9 - bits, bits)]
    quads = torch.stack(fields, dim=2).flatten(1, 2)
    if bits != 3:
        return quads
    tops = torch.stack([words[:, 2] >> 6 & 1, words[:, 2] >> 7], dim=1)
    return torch.cat([quads, words[:, :2] >> 6 | tops << 2], dim=1)


def _repack(weight: PackedWeight, columns: Tensor, arena: Arena) -> Tensor:
    """Repack `weight` as uint8 [tiles, groups, bytes]."""
    groups, length = columns.shape
    tiles, grids = -(-weight.outputs // TILE), torch.stack([weight.scales, weight.zeros()], dim=1)
    lines = arena.take(tiles * groups * (1 + length // STEP * weight.bits) * LINE)
    lines = lines.view(tiles, groups, -1)
    grids = F.pad(grids.half(), (0, -weight.outputs % TILE)).view(groups, 2, tiles, TILE)
    lines[..., :LINE] = grids.permute(2, 0, 1, 3).flatten(2).contiguous().view(torch.uint8)
    count = max(1, CODES_AT_ONCE // (TILE * columns.numel()))
    for first in range(0, tiles, count):
        codes = weight.codes(slice(first * TILE, (first + count) * TILE))
        codes = F.pad(codes, (0, -codes.shape[1] % TILE))[columns.flatten()]  # padding meets x = 0
        words = _fields(codes.view(len(codes) // STEP, 8, 4, -1, TILE), weight.bits)
        words = words.permute(3, 0, 1, 4, 2)
        lines[first : first + count, :, LINE:] = words.reshape(len(words), groups, -1)
    return lines


def _describe(lines: Tensor, columns: Tensor | None, inputs: int, bits: int) -> Weight:
    tiles, groups, size = lines.shape
    pointers = lines.data_ptr(), None if columns is None else columns.data_ptr()
    return Weight(*pointers, inputs, tiles, groups, (size // LINE - 1) // bits, bits)


def multiply(x: Tensor, weight: Weight, outputs: int) -> Tensor:
    """x [M, K] to x·Wᵀ [M, outputs], in x's type."""
    rows = x.float().contiguous()
    y = rows.new_empty(rows.shape[0], weight.tiles * TILE)
    native.run("quant_matmul", native.kernels(), ctypes.byref(weight), rows, y, rows.shape[0])
    return (y if y.shape[1] == outputs else y[:, :outputs].contiguous()).to(x.dtype)


def _multiply(x: Tensor, lines: Tensor, columns: Tensor | None, outputs: int, bits: int) -> Tensor:
    return multiply(x, _describe(lines, columns, x.shape[1], bits), outputs)


_operator = torch.library.custom_op("quant::cpu_matmul", _multiply, mutates_args=())
_operator.register_fake(lambda x, lines, columns, outputs, bits: x.new_empty(x.shape[0], outputs))


class InLines:
    """A product whose matrix is held as `lines`: uint8, in memory from an `Arena`."""

    lines: Tensor

    def __deepcopy__(self, _: Any) -> Self:
        twin = copy(self)
        twin.lines = Arena().take(self.lines.numel()).view_as(self.lines).copy_(self.lines)
        return twin

    def tensors(self) -> dict[str, Tensor]:
        return {"lines": self.lines}


class CpuProduct(InLines):
    """x [M, K] to x·Wᵀ [M, N]. Rounds x to int8, with one scale to every 32 inputs."""

    def __init__(self, weight: PackedWeight, arena: Arena | None = None) -> None:
        if not weight.codebook.is_uniform:
            raise ValueError("CpuProduct takes only the uniform grid.")
        weight = weight.for_kernels()
        self.inputs, self.outputs, self.bits = weight.inputs, weight.outputs, weight.bits
        columns = sorted_columns(weight)
        self.lines = _repack(weight, columns, arena or Arena())
        self.columns = None if is_in_order(columns, weight.inputs) else columns

    def stored_words(self) -> Tensor:
        """The `qweight` that this was made from."""
        parts = []
        for lines in self.lines.split(max(1, CODES_AT_ONCE // (TILE * self.inputs))):
            words = lines[..., LINE:].reshape(len(lines), -1, self.bits, TILE, 4)
            codes = _quads(words.permute(1, 2, 4, 0, 3), self.bits).reshape(-1, len(lines) * TILE)
            parts.append(pack(unsorted(codes, self.columns, self.inputs), self.bits))
        return torch.cat(parts, dim=1)[:, : self.outputs].contiguous()

    def stored_grids(self) -> Tensor:
        """Scales and zero points, in float16 [2, G, N]."""
        grids = self.lines[..., :LINE].contiguous().view(torch.half).unflatten(2, (2, TILE))
        return grids.permute(2, 1, 0, 3).flatten(2)[..., : self.outputs]

    def description(self) -> Weight:
        """The struct for native code. It holds addresses, so this object must outlive it."""
        return _describe(self.lines, self.columns, self.inputs, self.bits)

    def __call__(self, x: Tensor) -> Tensor:
        run = _operator if torch.compiler.is_compiling() else _multiply  # saves a dispatch
        return run(x, self.lines, self.columns, self.outputs, self.bits)
