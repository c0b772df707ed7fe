"""AWQ's GEMM layout. Only the layout: the weights are solved by the run's method, as for GPTQ.

The grids are GPTQ's. Codes and zero points are both packed along the outputs, and the eight fields
of a word hold the outputs 0, 2, 4, 6, 1, 3, 5, 7.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from quant.errors import Refusal
from quant.formats import vllm
from quant.formats.architectures import Loader, architecture_of
from quant.formats.base import Contents, Format, Headers, Shape, TensorSpecs
from quant.formats.compressed_tensors import float_layers
from quant.formats.gptq import module_settings
from quant.formats.mlx.config import spelled_out
from quant.model import ModelSpec, TensorStore
from quant.model.quantization import AUTO_ROUND_AWQ, Settings
from quant.solver import Scheme, Storage
from quant.utils.console import Fallbacks
from quant_kernels import PackedWeight, pack, unpack

_BITS = 4
_OUTPUTS = [0, 2, 4, 6, 1, 3, 5, 7]  # for each of a word's fields, the output that it holds
_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # the inverse
_GROUP_SIZES = (128, 64, 32)


class Awq(Format):
    targets = ("awq",)
    method = "awq"
    suffixes = ("qweight", "qzeros", "scales")
    any_float = ("scales",)
    bit_widths = (_BITS,)
    fused_name = staticmethod(vllm.fused_name)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        """The file's scales are float16, and a runtime may cast them to the model's dtype."""
        return Scheme(bits, group_size, symmetric, Storage(bfloat16=self.dtype == torch.bfloat16))

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            return None
        if name not in model.block_shapes:
            return "AWQ packs only the blocks. Leave head_bits and embedding_bits unset."
        if not isinstance(model.skeleton.get_submodule(name), nn.Linear):
            return "AWQ packs only Linear layers, not Conv1D. Use target=gptq."
        outputs, inputs = model.shapes[name]
        if outputs % len(_FIELDS) or inputs % _GROUP_SIZES[-1]:
            return "AWQ needs a multiple of 8 outputs and of 32 inputs. Name it in skip."
        if scheme.group_size not in _GROUP_SIZES or inputs % scheme.group_size:
            return (
                f"AWQ needs a group size of 32, 64 or 128 that divides its {inputs} inputs. "
                f"Use groupsize={vllm.dividing_size(inputs)}."
            )
        return None

    def check(self, model: ModelSpec, schemes: Mapping[str, Scheme], fallbacks: Fallbacks) -> None:
        super().check(model, schemes, fallbacks)
        if len(sizes := {scheme.group_size for scheme in schemes.values()}) > 1:
            raise Refusal(
                f"AWQ's config has one group size for all matrices, and these have {sorted(sizes)}."
                f" Use groupsize={min(sizes)}, with no other in overrides."
            )

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        outputs, inputs = shape
        groups, words = scheme.group_count(inputs), -(-outputs // len(_FIELDS))
        return {
            "qweight": ((inputs, words), torch.int32),
            "qzeros": ((groups, words), torch.int32),
            "scales": ((groups, outputs), torch.float16),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        return {
            "qweight": _as_words(weight.codes().T),
            "qzeros": _as_words(weight.zeros().T),
            "scales": weight.scales.half(),
        }

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        outputs, inputs = shape
        codes, zeros = (_by_output(tensors[name])[:outputs] for name in ("qweight", "qzeros"))
        scales = tensors["scales"].T.float()
        return PackedWeight.from_codes(codes, scales, zeros, scheme.groups(inputs), _BITS)

    def settings(self, contents: Contents) -> dict[str, Any]:
        return {
            "quant_method": self.method,
            "bits": _BITS,
            "group_size": contents.default.group_size,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": float_layers(contents.source, contents.schemes),
            "meta": contents.details,
        }

    def config_changes(self, contents: Contents) -> dict[str, Any]:
        """For mlx-lm, which reads this format too."""
        is_read = Loader.AWQ in architecture_of(contents.source.skeleton.config).runs_in
        return spelled_out(contents) if is_read else {}

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        stated = (settings.get(key) for key in ("version", "format", "checkpoint_format"))
        layout = str(next(filter(None, stated), "gemm")).lower()
        layout = "llm-awq" if settings.get("backend") == "llm-awq" else layout
        if (bits := settings.get("bits", _BITS)) != _BITS or layout != "gemm":
            raise Refusal(
                f"{folder} is already quantized, as AWQ's {layout} layout at {bits} bits, and only "
                "gemm at 4 bits is run here. Name its float original."
            )
        return cls(cls.targets[0])

    def fitted(self, store: TensorStore, model: ModelSpec) -> TensorStore:
        for key in store.stored:
            if key.endswith((".act.scales", ".gelu_impl.scales")):
                raise Refusal(
                    f"{model.folder} divides its activations by {key}, a layer of AutoAWQ's own "
                    "that is not run here. Name its float original."
                )
        return store

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        """GPTQModel states `sym` here too, but the zero points are always stored."""
        own = module_settings(settings, name)
        return self.checked_scheme(own.get("bits", _BITS), own.get("group_size", 128), False)


class AutoRoundAwq(Awq):
    """AutoRound saves asymmetric 4-bit weights in this layout, under settings of its own."""

    targets = (AUTO_ROUND_AWQ,)
    method = AUTO_ROUND_AWQ

    @classmethod
    def of_settings(cls, settings: dict[str, Any], folder: Path) -> Self:
        return cls(AUTO_ROUND_AWQ)

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        scheme = super().stored_scheme(settings, name, stored, shape)
        return replace(scheme, symmetric=bool(module_settings(settings, name).get("sym")))


def _as_words(values: Tensor) -> Tensor:
    """uint8 [N, rows] to int32 [rows, N/8]."""
    return pack(values.unflatten(0, (-1, len(_OUTPUTS)))[:, _OUTPUTS].flatten(0, 1), _BITS).T


def _by_output(words: Tensor) -> Tensor:
    """The inverse of `_as_words`."""
    fields = unpack(words.T, _BITS, len(_FIELDS) * words.shape[1])
    return fields.unflatten(0, (-1, len(_FIELDS)))[:, _FIELDS].flatten(0, 1)
