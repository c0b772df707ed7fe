"""A model without its weights, and what can be learned from its shape alone."""

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from quant.errors import Refusal, first_line
from quant_kernels import dense


class Dense(nn.Module):
    """A float matrix [outputs, inputs], whichever way round its own module held it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        weight = module.get_parameter("weight").data
        self.weight = weight.T.contiguous() if isinstance(module, Conv1D) else weight
        self.bias = None if module.bias is None else module.get_parameter("bias").data

    def forward(self, x: Tensor) -> Tensor:
        return dense.linear(x, self.weight, self.bias)


def build(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The model with its parameters on the meta device. Buffers, as rotary tables, are real."""
    try:
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    except (ValueError, TypeError, KeyError, ImportError, RuntimeError) as error:
        raise Refusal(
            f"transformers cannot build this {config.model_type} as a causal language model: "
            f"{first_line(error)}. Name a decoder-only model."
        ) from error
    return model.eval().requires_grad_(False)


def find_blocks(model: nn.Module) -> list[str]:
    """The names of the blocks: the members of the module list that holds the most weights."""
    lists = {
        name: (sum(parameter.numel() for parameter in module.parameters()), len(module))
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module)
    }
    if not lists:
        raise Refusal(f"{type(model).__name__} has no list of blocks, so it cannot be streamed.")
    name = max(lists, key=lambda name: lists[name][0])  # in a tie the outer list comes first
    return [f"{name}.{index}" for index in range(lists[name][1])]


def find_matrices(module: nn.Module) -> dict[str, tuple[int, int]]:
    """The (outputs, inputs) of each weight matrix in `module`."""
    found = {}
    for name, child in module.named_modules():
        if isinstance(child, nn.Linear):
            found[name] = child.out_features, child.in_features
        elif isinstance(child, Conv1D):
            found[name] = child.nf, child.nx
    return found


def context_length(config: PreTrainedConfig) -> int | None:
    """The most positions that the model takes, if it has a limit."""
    text = config.get_text_config()
    limits = (getattr(text, key, None) for key in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
