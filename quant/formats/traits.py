"""The properties of a checkpoint that decide which runtimes take it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from quant.formats import vllm
from quant.formats.base import Format
from quant.formats.compressed_tensors import float_layers
from quant.formats.exl2 import rope_keys
from quant.formats.gguf import modelfile
from quant.formats.gptq import module_settings, version_label
from quant.formats.trellis import ring_words
from quant.model import ModelSpec
from quant.model.experts import find_experts
from quant.solver import Scheme
from quant.solver.float_levels import E2M1


@dataclass(frozen=True)
class Files:
    """A checkpoint as a runtime finds it, whether it is written or only planned."""

    model: ModelSpec
    format: Format
    schemes: dict[str, Scheme]  # of the packed matrices
    config: dict[str, Any]  # config.json
    names: Collection[str]  # of the files
    bias_dtypes: Collection[torch.dtype]  # of the packed matrices
    shards: int = 1  # the GPUs that each matrix is to be split over

    @property
    def settings(self) -> dict[str, Any]:
        return self.config[self.format.config_key]

    @property
    def family(self) -> str:
        return self.model.skeleton.config.model_type

    @property
    def is_moe(self) -> bool:
        return any(hasattr(module, "experts") for module in self.model.skeleton.modules())

    @property
    def in_blocks(self) -> set[Scheme]:
        return {self.schemes[name] for name in self.model.block_shapes if name in self.schemes}

    @property
    def rope(self) -> str:
        parameters = getattr(self.model.skeleton.config, "rope_parameters", None) or {}
        return parameters.get("rope_type", "default")


@dataclass(frozen=True)
class Trait:
    text: str  # completes "it fails on"
    holds: Callable[[Files], Any]

    def __and__(self, other: "Trait") -> "Trait":
        return Trait(f"{self.text} with {other.text}", lambda f: self.holds(f) and other.holds(f))


def _alternatives(values: Collection[Any]) -> str:
    *first, last = ("whole rows" if value == -1 else str(value) for value in values)
    return f"{', '.join(first)} or {last}" if first else last


def bits_other_than(*bits: int) -> Trait:
    text = f"other than {_alternatives(bits)} bits"
    return Trait(text, lambda f: any(s.bits not in bits for s in f.schemes.values()))


def groups_other_than(*sizes: int) -> Trait:
    text = f"groups other than {_alternatives(sizes)}"
    return Trait(text, lambda f: any(s.group_size not in sizes for s in f.schemes.values()))


def family(name: str) -> Trait:
    return Trait(name, lambda f: f.family == name)


def _has_short_groups(files: Files) -> bool:
    sizes = ((files.model.shapes[name][1], s.group_size) for name, s in files.schemes.items())
    return any(size > 0 and inputs % size for inputs, size in sizes)


def _has_odd_3_bit_sides(files: Files) -> bool:
    shapes = (files.model.shapes[name] for name, s in files.schemes.items() if s.bits == 3)
    return any(side % 32 for shape in shapes for side in shape)


def _has_linear_subclass(files: Files) -> bool:
    layers = map(files.model.skeleton.get_submodule, files.schemes)
    return any(isinstance(each, nn.Linear) and type(each) is not nn.Linear for each in layers)


def _has_dense_blocks(files: Files) -> bool:
    blocks = map(files.model.skeleton.get_submodule, files.model.block_names)
    return files.is_moe and not all(map(find_experts, blocks))


def _splits_fused(files: Files) -> bool:
    model = files.model
    pairs = {(vllm.fused_name(model, name), files.schemes.get(name)) for name in model.block_shapes}
    return len(pairs) > len({fused for fused, _ in pairs})


def _misses_vllms_names(files: Files) -> bool:
    """Whether GPTQ's `dynamic` rules give a matrix other settings under a name of vLLM's."""
    return any(
        (own.get("bits"), own.get("group_size")) != (scheme.bits, scheme.group_size)
        for name, scheme in files.schemes.items()
        for alias in vllm.rule_names(files.model, name)
        for own in [module_settings(files.settings, alias)]
    )


def _leaves_layers_unlisted(files: Files) -> bool:
    """Whether a compressed-tensors config is silent on a router, or on a packed head."""
    groups = files.settings["config_groups"].values()
    named = {name for group in groups for name in group["targets"]}
    head = files.model.head_name
    unlisted = set(float_layers(files.model, files.schemes)) - set(files.settings["ignore"])
    return bool(unlisted) or (head in files.schemes and head not in named)


ANY = Trait("these files", lambda f: True)
MOE = Trait("an MoE model", lambda f: f.is_moe)
DENSE_BLOCKS = Trait("an MoE model's dense blocks", _has_dense_blocks)
FLOAT_EXPERTS = Trait(
    "experts left in float",
    lambda f: any(".experts." in name and name not in f.schemes for name in f.model.block_shapes),
)
LINEAR_SUBCLASS = Trait("a family's own subclass of Linear", _has_linear_subclass)
ASYMMETRIC = Trait("an asymmetric grid", lambda f: not all(s.symmetric for s in f.schemes.values()))
VERSION_1 = Trait("`target.version=1`", lambda f: version_label(f.settings) == "gptq")
VERSION_2 = Trait("`gptq_v2` zero points", lambda f: version_label(f.settings) == "gptq_v2")
ACT_ORDER = Trait("act-order groups", lambda f: f.settings.get("desc_act"))
MIXED = Trait("mixed precision", lambda f: len(f.in_blocks) > 1)
SKIPPED = Trait("skipped matrices", lambda f: not f.model.block_shapes.keys() <= f.schemes.keys())
PACKED_HEAD = Trait("a packed head", lambda f: f.model.head_name in f.schemes)
OTHER_HEAD = Trait(
    "a head of other bits",
    lambda f: PACKED_HEAD.holds(f) and f.schemes[f.model.head_name] not in f.in_blocks,
)
PACKED_EMBEDDING = Trait("a packed embedding", lambda f: f.model.embedding_name in f.schemes)
SHORT_GROUPS = Trait("groups that do not divide a row", _has_short_groups)
ODD_3_BITS = Trait("3-bit matrices whose sides are no multiples of 32", _has_odd_3_bit_sides)
SPLIT_FUSED = Trait("differing settings within a fused matrix", _splits_fused)
UNMATCHED_RULES = Trait("mixed precision not written for `target=vllm`", _misses_vllms_names)
PRESET = Trait(
    "FP4, FP8 or rounded activations",
    lambda f: any(s.activations or not s.codebook.is_uniform for s in f.schemes.values()),
)
UNTRIED_PRESET = Trait(
    f"{PRESET.text}, outside llama and mixtral",
    lambda f: PRESET.holds(f) and f.family not in ("llama", "mixtral"),
)
FP4_NOT_IN_BFLOAT16 = Trait(
    "FP4 in a model whose dtype is not bfloat16",
    lambda f: (
        any(s.codebook == E2M1 for s in f.schemes.values())
        and f.model.stated_dtype != torch.bfloat16
    ),
)
NVFP4 = Trait("NVFP4", lambda f: f.format.name in ("nvfp4", "nvfp4a16"))
BLOCKS_OR_INT8 = Trait("`fp8_block` or `w8a8`", lambda f: f.format.name in ("fp8_block", "w8a8"))
UNLISTED = Trait("routers or a head that the config does not list", _leaves_layers_unlisted)
PADDED = Trait(
    "matrices whose sides are no multiples of 128",
    lambda f: any(side % 128 for name in f.schemes for side in f.model.shapes[name]),
)
HALF_BITS = Trait(
    "half-integer bit-widths", lambda f: any(ring_words(s) % 16 for s in f.schemes.values())
)
RAW_ROUTING = Trait(
    "`norm_topk_prob=false`", lambda f: not getattr(f.model.skeleton.config, "norm_topk_prob", True)
)
DYNAMIC_ROPE = Trait("dynamic rotary scaling", lambda f: f.rope == "dynamic")
SHARDED = Trait("tensor parallelism", lambda f: f.shards > 1)
YARN = Trait("YaRN", lambda f: f.rope == "yarn")
SCALED_ROPE = Trait("scaled rotary positions", lambda f: f.rope != "default")
NEW_ROPE_KEYS = Trait(
    "a config with `rope_parameters` alone",
    lambda f: not all(map(f.config.get, rope_keys(f.model))),
)
OTHER_BIASES = Trait("biases not in float16", lambda f: set(f.bias_dtypes) - {torch.float16})
NO_TOKENIZER_JSON = Trait("a lone `tokenizer.model`", lambda f: "tokenizer.json" not in f.names)
SPLIT_GGUF = Trait("a GGUF in several files", lambda f: "model.gguf" not in f.names)
NO_MODELFILE = Trait(
    "a chat template that no Modelfile holds",
    lambda f: modelfile.NAME not in f.names and not SPLIT_GGUF.holds(f),
)
