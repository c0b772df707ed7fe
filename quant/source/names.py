"""From names on disk to the model's parameters, by transformers' own conversion rules."""

from collections.abc import Iterator

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from quant.source.experts import mixtures


class Names:
    """`renamed` holds the modules that `split_experts` renamed."""

    def __init__(self, model: PreTrainedModel, renamed: dict[str, str]) -> None:
        self.model, self._renamed = model, renamed
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.slices = {
            f"{prefix}.{name}": (f"{prefix}.{where.fused}", where)
            for prefix, experts in mixtures(model).items()
            for name, where in experts.slices().items()
        }
        self.parameters = model.state_dict()
        # What a stored tensor may be: a parameter, or the fused form of many.
        self.known = self.parameters | {fused: where.like for fused, where in self.slices.values()}

    def of_tensor(self, key: str) -> tuple[str, str | None]:
        """The name in `known` for a stored tensor, and the pattern of its converter, if any."""
        return next(((n, p) for n, p in self._readings(key) if n in self.known), (key, None))

    def of_module(self, stored: str) -> str:
        return self.of_tensor(f"{stored}.weight")[0].removesuffix(".weight")

    def _readings(self, key: str) -> Iterator[tuple[str, str | None]]:
        converted = rename_source_key(key, self._renamings, self.converters)
        readings = [converted, (key, None)]
        if ".experts." in key and converted[1] and "*" in converted[1]:  # one expert stays one
            readings.insert(0, rename_source_key(key, self._renamings, []))
        prefix = f"{self.model.base_model_prefix}."
        for name, pattern in readings:
            for full in (name, prefix + name, name.removeprefix(prefix)):
                old = next((old for old in self._renamed if full.startswith(f"{old}.")), None)
                yield (self._renamed[old] + full.removeprefix(old) if old else full), pattern
