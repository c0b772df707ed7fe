"""The native CPU product: weights interleaved for integer dot instructions, activations in int8.

Inputs are sorted by group, and each group is padded to whole *steps* of 32 inputs. A step of one
output is `bits` words. A word's four bytes belong to four consecutive inputs (a *quad*), and each
byte holds the codes of several quads, so that one shift and one mask give a dot instruction its
operand. Three bits are a 2-bit plane and a 1-bit plane. The words of 16 outputs (a *tile*) lie
side by side, and a tile is contiguous, so a product reads memory once and in order.
"""

import ctypes

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import native
from quant_kernels.packing import PackedWeight

TILE, STEP = 16, 32


class _Weight(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("words", "grids", "columns")),
        *((name, ctypes.c_int64) for name in ("inputs", "tiles", "groups", "steps", "bits")),
    )


def _columns(g_idx: Tensor, groups: int) -> Tensor:
    """The input at each position of each padded group, or -1: int32 [groups, steps · STEP]."""
    sizes = torch.bincount(g_idx, minlength=groups)
    length = -(-int(sizes.max()) // STEP) * STEP
    columns = torch.full((groups, length), -1, dtype=torch.int32)
    columns[torch.arange(length) < sizes[:, None]] = g_idx.argsort(stable=True).int()
    return columns


def _plane(quads: Tensor, bits: int) -> Tensor:
    """uint8 [steps, 8 quads, ...] to [steps, bits, ...]: 8 / bits quads share each byte."""
    fields = quads.unflatten(1, (bits, 8 // bits))
    plane = fields[:, :, 0].clone()
    for position in range(1, 8 // bits):
        plane |= fields[:, :, position] << (position * bits)
    return plane


class CpuProduct:
    """x [M, K] to x·Wᵀ [M, N]. Rounds x to int8, with one scale to every 32 inputs."""

    def __init__(self, weight: PackedWeight) -> None:
        self.library, self.kernels = native.kernels()
        self.outputs, groups = weight.outputs, len(weight.scales)
        padding = -self.outputs % TILE
        columns = _columns(weight.g_idx.long(), groups)
        self.columns = columns.flatten()

        codes = F.pad(weight.codes(), (0, padding))[self.columns.long()]  # padding meets x = 0
        quads = codes.view(len(codes) // STEP, 8, 4, -1, TILE)
        if weight.bits == 3:
            planes = torch.cat([_plane(quads & 3, 2), _plane(quads >> 2, 1)], dim=1)
        else:
            planes = _plane(quads, weight.bits)
        self.words = planes.permute(3, 0, 1, 4, 2).contiguous()

        grids = torch.stack([weight.scales.half(), weight.zeros().half()], dim=1)
        grids = F.pad(grids, (0, padding)).view(groups, 2, -1, TILE)
        self.grids = grids.permute(2, 0, 1, 3).contiguous()

        in_order = torch.equal(self.columns, torch.arange(weight.inputs, dtype=torch.int32))
        self.weight = _Weight(
            words=self.words.data_ptr(),
            grids=self.grids.data_ptr(),
            columns=None if in_order else self.columns.data_ptr(),
            inputs=weight.inputs,
            tiles=len(self.words),
            groups=groups,
            steps=columns.shape[1] // STEP,
            bits=weight.bits,
        )

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.float().contiguous()
        y = rows.new_empty(len(rows), self.weight.tiles * TILE)
        if not self.library.quant_matmul(
            self.kernels,
            ctypes.byref(self.weight),
            rows.data_ptr(),
            y.data_ptr(),
            len(rows),
            torch.get_num_threads(),
        ):
            raise MemoryError("no memory for the rounded activations")
        return y[:, : self.outputs].to(x.dtype).contiguous()
