"""Matrices that transformers fuses, and that EXL3 checkpoints hold as separate parts."""

import re
from collections.abc import Collection

import torch
from torch import Tensor, nn

_QKV = ("q_proj", "k_proj", "v_proj")
_PARTS = {"qkv_proj": _QKV, "qkv": _QKV, "gate_up_proj": ("gate_proj", "up_proj")}
_FUSED_IN_NAME = re.compile(rf"\.({'|'.join(_PARTS)})(?=\.([qkv]|gate|up)_proj(\.|$))")


class Joined(nn.ModuleDict):
    """Computes what the fused layer does, from a layer for each part."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.values()], dim=-1)


def name_apart(name: str) -> str:
    """A part's name on disk, where it lies beside the fused layer and not within it."""
    return _FUSED_IN_NAME.sub("", name)


def split_fused(model: nn.Module, stored: Collection[str]) -> dict[str, str]:
    """Replace each fused layer whose parts are `stored` as trellises.

    Returns each part's name in the model, by its name on disk.
    """
    trellises = {_tail(name_apart(key)) for key in stored if key.endswith(".trellis")}
    renamed = {}
    for name, fused in list(model.named_modules()):
        holder, _, local = name.rpartition(".")
        parts = _PARTS.get(local)
        if not parts or _tail(f"{holder}.{parts[0]}.trellis") not in trellises:
            continue
        sizes = [fused.out_features // 2] * 2
        if parts is _QKV:  # the queries are as many as the inputs of the layer beside it
            layers = model.get_submodule(holder).children()
            queries = next(
                each.in_features
                for each in layers
                if isinstance(each, nn.Linear) and each is not fused
            )
            sizes = [queries, *[(fused.out_features - queries) // 2] * 2]
        joined, like = Joined(), (fused.bias is not None, "meta", fused.weight.dtype)
        for part, size in zip(parts, sizes, strict=True):
            joined[part] = nn.Linear(fused.in_features, size, *like).requires_grad_(False)
            renamed[f"{holder}.{part}"] = f"{name}.{part}"
        model.set_submodule(name, joined)
    return renamed


def find_joined(model: nn.Module) -> dict[str, list[str]]:
    """The full names of each `Joined` layer's parts, by its own."""
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, Joined))
    return {name: [f"{name}.{part}" for part in layer] for name, layer in layers}


def _tail(key: str) -> tuple[str, ...]:
    """From the list of blocks on, since what precedes that may differ on disk."""
    return tuple(key.split(".")[-5:])
