"""Tensors as llama.cpp names, arranges and stacks them, and the way back."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from quant.errors import Refusal, some
from quant.formats.gguf import changes
from quant.formats.gguf.blocks import TYPES
from quant.formats.gguf.container import FLOAT_NAMES, NamedTensor, package
from quant.formats.gguf.families import FAMILIES, family_of
from quant.model import ModelSpec, Stored
from quant.model.overlay import View

_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
_IN_BLOCK = re.compile(r"\.layers\.(\d+)\.(.+)")
# llama.cpp needs these in float32, as it does vectors. Routers are, as its converter has them.
_FLOAT32 = re.compile(r"position_embd|ffn_gate_inp|ssm_conv1d")


def expert_number(name: str) -> int | None:
    """Of the expert that a module or a tensor belongs to."""
    return int(found[1]) if (found := _EXPERT.search(name)) else None


def without_expert(name: str) -> str:
    """The same for all the matrices that the file stacks into one tensor."""
    return _EXPERT.sub("", name)


@cache
def _known_names(architecture: str, blocks: int) -> Any:
    gguf = package()
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture not in numbers:
        raise Refusal(f"This `gguf` package lacks {architecture}. Run `pip install -U gguf`.")
    return gguf.get_tensor_name_map(numbers[architecture], blocks)


def _own_name(names: Mapping[str, str], key: str) -> str | None:
    found = _IN_BLOCK.search(key)
    return f"blk.{found[1]}.{names[found[2]]}" if found and found[2] in names else None


def stored_names(model: Any) -> dict[str, str]:
    """llama.cpp's name for each module of `model` that has a weight, and a place in the file.

    The same matrix of all a block's experts has one name, such as `blk.3.ffn_down_exps`.
    """
    family = family_of(model.config)
    known = _known_names(family.name, model.config.get_text_config().num_hidden_layers)
    names = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight"):
            plain = without_expert(name).replace("model.language_model.", "model.")
            if stored := _own_name(family.names, plain) or known.get_name(plain):
                names[name] = stored
    return names


def tensor_names(model: Any) -> dict[str, str]:
    """The file's name for each tensor of `model` that llama.cpp reads."""
    family, modules = family_of(model.config), stored_names(model)
    names = {}
    for key in model.state_dict():
        module, _, attribute = key.rpartition(".")
        is_read_bias = attribute == "bias" and re.search(family.biases, module)
        if module in modules and (attribute == "weight" or is_read_bias):
            names[key] = f"{modules[module]}.{attribute}"
        elif own := _own_name(family.names, key):
            names[key] = own
    return names


def check_all_are_read(model: ModelSpec) -> None:
    """Refuse a language model with a tensor that llama.cpp would leave out."""
    read = {*tensor_names(model.skeleton), *[f"{model.head_name}.weight"] * model.is_tied}
    keys = (key for key in model.skeleton.state_dict() if not model.in_tower(key))
    if lost := [key for key in keys if key not in read]:
        name = family_of(model.skeleton.config).name
        raise Refusal(f"llama.cpp's {name} does not read {some(lost, 2)}. Use target=gptq.")


def movable_inputs(model: ModelSpec, name: str) -> int:
    """The length of the runs of a matrix's inputs that stay together in the file.

    A block must lie within one. It is the whole row, unless the file reorders heads of inputs.
    """
    config = model.skeleton.config.get_text_config()
    family, key = FAMILIES.get(config.model_type), f"{name}.weight"
    made = [each.how for each in family.changes if each.applies_to(key)] if family else []
    is_tiled = changes.tiled_columns in made
    if is_tiled and 1 < config.linear_num_key_heads < config.linear_num_value_heads:
        return config.linear_value_head_dim
    return model.shapes[name][1]


def arrange(config: PreTrainedConfig, key: str, tensor: Tensor, back: bool = False) -> Tensor:
    """A tensor as the file has it, or if `back`, as transformers does."""
    config = config.get_text_config()
    for change in family_of(config).changes[:: -1 if back else 1]:
        if change.applies_to(key):
            tensor = change.how(config, tensor, back)
    return tensor


def to_file(
    config: PreTrainedConfig, names: Mapping[str, str], tensors: dict[str, Tensor]
) -> Iterator[NamedTensor]:
    """A block's `tensors`, which are taken out as they go. `names` is from `tensor_names`.

    A packed matrix's key ends in its type, in place of `weight`.
    """
    parts: dict[tuple[str, str], list[str]] = defaultdict(list)  # by name and suffix
    for key in tensors:
        module, _, suffix = key.rpartition(".")
        parts[names[f"{module}.weight" if suffix in TYPES else key], suffix].append(key)
    for (name, suffix), keys in parts.items():
        keys.sort(key=lambda key: expert_number(key) or 0)
        pieces = [arrange(config, key, tensors.pop(key)) for key in keys]
        is_float32 = pieces[0].dim() == 1 or _FLOAT32.search(name)
        tensor = pieces[0] if expert_number(keys[0]) is None else torch.stack(pieces)
        del pieces
        if suffix not in TYPES and (is_float32 or tensor.dtype == torch.double):
            tensor = tensor.float()
        yield name, tensor, suffix if suffix in TYPES else FLOAT_NAMES[tensor.dtype]


def from_file(model: Any, headers: Mapping[str, tuple[Stored, str]]) -> dict[str, View]:
    """The inverse of `to_file`, from each tensor's header and type. The experts must be split.

    Each expert is read by itself. A tensor that the model has no place for keeps its name.
    """
    keys_of = defaultdict(list)
    for key, name in tensor_names(model).items():
        keys_of[name].append(key)
    for module, name in stored_names(model).items():  # MPT's are built only once they are found
        keys_of.setdefault(f"{name}.bias", [f"{module}.bias"])
    views: dict[str, View] = {}
    for name, (header, kind) in headers.items():
        keys = keys_of.get(name, [name])
        for key in keys:
            own = header
            if (expert := expert_number(key)) is not None:
                if header.shape[:1] != (len(keys),):
                    raise Refusal(f"{name} in {header.file} does not hold {len(keys)} experts.")
                offset = header.offset + expert * (header.nbytes // len(keys))
                own = replace(header, shape=header.shape[1:], offset=offset)
            stored = f"{key.removesuffix('.weight')}.{kind}" if kind in TYPES else key
            views[stored] = own, partial(arrange, model.config, stored, back=True)
    return views
