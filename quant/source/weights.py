"""From names on disk to the model's parameters, by transformers' own conversion rules."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from copy import deepcopy

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from quant.errors import Refusal, some
from quant.source.shards import Shards

_STALE = r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$"  # buffers of old versions


class Weights:
    """Reads tensors under the model's names. `packed` names the modules that are stored packed."""

    def __init__(self, model: PreTrainedModel, shards: Shards, packed: Collection[str]) -> None:
        self.model, self.shards = model, shards
        self.expected = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if not (name.endswith(".weight") and name.removesuffix(".weight") in packed)
        }
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]

        # A recipe is the stored tensors, each with its converter's pattern, that make a parameter.
        self._recipes: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self.unused: list[str] = []  # stored tensors that the model has no place for
        for key in sorted(shards.stored, key=dot_natural_key):
            name, pattern = self._rename(key)
            if name in self.expected:
                self._recipes[name].append((key, pattern))
            elif not re.search(_STALE, key):
                self.unused.append(key)

        self._recipe_of: dict[str, str] = {}  # a converter may make several parameters
        shapes = {k: torch.empty(v.shape, device="meta") for k, v in shards.stored.items()}
        for recipe in self._recipes:
            for name, tensor in self._convert(recipe, shapes).items():
                self._recipe_of[name] = recipe
                if tensor.shape != self.expected[name].shape:
                    raise Refusal(
                        f"{name} is stored with shape {list(tensor.shape)}, but config.json calls "
                        f"for {list(self.expected[name].shape)}. Use the config of these weights."
                    )
        self.aliases = self._tie()
        if missing := [k for k in self.expected if k not in (self._recipe_of | self.aliases)]:
            folder = shards.files[0].parent
            raise Refusal(f"{folder} lacks {some(missing)}. Download or copy the model again.")

    def _rename(self, key: str) -> tuple[str, str | None]:
        prefix, names = self.model.base_model_prefix, self.expected
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, names)
        return (key, None) if name not in names and key in names else (name, pattern)

    def _convert(self, recipe: str, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        sources = self._recipes[recipe]
        key, pattern = sources[0]
        if pattern is None:
            return {recipe: stored[key]}
        converter = deepcopy(next(c for c in self._converters if pattern in c.source_patterns))
        for key, pattern in sources:
            converter.add_tensor(recipe, key, pattern, stored[key])
        try:
            made = converter.convert(recipe, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError) as error:
            raise Refusal(
                f"The parts of {recipe} do not fit together. Copy the model again."
            ) from error
        return {name: v[0] if isinstance(v, list) else v for name, v in made.items()}

    def _tie(self) -> dict[str, str]:
        """Each tied parameter that is not to be read itself, and the one that it shares."""
        aliases = {}
        self.untied = False  # whether tensors that the config ties are stored with other values
        for copy, original in self.model.all_tied_weights_keys.items():
            stored = [name for name in (original, copy) if name in self._recipe_of]
            if len(stored) == 2 and not torch.equal(*self.read(stored).values()):
                self.untied = True
            elif stored and copy in self.expected:
                self._recipe_of.setdefault(original, self._recipe_of[stored[0]])
                aliases[copy] = original
        return aliases

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The named parameters, in their stored types."""
        recipes = {name: self._recipe_of[name] for name in names}
        stored = self.shards.read({k for r in recipes.values() for k, _ in self._recipes[r]})
        made = {recipe: self._convert(recipe, stored) for recipe in set(recipes.values())}
        return {name: made[r].get(name, made[r][r]) for name, r in recipes.items()}
