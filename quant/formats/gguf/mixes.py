"""llama-quantize's named mixes, such as Q4_K_M: the block type that each tensor gets.

The rules go by llama.cpp's tensor names. They are those of its releases of 2026, in which a fused
`attn_qkv` counts as `attn_v`.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from quant.formats.gguf.blocks import TYPES
from quant.formats.gguf.families import family_of
from quant.formats.gguf.tensors import stored_names
from quant.model import ModelSpec

# The type for rows that hold no whole number of super-blocks.
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_FALLBACKS |= {"iq4_xs": "iq4_nl"}
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
_EMBEDDINGS = ("token_embd", "per_layer_token_embd")
_LEFT_IN_FLOAT = ("ffn_gate_inp", "altup", "laurel", "per_layer_model_proj", "position_embd")

Rule = Callable[[int, int], str | None]  # from a tensor's place and the count of its kind, a type


def _always(kind: str | None) -> Rule:
    return lambda place, count: kind


def _favoured(place: int, count: int) -> str | None:
    """The first and the last eighth, and every third between them."""
    is_outer = place < count // 8 or place >= 7 * count // 8
    return "q6_k" if is_outer or (place - count // 8) % 3 == 2 else None


_BASE = _always(None)


@dataclass(frozen=True)
class Mix:
    """A base type, and the rules that raise some tensors above it."""

    base: str
    attn_v: Rule = _BASE
    ffn_down: Rule = _BASE
    attn_output: str | None = None
    attn_output_of_8_experts: str | None = "q5_k"
    attn_v_with_gqa: str | None = None  # for at least four query heads to a KV head


MIXES = {
    "q3_k_s": Mix("q3_k"),
    "q3_k_m": Mix(
        "q3_k",
        attn_v=lambda place, count: "q5_k" if place < 2 else "q4_k",
        ffn_down=lambda place, count: "q5_k" if place < count // 16 else "q4_k",
        attn_output="q4_k",
    ),
    "q3_k_l": Mix("q3_k", _always("q5_k"), _always("q5_k"), "q5_k", attn_output_of_8_experts=None),
    "q4_k_s": Mix(
        "q4_k",
        attn_v=lambda place, count: "q5_k" if place < 4 else None,
        ffn_down=lambda place, count: "q5_k" if place < count // 8 else None,
    ),
    "q4_k_m": Mix("q4_k", _favoured, _favoured),
    "q5_k_s": Mix("q5_k"),
    "q5_k_m": Mix("q5_k", _favoured, _favoured),
    # As with an importance matrix. Without one, llama-quantize also raises the first `ffn_down`s.
    "iq4_nl": Mix("iq4_nl", attn_v_with_gqa="q5_k"),
    "iq4_xs": Mix("iq4_xs", attn_v_with_gqa="q5_k"),
}


def fallback(kind: str, inputs: int) -> str | None:
    """The type that takes the place of `kind` in rows of that length; None for floats."""
    choices = kind, _FALLBACKS.get(kind, kind)
    return next((each for each in choices if inputs % TYPES[each].length == 0), None)


def token_embeddings(model: ModelSpec) -> list[str]:
    """The embedding, and Gemma 4's per-layer one, which is half of a small model."""
    others = (name for name in model.other_embeddings if name.endswith("embed_tokens_per_layer"))
    return [model.embedding_name, *others]


def tensor_types(mix: Mix, model: ModelSpec) -> dict[str, str | None]:
    """Each matrix's type before any `fallback`, by module name. None leaves it in float."""
    names = {k: stored for k, stored in stored_names(model.skeleton).items() if k in model.shapes}
    if model.is_tied:
        names.pop(model.head_name, None)
    types = _Rules(mix, model, names).types()
    return {name: types[stored] for name, stored in names.items()}


class _Rules:
    """A mix, with what its rules need to know of one model."""

    def __init__(self, mix: Mix, model: ModelSpec, names: Mapping[str, str]) -> None:
        self.mix, self.model = mix, model
        self.modules = Counter(names.values())  # a stack of experts is one tensor of many modules
        self.experts = max(self.modules.values())
        self.values = [name for name in self.modules if name.endswith(_VALUES)]  # in block order

    def types(self) -> dict[str, str | None]:
        return {
            name: None if any(part in name for part in _LEFT_IN_FLOAT) else self._type(name)
            for name in self.modules
        }

    def _type(self, name: str) -> str:
        mix, has_8_experts = self.mix, self.experts == 8  # as Mixtral has
        if name == "output" or (name in _EMBEDDINGS and self.model.is_tied):
            return "q6_k"
        if has_8_experts and name.endswith((*_VALUES, "attn_k")):
            return "q8_0"
        if name.endswith(_VALUES):
            if mix.attn_v_with_gqa and self._queries_per_kv_head >= 4:
                return mix.attn_v_with_gqa
            kind = mix.attn_v(self.values.index(name), len(self.values)) or mix.base
            return "q5_k" if kind in ("q3_k", "q4_k") and self._is_70b else kind
        if name.endswith("attn_output"):
            return (mix.attn_output_of_8_experts if has_8_experts else mix.attn_output) or mix.base
        if "ffn_down" in name:
            return mix.ffn_down(int(name.split(".")[1]), len(self.model.block_names)) or mix.base
        return mix.base

    @property
    def _queries_per_kv_head(self) -> int:
        config = self.model.skeleton.config.get_text_config()
        heads = config.num_attention_heads
        return heads // (getattr(config, "num_key_value_heads", None) or heads)

    @property
    def _is_70b(self) -> bool:
        """llama.cpp tells these by their 80 blocks, and a Llama from its 65B by GQA."""
        config = self.model.skeleton.config
        architecture, config = family_of(config).name, config.get_text_config()
        if len(self.model.block_names) != 80 or architecture not in ("llama", "qwen2"):
            return False
        return architecture == "qwen2" or config.num_key_value_heads != config.num_attention_heads
