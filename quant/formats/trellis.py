"""Trellis codes in EXL3's tensors, with no padding. `quant_kernels.trellis` has the layout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.formats.base import Contents, Format, Headers, InvalidCheckpoint, Shape, TensorSpecs
from quant.model import ModelSpec
from quant.model.quantization import Settings
from quant.solver import Scheme, Trellis
from quant_kernels import TrellisWeight
from quant_kernels.trellis import TILE

VERSION = 1  # of the format; it goes up when an earlier reader would misread a file


class TrellisFormat(Format):
    targets = ("trellis",)
    method = "trellis"
    suffixes = ("trellis", "suh", "svh")
    bit_widths = (2, 3, 4, 5, 6, 7, 8)
    multiple: ClassVar[int] = TILE  # of a stored matrix's sides

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        return Trellis(bits=bits, multiple=self.multiple).scheme()

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            return None
        if name == model.embedding_name:
            return "a trellis cannot look up single rows. Leave embedding_bits unset."
        outputs, inputs = model.shapes[name]
        if outputs % TILE or inputs % TILE:
            local = name.rpartition(".")[2]
            remedy = "Leave head_bits unset" if name == model.head_name else f"Add skip={local}"
            return f"a trellis needs multiples of {TILE}, not {outputs} × {inputs}. {remedy}."
        return None

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        outputs, inputs = (side + -side % self.multiple for side in shape)
        return {
            "trellis": ((inputs // TILE, outputs // TILE, 16 * scheme.bits), torch.int16),
            "suh": ((inputs,), torch.float16),
            "svh": ((outputs,), torch.float16),
        }

    def encode(self, weight: TrellisWeight, scheme: Scheme) -> dict[str, Tensor]:
        return weight.tensors()

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> TrellisWeight:
        return TrellisWeight(tensors["trellis"], tensors["suh"], tensors["svh"], *shape)

    def settings(self, contents: Contents) -> dict[str, Any]:
        return {
            "quant_method": self.method,
            "version": VERSION,
            "bits": contents.default.bits,
            "codebook": "mul1",
            "meta": contents.details,
        }

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        if (version := settings.get("version")) != VERSION:
            raise Refusal(
                f"Cannot load {folder}: its trellis format has version {version}, and this release "
                f"reads version {VERSION}. Upgrade quant, or restore its config.json."
            )
        return cls(cls.targets[0])

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        if "trellis" not in stored:
            raise InvalidCheckpoint(f"{name}.trellis is missing", "missing_tensor")
        for bits in self.bit_widths:
            if stored["trellis"].shape[-1:] == (16 * bits,):
                return self.grid(bits, -1, True)
        raise InvalidCheckpoint(f"{name}.trellis has the shape of no bit-width", "damaged_tensor")
