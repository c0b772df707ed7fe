"""A packed model of the Llama family on a CPU, run by the native decoder."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quant.solver import MinMaxGrid, Quantized, Scheme
from quant.solver.grid import round_to_nearest
from quant.solver.strips import row_spans
from quant.source.model import Source
from quant_kernels import PackedWeight, dense
from quant_kernels.cpu import CpuProduct
from quant_kernels.decoder import HEAD_WIDTHS, BlockWeights, Decoder

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_MATRICES = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
_HEAD_GROUPS = (128, 96, 64)


def obstacle(source: Source) -> str | None:
    """Why the native decoder cannot run this model, if it cannot."""
    config = source.skeleton.config
    if not source.packed or source.runtime.backend.name != "cpu":
        return "it takes a packed model on the cpu back end"
    if config.model_type not in FAMILIES or config.hidden_act != "silu":
        return f"it takes {', '.join(FAMILIES)} models with SiLU"
    if not source.block_shapes.keys() <= set(source.packed.names):
        return "some matrices in the blocks are not packed"
    rotary, width = source.skeleton.model.rotary_emb, _head_width(source)
    if rotary.rope_type == "longrope" or 2 * len(rotary.inv_freq) != width:
        return "it does not know this kind of rotary positions"
    return None if width in HEAD_WIDTHS else f"it cannot take heads of width {width}"


def _head_width(source: Source) -> int:
    return source.skeleton.model.layers[0].self_attn.head_dim


class LeanModel:
    """Offers what `quant_eval.generation` needs of a model, for one text at a time.

    A float head is most of what a small model reads for each token, so `head_bits` rounds it.
    """

    def __init__(self, source: Source, head_bits: int | None = None) -> None:
        model, self._source = source.skeleton, source
        self.config, self.generation_config = model.config, model.generation_config
        self._rotary = model.model.rotary_emb
        [gains] = source.weights.read(["model.norm.weight"]).values()
        blocks = map(self._block, range(len(source.block_names)))
        self._decoder = Decoder(blocks, gains, _head_width(source), self.config.rms_norm_eps)
        table = self._table(source.embedding_name)
        head = table if source.shares_table else self._table(source.head_name)
        self._embedding = table if isinstance(table, Tensor) else Quantized.unpack(table)
        self.rounded_head = head_bits if isinstance(head, Tensor) else None
        self._head = self._product(head, head_bits)

    def _block(self, index: int) -> BlockWeights:
        source, prefix = self._source, self._source.block_names[index]
        assert source.packed
        names = [f"{prefix}.{name}" for name in _MATRICES]
        packed, floats = source.packed.read(names), source.weights.read(source.tensor_names(index))
        attention = source.skeleton.get_submodule(prefix).self_attn
        window = self.config.sliding_window if self.config.model_type == "mistral" else None
        return BlockWeights(
            [packed[name] for name in names],
            [floats.get(f"{name}.bias") for name in names],
            [floats.get(f"{prefix}.{name}.weight") for name in _NORMS],
            getattr(attention, "sliding_window", window),
        )

    def _table(self, name: str) -> Tensor | PackedWeight:
        """[vocabulary, width], as it is stored."""
        packed, weights = self._source.packed, self._source.weights
        if packed and name in packed.names:
            return packed.read([name])[name]
        [table] = weights.read([weights.aliases.get(f"{name}.weight", f"{name}.weight")]).values()
        return table

    def _product(self, head: Tensor | PackedWeight, bits: int | None) -> Callable[[Tensor], Tensor]:
        if isinstance(head, PackedWeight):
            return CpuProduct(head)
        if bits is None:
            weight = head.to(self._source.runtime.dtype)
            return lambda hidden: dense.linear(hidden.to(weight.dtype), weight).float()
        size = next((n for n in _HEAD_GROUPS if head.shape[1] % n == 0), 32)
        nearest = partial(round_to_nearest, grid=MinMaxGrid(), scheme=Scheme(bits, size, False))
        parts = [nearest(head[rows].float()) for rows in row_spans(head)]
        return CpuProduct(Quantized.join(parts).pack(bits))

    def stepper(self, length: int) -> Callable[[Tensor], Tensor]:
        """A new text of up to `length` tokens. The function takes its next tokens [1, count], and
        gives the logits [1, vocabulary] that follow them."""
        cosines, sines = self._rotary(torch.empty(0), torch.arange(length)[None])
        blocks = self._decoder.start(cosines[0], sines[0])

        def step(tokens: Tensor) -> Tensor:
            [text] = tokens
            rows = self._embedding[text]
            return self._head(blocks(rows if isinstance(rows, Tensor) else rows.dequantize())[-1:])

        return step
