"""The models that llama.cpp runs as transformers does, and its names for their tensors."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from quant.errors import Refusal, some
from quant.formats.base import check_settings
from quant.model.spec import ModelSpec

_LLAMA = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
_GPT2 = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_MPT = {
    "transformer.wte": "token_embd",
    "transformer.norm_f": "output_norm",
    "norm_1": "attn_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm_2": "ffn_norm",
    "ffn.up_proj": "ffn_up",
    "ffn.down_proj": "ffn_down",
}
_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu")  # llama.cpp has the tanh form for all


@dataclass(frozen=True)
class Architecture:
    name: str  # llama.cpp's
    blocks: str  # what precedes a block's number in transformers
    modules: dict[str, str]  # llama.cpp's names, by transformers'
    biases: str  # a pattern for the modules whose biases llama.cpp reads
    needs: dict[str, tuple[Any, ...]]  # the values that the config's keys may have

    @property
    def is_llama_like(self) -> bool:
        return self.modules is _LLAMA

    def stored_name(self, name: str) -> str | None:
        """A module's name in the file; None if llama.cpp has no place for it."""
        if match := re.fullmatch(rf"{self.blocks}\.(\d+)\.(.+)", name):
            number, local = match.groups()
            return f"blk.{number}.{self.modules[local]}" if local in self.modules else None
        return "output" if name == "lm_head" else self.modules.get(name)

    def reads(self, key: str) -> bool:
        """Whether llama.cpp uses the tensor that has this name in transformers."""
        module, _, attribute = key.rpartition(".")
        if self.stored_name(module) is None:
            return False
        if attribute == "bias":
            return bool(re.search(self.biases, module))
        return attribute == "weight"

    def module_name(self, stored: str) -> str:
        """The inverse of `stored_name`. An unknown name stays as it is."""
        inverse = {theirs: ours for ours, theirs in self.modules.items()} | {"output": "lm_head"}
        if match := re.fullmatch(r"blk\.(\d+)\.(.+)", stored):
            number, local = match.groups()
            return f"{self.blocks}.{number}.{inverse.get(local, local)}"
        return inverse.get(stored, stored)

    def arrange(
        self, key: str, tensor: Tensor, config: PreTrainedConfig, back: bool = False
    ) -> Tensor:
        """A tensor as the file has it, or if `back`, as transformers does.

        GPT-2's float matrices are transposed. In a head of q or k, llama.cpp's Llama rotates
        neighbouring rows together, and transformers row i with row i + width / 2. Rows move whole,
        so packed ones need no unpacking.
        """
        if self.name == "gpt2" and re.search(r"\.c_\w+\.weight$", key):
            return tensor.T
        if self.name != "llama" or not re.search(r"\.[qk]_proj\.", key):
            return tensor
        halves = (config.head_dim // 2, 2) if back else (2, config.head_dim // 2)
        return tensor.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)


_SILU = {"hidden_act": ("silu",)}
_SCALED = {"activation_function": _GELUS, "scale_attn_weights": (True,)}
_GPT2_NEEDS = _SCALED | {"scale_attn_by_inverse_layer_idx": (False,)}
_CODE_NEEDS = _SCALED | {"multi_query": (True,)}
_AS_LLAMA = Architecture("llama", "model.layers", _LLAMA, r"_proj$", _SILU)
ARCHITECTURES = {
    "llama": _AS_LLAMA,
    "mistral": _AS_LLAMA,
    "qwen2": Architecture("qwen2", "model.layers", _LLAMA, r"[qkv]_proj$", _SILU),
    "qwen3": Architecture("qwen3", "model.layers", _LLAMA, r"^$", _SILU),
    "gpt2": Architecture("gpt2", "transformer.h", _GPT2, "^transformer", _GPT2_NEEDS),
    "gpt_bigcode": Architecture("starcoder", "transformer.h", _GPT2, "^transformer", _CODE_NEEDS),
    "mpt": Architecture("mpt", "transformer.blocks", _MPT, "^transformer", {}),
}


def architecture_of(config: PreTrainedConfig) -> Architecture:
    if config.model_type not in ARCHITECTURES:
        raise Refusal(
            f"The gguf targets cover {', '.join(ARCHITECTURES)}, not {config.model_type}. "
            "Use target=gptq."
        )
    return ARCHITECTURES[config.model_type]


def check(model: ModelSpec) -> None:
    """Refuse a model with a setting or a tensor that llama.cpp would leave out."""
    config = model.skeleton.config
    architecture = architecture_of(config)
    check_settings("llama.cpp", config, architecture.needs)
    if lost := [key for key in model.skeleton.state_dict() if not architecture.reads(key)]:
        raise Refusal(
            f"llama.cpp's {architecture.name} does not read {some(lost, 2)}. Use target=gptq."
        )
