"""ExLlamaV2's EXL2: symmetric grids whose scales take four bits each.

The format lets the groups of one matrix differ in bit-width. We give each matrix one bit-width, so
inputs keep their order, and `q_invperm` counts upwards.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from quant.formats.architectures import Loader, architecture_of, supported
from quant.formats.base import Contents, Format, Headers, InvalidCheckpoint, Shape, TensorSpecs
from quant.formats.tokenizer_checks import bare_tokenizer_files
from quant.model import ModelSpec
from quant.model.quantization import Settings
from quant.solver import Scheme
from quant.solver.storage import Squares
from quant.utils.console import Fallbacks
from quant_kernels import PackedWeight, pack, unpack

_MAX_INPUTS = 2**16  # the loader narrows positions to 16 bits


class Exl2(Format):
    targets = ("exl2",)
    method = "exl2"
    suffixes = ("q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm")
    indices = ("q_groups", "q_invperm")
    bit_widths = (2, 3, 4, 5, 6, 8)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        return Scheme(bits, group_size, True, Squares())

    def default_outer_bits(self, model: ModelSpec) -> dict[str, int]:
        return {model.head_name: 6}

    def check_model(self, model: ModelSpec, fallbacks: Fallbacks) -> None:
        supported(model.skeleton.config, Loader.EXLLAMA, "target=exl2 covers")
        bare_tokenizer_files(model, "ExLlamaV2")

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            return None
        if name == model.embedding_name:
            return "ExLlamaV2 reads no packed embedding. Leave embedding_bits unset."
        inputs = model.shapes[name][1]
        if inputs % 32 or inputs >= _MAX_INPUTS:
            rule = f"EXL2 needs a multiple of 32 inputs below {_MAX_INPUTS:,}"
            return f"{rule}, not {inputs}. Use target=gptq."
        if scheme.group_size % 32:
            return "EXL2 needs a group size that is a multiple of 32. Use groupsize=32, 64 or 128."
        return None

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        outputs, inputs = shape
        padded = outputs + -outputs % 32
        groups = scheme.group_count(inputs)
        return {
            "q_weight": ((inputs * scheme.bits // 32, padded), torch.int32),
            "q_scale": ((groups, padded // 8), torch.int32),
            "q_scale_max": ((groups,), torch.float16),
            "q_groups": ((2 * groups,), torch.int16),
            "q_invperm": ((inputs,), torch.int32),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        """A scale is a super-block scale times n², for n from 1 to 16. The file holds n − 1."""
        assert weight.units is not None
        units = weight.units[0, :, 0]  # [groups]: all rows share them
        roots = (weight.scales.float() / units[:, None]).sqrt().round()
        words = weight.qweight
        if padding := -weight.outputs % 32:
            zero_rows = pack(torch.full((weight.inputs, padding), scheme.middle), scheme.bits)
            words = torch.cat([words, zero_rows], dim=1)
        return {
            "q_weight": words,
            "q_scale": pack(F.pad(roots - 1, (0, padding)).T, 4).T,
            "q_scale_max": units * 256,
            "q_groups": _groups(weight.inputs, scheme),
            "q_invperm": torch.arange(weight.inputs, dtype=torch.int32),
        }

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        outputs, inputs = shape
        in_order = torch.equal(tensors["q_invperm"].long(), torch.arange(inputs))
        if not (in_order and torch.equal(tensors["q_groups"], _groups(inputs, scheme))):
            problem = "a matrix has reordered inputs or several bit-widths, which is not run here"
            raise InvalidCheckpoint(problem, "damaged_tensor")
        units = tensors["q_scale_max"] / 256
        roots = unpack(tensors["q_scale"].T, 4, outputs).half() + 1
        words, scales = tensors["q_weight"][:, :outputs], roots.square() * units
        by_row = units[None, :, None].expand(outputs, -1, 2)
        return self.symmetric_weight(words, scales, scheme.groups(inputs), scheme, by_row)

    def settings(self, contents: Contents) -> dict[str, Any]:
        source, schemes = contents.source, contents.schemes
        in_blocks = {name: schemes[name] for name in source.block_shapes if name in schemes}
        head = schemes.get(source.head_name)
        calibration = contents.details.get("calibration", {})
        return {
            "quant_method": self.method,
            "version": "0.3.2",
            "bits": round(self.bits_per_weight(source, in_blocks), 3),
            "head_bits": head.bits if head else 16,
            "calibration": {
                "rows": calibration.get("windows"),
                "length": calibration.get("seqlen"),
                "dataset": calibration.get("dataset"),
            },
            "group_sizes": {name: scheme.group_size for name, scheme in schemes.items()},
            "meta": contents.details,
        }

    def documents(self, contents: Contents) -> dict[str, bytes]:
        return bare_tokenizer_files(contents.text_source, "ExLlamaV2")

    def config_changes(self, contents: Contents) -> dict[str, Any]:
        return rope_keys(contents.source)

    def stored_bias(self, bias: Tensor) -> Tensor:
        return half_bias(bias)

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        sizes = settings.get("group_sizes")
        size = sizes.get(name) if isinstance(sizes, dict) else None
        if type(size) is not int or size <= 0:
            raise InvalidCheckpoint(
                "it is an EXL2 model from another tool, and only our own are run here"
            )
        if "q_weight" not in stored:
            raise InvalidCheckpoint(f"{name}.q_weight is missing", "missing_tensor")
        for bits in self.bit_widths:
            scheme = self.grid(bits, size, True)
            sides, _ = self.tensor_specs(shape, scheme)["q_weight"]
            if stored["q_weight"].shape == sides:
                return scheme
        raise InvalidCheckpoint(f"{name}.q_weight has the shape of no bit-width", "damaged_tensor")


def rope_keys(model: ModelSpec) -> dict[str, Any]:
    """`rope_parameters` in its older spelling, without which ExLlamaV2 assumes a base of 10,000."""
    config = model.skeleton.config
    if Loader.EXLLAMA not in architecture_of(config).runs_in:
        return {}
    scaling = {key: value for key, value in config.rope_parameters.items() if key != "type"}
    keys = {"rope_theta": float(scaling.pop("rope_theta"))}
    return keys if scaling["rope_type"] == "default" else keys | {"rope_scaling": scaling}


def half_bias(bias: Tensor) -> Tensor:
    """In float16, the only dtype that ExLlamaV2's kernels take, unless it would overflow."""
    return bias.half() if bias.half().isfinite().all() else bias


def _groups(inputs: int, scheme: Scheme) -> Tensor:
    """int16 [2 · groups]: each group's bit-width and first row of words, in turn."""
    firsts = torch.arange(0, inputs, scheme.group_size) * scheme.bits // 32
    return torch.stack([torch.full_like(firsts, scheme.bits), firsts], dim=1).flatten().short()
