"""A packed model of the Llama family, run by our own decoders: native, or Triton's."""

from typing import Any

import torch
from torch import Tensor

from quant.model.lazy import LazyModel
from quant.solver import MinMaxGrid, Quantized, Scheme
from quant.solver.grid import round_to_nearest
from quant.solver.strips import row_spans
from quant_kernels import PackedWeight, dense
from quant_kernels.decoder import HEAD_DIMS, BlockWeights, Decoder, Step

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_MATRICES = (
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
)
_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
_HEAD_GROUPS = (128, 96, 64)  # a rounded head takes the first that divides its width, or else 32


def obstacle(source: LazyModel) -> str | None:
    """Why the lean decoder cannot run this model, if it cannot."""
    config = source.skeleton.config
    if not source.packed or source.runtime.backend.name == "reference":
        return "it takes a packed model on the cpu or triton back end"
    if config.model_type not in FAMILIES or config.hidden_act != "silu":
        return f"it takes {', '.join(FAMILIES)} models with SiLU"
    if not source.block_shapes.keys() <= set(source.packed.names):
        return "some matrices in the blocks are not packed"
    rotary = source.skeleton.model.rotary_emb
    width = _head_width(source)
    if rotary.rope_type == "longrope" or 2 * len(rotary.inv_freq) != width:
        return "it does not know this kind of rotary positions"
    if width not in HEAD_DIMS:
        return f"it cannot take heads of width {width}"
    return None


def cache_bytes(source: LazyModel, length: int) -> int:
    """A GPU's static cache for a text of `length` tokens. A CPU's takes its pages as it fills."""
    if source.runtime.device.type == "cpu":
        return 0
    keys = sum(m for name, (m, _) in source.block_shapes.items() if name.endswith("k_proj"))
    return 2 * keys * length * source.runtime.dtype.itemsize


def _head_width(source: LazyModel) -> int:
    return source.skeleton.model.layers[0].self_attn.head_dim


class LeanModel:
    """Offers what `quant_eval.generation` needs of a model, for one text at a time.

    A float head is most of what a small model reads for each token, so `head_bits` rounds it.
    """

    def __init__(self, source: LazyModel, head_bits: int | None = None) -> None:
        self._source = source
        self.config = source.skeleton.config
        self.generation_config = source.skeleton.generation_config
        self._rotary = source.skeleton.model.rotary_emb
        gains = source.weights.read(["model.norm.weight"])["model.norm.weight"]
        blocks = map(self._block, range(len(source.block_names)))
        runtime, sizes = source.runtime, (_head_width(source), self.config.rms_norm_eps)
        self._decoder: Any
        if runtime.backend.name == "cpu":
            self._decoder = Decoder(blocks, gains, *sizes)
        else:
            from quant_kernels.triton_decoder import TritonDecoder

            self._decoder = TritonDecoder(blocks, gains, *sizes, runtime.device, runtime.dtype)
        table = self._table(source.embedding_name)
        head = table if source.shares_embedding else self._table(source.head_name)
        self._embed = table.__getitem__ if isinstance(table, Tensor) else table.look_up
        self.rounded_head = head_bits if isinstance(head, Tensor) else None
        self._head = self._product(head, head_bits)

    def _block(self, index: int) -> BlockWeights:
        source = self._source
        assert source.packed
        prefix = source.block_names[index]
        names = [f"{prefix}.{name}" for name in _MATRICES]
        packed = source.packed.read(names)
        floats = source.weights.read(source.tensor_names(index))
        # Qwen sets a sliding window for each block, and Mistral one for the model.
        attention = source.skeleton.get_submodule(prefix).self_attn
        window = self.config.sliding_window if self.config.model_type == "mistral" else None
        return BlockWeights(
            [packed[name] for name in names],
            [floats.get(f"{name}.bias") for name in names],
            [floats.get(f"{prefix}.{name}.weight") for name in _NORMS],
            getattr(attention, "sliding_window", window),
        )

    def _table(self, name: str) -> Tensor | PackedWeight:
        """[vocabulary, width], on the device. A GPU holds floats in the model's type."""
        packed, runtime = self._source.packed, self._source.runtime
        if packed and name in packed.names:
            return packed.read([name])[name].to(runtime.device)
        weights = self._source.weights
        stored = weights.aliases.get(f"{name}.weight", f"{name}.weight")
        table = weights.read([stored])[stored]
        return table if runtime.device.type == "cpu" else table.to(runtime.device, runtime.dtype)

    def _product(self, head: Tensor | PackedWeight, bits: int | None) -> Step:
        """The function from hidden states [tokens, width] to logits [tokens, vocabulary]."""
        prepare = self._source.runtime.backend.prepare
        if isinstance(head, PackedWeight):
            return prepare(head.for_kernels())
        if bits is None:
            weight = head.to(self._source.runtime.dtype)
            return lambda hidden: dense.linear(hidden.to(weight.dtype), weight).float()
        group_size = next((size for size in _HEAD_GROUPS if head.shape[1] % size == 0), 32)
        scheme = Scheme(bits, group_size, symmetric=False)
        strips = (head[rows].float() for rows in row_spans(head))
        parts = [round_to_nearest(strip, MinMaxGrid(), scheme) for strip in strips]
        return prepare(Quantized.join(parts).pack(bits).for_kernels())

    def stepper(self, length: int) -> Step:
        """Start a text of up to `length` tokens.

        The function takes its next tokens [1, count], and gives the next logits [1, vocabulary].
        """
        cosines, sines = self._rotary(torch.empty(0), torch.arange(length)[None])
        run = self._decoder.start(cosines[0], sines[0], self._embed, self._head)

        def step(tokens: Tensor) -> Tensor:
            [text] = tokens
            return run(text)

        return step
