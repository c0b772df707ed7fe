"""Dense bit packing: code i takes bits i·b to i·b+b-1 of a little-endian stream of int32 words."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from quant_kernels.codebook import UNIFORM, Codebook

WIDTHS = (2, 3, 4, 8)  # the kernels' bit-widths; 5 and 6 bits are repacked as 8 for them
_ALL = slice(None)


def word_count(codes: int, bits: int) -> int:
    """The int32 words that `codes` codes fill."""
    return -(-codes * bits // 32)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Integer codes [K, N] in [0, 2^bits) to int32 words [ceil(K·bits/32), N], packed along K."""
    count, columns = codes.shape
    codes = F.pad(codes, (0, 0, 0, -count % 32)) if count % 32 else codes
    runs = codes.reshape(-1, 32, columns)  # 32 codes fill `bits` words
    words = torch.empty(len(runs), bits, columns, dtype=torch.int32, device=codes.device)
    shifts = torch.arange(0, 32 * bits, bits, dtype=torch.int32, device=codes.device)[:, None] % 32
    for word in range(bits):
        first, end = -(-32 * word // bits), -(-32 * (word + 1) // bits)  # codes that start in it
        fields = runs[:, first:end].int() << shifts[first:end]
        words[:, word] = fields.sum(1, dtype=torch.int32)  # no two fields overlap
        if spilled := first * bits - 32 * word:
            words[:, word] |= runs[:, first - 1].int() >> (bits - spilled)
    return words.flatten(0, 1)[: word_count(count, bits)]


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `pack`: int32 words [ceil(count·bits/32), N] to uint8 codes [count, N]."""
    columns = words.shape[1]
    runs = F.pad(words, (0, 0, 0, -len(words) % bits)).reshape(-1, bits, columns)
    codes = torch.empty(len(runs), 32, columns, dtype=torch.uint8, device=words.device)
    for position in range(32):
        word, shift = divmod(position * bits, 32)
        here = min(bits, 32 - shift)
        code = (runs[:, word] >> shift) & (2**here - 1)
        if here < bits:
            code |= (runs[:, word + 1] << here) & (2**bits - 1)
        codes[:, position] = code
    return codes.flatten(0, 1)[:count]


def _pick(words: Tensor, bits: int, positions: Tensor) -> Tensor:
    """`unpack(words, ...)[positions]` in int32, without unpacking the rest."""
    first = positions.int() * bits
    word, shift = first >> 5, (first & 31)[:, None]
    codes = words[word] >> shift
    if 32 % bits:  # a code may end in the next word
        here = (32 - shift).clamp(max=bits)
        codes = codes & ((1 << here) - 1) | words[(word + 1).clamp(max=len(words) - 1)] << here
    return codes & (2**bits - 1)


@dataclass(frozen=True)
class PackedWeight:
    """A matrix of N outputs and K inputs in G groups, laid out as GPTQ checkpoints hold it.

    W[n, k] = scales[g, n] · (levels[code[k, n]] − zero[g, n]), with g = g_idx[k]. Other formats
    have grids that GPTQ cannot hold. Their `scales`, or their `qzeros` [G, N], are float32 here.
    """

    qweight: Tensor  # int32 [ceil(K·bits/32), N]
    qzeros: Tensor  # int32 [G, ceil(N·bits/32)]: the zero points themselves, with no offset
    scales: Tensor  # float16 [G, N]
    g_idx: Tensor  # int32 [K]
    bits: int
    units: Tensor | None = None  # float16 [N, G, 2]: super-block scales, if the format has any
    codebook: Codebook = UNIFORM

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor,
        g_idx: Tensor,
        bits: int,
        units: Tensor | None = None,
        codebook: Codebook = UNIFORM,
    ) -> "PackedWeight":
        """Pack codes [N, K] with their scales and zero points [N, G] and each input's group [K]."""
        words = pack(codes.T.contiguous(), bits)
        bare = cls(words, zeros, scales, g_idx.int().clone(), bits, codebook=codebook)
        return bare.with_grids(scales, zeros, units)

    def with_grids(self, scales: Tensor, zeros: Tensor, units: Tensor | None) -> "PackedWeight":
        """The same codes on other grids [N, G], each held as compactly as is exact."""
        is_whole = bool((zeros == zeros.int().clamp(0, 2**self.bits - 1)).all())
        is_half = bool((scales == scales.half().float()).all())
        return replace(
            self,
            qzeros=(pack(zeros, self.bits) if is_whole else zeros.float()).T.contiguous(),
            scales=(scales.half() if is_half else scales.float()).T.contiguous(),
            units=None if units is None else units.half().contiguous(),
        )

    def for_kernels(self) -> "PackedWeight":
        """The same matrix at a bit-width that the kernels take. With a table they take any."""
        if self.bits in WIDTHS or not self.codebook.is_uniform:
            return self
        runs = ((run.codes().T, run.scales.T, run.zeros().T) for run in self.row_runs())
        return self.join([self.from_codes(*run, self.g_idx, 8) for run in runs])

    @staticmethod
    def run_length(inputs: int) -> int:
        """How many rows to unpack at once: few enough for memory, with whole words of zeros."""
        return 32 * max(1, 2**17 // inputs)

    def row_runs(self, times: int = 1) -> Iterator["PackedWeight"]:
        """The matrix, `times` × `run_length` rows at a time."""
        length = times * self.run_length(self.inputs)
        words = length if self.qzeros.is_floating_point() else word_count(length, self.bits)
        for number, zeros in enumerate(self.qzeros.split(words, 1)):
            rows = slice(number * length, (number + 1) * length)
            units = None if self.units is None else self.units[rows]
            qweight, scales = self.qweight[:, rows], self.scales[:, rows]
            yield replace(self, qweight=qweight, qzeros=zeros, scales=scales, units=units)

    @classmethod
    def join(cls, runs: "list[PackedWeight]") -> "PackedWeight":
        """The rows of each run in turn."""
        if len(runs) == 1:
            return runs[0]
        whole = replace(runs[0], qweight=torch.cat([run.qweight for run in runs], dim=1))
        units = [run.units for run in runs if run.units is not None]
        scales = torch.cat([run.scales.T for run in runs])
        zeros = torch.cat([run.zeros().T for run in runs])
        return whole.with_grids(scales, zeros, torch.cat(units) if units else None)

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    def to(self, device: torch.device) -> "PackedWeight":
        moved: dict[str, Any] = {name: each.to(device) for name, each in self.tensors().items()}
        return replace(self, **moved)

    @property
    def inputs(self) -> int:
        return len(self.g_idx)

    @property
    def outputs(self) -> int:
        return self.scales.shape[1]

    def codes(self, rows: Tensor | slice = _ALL) -> Tensor:
        """The codes in uint8 [K, N], or those of some rows of W."""
        return unpack(self.qweight[:, rows], self.bits, self.inputs)

    def zeros(self) -> Tensor:
        """The zero points, in uint8 or float32 [G, N]."""
        if self.qzeros.is_floating_point():
            return self.qzeros
        return unpack(self.qzeros.T, self.bits, self.outputs).T

    def dequantize(self, rows: Tensor | slice = _ALL) -> Tensor:
        """The matrix itself, or some of its rows, in float32 [N, K]."""
        return self._decode(self.codes(rows), self.zeros()[:, rows], self.scales[:, rows])

    def look_up(self, rows: Tensor) -> Tensor:
        """`dequantize(rows)` for an embedding: in few operations, whose cost ignores its size."""
        inputs = torch.arange(self.inputs, device=rows.device)
        codes = _pick(self.qweight[:, rows], self.bits, inputs)
        if self.qzeros.is_floating_point():
            zeros = self.qzeros[:, rows]
        else:
            zeros = _pick(self.qzeros.T, self.bits, rows).T
        return self._decode(codes, zeros, self.scales[:, rows])

    def _decode(self, codes: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
        """The float32 weights [N, K] for codes [K, N] and their grids [G, N]."""
        return ((self.codebook.decode(codes).float() - zeros[self.g_idx]) * scales[self.g_idx]).T
