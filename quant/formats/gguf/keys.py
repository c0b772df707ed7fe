"""The kinds of metadata that a family's record lists, each of which goes both ways.

`write` takes the language model's config, and gives keys without the architecture's name in front.
`read` takes all such keys of a file, and gives settings of a config.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from transformers import PreTrainedConfig

from quant.errors import Refusal

Values = dict[str, Any]
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


class Key(Protocol):
    def write(self, config: PreTrainedConfig, /) -> Values: ...

    def read(self, keys: Mapping[str, Any], /) -> Values: ...


@dataclass(frozen=True)
class Same:
    """A number that the file and the config hold under different names."""

    key: str
    setting: str
    kind: type = int
    is_optional: bool = False  # whether llama.cpp takes the key's absence as transformers does None

    def write(self, config: PreTrainedConfig) -> Values:
        value = getattr(config, self.setting)
        if value is None and not self.is_optional:
            raise Refusal(
                f"llama.cpp cannot run {config.model_type} with {self.setting}=None. "
                "Use target=gptq."
            )
        return {} if value is None else {self.key: self.kind(value)}

    def read(self, keys: Mapping[str, Any]) -> Values:
        if self.key not in keys:
            return {self.setting: None} if self.is_optional else {}
        return {self.setting: self.kind(keys[self.key])}


@dataclass(frozen=True)
class Period:
    """`layer_types`, where every n-th block has full attention and the rest the `other` kind."""

    key: str
    usual: int  # which llama.cpp takes if the key is absent
    other: str = SLIDING

    def write(self, config: PreTrainedConfig) -> Values:
        kinds = list(config.layer_types)
        for period in (self.usual, *range(1, len(kinds) + 2)):
            if kinds == self._kinds(period, len(kinds)):
                return {} if period == self.usual else {self.key: period}
        raise Refusal(
            f"llama.cpp's {config.model_type} has full attention in every n-th block, which these "
            "layer_types have not. Use target=gptq."
        )

    def read(self, keys: Mapping[str, Any]) -> Values:
        period = keys.get(self.key, self.usual)
        if isinstance(period, list):  # Ollama's files have a flag for each block
            return {"layer_types": [self.other if flag else FULL for flag in period]}
        return {"layer_types": self._kinds(period, keys["block_count"])}

    def _kinds(self, period: int, blocks: int) -> list[str]:
        return [FULL if period and (n + 1) % period == 0 else self.other for n in range(blocks)]


@dataclass(frozen=True)
class Derived:
    """Keys that are computed from several settings."""

    write: Callable[[PreTrainedConfig], Values]
    read: Callable[[Mapping[str, Any]], Values]
