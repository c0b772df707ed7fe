"""Trellis codes in EXL3's tensors, with no padding. `quant_kernels.trellis` has the layout."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.formats.base import Contents, Format, Headers, InvalidCheckpoint, Shape, TensorSpecs
from quant.model import ModelSpec, TensorStore
from quant.model.joined import name_apart
from quant.model.kinds import WrongKind
from quant.model.quantization import Settings
from quant.solver import Scheme, Trellis
from quant_kernels import TrellisWeight
from quant_kernels.trellis import TILE

VERSION = 1  # of the format; it goes up when an earlier reader would misread a file


@dataclass(frozen=True, kw_only=True)
class OtherTrellis(Trellis):
    """One that only other tools write. It is read, but has neither a search nor fast kernels."""

    name: str  # of its codebook
    is_half: bool  # whether it has half a bit more than `bits`

    @property
    def ring_words(self) -> int:
        return 16 * self.bits + 8 * self.is_half

    def __str__(self) -> str:
        return f"a {self.bits + self.is_half / 2:g}-bit trellis with the {self.name} codebook"


def codebook_name(scheme: Scheme) -> str:
    return scheme.codebook.name if isinstance(scheme.codebook, OtherTrellis) else "mul1"


def ring_words(scheme: Scheme) -> int:
    codebook = scheme.codebook
    return codebook.ring_words if isinstance(codebook, Trellis) else 16 * scheme.bits


class TrellisFormat(Format):
    targets: ClassVar[tuple[str, ...]] = ("trellis",)
    method = "trellis"
    suffixes: ClassVar[tuple[str, ...]] = ("trellis", "suh", "svh")
    bit_widths = (2, 3, 4, 5, 6, 7, 8)
    multiple: ClassVar[int] = TILE  # of a stored matrix's sides
    pads: ClassVar[bool] = False  # whether it takes matrices whose sides are no such multiples

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        return Trellis(bits=bits, multiple=self.multiple).scheme()

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            return None
        if name == model.embedding_name:
            return "a trellis cannot look up single rows. Leave embedding_bits unset."
        if self.pads or _is_tiled(shape := model.shapes[name]):
            return None
        problem = f"a trellis needs multiples of {TILE}, not {shape[0]} × {shape[1]}"
        return f"{problem}. Use target=exl3, which pads them{_way_round(model, name)}."

    def padded(self, shape: Shape) -> Shape:
        outputs, inputs = (side + -side % self.multiple for side in shape)
        return outputs, inputs

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        outputs, inputs = self.padded(shape)
        return {
            "trellis": ((inputs // TILE, outputs // TILE, ring_words(scheme)), torch.int16),
            "suh": ((inputs,), torch.float16),
            "svh": ((outputs,), torch.float16),
        }

    def encode(self, weight: TrellisWeight, scheme: Scheme) -> dict[str, Tensor]:
        return weight.tensors()

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> TrellisWeight:
        parts = tensors["trellis"], tensors["suh"], tensors["svh"]
        return TrellisWeight(*parts, *shape, codebook=codebook_name(scheme))

    def settings(self, contents: Contents) -> dict[str, Any]:
        return {
            "quant_method": self.method,
            "version": VERSION,
            "bits": contents.default.bits,
            "codebook": "mul1",
            "meta": contents.details,
        }

    def tensors(self, contents: Contents) -> Iterator[dict[str, Tensor]]:
        for block in super().tensors(contents):
            yield {name_apart(key): block.pop(key) for key in list(block)}

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        if (version := settings.get("version")) != VERSION:
            raise Refusal(
                f"Cannot load {folder}: its trellis format has version {version}, and this release "
                f"reads version {VERSION}. Upgrade quant, or restore its config.json."
            )
        return cls(cls.targets[0])

    def fitted(self, store: TensorStore, model: ModelSpec) -> TensorStore:
        if f"{model.embedding_name}.trellis" in store.stored:
            raise WrongKind(
                f"The embedding of {model.folder} is a trellis, which is not read here. Name a "
                "checkpoint whose embedding is in float, as is exllamav3's default."
            )
        return store

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        """The bit-width comes from the shape, so a tensor that does not fit is itself at fault."""
        if "trellis" not in stored:
            raise InvalidCheckpoint(f"{name}.trellis is missing", "missing_tensor")
        sides = stored["trellis"].shape
        scheme = self._scheme_of(settings, name, stored, sides[-1] if sides else 0)
        if scheme is None:
            problem = f"{name}.trellis is {list(sides)}, the shape of no bit-width"
            raise InvalidCheckpoint(problem, "damaged_tensor")
        for suffix, (sides, dtype) in self.tensor_specs(shape, scheme).items():
            if (own := stored.get(suffix)) and (own.shape, own.dtype) != (sides, dtype):
                problem = (
                    f"{name}.{suffix} is {own.dtype} {list(own.shape)}, but a matrix of "
                    f"{shape[0]} × {shape[1]} calls for {dtype} {list(sides)}"
                )
                raise InvalidCheckpoint(problem, "damaged_tensor")
        return scheme

    def _scheme_of(
        self, settings: Settings, name: str, stored: Headers, words: int
    ) -> Scheme | None:
        """The one with so many `words` in a tile, if the format has one."""
        bits, rest = divmod(words, 16)
        return self.grid(bits, -1, True) if bits in self.bit_widths and not rest else None


def _is_tiled(shape: Shape) -> bool:
    return not any(side % TILE for side in shape)


def _way_round(model: ModelSpec, name: str) -> str:
    """The setting that leaves a misfit in float with all of its like, if that leaves any work."""
    if name == model.head_name:
        return ", or leave head_bits unset"
    kinds = {name.rpartition(".")[2]: None for name in model.block_shapes}
    shapes = model.block_shapes.items()
    misfits = {name.rpartition(".")[2]: None for name, shape in shapes if not _is_tiled(shape)}
    return "" if misfits == kinds else f", or skip=[{','.join(misfits)}]"
