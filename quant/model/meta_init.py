"""Building a model without its weights, and without changing anything that other threads see.

accelerate's `init_empty_weights` replaces a method of every `nn.Module`, and transformers sets the
default dtype and replaces `torch.nn.init`, all for the whole process. Two threads that overlap
there restore each other's replacements, for good. torch's function modes belong to one thread.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel


class _DefaultDtype(TorchFunctionMode):
    """`torch.set_default_dtype`, for the tensors that this thread creates."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        made = func(*args, **kwargs)
        is_default = isinstance(made, Tensor) and made.dtype == torch.get_default_dtype()
        if is_default and func is not Tensor.float and not _fixes_dtype([*args, *kwargs.values()]):
            return made.to(self.dtype)
        return made


def _fixes_dtype(argument: Any) -> bool:
    """Whether a call takes its float type from this argument, and so not from the default."""
    if isinstance(argument, list | tuple):
        return any(map(_fixes_dtype, argument))
    if isinstance(argument, Tensor):
        return argument.is_floating_point() or argument.is_complex()
    return isinstance(argument, torch.dtype)


def build_on_meta(auto_class: Any, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The model in `dtype`, with parameters on the meta device and buffers on the CPU.

    As in `from_pretrained`, the model's own initialization computes the buffers (such as RoPE's).
    """
    for part in _nested(config):
        part.dtype = None  # transformers would make any other value the process's default
    try:
        with torch.device("meta"), _DefaultDtype(dtype):
            model = auto_class.from_config(config, trust_remote_code=False)
    finally:
        for part in _nested(config):
            part.dtype = dtype
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            # XGLM's positions ask for `torch.get_default_dtype()`, which no mode can answer.
            is_xglm = name == "weights" and "Sinusoidal" in type(module).__name__
            kind = dtype if is_xglm else buffer.dtype
            setattr(module, name, torch.zeros_like(buffer, dtype=kind, device="cpu"))
    with torch.device("cpu"), torch.no_grad():
        _initialize(model, model)
    return model


def _nested(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for key in config.sub_configs:
        if isinstance(inner := getattr(config, key, None), PreTrainedConfig):
            yield from _nested(inner)


def _initialize(module: nn.Module, owner: PreTrainedModel) -> None:
    """Have the innermost model that holds each module initialize it, if it has buffers."""
    if next(module.buffers(), None) is None:
        return
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child in module.children():
        _initialize(child, owner)
    owner._init_weights(module)
