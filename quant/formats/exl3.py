"""ExLlamaV3's EXL3: trellis codes whose matrices and biases are padded to multiples of 128.

We write the mul1 codebook at whole bit-widths, and read the other trellises that it has too.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from quant.formats.architectures import architecture_of
from quant.formats.base import Contents, Headers, InvalidCheckpoint, Shape, TensorSpecs
from quant.formats.exl2 import half_bias
from quant.formats.side_files import json_bytes
from quant.formats.tokenizer_checks import bare_tokenizer_files
from quant.formats.trellis import OtherTrellis, TrellisFormat, codebook_name, ring_words
from quant.model import ModelSpec, TensorStore
from quant.model.joined import name_apart
from quant.model.overlay import Overlay
from quant.model.quantization import Settings
from quant.model.skeleton import is_ignored_on_load
from quant.solver import Scheme
from quant.utils.console import Fallbacks
from quant.utils.devices import dtype_name
from quant_kernels import TrellisWeight
from quant_kernels.trellis import HADAMARD, MARKERS

UNMARKED = "3inst"  # the codebook of a matrix that has no marker


class Exl3(TrellisFormat):
    targets = ("exl3",)
    method = "exl3"
    suffixes = (*TrellisFormat.suffixes, *MARKERS)
    indices = tuple(MARKERS)
    multiple, pads = HADAMARD, True

    def default_outer_bits(self, model: ModelSpec) -> dict[str, int]:
        return {model.head_name: 6}

    def fused_name(self, model: ModelSpec, name: str) -> str:
        """One kernel runs the same matrix of all of a block's experts."""
        return re.sub(r"(?<=\.experts\.)\d+", "*", name)

    def check_model(self, model: ModelSpec, fallbacks: Fallbacks) -> None:
        bare_tokenizer_files(model, "ExLlamaV3")

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        specs, codebook = super().tensor_specs(shape, scheme), codebook_name(scheme)
        return specs if codebook == UNMARKED else specs | {codebook: ((), torch.int32)}

    def encode(self, weight: TrellisWeight, scheme: Scheme) -> dict[str, Tensor]:
        """The runtime passes an MLP's padded outputs on, so their scales must make them 0."""
        svh = F.pad(weight.svh[: weight.outputs], (0, len(weight.svh) - weight.outputs))
        tensors, codebook = weight.tensors() | {"svh": svh}, weight.codebook
        return tensors if codebook == UNMARKED else tensors | {codebook: marker(codebook)}

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> TrellisWeight:
        codebook = codebook_name(scheme)
        if codebook != UNMARKED and tensors[codebook] != marker(codebook):
            problem = f"a matrix's {codebook} marker does not hold {MARKERS[codebook]:#x}"
            raise InvalidCheckpoint(problem, "wrong_marker")
        return super().decode(tensors, shape, scheme)

    def stored_bias(self, bias: Tensor) -> Tensor:
        return F.pad(half_bias(bias), (0, -len(bias) % self.multiple))

    def settings(self, contents: Contents) -> dict[str, Any]:
        """With no `version`, which exllamav3 does not read and GPTQModel takes for a format."""
        source, schemes = contents.source, contents.schemes
        names = source.block_shapes.keys() & schemes.keys() or schemes.keys()
        sizes = {name: math.prod(source.shapes[name]) for name in names}
        words = sum(size * ring_words(schemes[name]) for name, size in sizes.items())
        head = schemes.get(source.head_name)
        codebook, *others = set(map(codebook_name, schemes.values()))
        return {
            "quant_method": self.method,
            "bits": round(words / 16 / sum(sizes.values()), 2),
            **({"head_bits": _bit_width(head)} if head else {}),
            **({} if others else {"codebook": codebook}),
            "meta": contents.details,
        }

    def config_changes(self, contents: Contents) -> dict[str, Any]:
        config = contents.source.skeleton.config
        return {key: getattr(config, key) for key in architecture_of(config).exl3_config_keys}

    def documents(self, contents: Contents) -> dict[str, bytes]:
        """GPTQModel needs a list of the tensors, which would swell an MoE model's config.json."""
        storage = {
            name_apart(name): self._listing(contents.source, name, scheme)
            for name, scheme in contents.schemes.items()
        }
        listing = json_bytes(self.settings(contents) | {"tensor_storage": storage})
        tokenizer = bare_tokenizer_files(contents.text_source, "ExLlamaV3")
        return tokenizer | {"quantize_config.json": listing}

    def _listing(self, model: ModelSpec, name: str, scheme: Scheme) -> dict[str, Any]:
        specs = self.tensor_specs(model.shapes[name], scheme)
        if f"{name}.bias" in model.names.parameters:
            specs["bias"] = specs["svh"]
        tensors = {
            f"{name_apart(name)}.{suffix}": {"shape": sides, "torch_dtype": dtype_name(dtype)}
            for suffix, (sides, dtype) in specs.items()
        }
        listing = {"quant_format": self.method, "bits_per_weight": _bit_width(scheme)}
        multipliers = {f"{key}_multiplier": MARKERS[key] for key in MARKERS if key in specs}
        return {"stored_tensors": tensors} | listing | multipliers

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        """A `version` is only exllamav3's release."""
        return cls(cls.targets[0])

    def fitted(self, store: TensorStore, model: ModelSpec) -> TensorStore:
        """With signs unpacked, biases unpadded, and no layers that predict further tokens."""
        tensors = Overlay(super().fitted(store, model))
        for key, stored in store.stored.items():
            module, _, suffix = key.rpartition(".")
            is_packed = f"{module}.trellis" in store.stored
            as_float = f"{module}.weight" if is_packed else key
            if is_ignored_on_load(model.skeleton, key) and not model.names.has_place(as_float):
                tensors.drop(key)
            elif is_packed and suffix in ("su", "sv") and stored.dtype == torch.int16:
                if f"{key}h" not in store.stored:
                    tensors.put(f"{key}h", _signs(tensors.one(key)).clone)
                tensors.drop(key)
            elif is_packed and suffix == "bias":
                shape = model.shapes.get(model.names.of_module(module))
                if shape and stored.shape == self.padded(shape)[:1] != shape[:1]:
                    tensors.put(key, tensors.one(key)[: shape[0]].clone)
        return tensors

    def _scheme_of(
        self, settings: Settings, name: str, stored: Headers, words: int
    ) -> Scheme | None:
        found, stated = [key for key in MARKERS if key in stored], settings.get("codebook")
        if len(found) > 1:
            raise InvalidCheckpoint(f"{name} has the markers of two codebooks", "wrong_marker")
        if not found and stated in list(MARKERS):
            problem = f"its config has codebook={stated}, but {name}.{stated} is missing"
            raise InvalidCheckpoint(problem, "wrong_marker")
        codebook = found[0] if found else UNMARKED
        if codebook == "mul1" and (own := super()._scheme_of(settings, name, stored, words)):
            return own
        if words not in range(16, 129, 8 if codebook == "mul1" else 16):
            return None
        bits, rest = divmod(words, 16)
        other = OtherTrellis(bits=bits, multiple=self.multiple, name=codebook, is_half=bool(rest))
        return other.scheme()


def marker(codebook: str) -> Tensor:
    """The int32 scalar that holds the codebook's multiplier."""
    return torch.tensor(MARKERS[codebook], dtype=torch.uint32).view(torch.int32)


def _bit_width(scheme: Scheme) -> float:
    """An int, unless it is a half-integer."""
    return ring_words(scheme) / 16 if ring_words(scheme) % 16 else scheme.bits


def _signs(words: Tensor) -> Tensor:
    """float16 [16·n] from int16 [n]: -1 for each bit that is set, from a word's lowest on."""
    return (1 - 2 * (words[..., None] >> torch.arange(16) & 1)).flatten().half()
