"""The checkpoint under examination, with the repairs that have been made so far."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from quant.formats import stored_format
from quant.formats.reader import Reader, lazy_model
from quant.model import LazyModel, ModelSpec
from quant.model.overlay import Overlay
from quant.solver import Scheme
from quant.utils.devices import Runtime, choose_runtime

CAST_ERROR = 0.02  # the relative error that a change of float type may leave


@dataclass
class Checkpoint:
    folder: Path  # holds the config and the tokenizer
    config: PreTrainedConfig
    stated: dict[str, Any]  # the quantization settings as the files give them; empty if none
    settings: dict[str, Any]  # the same settings, with the repairs
    tensors: Overlay
    device: str
    changes: dict[str, Any] = field(default_factory=dict)  # the repairs to config.json
    keys: dict[str, str] = field(default_factory=dict)  # each parameter's name on disk
    # The modules that are quantized but are read as floats, each with a grid about as fine
    decoded: dict[str, Scheme] = field(default_factory=dict)
    lacks_config: bool = False  # whether it or the reference has only a GGUF file's metadata
    reference: LazyModel | None = None  # with the rotation that the settings record, if any

    def open(self) -> LazyModel[Reader]:
        """The model with the repairs so far. Raises `Refusal` if a fault keeps it from loading."""
        stored = stored_format(self.folder, self.settings)
        spec = ModelSpec(self.folder, self.config, plain_runtime(self.device), self.tensors.stored)
        return lazy_model(spec, self.tensors, stored, self.settings)

    def was_solved_with(self, part: str) -> bool:
        """Whether the config lists that part of our solver, such as `scaling`."""
        meta = self.stated.get("meta")
        method = meta.get("method") if isinstance(meta, dict) else None
        return isinstance(method, dict) and part in method

    def is_rescaled(self, reference: LazyModel) -> bool:
        """Whether the quantizer may have folded channel scales, as `plus` and AWQ do.

        One changed norm is damage, so the config must say so, or several norms must differ.
        """
        if self.was_solved_with("scaling"):
            return True
        norms = [
            name
            for name, like in reference.weights.expected.items()
            if like.dim() == 1 and name.endswith("weight") and name in self.keys
        ]
        changed = 0
        for name, wanted in reference.weights.read(norms[:8]).items():
            own = self.tensors.one(self.keys[name]).float()
            changed += own.shape != wanted.shape or not own.allclose(wanted.float(), CAST_ERROR)
        return changed > 1

    def restore(self, name: str, reference: LazyModel) -> None:
        """Replace the parameter `name` with the reference's."""
        original = reference.weights.aliases.get(name, name)
        key = self.keys.setdefault(name, name)
        self.tensors.put(key, lambda: reference.weights.read([original])[original])


def plain_runtime(device: str) -> Runtime:
    """float32 on the reference back end, so that any fault lies in the files and in no kernel."""
    return choose_runtime(device, "float32", "reference", torch.float32)


def float_matrix(model: LazyModel, name: str) -> Tensor:
    """A module's matrix as float32 [outputs, inputs], however the model holds it."""
    name = stored_module(model, name)
    if model.packed and name in model.packed.names:
        return model.packed.read([name])[name].dequantize()
    [weight] = model.weights.read([f"{name}.weight"]).values()
    is_transposed = isinstance(model.skeleton.get_submodule(name), Conv1D)
    return weight.float().T if is_transposed else weight.float()


def float_tensors(model: LazyModel, names: list[str]) -> dict[str, Tensor]:
    """The named parameters in float32, with matrices as `float_matrix` gives them."""
    matrices = [name for name in names if name.removesuffix(".weight") in model.shapes]
    others = model.weights.read(name for name in names if name not in matrices)
    tensors = {name: float_matrix(model, name.removesuffix(".weight")) for name in matrices}
    return tensors | {name: tensor.float() for name, tensor in others.items()}


def stored_module(model: LazyModel, name: str) -> str:
    """The module that stores this one's matrix. For a tied LM head, that is the embedding."""
    return model.embedding_name if name == model.head_name and model.shares_embedding else name
