"""Dense bit packing: code i takes bits i·b to i·b+b-1 of a little-endian stream of int32 words."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

WIDTHS = (2, 3, 4, 8)
_ALL = slice(None)


def word_count(codes: int, bits: int) -> int:
    """The int32 words that `codes` codes fill."""
    return -(-codes * bits // 32)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Integer codes [K, N] in [0, 2^bits) to int32 words [ceil(K·bits/32), N], packed along K."""
    count, width = codes.shape
    codes = F.pad(codes, (0, 0, 0, -count % 32)) if count % 32 else codes
    runs = codes.reshape(-1, 32, width)  # 32 codes fill `bits` words
    words = torch.zeros(len(runs), bits, width, dtype=torch.int32, device=codes.device)
    for position in range(32):
        word, shift = divmod(position * bits, 32)
        code = runs[:, position].int()
        words[:, word] |= code << shift
        if shift + bits > 32:
            words[:, word + 1] |= code >> (32 - shift)
    return words.flatten(0, 1)[: word_count(count, bits)]


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The inverse of `pack`: int32 words [ceil(count·bits/32), N] to uint8 codes [count, N]."""
    width = words.shape[1]
    runs = F.pad(words, (0, 0, 0, -len(words) % bits)).reshape(-1, bits, width)
    codes = torch.empty(len(runs), 32, width, dtype=torch.uint8, device=words.device)
    for position in range(32):
        word, shift = divmod(position * bits, 32)
        here = min(bits, 32 - shift)
        code = (runs[:, word] >> shift) & (2**here - 1)
        if here < bits:
            code |= (runs[:, word + 1] << here) & (2**bits - 1)
        codes[:, position] = code
    return codes.flatten(0, 1)[:count]


@dataclass(frozen=True)
class PackedWeight:
    """A matrix of N outputs and K inputs in G groups, laid out as GPTQ checkpoints hold it.

    W[n, k] = scales[g, n] · (code[k, n] − zero[g, n]), with g = g_idx[k].
    """

    qweight: Tensor  # int32 [ceil(K·bits/32), N]
    qzeros: Tensor  # int32 [G, ceil(N·bits/32)]: the zero points themselves, with no offset
    scales: Tensor  # float16 [G, N]
    g_idx: Tensor  # int32 [K]
    bits: int

    @classmethod
    def from_codes(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor, g_idx: Tensor, bits: int
    ) -> "PackedWeight":
        """Pack codes [N, K] with their scales and zeros [N, G] and each input's group [K]."""
        return cls(
            pack(codes.T.contiguous(), bits),
            pack(zeros, bits).T.contiguous(),
            scales.T.half().contiguous(),
            g_idx.int().clone(),
            bits,
        )

    @property
    def inputs(self) -> int:
        return len(self.g_idx)

    @property
    def outputs(self) -> int:
        return self.scales.shape[1]

    def codes(self, rows: Tensor | slice = _ALL) -> Tensor:
        """uint8 [K, N], or the part of it that holds some rows of W."""
        return unpack(self.qweight[:, rows], self.bits, self.inputs)

    def zeros(self) -> Tensor:
        """uint8 [G, N]."""
        return unpack(self.qzeros.T, self.bits, self.outputs).T

    def dequantize(self, rows: Tensor | slice = _ALL) -> Tensor:
        """The matrix itself, or some of its rows, in float32 [N, K]."""
        group, codes = self.g_idx.long(), self.codes(rows)
        return ((codes.float() - self.zeros()[:, rows][group]) * self.scales[:, rows][group]).T
