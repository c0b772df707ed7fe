"""Trellis codes: the codebook, a matrix that is quantized with it, and the sweep that rounds to it.

Rounding one weight at a time wastes about 0.8 bits per weight against the rate-distortion bound. A
trellis rounds 256 together and wastes about 0.1, if they look like independent Gaussians, which
transform.py sees to. `quant_kernels.trellis` describes the code.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from quant.solver.grid import Quantized, Scheme
from quant.solver.problem import Problem
from quant.solver.rounding import Columns, Rounding
from quant.solver.strips import row_spans, runs
from quant_kernels import Codebook, TrellisWeight, trellis, viterbi
from quant_kernels.trellis import TILE, hadamard

# By bit-width: the factor on the codebook for weights of variance 1, and the squared error that
# this leaves on Gaussians. The codebook ends at ±3.5, which matters more with more bits.
SCALES = {2: 1.06, 3: 1.10, 4: 1.14, 5: 1.18, 6: 1.22, 7: 1.28, 8: 1.36}
DISTORTIONS = {2: 0.069, 3: 0.0176, 4: 0.0045, 5: 1.17e-3, 6: 3.0e-4, 7: 7.9e-5, 8: 2.1e-5}


@dataclass(frozen=True)
class Trellis(Codebook):
    """A codebook whose level for a weight depends on the codes before it in its 16 × 16 tile."""

    tile = TILE
    bits: int = field(kw_only=True)
    multiple: int = TILE  # the format pads both sides of a matrix to a multiple of this

    @property
    def has_kernels(self) -> bool:
        return type(self) is Trellis

    @property
    def ring_words(self) -> int:
        """The 16-bit words of a tile, which are 16 times its bit-width."""
        return 16 * self.bits

    def scheme(self) -> Scheme:
        return Scheme(self.bits, -1, True, codebook=self)

    def padded(self, length: int) -> int:
        return -(-length // self.multiple) * self.multiple

    def encode(
        self, values: Tensor, top: int = 0, overwrite: bool = False, backend: str = "auto"
    ) -> Tensor:
        """The codes, in uint8 [m, n], that are nearest to `values` [m, n]."""
        rings, table = trellis.to_rings(values), trellis.state_values(values.device)
        codes = viterbi.search(rings.flatten(0, 1), table, self.bits, backend)
        return trellis.from_rings(codes.view(rings.shape))

    def decode(self, codes: Tensor) -> Tensor:
        states = trellis.states_of(trellis.to_rings(codes), self.bits)
        return trellis.from_rings(trellis.state_values(codes.device)[states])


@dataclass(frozen=True, kw_only=True)
class TrellisQuantized(Quantized):
    """Q = diag(scales) · H · V · H · diag(input_scales), where V [m, n] are the codes' levels.

    It has one group and no zero point. While it is solved, its inputs are in the transformed basis:
    then it has no `input_scales`, and only the H on the left.
    """

    codebook: Trellis
    row_multiple: int = field()  # the size of that H's blocks; rows can be taken apart only between
    input_scales: Tensor | None = None  # float32 [n]
    unpadded: tuple[int, int] | None = None

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, **fields: Any) -> "TrellisQuantized":
        """`scales` is [m, 1]."""
        groups = codes.new_zeros(codes.shape[1], dtype=torch.int64)
        return cls(codes, scales, torch.zeros_like(scales), groups, **fields)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.unpadded or self.codes.shape

    def steps(self) -> Tensor:
        rows = hadamard(self.codebook.decode(self.codes), -2, self.row_multiple)
        return rows if self.input_scales is None else hadamard(rows) * self.input_scales

    def rescaled(self, factors: Tensor, scheme: Scheme) -> "TrellisQuantized":
        return self.scaled(factors)

    def scaled(self, rows: Tensor, columns: Tensor | None = None) -> "TrellisQuantized":
        """With its `rows` [m, 1] and `columns` [n] times these factors, as float16 can hold that.
        The factors may leave out the padding."""

        def times(scales: Tensor, factors: Tensor) -> Tensor:
            return (
                torch.cat([scales[: len(factors)] * factors, scales[len(factors) :]]).half().float()
            )

        inputs = self.input_scales
        inputs = inputs if inputs is None or columns is None else times(inputs, columns)
        return replace(self, scales=times(self.scales, rows), input_scales=inputs)

    def pack(self, bits: int) -> TrellisWeight:  # type: ignore[override]
        assert self.input_scales is not None
        spans = row_spans(self.codes, multiple=TILE)
        words = [trellis.pack_rings(trellis.to_rings(self.codes[rows]), bits) for rows in spans]
        scales = self.input_scales.half(), self.scales.half().flatten()
        return TrellisWeight(torch.cat(words, 1), *scales, *self.shape)

    @classmethod
    def from_packed(cls, packed: TrellisWeight, codebook: Trellis) -> "TrellisQuantized":
        words = packed.trellis.split(max(1, 2**17 // len(packed.suh)), 1)
        return cls.of(
            torch.cat([trellis.from_rings(trellis.unpack_rings(each)) for each in words]),
            packed.svh.float()[:, None],
            codebook=codebook,
            row_multiple=trellis.hadamard_size(len(packed.svh)),
            input_scales=packed.suh.float(),
            unpadded=(packed.outputs, packed.inputs),
        )


@dataclass(frozen=True)
class ViterbiSweep(Rounding):
    """GPTQ's sweep, 16 columns at a time (BlockLDLQ), with a Viterbi search for each tile.

    The columns J are rounded at u = T_J + (T − Q)_{<J} A_{<J,J} (I + A_JJ)⁻¹.
    """

    needs_hessian, supports_codebooks = False, True

    def round(self, problem: Problem) -> Quantized:
        codebook, (rows, inputs) = problem.scheme.codebook, problem.target.shape
        if not isinstance(codebook, Trellis):
            raise ValueError("ViterbiSweep needs a scheme whose codebook is a Trellis.")
        columns = Columns(problem)
        for span in runs(0, inputs, TILE):
            block = columns.block(span)
            codes = codebook.encode(columns.updated(span).T, backend=problem.backend)
            block.codes.copy_(codes.T)
            torch.sub(block.target, codebook.decode(codes).T, out=block.errors)
        ones, codes = problem.target.new_ones(rows, 1), problem.curvature.as_rows(columns.codes)
        return Quantized(
            codes, ones, 0 * ones, problem.scheme.groups(inputs, codes.device), None, codebook
        )
