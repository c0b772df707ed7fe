"""Rotary positions as llama.cpp's keys and tensors.

They are judged by the frequencies that transformers derives, whichever keys the config has.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from quant.errors import Refusal
from quant.formats.gguf.changes import head_dim
from quant.formats.gguf.families import family_of
from quant.formats.gguf.keys import FULL, SLIDING
from quant.model import ModelSpec
from quant.utils.console import Fallbacks

TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_DIVISORS, _LONG, _SHORT = TENSORS
_YARN_TURNS = (32, 1)  # llama.cpp's beta_fast and beta_slow, which no file of ours can change
_ORIGINAL = "original_max_position_embeddings"
_NEVER = 1e30  # the divisor of a pair that does not rotate


@dataclass(frozen=True)
class _Rotary:
    """Of the blocks with full attention."""

    rope: dict[str, Any]  # the config's parameters
    frequencies: Tensor  # float32 [pairs]
    gain: float  # of the sines and cosines
    context: int

    @classmethod
    def of(cls, model: ModelSpec) -> Self:
        config = model.skeleton.config.get_text_config()
        module, rope = model.skeleton.get_decoder().rotary_emb, config.rope_parameters
        prefix = f"{FULL}_" if FULL in rope else ""
        if not hasattr(module, f"{prefix}inv_freq"):  # no block has full attention
            prefix = f"{SLIDING}_"
        frequencies = getattr(module, f"{prefix}inv_freq").float()
        gain = getattr(module, f"{prefix}attention_scaling")
        return cls(rope.get(prefix[:-1], rope), frequencies, gain, config.max_position_embeddings)

    @property
    def factor(self) -> float:
        return float(self.rope["factor"] or self.context / self.rope[_ORIGINAL])

    def divisors(self) -> Tensor:
        """What the scaling divides each frequency by: float32 [pairs]."""
        pairs = len(self.frequencies)
        plain = self.rope["rope_theta"] ** -(torch.arange(pairs) / pairs)
        divisors = (plain / self.frequencies).clamp(max=_NEVER)
        return torch.where((divisors - 1).abs() < 1e-6, 1.0, divisors)  # exact where unscaled

    def is_yarn(self, rounds: bool = True) -> bool:
        """Whether YaRN gives these frequencies from the factor and the original context alone.

        llama.cpp `rounds` the ends of the ramp outwards, to whole pairs.
        """
        if self.rope["rope_type"] != "yarn":
            return False
        pairs, base = len(self.frequencies), self.rope["rope_theta"]
        fast, slow = (
            pairs * math.log(self.rope[_ORIGINAL] / (2 * math.pi * turns), base)
            for turns in _YARN_TURNS
        )
        if rounds:
            fast, slow = math.floor(fast), math.ceil(slow)
        first, last = max(fast, 0), min(slow, 2 * pairs - 1)
        slowed = ((torch.arange(pairs) - first) / max(last - first, 1e-3)).clamp(0, 1)
        return torch.allclose(1 / self.divisors(), 1 - slowed + slowed / self.factor, rtol=1e-4)


def describe(model: ModelSpec, fallbacks: Fallbacks) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys, without the architecture's name, and the tensors. Refuses what they cannot hold."""
    config = model.skeleton.config.get_text_config()
    own, abilities = _Rotary.of(model), family_of(config).rotary
    rope, size = own.rope, 2 * len(own.frequencies)
    refusal = Refusal(
        f"These rotary positions cannot be written for llama.cpp: {config.rope_parameters}. "
        "Use target=gptq."
    )
    scaling = _scaling(own, abilities, fallbacks)
    if scaling is None or (size != head_dim(_full_config(config)) and "partial" not in abilities):
        raise refusal
    keys, tensors, gain = scaling
    keys |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": size}
    if sliding := config.rope_parameters.get(SLIDING):
        if sliding["rope_type"] != "default" or not math.isclose(gain, 1, rel_tol=1e-6):
            raise refusal
        base = float(sliding["rope_theta"])
        keys |= {"rope.freq_base_swa": base, "rope.local.freq_base": base}  # the second is Ollama's
    if "sections" in abilities:  # text has the same position in all of them
        sections = model.skeleton.get_decoder().rotary_emb.mrope_section
        keys["rope.dimension_sections"] = [*sections, 0, 0, 0][:4]
    if beta := rope.get("llama_4_scaling_beta"):
        keys["attention.temperature_scale"] = keys["rope.scaling_beta"] = float(beta)  # likewise
        keys["rope.scaling.original_context_length"] = int(rope[_ORIGINAL])
    gain *= query_gain(model)
    if not math.isclose(gain, 1, rel_tol=1e-6):
        keys["rope.scaling.attn_factor"] = float(gain)
    return keys, tensors


def _full_config(config: Any) -> Any:
    """That of the last block, if the blocks have settings of their own."""
    return config.per_layer_config[-1] if getattr(config, "is_heterogeneous", False) else config


def query_gain(model: ModelSpec) -> float:
    """What queries and keys must each be multiplied by, where llama.cpp assumes another scale.

    The gain of the sines and cosines does that. It is 1 in every published Gemma.
    """
    config = model.skeleton.config.get_text_config()
    if (assumed := family_of(config).query_scalar) is None:
        return 1.0
    sizes = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
    return (assumed(*sizes, config.head_dim) / config.query_pre_attn_scalar) ** 0.25


def _scaling(
    own: _Rotary, abilities: tuple[str, ...], fallbacks: Fallbacks
) -> tuple[dict[str, Any], dict[str, Tensor], float] | None:
    """The keys, the tensors, and the gain that llama.cpp does not derive from them."""
    rope, kind = own.rope, own.rope["rope_type"]
    original = {"rope.scaling.original_context_length": int(rope.get(_ORIGINAL) or 0)}
    original = {key: value for key, value in original.items() if value}
    if "only_divisors" in abilities:
        return ({}, {_DIVISORS: own.divisors()}, own.gain) if kind != "longrope" else None
    if kind in ("default", "dynamic"):  # dynamic starts only beyond the context
        return {}, {}, 1.0
    if kind == "longrope" and kind in abilities:
        fallbacks.add(
            "target",
            f"With a context (-c) of more than {rope[_ORIGINAL]:,}, llama.cpp takes LongRoPE's "
            "long factors for every text. transformers takes them only for a text that long.",
        )
        factors = {_LONG: rope["long_factor"], _SHORT: rope["short_factor"]}
        return original, {name: torch.tensor(v).float() for name, v in factors.items()}, own.gain
    is_rounded = "rounded_ramp" in abilities and not own.is_yarn() and own.is_yarn(rounds=False)
    if is_rounded:
        note = "llama.cpp ignores YaRN's truncate=false, so some of its frequencies differ."
        fallbacks.add("target", note)
    if kind == "linear" or is_rounded or own.is_yarn():
        keys = {"rope.scaling.type": kind, "rope.scaling.factor": own.factor} | original
        step = 0.1 * math.log(own.factor) if kind == "yarn" else 0
        if is_rounded:
            keys["rope.scaling.yarn_truncate"] = False
        if "log_multiplier" in abilities and (multiplier := rope.get("mscale_all_dim")):
            keys["rope.scaling.yarn_log_multiplier"] = float(multiplier)
            if math.isclose(own.gain, 1):  # Ollama leaves out YaRN's gain only if it finds both
                keys["rope.scaling.mscale"] = keys["rope.scaling.mscale_all_dim"] = 1.0
            return keys, {}, own.gain * (1 + multiplier * step) / (1 + step)
        return keys, {}, own.gain / (1 + step)
    if kind in ("llama3", "yarn") and "divisors" in abilities:
        return {}, {_DIVISORS: own.divisors()}, own.gain
    return None
