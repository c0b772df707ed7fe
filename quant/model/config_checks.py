"""Values in a config with which no model can run. transformers builds the model from many of them,
and then fails in its first forward pass, or computes NaNs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from quant.errors import Refusal, first_line, some

MAX_COUNT = 2048  # of blocks, and of a block's experts
_COUNTS = re.compile(r"(n|num)_(hidden_|local_|routed_)?(layers?|experts)")
_HEADS = ("num_attention_heads", "num_heads", "n_head", "n_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_POSITIVE = {*_HEADS, *_KV_HEADS, "hidden_size", "n_embd", "d_model", "head_dim", "vocab_size"}
_POSITIVE |= {"num_hidden_layers", "n_layer", "n_layers", "rope_theta", "factor"}
_EPSILON = re.compile(r".*norm_eps(ilon)?")


class BadConfig(Refusal):
    """config.json is readable, but describes no model."""

    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(
            f"{folder / 'config.json'} describes no model that can run: {problem}. Correct it, or "
            "restore the original config."
        )


def check_document(document: Mapping[str, Any], folder: Path) -> None:
    """Building the model comes before comparing it with its weights, so it must not take hours."""
    sub_configs = [value for value in document.values() if isinstance(value, dict)]
    for part in (document, *sub_configs):
        for key, value in part.items():
            if _COUNTS.fullmatch(key) and isinstance(value, int) and not 0 <= value <= MAX_COUNT:
                raise BadConfig(folder, f"{key}={value}, and at most {MAX_COUNT:,} can be built")


def check_config(config: PreTrainedConfig, folder: Path) -> None:
    """Only the keys that the language model's class declares count: it never reads the others."""
    text = config.get_text_config()
    declared = {field.name for field in fields(text)}
    declared |= {text.attribute_map.get(name, name) for name in declared}
    check_values({key: value for key, value in vars(text).items() if key in declared}, folder)


def check_values(values: Mapping[str, Any], folder: Path) -> None:
    if problems := list(_problems(values)):
        raise BadConfig(folder, some(problems, 3, "; "))


def _problems(values: Mapping[str, Any]) -> Iterator[str]:
    rotary = values.get("rope_parameters")
    flat = {**values, **(rotary if isinstance(rotary, dict) else {})}
    numbers = {key: value for key, value in flat.items() if type(value) in (int, float)}
    for key, value in numbers.items():
        if key in _POSITIVE and not value > 0:
            yield f"{key}={value} must be positive"
        elif _EPSILON.fullmatch(key) and not value >= 0:
            yield f"{key}={value} must not be negative"
        elif key.endswith(("dropout", "pdrop")) and not 0 <= value <= 1:
            yield f"{key}={value} must be from 0 to 1"
    if flat.get("layer_norm_epsilon", 0) is None and "rms_norm_eps" not in flat:
        yield "layer_norm_epsilon must be a number"

    def positive(keys: tuple[str, ...]) -> str | None:
        return next((key for key in keys if numbers.get(key, 0) > 0), None)

    heads, kv_heads = positive(_HEADS), positive(_KV_HEADS)
    if heads and kv_heads and numbers[heads] % numbers[kv_heads]:
        yield f"{kv_heads}={numbers[kv_heads]} must divide {heads}={numbers[heads]}"
    experts, chosen = positive(_EXPERTS), numbers.get("num_experts_per_tok", 1)
    if experts and numbers[experts] > 1 and not 0 < chosen <= numbers[experts]:
        yield f"num_experts_per_tok={chosen} must be from 1 to {experts}={numbers[experts]}"
    layers = values.get("layer_types")
    slides = not isinstance(layers, list) or "sliding_attention" in layers
    if slides and numbers.get("sliding_window", 1) <= 0:
        yield f"sliding_window={numbers['sliding_window']} must be positive or null"
    if isinstance(layers, list) and slides and values.get("sliding_window", 1) is None:
        yield "layer_types has sliding_attention, but sliding_window is null"


def build_problem(config: PreTrainedConfig, error: Exception) -> str:
    """Why transformers failed to build a model of a kind that it has, where its error is opaque."""
    text = config.get_text_config()
    padding, rows = getattr(text, "pad_token_id", None), getattr(text, "vocab_size", None)
    if isinstance(error, AssertionError) and padding and rows and not -rows <= padding < rows:
        return f"pad_token_id={padding} must be below vocab_size={rows}"
    if isinstance(error, KeyError) and error.args:
        name = error.args[0]
        keys = (k for k, value in vars(text).items() if isinstance(value, str) and value == name)
        unknown = next((f"{key}={name}" for key in keys), repr(name))
        return f"transformers does not know {unknown}"
    return first_line(error)
