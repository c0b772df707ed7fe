"""GPTQ safetensors, restricted to what vLLM's loader accepts."""

import re
from collections.abc import Iterable

from quant.errors import Refusal
from quant.formats.architectures import architecture_of
from quant.formats.gptq import Gptq
from quant.model import ModelSpec
from quant.solver import Scheme
from quant.utils.console import Fallbacks

_GROUP_SIZES = (32, 64, 128)


def fused_name(model: ModelSpec, name: str) -> str:
    """vLLM fuses q, k and v, gate and up, and all of a block's experts."""
    name = re.sub(r"(\.experts)\.\d+\..*", r"\1", name)
    for fused, members in architecture_of(model.skeleton.config).fusions.items():
        name = re.sub(rf"\.({'|'.join(members)})$", f".{fused}", name)
    return name


def rule_names(model: ModelSpec, name: str) -> list[str]:
    """What vLLM may call a matrix. Where it runs transformers' code, the base model is `model`."""
    prefix = f"{model.skeleton.base_model_prefix}."
    renamed = f"model.{name.removeprefix(prefix)}" if name.startswith(prefix) else name
    return list(dict.fromkeys([name, fused_name(model, name), renamed, fused_name(model, renamed)]))


def splits_inputs(model: ModelSpec, name: str) -> bool:
    """Whether tensor parallelism divides the matrix's inputs: it writes to the residual stream."""
    writers = architecture_of(model.skeleton.config).row_parallel
    return name.endswith(writers) and name in model.block_shapes


def dividing_size(inputs: int, sizes: Iterable[int] = (128, 64, 32)) -> int:
    """A group size to suggest: the first that divides `inputs`, or else whole rows."""
    return next((size for size in sizes if inputs % size == 0), -1)


class Vllm(Gptq):
    targets = ("vllm",)
    reorders = False
    is_tensor_parallel = True
    bit_widths = (4, 8)
    fused_name = staticmethod(fused_name)
    rule_names = staticmethod(rule_names)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        return Scheme(bits, group_size, True)

    def check_model(self, model: ModelSpec, fallbacks: Fallbacks) -> None:
        config = model.skeleton.config.get_text_config()
        if refusal := architecture_of(config).vllm_refusal:
            raise Refusal(refusal)
        heads = getattr(config, "num_attention_heads", self.shards)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        is_split_or_copied = kv_heads % self.shards == 0 or self.shards % kv_heads == 0
        if heads % self.shards or not is_split_or_copied:
            raise Refusal(
                f"{heads} heads and {kv_heads} KV heads cannot be split over {self.shards} shards. "
                "Choose a target.shards that divides them."
            )

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            return None
        if name == model.embedding_name:
            return "vLLM reads no packed embedding. Leave embedding_bits unset."
        inputs: float = model.shapes[name][1]
        if splits_inputs(model, name):
            inputs /= self.shards
        size = scheme.group_size
        if size == -1 or (size in _GROUP_SIZES and inputs % size == 0):
            return None
        return (
            f"vLLM needs a group size of 32, 64 or 128 that divides the {inputs:g} inputs of "
            f"each shard, or whole rows. Use groupsize={dividing_size(int(inputs))}."
        )
