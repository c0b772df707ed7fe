"""MLX's affine quantization, as mlx-lm stores it: a weight is scale · code + bias.

Its words are ours, transposed. The scale and the bias are any values of the model's float type, so
the zero point, −bias / scale, is no integer.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.formats.base import (
    AS_BLOCKS,
    Contents,
    Format,
    Headers,
    InvalidCheckpoint,
    Shape,
    TensorSpecs,
)
from quant.formats.mlx.config import check_runs, spelled_out
from quant.formats.mlx.families import family_of
from quant.formats.mlx.layout import SUFFIXES, Layout, Restored
from quant.model import ModelSpec, TensorStore
from quant.model.quantization import Settings
from quant.solver import Scheme
from quant.solver.storage import Affine
from quant.utils.console import Fallbacks
from quant.utils.devices import dtype_name
from quant_kernels import PackedWeight

_GROUP_SIZES = (128, 64, 32)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FAR_ZERO = 1024  # from here on, the float16 of our kernels holds no fraction of a zero point


class Mlx(Format):
    targets = ("mlx",)
    method = "mlx"
    suffixes = SUFFIXES
    bit_widths = (2, 3, 4, 5, 6, 8)

    @property
    def _float(self) -> torch.dtype:
        """Of the scales. Any other than the model's would make MLX compute in float32."""
        return self.dtype if self.dtype in _FLOATS else torch.float16

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        return Scheme(bits, group_size, False, Affine.of(dtype_name(self._float)))

    def holding(self, old: Scheme, new: Scheme) -> Scheme:
        """A float16 scale times a zero point needs float32, unless that point is a power of two."""
        if isinstance(old.storage, Affine):
            return replace(new, storage=old.storage)
        fits_half = old.storage.offsets or (old.symmetric and self._float != torch.float32)
        return replace(new, storage=Affine.of("float16" if fits_half else "float32"))

    def conversion_note(self, schemes: Mapping[str, Scheme]) -> str | None:
        others = {_dtype(scheme) for scheme in schemes.values()} - {self._float}
        if not others or self._float == torch.float32:
            return None
        names = " and ".join(sorted(map(dtype_name, others)))
        return (
            f"To be exact, the scales and biases are {names} in a {dtype_name(self._float)} model, "
            "so MLX computes in float32, which is slower. A run with target=mlx avoids that."
        )

    def default_outer_bits(self, model: ModelSpec) -> dict[str, int]:
        head = [] if model.is_tied else [model.head_name]
        outer = [model.embedding_name, *model.other_embeddings, *head]
        return {name: AS_BLOCKS for name in outer if model.shapes[name][1] % _GROUP_SIZES[-1] == 0}

    def fused_name(self, model: ModelSpec, name: str) -> str:
        return re.sub(r"\.experts\.\d+\.", ".experts.", name)

    def check_model(self, model: ModelSpec, fallbacks: Fallbacks) -> None:
        check_runs(model, fallbacks)

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            return None
        if name == model.head_name and family_of(model).tied:
            return "mlx-lm's head is the embedding here. Set embedding_bits, and not head_bits."
        inputs = model.shapes[name][1]
        sizes = [size for size in _GROUP_SIZES if inputs % size == 0]
        if scheme.group_size in sizes:
            return None
        remedy = f"Use groupsize={sizes[0]}." if sizes else "None does, so name it in skip."
        return f"MLX needs a group size of 32, 64 or 128 that divides its {inputs} inputs. {remedy}"

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        outputs, inputs = shape
        grids = (outputs, scheme.group_count(inputs)), _dtype(scheme)
        words = (outputs, inputs * scheme.bits // 32), torch.uint32
        return {"words": words, "scales": grids, "biases": grids}

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        scales = weight.scales.T.float()
        return {
            "words": weight.qweight.T.view(torch.uint32),
            "scales": scales.to(_dtype(scheme)),
            "biases": (-scales * weight.zeros().T).to(_dtype(scheme)),
        }

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        """A group of equal weights has a scale at or near 0. It gets codes 0 and a scale of 1."""
        scales, biases = tensors["scales"].float(), tensors["biases"].float()
        words = tensors["words"].view(torch.int32).unflatten(1, (scales.shape[1], -1))
        is_far = biases.abs() > _FAR_ZERO * scales.abs()
        if (is_far | (scales == 0)).any():
            is_flat = (scales == 0) | (is_far & ~words.any(-1) & scales.isfinite())
            words, scales = words.masked_fill(is_flat[..., None], 0), scales.masked_fill(is_flat, 1)
        g_idx, zeros = scheme.groups(shape[1]).int(), -biases / scales
        codes = PackedWeight(words.flatten(1).T.contiguous(), zeros, scales, g_idx, scheme.bits)
        return codes.with_grids(scales, zeros, None)

    def settings(self, contents: Contents) -> dict[str, Any]:
        return super().settings(contents) | _scheme_settings(contents.default)

    def config_changes(self, contents: Contents) -> dict[str, Any]:
        """mlx-lm reads `quantization`, and takes any further key there for a module's name."""
        layout, default = Layout(contents.source), _scheme_settings(contents.default)
        by_path = {layout.path(name): _scheme_settings(s) for name, s in contents.schemes.items()}
        exceptions = {path: own for path, own in by_path.items() if own != default}
        return spelled_out(contents) | {"quantization": default | exceptions}

    def config(self, contents: Contents) -> dict[str, Any]:
        config = super().config(contents)
        if not (wrapper := family_of(contents.source).wrapper):
            return config
        outer = {key: config.pop(key) for key in ("quantization", self.config_key)}
        return {"model_type": wrapper, "text_config": config} | outer

    def tensors(self, contents: Contents) -> Iterator[dict[str, Tensor]]:
        layout = Layout(contents.source)
        for block in super().tensors(contents):
            yield layout.stored(block, self._float)

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        entries = [settings, *(own for own in settings.values() if isinstance(own, dict))]
        for own in entries:
            mode = own.get("mode", "affine")
            if mode != "affine" or own.get("bits") == 1:
                kind = "1-bit" if mode == "affine" else mode
                raise Refusal(
                    f"{folder} is already quantized, as MLX's {kind} weights, and only its affine "
                    "mode at 2 to 8 bits is run here. Name its float original."
                )
        return cls(cls.targets[0])

    def fitted(self, store: TensorStore, model: ModelSpec) -> TensorStore:
        try:
            return Restored(store, Layout(model), self)
        except InvalidCheckpoint as fault:
            fault.folder = model.folder
            raise

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        """From the shapes, as mlx-lm does for a module that the config does not list."""
        if missing := [suffix for suffix in self.suffixes if suffix not in stored]:
            lost = missing[0].replace("words", "weight")
            raise InvalidCheckpoint(f"{name}.{lost} is missing", "missing_tensor")
        words, scales, inputs = stored["words"], stored["scales"], shape[1]
        bits, rest = divmod(32 * sum(words.shape[1:]), inputs)
        sizes = [size for size in _GROUP_SIZES if size * sum(scales.shape[1:]) == inputs]
        if rest or bits not in self.bit_widths or not sizes or scales.dtype not in _FLOATS:
            raise InvalidCheckpoint(
                f"{name} has words {list(words.shape)} and {scales.dtype} scales "
                f"{list(scales.shape)}, which are no affine grid for {inputs} inputs"
            )
        return Scheme(bits, sizes[0], False, Affine.of(dtype_name(scales.dtype)))


def _dtype(scheme: Scheme) -> torch.dtype:
    assert isinstance(scheme.storage, Affine)
    return getattr(torch, scheme.storage.dtype)


def _scheme_settings(scheme: Scheme) -> dict[str, Any]:
    return {"group_size": scheme.group_size, "bits": scheme.bits, "mode": "affine"}
