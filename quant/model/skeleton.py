"""A model without its weights, and what can be learned from its shape alone."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto
from transformers.pytorch_utils import Conv1D

from quant.errors import Refusal, first_line
from quant.model.config_checks import BadConfig, build_problem
from quant.model.kinds import WrongKind
from quant.model.meta_init import build_on_meta
from quant_kernels import dense

_FEW = 8  # inputs: these would not fill a word of 4-bit codes
_CANNOT_BUILD = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, AssertionError)


class Dense(nn.Module):
    """A float matrix [outputs, inputs], whichever way round its own module held it."""

    quantizer: Callable[[Tensor], Tensor] | None = None  # for its inputs

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        weight = module.get_parameter("weight").data
        self.weight = weight.T.contiguous() if isinstance(module, Conv1D) else weight
        self.bias = None if module.bias is None else module.get_parameter("bias").data

    def forward(self, x: Tensor) -> Tensor:
        return dense.linear(self.quantizer(x) if self.quantizer else x, self.weight, self.bias)


def use_fast_head(model: PreTrainedModel) -> None:
    """Multiply a float LM head as a `Dense` does. It stays the same module, so it stays tied."""
    head = model.get_output_embeddings()
    if type(head) is nn.Linear:
        head.forward = Dense(head).forward  # type: ignore[method-assign, assignment]


def build(config: PreTrainedConfig, dtype: torch.dtype, folder: Path) -> PreTrainedModel:
    """The model with its parameters on the meta device. Buffers (rotary frequencies) are real."""
    is_multimodal = config.sub_configs and type(config) in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not is_multimodal and type(config) not in auto.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise WrongKind(
            f"transformers cannot build {folder}, a {config.model_type}, as a causal language "
            "model. Name a decoder-only model."
        )
    kind = auto.AutoModelForImageTextToText if is_multimodal else auto.AutoModelForCausalLM
    try:
        model = build_on_meta(kind, config, dtype)
    except ImportError as error:
        raise WrongKind(f"transformers cannot build {folder}: {first_line(error)}.") from error
    except _CANNOT_BUILD as error:
        raise BadConfig(folder, build_problem(config, error)) from error
    return model.eval().requires_grad_(False)


def add_biases(model: PreTrainedModel, stored: Collection[str]) -> list[str]:
    """Add the biases that are `stored` but were not built, and return their names.

    MPT's config may say `no_bias=false`, which transformers' class ignores.
    """
    if getattr(model.config, "no_bias", True):
        return []
    added = []
    for name, module in model.named_modules():
        key = f"{name}.bias"
        is_stored = key in stored or key.removeprefix(f"{model.base_model_prefix}.") in stored
        if is_stored and hasattr(module, "bias") and module.bias is None:
            empty = module.weight.new_empty(len(module.weight))
            module.bias = nn.Parameter(empty, requires_grad=False)
            added.append(key)
    return added


def _decoder(model: PreTrainedModel) -> nn.Module:
    """The language part of a multimodal model; any other model itself."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def find_blocks(model: PreTrainedModel) -> list[str]:
    """The names of the blocks: the members of the decoder's module list with the most weights."""
    inside = set(_decoder(model).modules())
    lists = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) and module in inside
    }
    if not lists:
        raise Refusal(f"{type(model).__name__} has no list of blocks, so it cannot be streamed.")

    def weight_count(name: str) -> int:
        return sum(parameter.numel() for parameter in lists[name].parameters())

    largest = max(lists, key=weight_count)  # in a tie the outer list comes first
    return [f"{largest}.{index}" for index in range(len(lists[largest]))]


def find_towers(model: PreTrainedModel) -> list[str]:
    """The names of the modules beside the decoder and the head, such as an image encoder."""
    text = {_decoder(model), model.get_input_embeddings(), model.get_output_embeddings()}

    def beside(module: nn.Module, prefix: str) -> Iterator[str]:
        if module in text:
            return
        for name, child in module.named_children():
            if text.isdisjoint(child.modules()):
                yield prefix + name
            else:
                yield from beside(child, f"{prefix}{name}.")

    return list(beside(model, ""))


def find_matrices(module: nn.Module) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of each weight matrix in `module`, except routers and mixers."""
    found = {}
    routers: set[nn.Module] = set()
    for name, child in module.named_modules():  # an MoE layer comes before its children
        if isinstance(child, nn.Linear):
            if child not in routers and _is_plain(child):
                found[name] = child.out_features, child.in_features
        elif isinstance(child, Conv1D):
            found[name] = child.nf, child.nx
        elif isinstance(getattr(child, "experts", None), nn.Module):
            routers |= _routers(child)
        else:
            routers |= _mixers(child)
    return found


def _is_plain(layer: nn.Linear) -> bool:
    """Whether it maps inputs to outputs as a matrix does. DeepSeek-V4 has a block-diagonal one."""
    if type(layer).forward is nn.Linear.forward:
        return True
    try:
        output = layer.forward(layer.weight.new_zeros(1, layer.in_features))
    except (RuntimeError, TypeError):
        return False
    return isinstance(output, Tensor) and output.shape == (1, layer.out_features)


def _mixers(module: nn.Module) -> set[nn.Linear]:
    """The layers of a module that only makes a few coefficients, as Gemma 3n's AltUp does."""
    layers = {child for child in module.children() if isinstance(child, nn.Linear)}
    is_mixer = all(min(each.in_features, each.out_features) < _FEW for each in layers)
    return layers if is_mixer and any(each.in_features < _FEW for each in layers) else set()


def _routers(moe: nn.Module) -> set[nn.Linear]:
    """The layers beside the experts that give a score to each, or one to a shared expert."""
    experts = moe.get_submodule("experts")
    count = getattr(experts, "num_experts", None) or len(list(experts.children()))
    beside = set(moe.modules()) - set(experts.modules())
    layers = [layer for layer in beside if isinstance(layer, nn.Linear)]
    return {layer for layer in layers if layer.out_features in (1, count)}


def context_length(config: PreTrainedConfig) -> int | None:
    """The most positions that the model takes, if it has a limit."""
    text_config = config.get_text_config()
    for key in ("max_position_embeddings", "max_seq_len"):
        limit = getattr(text_config, key, None)
        if isinstance(limit, int) and limit > 0:
            return limit
    return None


def is_ignored_on_load(model: PreTrainedModel, key: str) -> bool:
    """Whether `from_pretrained` would pass over this tensor in silence, were it left over."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    return any(re.search(pattern, key) for pattern in patterns)


def skip_when_saving(model: PreTrainedModel, keys: set[str]) -> None:
    """Have `save_pretrained` leave out these tensors."""
    model._keys_to_ignore_on_save = keys
