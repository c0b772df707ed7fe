"""llama.cpp's block types: each one's grid, and its bytes in both directions.

A block holds 32 or 256 weights of one row. Its *fields* are the codes, the scales and the offsets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quant.solver import Scheme, Storage
from quant.solver.storage import Multiples
from quant_kernels import Codebook, PackedWeight

Where = Callable[[Tensor], tuple[Tensor, Tensor]]  # from a value's index to a byte and a shift


@dataclass(frozen=True)
class Bits:
    """`count` bits of each value of a field, from bit `low` on, and their place in the block."""

    field: str  # "codes", "scales" or "offsets"
    low: int
    count: int
    start: int  # the first byte
    where: Where
    values: range | None = None  # those that lie here, if not all


def _interleaved(run: int, bits: int) -> Where:
    """Runs of `run` values share `run` bytes, each in the next `bits` bits, until they are full."""
    span = run * 8 // bits
    return lambda i: (i // span * run + i % run, i % span // run * bits)


def _at(shift: int) -> Where:
    """Each value has a byte, and starts at bit `shift` of it."""
    return lambda i: (i, torch.full_like(i, shift))


_BYTES = _interleaved(1, 8)


@dataclass(frozen=True)
class BlockType:
    name: str
    scheme: Scheme
    size: int  # in bytes
    halves: Sequence[int]  # where the float16 scale and offset lie; a super-block's in K-quants
    bits: Sequence[Bits]
    code_flip: int = 0  # signed bytes differ from unsigned codes in their top bit
    scale_bias: int = 0  # what the file adds to each group's integer scale

    @property
    def length(self) -> int:
        """The weights in a block."""
        return 256 if self.scheme.storage.has_super_blocks else 32

    def _places(self, bits: Bits) -> tuple[Tensor, Tensor, Tensor]:
        """The indices of the values that `bits` covers, and the byte and the shift of each."""
        count = self.length if bits.field == "codes" else self.length // self.scheme.group_size
        values = torch.tensor(bits.values or range(count))
        places, shifts = bits.where(values - values[0])
        return values, bits.start + places, shifts.byte()

    def encode(self, weight: PackedWeight) -> Tensor:
        """Each row's blocks in turn: uint8 [outputs, bytes]."""
        blocks = weight.outputs * weight.inputs // self.length
        scales = weight.scales.T.float().reshape(blocks, -1)
        offsets = scales * weight.zeros().T.reshape(blocks, -1)
        fields = {"codes": weight.codes().T.reshape(blocks, -1) ^ self.code_flip}
        if weight.units is None:
            halves = torch.cat([scales, -offsets], dim=1).half()
        else:
            halves = weight.units.reshape(blocks, -1, 2)[:, 0]
            fields["scales"] = ((scales / halves[:, :1]).round() + self.scale_bias).int().byte()
            fields["offsets"] = (offsets / halves[:, 1:]).round().int().byte()
        data = torch.zeros(blocks, self.size, dtype=torch.uint8)
        for index, start in enumerate(self.halves):
            data[:, start : start + 2] = halves[:, index, None].contiguous().view(torch.uint8)
        for bits in self.bits:
            values, places, shifts = self._places(bits)
            part = (fields[bits.field][:, values] >> bits.low) & (2**bits.count - 1)
            data.index_add_(1, places, part << shifts)
        return data.view(weight.outputs, -1)

    def decode(self, data: Tensor) -> PackedWeight:
        """The inverse of `encode`."""
        scheme = self.scheme
        outputs = len(data)
        blocks = data.reshape(-1, self.size)
        fields = self._fields(blocks)
        # With a single float16, it is read twice, and the second goes unused.
        pairs = [blocks[:, start : start + 2] for start in (self.halves[0], self.halves[-1])]
        halves = torch.cat(pairs, dim=1).view(torch.half).float()
        if scheme.storage.has_super_blocks:
            scales = halves[:, :1] * (fields["scales"].view(torch.int8) - self.scale_bias)
            offsets = halves[:, 1:] * fields["offsets"]
            per_group = halves.repeat_interleave(scheme.storage.super_block_groups, dim=0)
            units = per_group.view(outputs, -1, 2)
        else:
            scales = halves[:, :1]
            offsets = -halves[:, 1:]
            units = None
        codes = fields["codes"] ^ self.code_flip
        if scheme.symmetric:
            zeros = torch.full_like(scales, scheme.middle)
        else:  # a scale of 0 leaves only the offset
            codes = codes * (scales != 0).repeat_interleave(scheme.group_size, dim=1)
            scales = scales.where(scales != 0, 1.0)
            zeros = offsets / scales
        codes, scales, zeros = (each.reshape(outputs, -1) for each in (codes, scales, zeros))
        g_idx = scheme.groups(codes.shape[1])
        how = scheme.bits, units, scheme.codebook
        return PackedWeight.from_codes(codes, scales, zeros, g_idx, *how)

    def _fields(self, blocks: Tensor) -> dict[str, Tensor]:
        """From uint8 [blocks, bytes], each field as uint8 [blocks, values]."""
        groups = self.length // self.scheme.group_size
        counts = {"codes": self.length, "scales": groups, "offsets": groups}
        fields = {name: blocks.new_zeros(len(blocks), count) for name, count in counts.items()}
        for bits in self.bits:
            values, places, shifts = self._places(bits)
            part = (blocks[:, places] >> shifts) & (2**bits.count - 1)
            fields[bits.field].index_add_(1, values, part << bits.low)
        return fields


def _plain(bits: int) -> Scheme:
    return Scheme(bits, 32, True, Storage(signed=True))


def _with_offset(bits: int) -> Scheme:
    return Scheme(bits, 32, False, Storage(offsets=True))


def _k_quant(bits: int, group: int, symmetric: bool, most: int) -> Scheme:
    storage = Multiples(signed=symmetric, offsets=not symmetric, most=most, shared=256 // group)
    return Scheme(bits, group, symmetric, storage)


def _nibbles(start: int, run: int = 16) -> Bits:
    return Bits("codes", 0, 4, start, _interleaved(run, 4))


def _fifth_bits(start: int) -> Bits:
    return Bits("codes", 4, 1, start, _interleaved(1, 1))


_FIRST, _LAST = range(4), range(4, 8)  # of the eight groups of q4_k and q5_k
_Q2_K = [
    Bits("scales", 0, 4, 0, _at(0)),
    Bits("offsets", 0, 4, 0, _at(4)),
    Bits("codes", 0, 2, 16, _interleaved(32, 2)),
]
_Q3_K = [
    Bits("codes", 2, 1, 0, _interleaved(32, 1)),
    Bits("codes", 0, 2, 32, _interleaved(32, 2)),
    Bits("scales", 0, 4, 96, _interleaved(8, 4)),
    Bits("scales", 4, 2, 104, _interleaved(4, 2)),
]
_SIX_BIT_GRIDS = [
    Bits("scales", 0, 6, 4, _at(0), _FIRST),
    Bits("offsets", 0, 6, 8, _at(0), _FIRST),
    Bits("scales", 0, 4, 12, _at(0), _LAST),
    Bits("offsets", 0, 4, 12, _at(4), _LAST),
    Bits("scales", 4, 2, 4, _at(6), _LAST),
    Bits("offsets", 4, 2, 8, _at(6), _LAST),
]
_Q4_K = [*_SIX_BIT_GRIDS, _nibbles(16, 32)]
_Q5_K = [*_SIX_BIT_GRIDS, Bits("codes", 4, 1, 16, _interleaved(32, 1)), _nibbles(48, 32)]
_Q6_K = [
    _nibbles(0, 64),
    Bits("codes", 4, 2, 128, _interleaved(32, 2)),
    Bits("scales", 0, 8, 192, _BYTES),
]
_IQ4_XS = [
    Bits("scales", 4, 2, 2, _interleaved(1, 2)),
    Bits("scales", 0, 4, 4, _interleaved(1, 4)),
    _nibbles(8),
]
# Finer near 0, where most weights lie. One side is longer, so the sign of a scale matters.
_IQ4 = Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_TYPES = (
    BlockType("q4_0", _plain(4), 18, [0], [_nibbles(2)]),
    BlockType("q4_1", _with_offset(4), 20, [0, 2], [_nibbles(4)]),
    BlockType("q5_0", _plain(5), 22, [0], [_nibbles(6), _fifth_bits(2)]),
    BlockType("q5_1", _with_offset(5), 24, [0, 2], [_nibbles(8), _fifth_bits(4)]),
    BlockType("q8_0", _plain(8), 34, [0], [Bits("codes", 0, 8, 2, _BYTES)], code_flip=128),
    BlockType("q2_k", _k_quant(2, 16, False, 15), 84, [80, 82], _Q2_K),
    BlockType("q3_k", _k_quant(3, 16, True, 31), 110, [108], _Q3_K, scale_bias=32),
    BlockType("q4_k", _k_quant(4, 32, False, 63), 144, [0, 2], _Q4_K),
    BlockType("q5_k", _k_quant(5, 32, False, 63), 176, [0, 2], _Q5_K),
    BlockType("q6_k", _k_quant(6, 16, True, 127), 210, [208], _Q6_K),
    BlockType("iq4_nl", replace(_plain(4), codebook=_IQ4), 18, [0], [_nibbles(2)]),
    BlockType(
        "iq4_xs", replace(_k_quant(4, 32, True, 31), codebook=_IQ4), 136, [0], _IQ4_XS, 0, 32
    ),
)
TYPES = {kind.name: kind for kind in _TYPES}
BY_SCHEME = {kind.scheme: kind for kind in _TYPES}
