"""A model's parameters, put together from the tensors on disk."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from copy import deepcopy

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from quant.errors import Refusal, some
from quant.files import digest
from quant.source.names import Names
from quant.source.shards import Shards
from quant.tensor_files import tensor_digest

_STALE = r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$"  # buffers of old versions


class Weights:
    """Reads tensors under the model's names. `packed` names the modules that are stored packed."""

    def __init__(self, names: Names, shards: Shards, packed: Collection[str]) -> None:
        self.model, self.shards, self._names = names.model, shards, names
        absent = {f"{name}.weight" for name in packed}
        self.expected = {k: v for k, v in names.parameters.items() if k not in absent}

        # A recipe is the stored tensors, each with its converter's pattern, that make a parameter.
        self._recipes: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self.unused: list[str] = []  # stored tensors that the model has no place for
        for key in sorted(shards.stored, key=dot_natural_key):
            name, pattern = names.of_tensor(key)
            if name in names.known and name not in absent:
                self._recipes[name].append((key, pattern))
            elif not re.search(_STALE, key):
                self.unused.append(key)

        self._recipe_of: dict[str, str] = {}  # a converter may make several parameters
        shapes = {
            k: torch.empty(v.shape, dtype=v.dtype, device="meta") for k, v in shards.stored.items()
        }
        faults = []
        for recipe in self._recipes:
            for name, tensor in self._convert(recipe, shapes).items():
                self._recipe_of[name], like = recipe, names.known[name]
                if tensor.shape != like.shape:
                    wrong, right = list(tensor.shape), list(like.shape)
                    faults.append(f"{name} is {wrong}, but config.json calls for {right}")
                elif like.is_floating_point() and not tensor.is_floating_point():
                    faults.append(f"{name} holds {tensor.dtype}, and not floats")
        self._sliced = {
            name: source
            for name, source in names.slices.items()
            if name not in self._recipe_of and source[0] in self._recipe_of
        }
        self.aliases = {} if faults else self._tie()
        found = self._recipe_of.keys() | self._sliced.keys() | self.aliases.keys()
        missing = [k for k in self.expected if k not in found]
        missing = [k for k in missing if not (faults and k in self.model.all_tied_weights_keys)]
        if faults or missing:
            lacks = [f"it lacks {some(missing)}"] if missing else []
            raise Refusal(
                f"In {shards.files[0].parent}, {some([*lacks, *faults], 4, '; ')}. Download or "
                "copy the model again, with the config of these weights."
            )

    def _convert(self, recipe: str, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        sources = self._recipes[recipe]
        key, pattern = sources[0]
        if pattern is None:
            return {recipe: stored[key]}
        converter = deepcopy(
            next(c for c in self._names.converters if pattern in c.source_patterns)
        )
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
            if len(stored) == 2 and len({self._digest(name) for name in stored}) > 1:
                self.untied = True
            elif stored and copy in self.expected:
                self._recipe_of.setdefault(original, self._recipe_of[stored[0]])
                aliases[copy] = original
        return aliases

    def _digest(self, name: str) -> str:
        """Of a table's values in any type, with one table in memory."""
        return digest([tensor_digest(rows.float()) for rows in self.read([name])[name].split(1024)])

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The named parameters, in their stored types."""
        names = list(names)
        whole = {self._sliced[name][0] if name in self._sliced else name for name in names}
        recipes = {name: self._recipe_of[name] for name in whole}
        stored = self.shards.read({k for r in recipes.values() for k, _ in self._recipes[r]})
        made = {recipe: self._convert(recipe, stored) for recipe in set(recipes.values())}
        found = {name: made[r].get(name, made[r][r]) for name, r in recipes.items()}
        for name in filter(self._sliced.__contains__, names):
            fused, where = self._sliced[name]
            found[name] = where.of(found[fused]).contiguous()
        return {name: found[name] for name in names}
