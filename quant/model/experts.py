"""MoE experts as plain matrices, which transformers holds as slices of 3-D parameters."""

import re
from copy import copy
from dataclasses import dataclass
from inspect import signature
from itertools import pairwise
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

    fused: str  # that parameter's name
    like: Tensor  # the fused parameter, without its values
    expert: int
    rows: slice
    transposed: bool

    def of(self, fused: Tensor) -> Tensor:
        """The weight [outputs, inputs] or the bias [outputs], as a view of `fused`."""
        own = fused[self.expert]
        return (own.T if self.transposed else own)[self.rows]


class _RoutingHook(nn.Module):
    def forward(self, hidden: Tensor, index: Tensor, weights: Tensor) -> None:
        """Does nothing: a hook here sees the routing, however the caller passed it."""


class Experts(nn.Module):
    """Computes what transformers' fused module does, with a child `N` for each expert."""

    rows_for_a_token = 1  # in what `tap` is shown

    def __init__(self, fused: Any, names: tuple[str, str, str]) -> None:
        """`names` are what an expert's gate, up and down matrices are to be called."""
        super().__init__()
        vars(self)["fused"] = fused  # for its activation; it is no child, so adds no parameters
        # transformers' converters ask the model for the shapes of the fused parameters.
        vars(self).update(fused.named_parameters())
        gate, up, down = names
        self.readers: tuple[str, ...] = (gate, up) if fused.has_gate else (up,)  # read the input
        self.writer = down  # writes the output
        self.num_experts: int = len(fused.down_proj)
        if fused.is_transposed:
            _, self.intermediate_size, self.hidden_size = fused.down_proj.shape
        else:
            _, self.hidden_size, self.intermediate_size = fused.down_proj.shape
        own_gate = getattr(type(fused), "_apply_gate", _default_apply_gate)
        self.has_plain_gate = fused.has_gate and own_gate is _default_apply_gate
        self.tap = _RoutingHook()
        for expert in range(self.num_experts):
            self.add_module(str(expert), nn.Module())
        for name, where in self.slices().items():
            if name.endswith("weight"):
                outputs, inputs = where.of(where.like).shape
                layer = nn.Linear(inputs, outputs, fused.has_bias, "meta", where.like.dtype)
                self.set_submodule(name.removesuffix(".weight"), layer.requires_grad_(False))

    def slices(self) -> dict[str, Slice]:
        """Where each parameter of this module lies in the fused ones, by its name."""
        fused: Any = self.fused
        found = {}
        for matrix, (source, rows) in self._sources().items():
            for kind, key in (("weight", source), ("bias", f"{source}_bias")):
                like = getattr(fused, key, None)
                if like is None:
                    continue
                transposed = fused.is_transposed and kind == "weight"
                for expert in range(self.num_experts):
                    found[f"{expert}.{matrix}.{kind}"] = Slice(key, like, expert, rows, transposed)
        return found

    def _sources(self) -> dict[str, tuple[str, slice]]:
        """For each of an expert's matrices, the fused parameter that holds it, and its rows."""
        fused: Any = self.fused
        if not fused.has_gate:
            inputs = [("up_proj", slice(None))]
        elif fused.is_concatenated:
            size = self.intermediate_size
            inputs = [("gate_up_proj", slice(size)), ("gate_up_proj", slice(size, None))]
        else:
            inputs = [("gate_up_proj", slice(0, None, 2)), ("gate_up_proj", slice(1, None, 2))]
        output = {self.writer: ("down_proj", slice(None))}
        return dict(zip(self.readers, inputs, strict=True)) | output

    def inner(self, expert: int, x: Tensor) -> Tensor:
        """The activations [tokens, intermediate_size], for x [tokens, hidden_size]."""
        fused: Any = self.fused
        parts = [self.get_submodule(f"{expert}.{name}")(x) for name in self.readers]
        if not fused.has_gate:
            return fused.act_fn(parts[0])
        if self.has_plain_gate and fused.is_concatenated:  # which avoids joining them
            return fused.act_fn(parts[0]) * parts[1]
        joined = torch.stack(parts, dim=-2 if fused.is_concatenated else -1)
        return fused._apply_gate(joined.flatten(-2))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The output [tokens, hidden_size], given the chosen experts and weights [tokens, k]."""
        self.tap(hidden_states, top_k_index, top_k_weights)
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        tokens, weights, spans = self.sort(top_k_index, top_k_weights)
        for expert, span in spans.items():
            inner = self.inner(expert, hidden_states.index_select(0, tokens[span]))
            output = self.get_submodule(f"{expert}.{self.writer}")(inner)
            total.index_add_(0, tokens[span], output * weights[span, None])
        return total.to(hidden_states.dtype)

    def sort(self, index: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, dict[int, slice]]:
        """The choices [tokens, k] in order of expert: each one's token and float32 weight, and the
        span of each expert that was chosen. The host waits for the device once."""
        experts, order = index.flatten().sort(stable=True)
        numbers = torch.arange(self.num_experts + 1, dtype=experts.dtype, device=experts.device)
        ends = pairwise(torch.searchsorted(experts, numbers).tolist())
        spans = {expert: slice(a, b) for expert, (a, b) in enumerate(ends) if a < b}
        return order // index.shape[-1], weights.flatten().float()[order], spans

    def both_ways(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The first expert's outputs for x [tokens, hidden_size], by transformers and by us."""
        arguments = x, x.new_zeros(len(x), 1, dtype=torch.int64), x.new_full((len(x), 1), 0.5)
        clone = self._first_as_fused(self.num_experts)
        plain_forward = type(clone).forward.__wrapped__  # the wrapper would pick a kernel
        return plain_forward(clone, *arguments), self(*arguments)

    def _first_as_fused(self, count: int) -> Any:
        """transformers' own module, with `count` experts that all are the first."""
        clone: Any = copy(self.fused)
        clone._parameters = {}  # or the copy would share the original's
        first: dict[str, Tensor] = {}
        for name, where in self.slices().items():
            if where.expert == 0:
                owner, _, kind = name.rpartition(".")
                value = getattr(self.get_submodule(owner), kind)
                first.setdefault(where.fused, value.new_empty(1, *where.like.shape[1:]))
                where.of(first[where.fused]).copy_(value)
        for key, value in first.items():
            setattr(clone, key, value.expand(count, *value.shape[1:]))
        return clone


class DispatchedExperts(Experts):
    """For a layer that hands every token to every expert, times a score that is 0 for all but
    `chosen` of them, as Llama 4's does. Only the rows that are not 0 are computed."""

    def __init__(self, fused: Any, names: tuple[str, str, str], chosen: int) -> None:
        vars(fused).update(has_gate=True, has_bias=False, is_concatenated=True, is_transposed=True)
        super().__init__(fused, names)
        self.rows_for_a_token = chosen

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        """From [experts * tokens, hidden_size] to the same."""
        tokens = len(hidden_states) // self.num_experts
        sizes = torch.linalg.vector_norm(hidden_states.detach(), torch.inf, dim=1)
        index = sizes.view(-1, tokens).T.topk(self.rows_for_a_token).indices
        rows = (index * tokens + torch.arange(tokens, device=index.device)[:, None]).flatten()
        index = index.reshape(-1, 1)
        outputs = super().forward(hidden_states[rows], index, hidden_states.new_ones(index.shape))
        return torch.zeros_like(hidden_states).index_copy_(0, rows, outputs)

    def both_ways(self, x: Tensor) -> tuple[Tensor, Tensor]:
        dispatched = torch.cat([x, x.new_zeros((self.num_experts - 1) * len(x), x.shape[1])])
        return self._first_as_fused(1)(x), self(dispatched)[: len(x)]


def split_experts(model: Any) -> dict[str, str]:
    """Replace each fused module, under the names that the family's checkpoints have on disk.

    Returns the modules that were renamed for that: each one's new name, by transformers' name.
    """
    modules = dict(model.named_modules())
    holders = {name: modules[name.rpartition(".")[0]] for name in modules}
    fused = {name: each for name, each in modules.items() if _is_fused(each, holders[name])}
    if not fused:
        return {}
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    to_disk = [rule.reverse_transform() for rule in reversed(renamings)]
    renamed, names = {}, _stored_names(rules)
    for name, module in fused.items():
        if hasattr(module, "is_concatenated"):
            model.set_submodule(name, Experts(module, names))
        else:
            model.set_submodule(name, DispatchedExperts(module, names, holders[name].top_k))
        # Mixtral's `layers.0.mlp.experts` is `layers.0.block_sparse_moe.experts` on disk.
        *path, moe, experts = name.split(".")
        stored_key, _ = rename_source_key(f"{name}.0.weight", to_disk, [])
        stored_moe, stored_experts = stored_key.split(".")[-4:-2]
        is_renamed = stored_moe != moe and stored_experts == experts
        if is_renamed and path and not moe.isdigit():
            holder = ".".join(path)
            _rename_child(model.get_submodule(holder), moe, stored_moe)
            renamed[f"{holder}.{moe}"] = f"{holder}.{stored_moe}"
    return renamed


def _rename_child(holder: nn.Module, old: str, new: str) -> None:
    """Rename it in its place among the children, which sets the order of the tensors."""
    children = holder._modules
    holder._modules = {new if name == old else name: child for name, child in children.items()}
    vars(holder)[old] = children[old]  # the holder's forward pass still asks for the old name


def _is_fused(module: nn.Module, holder: nn.Module) -> bool:
    """Whether it is a module of either kind, and holds nothing but its matrices."""
    if not isinstance(getattr(module, "down_proj", None), Tensor):
        return False
    if not hasattr(module, "is_concatenated"):
        takes_no_routing = len(signature(module.forward).parameters) == 1
        is_gated = module.state_dict().keys() == {"gate_up_proj", "down_proj"}
        return takes_no_routing and is_gated and hasattr(holder, "top_k")
    if getattr(module, "has_post_expert_norm", False):
        return False
    names = {name.removesuffix("_bias") for name in module.state_dict()}
    return "down_proj" in names and names <= _FUSED


def _stored_names(rules: list[Any]) -> tuple[str, str, str]:
    """The names of the gate, up and down matrices, from transformers' rules for fusing them."""
    names = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    for rule in rules:
        if isinstance(rule, WeightConverter):
            # Mixtral's rule fuses `experts.*.w1.weight` and `experts.*.w3.weight` into one.
            fused = re.findall(r"\w+", rule.target_patterns[0])[-1]
            parts = re.findall(r"\*\\?\.(\w+)\\?\.weight", " ".join(rule.source_patterns))
            if fused in names and len(parts) == len(names[fused]):
                names[fused] = parts
    gate, up = names["gate_up_proj"]
    [down] = names["down_proj"]
    return gate, up, down


def find_experts(module: nn.Module) -> dict[str, Experts]:
    """The split experts in `module`, by their names within it."""
    return {name: child for name, child in module.named_modules() if isinstance(child, Experts)}
