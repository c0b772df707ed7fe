"""The native CPU matmul for a table of levels, which it holds as integers and decodes in registers.

The layout is that of cpu.py, except that a group starts with a line of float32 scales, and another
of zero points only if any is not 0. Up to 16 levels that are near enough to 8-bit integers take
4 bits, in steps of 16 inputs. Any other table takes 8 bits, and is multiplied in int16.
"""

import ctypes
import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels.columns import STEP, is_in_order, sorted_columns, unsorted
from quant_kernels.cpu import CODES_AT_ONCE, LINE, TILE, Arena, InLines, Weight, multiply
from quant_kernels.packing import PackedWeight, pack
from quant_kernels.table import SMALL, Levels, float_fields, float_format, levels_on

_NARROW, _BYTE, _FP8, _SHORT = range(4)  # as in kernels.h
_NARROW_TOP = 32  # without VNNI, eight products are summed in 16 bits: 8 · 32 · 127 < 2^15
_MOST_EXCESS = 0.01  # of the squared error that rounding to the levels has itself


class _Levels(ctypes.Structure):
    _fields_ = (
        ("bytes", ctypes.c_uint8 * SMALL * 3),
        ("shorts", ctypes.c_int16 * 256),
        *((name, ctypes.c_float) for name in ("factor", "bias")),
        *((name, ctypes.c_int32) for name in ("kind", "grid_lines")),
    )


class _Integers(NamedTuple):
    kind: int
    factor: float
    values: Tensor  # [levels]: each level times the factor, rounded
    fields: Tensor  # uint8 [levels]: what the lines hold for each code
    codes: Tensor  # uint8 [fields]: the inverse. Equal levels of FP8 may share one code


@cache
def _integers(levels: Levels) -> _Integers:
    """The cheapest form of the table that is exact enough."""
    table = levels_on(levels, torch.device("cpu")).double()
    codes = torch.arange(len(table), dtype=torch.uint8, device=table.device)
    if len(table) <= SMALL and (factor := _byte_factor(table)):
        values = (table * factor).round()
        kind = _NARROW if values[-1] - values[0] <= _NARROW_TOP else _BYTE
        return _Integers(kind, factor, values, codes, codes)
    found = float_format(levels)
    if found and found.mantissa_bits == 3 and 2**14 <= found.largest / found.least_normal < 2**15:
        own, inverse = float_fields(levels)
        fields = (own & 0x78) << 1 | own >> 7 << 3 | own & 7  # the exponent is the high nibble
        values = (table / found.least_normal + 0.5).floor() * (fields >= 16)
        codes = codes.new_zeros(256).index_put_((fields.long(),), inverse[own.long()])
        return _Integers(_FP8, 1 / found.least_normal, values, fields, codes)
    factor = (2**15 - 1) / float(table.abs().max())
    return _Integers(_SHORT, factor, (table * factor).round(), codes, codes)


def _byte_factor(table: Tensor) -> float | None:
    """A factor that takes the levels near integers at most 255 apart, if there is one.

    An exact power of two comes first. Rounding to levels has a squared error of gap² / 12.
    """
    distances = (table[:, None] - table).abs()
    gaps, span = distances.where(distances > 0, math.inf).amin(1), float(table[-1] - table[0])
    powers = 2.0 ** (math.floor(math.log2(255 / span)) - table.new_tensor(range(7, -1, -1)))
    factors = torch.cat([powers, table.new_tensor(range(2000, 4065)) / 16 / span])[:, None]
    scaled = table * factors
    excess = (12 * ((scaled.round() - scaled) / factors / gaps).square()).mean(1)
    excess[scaled[:, -1].round() - scaled[:, 0].round() > 255] = math.inf
    return float(factors[excess.argmin()]) if excess.min() <= _MOST_EXCESS else None


def _described_levels(integers: _Integers, grid_lines: int) -> Tensor:
    """The bytes of a `_Levels`."""
    made = _Levels(factor=integers.factor, kind=integers.kind, grid_lines=grid_lines)
    values, rows = [int(value) for value in integers.values], []
    if integers.kind < _FP8:
        made.bias, values = -values[0], [value - values[0] for value in values]
        rows = [values, [value & 15 for value in values], [value >> 4 for value in values]]
    else:
        for field, value in zip(integers.fields.tolist(), values, strict=True):
            made.shorts[field] = value
    if integers.kind == _FP8:  # both factors are negated, as an int16 holds −2^15 but not 2^15
        mantissas = [sign * 8 * (8 + m) & 255 for sign in (-1, 1) for m in range(8)]
        powers = [0, *(-(2**exponent) for exponent in range(1, 16))]
        rows = [mantissas, [power & 255 for power in powers], [p >> 8 & 255 for p in powers]]
    for index, row in enumerate(rows):
        made.bytes[index][: len(row)] = row
    return torch.frombuffer(bytearray(made), dtype=torch.uint8).clone()


def _describe(
    lines: Tensor, columns: Tensor | None, levels: Tensor, inputs: int, steps: int, bits: int
) -> Weight:
    pointers = lines.data_ptr(), None if columns is None else columns.data_ptr()
    return Weight(*pointers, inputs, *lines.shape[:2], steps, bits, None, levels.data_ptr())


def _multiply(
    x: Tensor,
    lines: Tensor,
    columns: Tensor | None,
    levels: Tensor,
    outputs: int,
    steps: int,
    bits: int,
) -> Tensor:
    return multiply(x, _describe(lines, columns, levels, x.shape[1], steps, bits), outputs)


_operator = torch.library.custom_op("quant::cpu_table_matmul", _multiply, mutates_args=())
_operator.register_fake(
    lambda x, lines, columns, levels, outputs, steps, bits: x.new_empty(x.shape[0], outputs)
)


class CpuTableProduct(InLines):
    """x [M, K] to x·Wᵀ [M, N]. Rounds x to int8 in runs of 16, or to 12 bits in runs of 32."""

    def __init__(self, weight: PackedWeight, arena: Arena | None = None) -> None:
        self.inputs, self.outputs, self.bits = weight.inputs, weight.outputs, weight.bits
        self._integers, self._scales_dtype = _integers(weight.codebook.levels), weight.scales.dtype
        self._width, step = (4, STEP // 2) if self._integers.kind < _FP8 else (8, STEP)
        columns, zeros = sorted_columns(weight, step), weight.zeros()
        grids = torch.stack([weight.scales.float(), *([zeros.float()] if zeros.any() else [])], 1)
        self._steps, self._grid_bytes = columns.shape[1] // step, grids.shape[1] * LINE
        self._levels = _described_levels(self._integers, grids.shape[1])
        self.lines = self._repack(weight, grids, columns, arena or Arena())
        self.columns = None if is_in_order(columns, weight.inputs) else columns

    def _repack(self, weight: PackedWeight, grids: Tensor, columns: Tensor, arena: Arena) -> Tensor:
        """uint8 [tiles, groups, bytes], for `grids` [groups, 1 or 2, N]."""
        (groups, length), tiles = columns.shape, -(-self.outputs // TILE)
        size = self._grid_bytes + length * TILE * self._width // 8
        lines = arena.take(tiles * groups * size).view(tiles, groups, size)
        grids = F.pad(grids, (0, -self.outputs % TILE)).unflatten(2, (tiles, TILE))
        lines[..., : self._grid_bytes] = (
            grids.movedim(2, 0).flatten(2).contiguous().view(torch.uint8)
        )
        count = max(1, CODES_AT_ONCE // (TILE * columns.numel()))
        for first in range(0, tiles, count):
            codes = weight.codes(slice(first * TILE, (first + count) * TILE))
            if self._integers.kind == _FP8:
                codes = self._integers.fields[codes.int()]
            codes = F.pad(codes, (0, -codes.shape[1] % TILE))[columns.flatten()]  # padding meets 0
            quads = codes.view(len(codes) // 4, 4, -1, TILE)
            words = (quads[::2] | quads[1::2] << 4 if self._width == 4 else quads).permute(
                2, 0, 3, 1
            )
            words = words.reshape(len(words), groups, -1)
            lines[first : first + count, :, self._grid_bytes :] = words
        return lines

    def stored_words(self) -> Tensor:
        """The `qweight` that this was made from."""
        parts = []
        for lines in self.lines.split(max(1, CODES_AT_ONCE // (TILE * self.inputs))):
            quads = (
                lines[..., self._grid_bytes :].reshape(len(lines), -1, TILE, 4).permute(1, 3, 0, 2)
            )
            if self._width == 4:
                quads = torch.stack([quads & 15, quads >> 4], dim=1)
            codes = unsorted(quads.reshape(-1, len(lines) * TILE), self.columns, self.inputs)
            parts.append(pack(self._integers.codes[codes.int()], self.bits))
        return torch.cat(parts, dim=1)[:, : self.outputs].contiguous()

    def stored_grids(self) -> tuple[Tensor, Tensor]:
        """Scales and zero points [G, N]."""
        grids = self.lines[..., : self._grid_bytes].contiguous().view(torch.float32)
        grids = grids.unflatten(2, (-1, TILE)).permute(2, 1, 0, 3).flatten(2)[..., : self.outputs]
        return grids[0].to(self._scales_dtype), grids[1:].sum(0)

    def description(self) -> Weight:
        """The struct for native code. It holds addresses, so this object must outlive it."""
        sizes = self.inputs, self._steps, self._width
        return _describe(self.lines, self.columns, self._levels, *sizes)

    def __call__(self, x: Tensor) -> Tensor:
        run = _operator if torch.compiler.is_compiling() else _multiply  # saves a dispatch
        sizes = self.outputs, self._steps, self._width
        return run(x, self.lines, self.columns, self._levels, *sizes)
