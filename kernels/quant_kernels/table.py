"""A table of levels in the forms that kernels round to it.

Any table is searched by bisection, in registers if it has at most 16 levels. The values of a small
float format, such as FP4 or FP8, are recognized, and rounded to by arithmetic on a float32.
"""

import math
from ctypes import Structure, addressof, byref, c_float, c_int64, c_void_p
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels import native

Levels = tuple[float, ...]
SMALL, LARGE = 16, 256
_FLOAT_TABLE, _SMALL_TABLE, _LARGE_TABLE = 1, 2, 3  # as in solver.h


class FloatFormat(NamedTuple):
    mantissa_bits: int
    least_normal: float
    largest: float

    @property
    def widening(self) -> float:
        """A power of two times this is a float32 whose last bit is worth this format's there."""
        return 1.5 * 2.0 ** (23 - self.mantissa_bits)


@cache
def float_format(levels: Levels) -> FloatFormat | None:
    """The format whose values these are, if any. Only 0 and the two ends may be repeated."""
    sizes = sorted({level for level in levels if level > 0})
    inner = [level for level in levels if sizes and 0 < abs(level) < sizes[-1]]
    is_symmetric = {-level for level in levels} == set(levels) and 0 in levels
    if not inner or not is_symmetric or len(inner) != len(set(inner)):
        return None
    step = sizes[0]
    if math.frexp(step)[0] != 0.5 or not 2**-60 < step < sizes[-1] < 2**60:
        return None
    for bits in range(1, 8):
        fields = (divmod(index, 2**bits) for index in range(1, len(sizes) + 1))
        if sizes == [step * ((2**bits + m) * 2 ** (e - 1) if e else m) for e, m in fields]:
            return FloatFormat(bits, step * 2**bits, sizes[-1])
    return None


@cache
def levels_on(levels: Levels, device: torch.device) -> Tensor:
    """float32 [levels]. It is shared, so do not change it."""
    return torch.tensor(levels, dtype=torch.float32, device=device)


@cache
def bounds_on(levels: Levels, device: torch.device) -> Tensor:
    """float32 [levels − 1], shared too. A value's code is the number of bounds below it.

    A tie goes to the lower level, or in a float format to the even mantissa, as in a cast.
    """
    table = levels_on(levels, torch.device("cpu"))
    lower, upper = table[:-1], table[1:]
    bounds = (lower + upper) / 2
    if float_format(levels):
        sizes = table[table >= 0].unique()
        goes_up = (torch.bucketize(upper.abs(), sizes) % 2 == 0) & (lower != upper)
        bounds = bounds.where(~goes_up, bounds.nextafter(lower))
        bounds = bounds.where((lower != upper) | (bounds == 0), bounds * math.inf)
    return bounds.to(device)


@cache
def search_arrays(levels: Levels, device: torch.device) -> Tensor:
    """The bounds and the levels [2, size], padded to a power of two that no search goes into."""
    size = 1 << (len(levels) - 1).bit_length()
    arrays = bounds_on(levels, device), levels_on(levels, device)
    return torch.stack([F.pad(each, (0, size - len(each)), value=math.inf) for each in arrays])


def float_fields(levels: Levels) -> tuple[Tensor, Tensor]:
    """A float format's own bits for each code, in uint8, with the sign on top; and the inverse.

    Repeats of a level, except ±0, share their bits. Those go back to the code that `encode` gives.
    """
    table, sign = levels_on(levels, torch.device("cpu")), 1 << (len(levels) - 1).bit_length() - 1
    fields = torch.bucketize(table.abs(), table[table >= 0].unique()).byte()
    fields[: levels.index(0) + 1] |= sign
    codes, last_zero = fields.new_zeros(2 * sign), levels.index(0) + levels.count(0) - 1
    for code in sorted(range(len(levels)), key=lambda code: -abs(code - last_zero)):
        codes[int(fields[code])] = code
    return fields, codes


class _Table(Structure):
    _fields_ = (
        *((name, c_float * LARGE) for name in ("bounds", "found_levels", "found_codes")),
        *((name, c_float * LARGE) for name in ("levels", "gaps")),
        *((name, c_float) for name in ("least_normal", "largest", "widening")),
        *((name, c_float) for name in ("per_subnormal", "per_bit", "first_zero", "last_zero")),
        ("kind", c_int64),
    )


@cache
def _native_table(levels: Levels) -> _Table:
    """A search's *path* has bit d set if the value was above its d-th bound. So the bounds that
    can come d-th are a table of 2^d, and the path so far is the index into it."""
    cpu, size = torch.device("cpu"), SMALL if len(levels) <= SMALL else LARGE
    table, bounds = levels_on(levels, cpu), bounds_on(levels, cpu)
    bounds = F.pad(bounds, (0, size - len(bounds)), value=math.inf)
    codes, in_turn = torch.zeros(1, dtype=torch.long, device=cpu), [bounds[:1]]
    while half := size // 2 // len(codes):
        in_turn.append(bounds[codes + half - 1])
        codes = torch.cat([codes, codes + half])
    codes = codes.clamp(max=len(levels) - 1)
    distances = (table[:, None] - table).abs()
    gaps = distances.where(distances > 0, math.inf).amin(1)
    arrays = torch.cat(in_turn), table[codes], codes, table, gaps
    searched = [tuple(each.tolist()) for each in arrays]
    if not (found := float_format(levels)):
        return _Table(*searched, kind=_SMALL_TABLE if size == SMALL else _LARGE_TABLE)
    steps, zero = 2**found.mantissa_bits, levels.index(0)
    rounding = found.least_normal, found.largest, found.widening
    counting = steps / found.least_normal, steps / 2**23, zero, zero + levels.count(0) - 1
    return _Table(*searched, *rounding, *counting, _FLOAT_TABLE)


def native_grid(levels: Levels, top: int) -> tuple[int, int | None]:
    """The `top` and the `table` of a native kernel's arguments, of which it takes one."""
    return (0, addressof(_native_table(levels))) if levels else (top, None)


class _Rounding(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("table", "values", "out")),
        *((name, c_int64) for name in ("count", "as_codes")),
    )


def round_to_table(values: Tensor, levels: Levels, as_codes: bool, overwrite: bool) -> Tensor:
    """The nearest level of each value or its code, in the values' dtype."""
    if len(levels) > LARGE or not native.beats_torch(values):
        codes = torch.bucketize(values.float().contiguous(), bounds_on(levels, values.device))
        return (codes if as_codes else levels_on(levels, values.device)[codes]).to(values.dtype)
    values = values.contiguous()
    out = values if overwrite else torch.empty_like(values)
    pointers = addressof(_native_table(levels)), values.data_ptr(), out.data_ptr()
    native.run("quant_round", native.kernels(), byref(_Rounding(*pointers, out.numel(), as_codes)))
    return out
