"""config.json for mlx-lm, which reads it without transformers.

It has other defaults than transformers, and knows many settings only by their older keys. A key
that it misses gives wrong output and no error, so every setting is spelled out.
"""

from typing import Any

from transformers import PreTrainedConfig

from quant.errors import Refusal
from quant.formats.architectures import check_settings
from quant.formats.base import Contents
from quant.formats.mlx.families import FAMILIES, family_of
from quant.formats.side_files import QUANTIZATION_KEYS, carried_config
from quant.model import ModelSpec
from quant.utils.console import Fallbacks

# Of the skeleton's config, these describe this process or the source's files.
_NOT_CARRIED = {"dtype", "auto_map", "architectures", "transformers_version"}
_FULL = "full_attention"


def check_runs(model: ModelSpec, fallbacks: Fallbacks) -> None:
    """Refuse a model that mlx-lm lacks, or would compute otherwise than transformers does."""
    kind, family = model.skeleton.config.model_type, family_of(model)
    if kind not in FAMILIES:
        raise Refusal(f"target=mlx covers {', '.join(FAMILIES)}, not {kind}. Use target=gptq.")
    config = model.skeleton.config.get_text_config()
    stated = {key: values for key, values in family.requires.items() if hasattr(config, key)}
    check_settings("mlx-lm", config, stated)
    for rope in _ropes(config):
        if rope["rope_type"] not in family.rope_types:
            raise Refusal(
                f"mlx-lm's {kind} has no {rope['rope_type']} scaling of rotary positions. "
                "Use target=gptq."
            )
    if family.tied not in (None, model.is_tied):
        how = "always" if family.tied else "never"
        raise Refusal(f"mlx-lm's {kind} {how} uses the embedding as the LM head. Use target=gptq.")
    if family.period_key:
        period, kinds = _period(config), enumerate(config.layer_types, start=1)
        if any((each == _FULL) != (number % period == 0) for number, each in kinds):
            raise Refusal(f"mlx-lm's {kind} needs layer_types that repeat evenly. Use target=gptq.")
    window = getattr(config, "sliding_window", None)
    if window and window < (model.context or window + 1) and not family.slides:
        fallbacks.add(
            "target",
            f"mlx-lm's {kind} has no sliding window, so beyond {window:,} tokens it predicts "
            "otherwise than transformers does.",
        )


def spelled_out(contents: Contents) -> dict[str, Any]:
    """The keys to change in config.json. transformers reads the same model from them."""
    source = contents.source
    whole = source.skeleton.config
    config = whole.get_text_config()
    stated = carried_config(source) | contents.changes
    is_nested = config is not whole and "text_config" in stated
    left_out = _NOT_CARRIED | QUANTIZATION_KEYS
    keys = {
        key: value
        for key, value in config.to_diff_dict().items()
        if key not in left_out and not key.startswith("_")
    }
    keys |= {alias: keys[key] for alias, key in config.attribute_map.items() if key in keys}
    keys |= stated["text_config"] if is_nested else stated
    tie = {"tie_word_embeddings": source.is_tied and not contents.is_untied}
    keys |= _older_keys(config) | family_of(source).constants | tie
    if "head_dim" not in keys and "rope_theta" in keys:
        keys["head_dim"] = config.hidden_size // config.num_attention_heads
    if period_key := family_of(source).period_key:
        keys[period_key] = _period(config)
    return {"text_config": keys, "vocab_size": source.vocab_size, **tie} if is_nested else keys


def _ropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """The settings of the rotary positions: none, one, or one for each kind of attention."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [each for each in rope.values() if each]


def _period(config: PreTrainedConfig) -> int:
    """The number, from 1, of the first block that has full attention."""
    return [*config.layer_types, _FULL].index(_FULL) + 1


def _older_keys(config: PreTrainedConfig) -> dict[str, Any]:
    if not hasattr(config, "rope_parameters"):
        context = getattr(config, "max_position_embeddings", None)  # ALiBi sets none
        return {"n_ctx": context} if context else {}
    rope, keys = dict(config.rope_parameters), {}
    if "rope_type" not in rope:  # each kind of attention has its own
        if not hasattr(config, "_sliding_window_pattern"):
            return {}  # Gemma 4 never had other keys
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope[_FULL])
    keys["rope_theta"] = float(rope.pop("rope_theta"))
    shared = ("partial_rotary_factor", "original_max_position_embeddings")
    keys |= {key: rope[key] for key in shared if key in rope}
    is_scaled = rope["rope_type"] != "default"
    return keys | {"rope_scaling": rope | {"type": rope["rope_type"]} if is_scaled else None}
