"""A mixture's experts as plain matrices, which transformers holds as slices of 3-D parameters."""

import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.moe import _default_apply_gate

_FUSED = {"gate_up_proj", "up_proj", "down_proj"}


@dataclass(frozen=True)
class Slice:
    """Where one expert's weight or bias lies in a fused parameter."""

    fused: str
    like: Tensor  # the fused parameter, without its values
    expert: int
    rows: slice
    transposed: bool

    def of(self, fused: Tensor) -> Tensor:
        """A view of `fused`."""
        return (fused[self.expert].T if self.transposed else fused[self.expert])[self.rows]


class _Tap(nn.Module):
    def forward(self, hidden: Tensor, index: Tensor, weights: Tensor) -> None:
        """Does nothing: a hook here sees the routing, however the caller passed it."""


class Experts(nn.Module):
    """Computes what transformers' fused module does, with a child `N` for each expert."""

    def __init__(self, fused: Any, names: tuple[str, str, str]) -> None:
        super().__init__()
        vars(self)["fused"] = fused  # for its activation; as no child, it adds no parameters
        self.num_experts: int = len(fused.down_proj)
        self.readers: tuple[str, ...] = names[:2] if fused.has_gate else names[1:2]
        self.writer = names[2]
        self.inner_width, self.width = fused.down_proj.shape[1:][
            :: 1 if fused.is_transposed else -1
        ]
        self.has_plain_gate = fused.has_gate and type(fused)._apply_gate is _default_apply_gate
        self.tap = _Tap()
        for expert in range(self.num_experts):
            self.add_module(str(expert), nn.Module())
        for name, where in self.slices().items():
            if name.endswith("weight"):
                outputs, inputs = where.of(where.like).shape
                layer = nn.Linear(inputs, outputs, fused.has_bias, "meta", where.like.dtype)
                self.set_submodule(name.removesuffix(".weight"), layer.requires_grad_(False))

    def slices(self) -> dict[str, Slice]:
        """By the name of each parameter in this module."""
        fused: Any = self.fused
        halves = [slice(self.inner_width), slice(self.inner_width, None)]
        halves = halves if fused.is_concatenated else [slice(0, None, 2), slice(1, None, 2)]
        sources = [("gate_up_proj", rows) for rows in halves]
        sources = sources if fused.has_gate else [("up_proj", slice(None))]
        sources.append(("down_proj", slice(None)))
        found = {}
        for name, (source, rows) in zip((*self.readers, self.writer), sources, strict=True):
            for kind, key in {"weight": source, "bias": f"{source}_bias"}.items():
                if (like := getattr(fused, key, None)) is not None:
                    turned = fused.is_transposed and kind == "weight"
                    for expert in range(self.num_experts):
                        found[f"{expert}.{name}.{kind}"] = Slice(key, like, expert, rows, turned)
        return found

    def inner(self, expert: int, x: Tensor) -> Tensor:
        """What an expert's last matrix is given [tokens, inner], for x [tokens, width]."""
        fused: Any = self.fused
        parts = [self.get_submodule(f"{expert}.{name}")(x) for name in self.readers]
        if not fused.has_gate:
            return fused.act_fn(parts[0])
        joined = torch.stack(parts, dim=-2 if fused.is_concatenated else -1)
        return fused._apply_gate(joined.flatten(-2))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.tap(hidden_states, top_k_index, top_k_weights)
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            if expert < self.num_experts:
                tokens, choices = (top_k_index == expert).nonzero(as_tuple=True)
                inner = self.inner(expert, hidden_states[tokens])
                output = self.get_submodule(f"{expert}.{self.writer}")(inner)
                total.index_add_(0, tokens, output.float() * top_k_weights[tokens, choices, None])
        return total.to(hidden_states.dtype)

    def as_fused(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """transformers' own forward pass, as if every expert were the first."""
        twin: Any = copy(self.fused)
        twin._parameters = {}
        first: dict[str, Tensor] = {}
        for name, where in self.slices().items():
            if where.expert == 0:
                owner, _, kind = name.rpartition(".")
                value = getattr(self.get_submodule(owner), kind)
                first.setdefault(where.fused, value.new_empty(1, *where.like.shape[1:]))
                where.of(first[where.fused]).copy_(value)
        for key, value in first.items():
            setattr(twin, key, value.expand(self.num_experts, *value.shape[1:]))
        return type(twin).forward.__wrapped__.__get__(twin)


def split_experts(model: Any) -> dict[str, str]:
    """Replace each fused module, under the names that the family's checkpoints have on disk.

    Returns the modules that were renamed for that: each one's new name, by transformers' name.
    """
    found = [(name, module) for name, module in model.named_modules() if _is_fused(module)]
    rules = get_model_conversion_mapping(model) if found else []
    backwards = [r.reverse_transform() for r in reversed(rules) if isinstance(r, WeightRenaming)]
    renamed = {}
    for name, module in found:
        model.set_submodule(name, Experts(module, _stored_names(rules)))
        *path, own, last = name.split(".")
        stored = rename_source_key(f"{name}.0.weight", backwards, [])[0].split(".")[-4:-2]
        if path and not own.isdigit() and stored[0] != own and stored[1] == last:
            holder = model.get_submodule(".".join(path))
            moved = {stored[0] if key == own else key: m for key, m in holder._modules.items()}
            holder._modules = moved
            vars(holder)[own] = moved[stored[0]]  # its forward pass still asks for the old name
            renamed[".".join([*path, own])] = ".".join([*path, stored[0]])
    return renamed


def _is_fused(module: nn.Module) -> bool:
    """Whether it is one of transformers' standard modules, and holds nothing but its matrices."""
    if not hasattr(module, "is_concatenated") or getattr(module, "has_post_expert_norm", False):
        return False
    names = {name.removesuffix("_bias") for name in module.state_dict()}
    return "down_proj" in names and names <= _FUSED


def _stored_names(rules: list[Any]) -> tuple[str, str, str]:
    """Of the gate, up and down matrices, from the rules by which transformers fuses them."""
    names = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    for rule in rules:
        if isinstance(rule, WeightConverter):
            fused = re.findall(r"\w+", rule.target_patterns[0])[-1]
            parts = re.findall(r"\*\\?\.(\w+)\\?\.weight", " ".join(rule.source_patterns))
            if len(parts) == len(names.get(fused, ())) > 0:
                names[fused] = parts
    return names["gate_up_proj"][0], names["gate_up_proj"][1], names["down_proj"][0]


def mixtures(module: nn.Module) -> dict[str, Experts]:
    return {name: child for name, child in module.named_modules() if isinstance(child, Experts)}
