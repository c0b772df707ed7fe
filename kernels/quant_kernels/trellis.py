"""Trellis-coded matrices, laid out as EXL3 holds them.

Wᵀ = diag(suh) · H · V · H · diag(svh), where H is block-diagonal with Hadamard blocks. Each 16 × 16
tile of V [K, N] is one *ring* of 256·b bits. Position i of a ring has a *code*, which is its own b
bits, and a *state*, which is the 16 bits that end with those. A hash of the state gives its value.

Other tools also use two older hashes, and a half-integer b: codes of ⌊b⌋ and ⌈b⌉ bits in turn.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

TILE, RING = 16, 256
STATE_BITS = 16
MUL1 = 0x83DCD12D  # the multiplier of the codebook that we write
MCG = 0xCBAC1FED  # that of an older one
MARKERS = {"mul1": MUL1, "mcg": MCG}  # the tensors that name a codebook; "3inst" has none
STEP, SHIFT = 887 / 2**17, -10.3828125  # float16s: a value is (byte sum + 1024) · STEP + SHIFT
HADAMARD = 128  # the size of a Hadamard block, on an axis whose length it divides


@cache
def state_values(device: torch.device, codebook: str = "mul1") -> Tensor:
    """The value of each state, in float32 [65536]. They are close to normal, and mul1's standard.

    The older codebooks fix some bits of the hash, and add its two halves as float16s.
    """
    states = torch.arange(2**STATE_BITS, device=device)
    if codebook == "mul1":
        sums = torch.stack([(states * MUL1 >> shift) & 255 for shift in (0, 8, 16, 24)]).sum(0)
        return (sums + 1024).float() * STEP + SHIFT
    factor, term = {"mcg": (MCG, 0), "3inst": (89226354, 64248484)}[codebook]
    hashes = (states * factor + term) & 0x8FFF8FFF ^ 0x3B603B60
    return hashes.int().view(torch.float16).view(-1, 2).float().sum(1)


def states_of(codes: Tensor, bits: int, state_bits: int = STATE_BITS) -> Tensor:
    """The states, in int32 [..., length], of rings with these `codes` [..., length]."""
    states, known = codes.int(), 1  # how many codes each holds so far
    while known * bits < state_bits:
        states = states | states.roll(known, -1) << known * bits
        known *= 2
    return states & (2**state_bits - 1)


def to_rings(matrix: Tensor) -> Tensor:
    """[N, K] as [K/16, N/16, 256], with each tile's positions in a tensor core's order.

    Position 32a + 8b + 4c + 2d + e is output 8c + a and input 8d + 2b + e.
    """
    tiles = matrix.reshape(len(matrix) // TILE, 2, 8, matrix.shape[1] // TILE, 2, 4, 2)
    return tiles.permute(3, 0, 2, 5, 1, 4, 6).flatten(2)


def from_rings(rings: Tensor) -> Tensor:
    """The inverse of `to_rings`."""
    tiles = rings.unflatten(2, (8, 4, 2, 2, 2)).permute(1, 4, 2, 0, 5, 3, 6)
    return tiles.reshape(TILE * rings.shape[1], TILE * len(rings))


def pack_rings(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [..., 256] as int16 [..., 16·bits]: 32-bit words, each filled from its top."""
    eights = codes.unflatten(-1, (-1, 8)).long()  # eight codes fill `bits` bytes
    joined = (eights << _shifts(8, bits, codes.device)).sum(-1, keepdim=True)
    stream = (joined >> _shifts(bits, 8, codes.device)).to(torch.uint8).flatten(-2)
    return stream.unflatten(-1, (-1, 4)).flip(-1).flatten(-2).view(torch.int16)


def unpack_rings(words: Tensor) -> Tensor:
    """The inverse of `pack_rings`."""
    bits = words.shape[-1] // 16
    stream = words.contiguous().view(torch.uint8).unflatten(-1, (-1, 4)).flip(-1).flatten(-2)
    runs = stream.unflatten(-1, (-1, bits)).long() << _shifts(bits, 8, words.device)
    codes = runs.sum(-1, keepdim=True) >> _shifts(8, bits, words.device)
    return codes.to(torch.uint8).flatten(-2) & (2**bits - 1)


def stored_states(words: Tensor) -> Tensor:
    """The states, in int32 [..., 256], of packed rings [..., 16·b], for any b."""
    count = words.shape[-1]
    halves = words.unflatten(-1, (-1, 2)).flip(-1).flatten(-2).int()  # in the order of the stream
    pairs = halves << 16 | halves.roll(-1, -1) & 0xFFFF
    starts = torch.arange(1, RING + 1, device=words.device) * count // 16 - STATE_BITS
    return pairs[..., starts // 16] >> (16 - starts % 16).int() & 0xFFFF


def _shifts(count: int, bits: int, device: torch.device) -> Tensor:
    """Of `count` fields of so many bits, the first at the top."""
    return torch.arange((count - 1) * bits, -1, -bits, device=device)


def hadamard_size(length: int) -> int:
    return math.gcd(length, HADAMARD)


@cache
def _sylvester(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # autograd may save it later
        matrix = torch.ones(1, 1)
        while len(matrix) < size:
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
        return (matrix / math.sqrt(size)).to(device)


def hadamard(x: Tensor, dim: int = -1, size: int | None = None) -> Tensor:
    """The orthonormal Hadamard transform of float32 `x` along its last dimension or, for -2, the
    one before. It is its own inverse. The blocks have `size`, by default the largest that fits."""
    size = size or hadamard_size(x.shape[dim])
    blocks, matrix = x.unflatten(dim, (-1, size)), _sylvester(size, x.device)
    return (blocks @ matrix if dim == -1 else matrix @ blocks).flatten(dim - 1, dim)


@dataclass(frozen=True)
class TrellisWeight:
    """A matrix of `outputs` × `inputs`, which the tensors hold padded to N × K."""

    trellis: Tensor  # int16 [K/16, N/16, 16·bits]
    suh: Tensor  # float16 [K]: a signed scale for each input
    svh: Tensor  # float16 [N]: and for each output
    outputs: int
    inputs: int
    codebook: str = field(default="mul1", kw_only=True)  # or "mcg" or "3inst"

    @property
    def bits(self) -> int:
        """Rounded down, if it is a half-integer."""
        return self.trellis.shape[2] // 16

    @property
    def has_kernels(self) -> bool:
        """Whether the native and Triton kernels serve it: mul1, at 2 to 8 whole bits."""
        return self.codebook == "mul1" and self.trellis.shape[2] in range(32, 129, 16)

    def tensors(self) -> dict[str, Tensor]:
        return {"trellis": self.trellis, "suh": self.suh, "svh": self.svh}

    def to(self, device: torch.device) -> "TrellisWeight":
        moved: dict[str, Any] = {name: each.to(device) for name, each in self.tensors().items()}
        return replace(self, **moved)

    def values(self, rows: slice = slice(None)) -> Tensor:
        """Vᵀ in float32 [N, K], or whole tiles of its rows."""
        start, stop, _ = rows.indices(len(self.svh))
        states = stored_states(self.trellis[:, start // TILE : stop // TILE])
        return from_rings(state_values(states.device, self.codebook)[states])

    def dequantized_runs(self) -> Iterator[Tensor]:
        """The rows of W in float32 [rows, inputs], few enough at a time to take little memory."""
        size = hadamard_size(len(self.svh))
        weights = 2**24 if self.suh.is_cuda else 2**20  # on a GPU, launches cost more than memory
        length = HADAMARD * max(1, weights // HADAMARD // len(self.suh))
        for start in range(0, self.outputs, length):
            rows = slice(start, start + length)
            rotated = hadamard(hadamard(self.values(rows), -2, size))
            yield (rotated * self.suh * self.svh[rows, None])[: self.outputs - start, : self.inputs]

    def dequantize(self) -> Tensor:
        """W in float32 [outputs, inputs]."""
        return torch.cat(list(self.dequantized_runs()))
