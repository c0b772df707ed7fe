"""The native CPU matmul for a trellis: its rings cut up to lie along 16-bit lanes.

A ring is cut into 16 pieces of 16 positions, each of which is `bits` 16-bit words. A piece holds 8
inputs of each of two outputs, and the next piece their other 8. A cache line has one word of every
piece of two tiles, which make a *panel* of 32 outputs. So a state is the same window on two
successive lines in every lane. A panel's tiles follow one another, and memory is read in order.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels.cpu import Arena, InLines, Weight, multiply
from quant_kernels.trellis import TILE, TrellisWeight

PANEL = 2 * TILE
_WORDS_AT_ONCE = 2**20  # bounds the scratch memory of repacking a matrix


def trellis_bytes(outputs: int, inputs: int, ring_words: int) -> int:
    """The bytes of a matrix with these stored sides, in this layout and with its scales."""
    return 2 * (2 * -(-outputs // PANEL) * (inputs // TILE) * ring_words + outputs + inputs)


def _swap_pairs(words: Tensor) -> Tensor:
    """Between the order of a ring's int16s, and the one that little-endian 32-bit words give."""
    return torch.stack([words[..., 1::2], words[..., ::2]], dim=-1).flatten(-2)


def _repack(trellis: Tensor, arena: Arena) -> Tensor:
    """Repack `trellis` as uint8 [panels, K/16, bits, 64]."""
    depth, tiles, words = trellis.shape
    shape = -(-tiles // 2), depth, words // TILE, PANEL
    lines = arena.take(2 * math.prod(shape)).view(torch.int16).view(shape)
    count = max(1, _WORDS_AT_ONCE // lines[0].numel())
    for panels, rings in zip(lines.split(count), trellis.split(2 * count, dim=1), strict=True):
        rings = F.pad(_swap_pairs(rings), (0, 0, 0, rings.shape[1] % 2))
        panels.copy_(rings.view(depth, len(panels), PANEL, -1).permute(1, 0, 3, 2))
    return lines.view(torch.uint8)


def _describe(lines: Tensor, suh: Tensor, svh: Tensor, inputs: int) -> Weight:
    panels, _, bits, _ = lines.shape
    scales = suh.data_ptr(), svh.data_ptr(), suh.shape[0], svh.shape[0]
    return Weight(lines.data_ptr(), None, inputs, 2 * panels, 0, 0, bits, *scales)


def _multiply(x: Tensor, lines: Tensor, suh: Tensor, svh: Tensor, outputs: int) -> Tensor:
    return multiply(x, _describe(lines, suh, svh, x.shape[1]), outputs)


_operator = torch.library.custom_op("quant::cpu_trellis_matmul", _multiply, mutates_args=())
_operator.register_fake(lambda x, lines, suh, svh, outputs: x.new_empty(x.shape[0], outputs))


class CpuTrellisProduct(InLines):
    """x [M, K] to x·Wᵀ [M, N]. Rounds the transformed x to int16, with a scale to every 256."""

    def __init__(self, weight: TrellisWeight, arena: Arena | None = None) -> None:
        depth, tiles, _ = weight.trellis.shape
        if not weight.has_kernels:
            raise ValueError("Only the reference back end takes this codebook or bit-width.")
        if (len(weight.suh), len(weight.svh)) != (TILE * depth, TILE * tiles):
            raise ValueError(f"{depth} × {tiles} tiles need {TILE} times as many suh and svh.")
        self.inputs, self.outputs = weight.inputs, weight.outputs
        self.suh, self.svh = weight.suh.half().contiguous(), weight.svh.half().contiguous()
        self.lines = _repack(weight.trellis, arena or Arena())

    def stored_words(self) -> Tensor:
        """The `trellis` that this was made from."""
        panels, depth, bits, _ = self.lines.shape
        pieces = self.lines.view(torch.int16).permute(1, 0, 3, 2)
        rings = pieces.reshape(depth, 2 * panels, TILE * bits)
        return _swap_pairs(rings[:, : len(self.svh) // TILE])

    def description(self) -> Weight:
        """The struct for native code. It holds addresses, so this object must outlive it."""
        return _describe(self.lines, self.suh, self.svh, self.inputs)

    def __call__(self, x: Tensor) -> Tensor:
        run = _operator if torch.compiler.is_compiling() else _multiply  # saves a dispatch
        return run(x, self.lines, self.suh, self.svh, self.outputs)
