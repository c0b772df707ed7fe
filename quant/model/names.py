"""From names on disk to the model's parameters, by transformers' own conversion rules."""

import re
from collections.abc import Iterator
from functools import cached_property

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from quant.model.experts import find_experts

# What torch.compile, FSDP, activation checkpointing, DDP and PEFT add to the names of tensors.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.)+")


def unwrapped(key: str) -> str:
    """A tensor's name, had the model been saved without the modules that wrapped it."""
    return _OUTER_WRAPPERS.sub("", _WRAPPERS.sub("", key))


class Names:
    """Finds the parameter that a stored tensor is, or is a part of."""

    def __init__(self, model: PreTrainedModel, renamed: dict[str, str]) -> None:
        """`renamed` is what `split_experts` and `split_fused` returned for the model."""
        self.model = model
        self._renamed = renamed
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        # For each parameter of an expert, the full name of its fused form, and its place there.
        self.slices = {
            f"{prefix}.{name}": (f"{prefix}.{where.fused}", where)
            for prefix, experts in find_experts(model).items()
            for name, where in experts.slices().items()
        }
        self.parameters = model.state_dict()
        # What a stored tensor may be: a parameter, or the fused form of many.
        self.known = self.parameters | {fused: where.like for fused, where in self.slices.values()}

    def of_tensor(self, key: str) -> tuple[str, str | None]:
        """The name in `known` for a stored tensor, and the pattern of its converter, if any."""
        for name, pattern in self._readings(unwrapped(key)):
            if name in self.known:
                return name, pattern
        return key, None

    def has_place(self, key: str) -> bool:
        """Whether the model has a use for this stored tensor."""
        return self.of_tensor(key)[0] in self.known

    def of_module(self, stored: str) -> str:
        """The model's name for a module that has this name on disk."""
        name, _ = self.of_tensor(f"{stored}.weight")
        return name.removesuffix(".weight")

    def of_holder(self, stored: str) -> str:
        """`of_module`, for a module that need have no weight of its own, such as an attention."""
        names = (name.removesuffix(".weight") for name, _ in self._readings(f"{stored}.weight"))
        return next((name for name in names if name in self._modules), stored)

    @cached_property
    def _modules(self) -> set[str]:
        return {name for name, _ in self.model.named_modules()}

    def _readings(self, key: str) -> Iterator[tuple[str, str | None]]:
        """Each name that a stored tensor may have in the model, with its pattern; best first."""
        converted, pattern = rename_source_key(key, self._renamings, self.converters)
        readings = [(converted, pattern), (key, None)]
        would_fuse_experts = ".experts." in key and "*" in (pattern or "")
        if would_fuse_experts:  # where the model's experts are split, renaming is enough
            readings.insert(0, rename_source_key(key, self._renamings, []))
        prefix = f"{self.model.base_model_prefix}."
        for name, pattern in readings:
            for full_name in (name, prefix + name, name.removeprefix(prefix)):
                yield self._after_splitting(full_name), pattern

    def _after_splitting(self, name: str) -> str:
        for old, new in self._renamed.items():
            if name.startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name
