"""llama.cpp's names for a model's tensors, and how it arranges their rows."""

import re
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from quant.errors import Refusal, some
from quant.formats.architectures import architecture_of
from quant.formats.gguf.container import package


def stored_names(model: Any) -> dict[str, str]:
    """llama.cpp's name for each module of `model` that it has a place for."""
    gguf, config = package(), model.config
    by_name = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(
        by_name[architecture_of(config).gguf_name], config.num_hidden_layers
    )
    modules = (name for name, module in model.named_modules() if hasattr(module, "weight"))
    return {name: names[name] for name in modules if name in names}


def check_all_are_read(model: Any) -> None:
    """Refuse a model with a tensor that llama.cpp would leave out."""
    architecture, names = architecture_of(model.config), stored_names(model)

    def is_read(key: str) -> bool:
        module, _, attribute = key.rpartition(".")
        is_read_bias = attribute == "bias" and re.search(architecture.gguf_biases, module)
        return module in names and bool(attribute == "weight" or is_read_bias)

    if lost := [key for key in model.state_dict() if not is_read(key)]:
        raise Refusal(
            f"llama.cpp's {architecture.gguf_name} does not read {some(lost, 2)}. Use target=gptq."
        )


def arrange(config: PreTrainedConfig, key: str, tensor: Tensor, back: bool = False) -> Tensor:
    """A tensor as the file has it, or if `back`, as transformers does.

    In a head of q or k, llama.cpp's Llama rotates neighbouring rows together, and transformers
    row i with row i + head_dim / 2. Rows move whole, so packed ones need no unpacking.
    """
    architecture = architecture_of(config)
    if re.search(architecture.gguf_transposed, key):
        return tensor.T
    if not re.search(architecture.gguf_interleaved, key):
        return tensor
    halves = (config.head_dim // 2, 2) if back else (2, config.head_dim // 2)
    return tensor.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)
