"""A model's parameters, put together from the tensors on disk."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from copy import deepcopy

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from quant.errors import Refusal, some
from quant.model import kinds
from quant.model.spec import ModelSpec
from quant.model.store import TensorStore
from quant.utils.cache import tensor_digest
from quant.utils.files import digest

_STALE = r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$"  # buffers of old versions


class Weights:
    """Reads float tensors under the model's names, and refuses a folder that cannot supply them.

    A recipe is the stored tensors, each with its converter's pattern, that make a parameter. It is
    usually one tensor with no pattern. A converter may make several parameters, and the recipe
    then goes by the name of the first.
    """

    def __init__(self, spec: ModelSpec, store: TensorStore, packed: Collection[str] = ()) -> None:
        """`packed` names the modules that are stored packed, and so have no float weight."""
        self.model = spec.skeleton
        self.store = store
        self._names = names = spec.names
        self._folder = store.files[0].parent
        kinds.check_no_adapter(self._folder, store.stored)
        kinds.check_no_task_head(self.model.config, self._folder, store.stored, names.has_place)
        self.head_is_packed_embedding = (
            spec.is_tied and spec.embedding_name in packed and spec.head_name not in packed
        )
        absent = {f"{name}.weight" for name in packed}
        if self.head_is_packed_embedding:
            absent.add(f"{spec.head_name}.weight")
        # The tensors that the model needs, without their values.
        self.expected = {key: like for key, like in names.parameters.items() if key not in absent}
        self.unused: list[str] = []  # stored tensors that the model has no place for
        self.aliases: dict[str, str] = {}  # each tied parameter, and the one that it shares
        self.untied = False  # whether tensors that the config ties are stored with other values

        self._recipes: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        for key in sorted(store.stored, key=dot_natural_key):  # expert 2 comes before expert 10
            name, pattern = names.of_tensor(key)
            if name in names.known and name not in absent:
                self._recipes[name].append((key, pattern))
            elif not re.search(_STALE, key):
                self.unused.append(key)

        self._recipe_of: dict[str, str] = {}  # by parameter
        self._dtypes: dict[str, torch.dtype] = {}  # likewise
        faults = self._try_recipes()
        self._sliced = {  # experts' parameters that are stored fused
            name: (fused, where)
            for name, (fused, where) in names.slices.items()
            if name not in self._recipe_of and fused in self._recipe_of
        }
        if not faults:  # tying reads the tensors
            self._tie()
        found = {*self._recipe_of, *self._sliced, *self.aliases}
        if faults:  # nothing has been tied, so tied tensors would seem to be missing
            found.update(self.model.all_tied_weights_keys)
        missing = [name for name in self.expected if name not in found]
        if faults or missing:
            raise self._refusal(missing, faults)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The named parameters, in their stored dtypes."""
        wholes = {name: self._sliced[name][0] if name in self._sliced else name for name in names}
        recipes = {self._recipe_of[whole] for whole in wholes.values()}
        stored = self.store.read({key for recipe in recipes for key, _ in self._recipes[recipe]})
        made = {recipe: self._convert(recipe, stored) for recipe in recipes}
        found = {}
        for name, whole in wholes.items():
            recipe = self._recipe_of[whole]
            # A tied parameter may borrow the recipe of the one that is stored.
            tensor = made[recipe][whole if whole in made[recipe] else recipe]
            if name in self._sliced:
                _, where = self._sliced[name]
                tensor = where.of(tensor).contiguous()
            found[name] = tensor
        return found

    def stored_dtype(self, name: str) -> torch.dtype:
        """That of the tensor which `read` returns."""
        whole = self._sliced[name][0] if name in self._sliced else self.aliases.get(name, name)
        return self._dtypes.get(whole) or self._dtypes[self._recipe_of[whole]]

    def _convert(self, recipe: str, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """The parameters that a recipe makes of the `stored` tensors."""
        sources = self._recipes[recipe]
        first_key, first_pattern = sources[0]
        if first_pattern is None:
            return {recipe: stored[first_key]}
        rules = self._names.converters
        rule = next(each for each in rules if first_pattern in each.source_patterns)
        converter = deepcopy(rule)  # it collects the tensors in itself
        for key, pattern in sources:
            converter.add_tensor(recipe, key, pattern, stored[key])
        try:
            made = converter.convert(recipe, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError) as error:
            message = f"The parts of {recipe} do not fit together. Copy the model again."
            raise Refusal(message) from error
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def _try_recipes(self) -> list[str]:
        """Learn what each recipe makes, on tensors without values. Returns what does not fit."""
        empty = {
            key: torch.empty(stored.shape, dtype=stored.dtype, device="meta")
            for key, stored in self.store.stored.items()
        }
        faults = []
        for recipe in self._recipes:
            for name, tensor in self._convert(recipe, empty).items():
                self._recipe_of[name], self._dtypes[name] = recipe, tensor.dtype
                like = self._names.known[name]
                if tensor.shape != like.shape:
                    wrong, right = list(tensor.shape), list(like.shape)
                    faults.append(f"{name} is {wrong}, but config.json calls for {right}")
                elif like.is_floating_point() and not tensor.is_floating_point():
                    faults.append(f"{name} holds {tensor.dtype}, and not floats")
        return faults

    def _tie(self) -> None:
        """Fill `aliases`. Either of two tied tensors may be stored, or both."""
        for copy, original in self.model.all_tied_weights_keys.items():
            stored = [name for name in (original, copy) if name in self._recipe_of]
            if len(stored) == 2 and self._digest(original) != self._digest(copy):
                self.untied = True
            elif stored and copy in self.expected:
                self._recipe_of.setdefault(original, self._recipe_of[stored[0]])
                self.aliases[copy] = original

    def _digest(self, name: str) -> str:
        """A hash of a matrix's values, whatever their dtype, so that two need not fit in memory."""
        matrix = self.read([name])[name]
        return digest([tensor_digest(rows.float()) for rows in matrix.split(1024)])

    def _refusal(self, missing: list[str], faults: list[str]) -> Refusal:
        """The likeliest reason why the tensors do not make up the model."""
        model, folder = self.model, self._folder
        lack = [f"it lacks {some(missing)}"] if missing else []
        evidence = some([*lack, *faults], 4, "; ")
        if kinds.needs_own_code(model) or (kinds.own_model_classes(model.config) and self.unused):
            return kinds.own_code_refusal(folder, f"for {type(model).__name__}, {evidence}")
        head = {id(each) for each in getattr(model.get_output_embeddings(), "parameters", list)()}
        lacks_only_head = not faults and all(
            id(model.get_parameter_or_buffer(name)) in head for name in missing
        )
        is_backbone = model.config.architectures and not kinds.claims_to_generate(model.config)
        if lacks_only_head and is_backbone:
            return kinds.WrongKind(
                f"{folder} has no LM head ({some(missing)}): it is an embedding model, or the "
                "backbone of one. Name a model that generates text."
            )
        if len(missing) > len(self.expected) / 2 and len(self.unused) > len(self._recipes):
            return kinds.WrongKind(
                f"{folder} has tensors named {some(self.unused, 2)}, where transformers' "
                f"{type(model).__name__} has {some(missing, 2)}. Save the model with its own "
                "`save_pretrained`, or convert it to transformers' names."
            )
        if lacks_only_head:
            remedy = "If it shares the embedding's weights, set tie_word_embeddings in config.json"
            return Refusal(f"In {folder}, {evidence}. {remedy}; or else copy the model again.")
        if faults:
            return Refusal(
                f"In {folder}, {evidence}. config.json does not describe these weights: use the "
                "config that was saved with them."
            )
        return Refusal(
            f"In {folder}, {evidence}. Use the config that was saved with these weights; if this "
            "is it, download or copy the model again."
        )
