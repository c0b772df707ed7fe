"""Run a packed Llama-family model in the native decoder: in C on a CPU, or in Triton on a GPU."""

from typing import Any

import torch
from torch import Tensor

from quant.model import LazyModel
from quant.model.lazy import Matrix
from quant.solver import MinMaxGrid, Scheme, round_to_nearest
from quant.solver.strips import row_spans
from quant_kernels import PackedWeight, TrellisWeight, dense
from quant_kernels.decoder import HEAD_DIMS, BlockWeights, CachedStep, Decoder, Step

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_MATRICES = tuple(f"self_attn.{name}_proj" for name in "qkvo")
_MATRICES += ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
_HEAD_GROUPS = (128, 96, 64)  # group sizes for the LM head: the first that fits, or else 32


def obstacle(model: LazyModel) -> str | None:
    """Why the native decoder cannot run this model, if it cannot."""
    config = model.skeleton.config
    if not model.packed or model.runtime.backend.name == "reference":
        return "it takes a packed model on the cpu or triton back end"
    if model.adapter:
        return "it does not apply adapters"
    if model.quantizers:
        return "it does not round activations or the KV cache"
    if config.model_type not in FAMILIES or config.hidden_act != "silu":
        return f"it takes {', '.join(FAMILIES)} models with SiLU"
    if not model.block_shapes.keys() <= set(model.packed.names):
        return "some matrices in the blocks are not packed"
    rotary, head_dim = model.skeleton.model.rotary_emb, model.head_dim
    if rotary.rope_type == "longrope" or 2 * len(rotary.inv_freq) != head_dim:
        return "it does not know this kind of rotary positions"
    if head_dim not in HEAD_DIMS:
        return f"it cannot take a head_dim of {head_dim}"
    return None


def kv_cache_bytes(model: LazyModel, length: int) -> int:
    """The size of a GPU's static KV cache for `length` tokens. A CPU's is allocated as it fills."""
    if model.runtime.device.type == "cpu":
        return 0
    keys = sum(m for name, (m, _) in model.block_shapes.items() if name.endswith("k_proj"))
    return 2 * keys * length * model.runtime.dtype.itemsize


class NativeModel:
    """Offers what `quant_eval.generation` needs of a model, for one text at a time.

    A float LM head is most of what a small model reads for each token, so `head_bits` quantizes it.
    """

    def __init__(self, model: LazyModel, head_bits: int | None = None) -> None:
        self._model = model
        self.config = model.skeleton.config
        self.generation_config = model.skeleton.generation_config
        self._rotary = model.skeleton.model.rotary_emb
        norm = model.weights.read(["model.norm.weight"])["model.norm.weight"]
        blocks = map(self._block, range(len(model.block_names)))
        runtime, sizes = model.runtime, (model.head_dim, self.config.rms_norm_eps)
        self._decoder: Any
        if runtime.backend.name == "cpu":
            self._decoder = Decoder(blocks, norm, *sizes)
        else:
            from quant_kernels.triton_decoder import TritonDecoder

            self._decoder = TritonDecoder(blocks, norm, *sizes, runtime.device, runtime.dtype)
        embedding = self._read_matrix(model.embedding_name)
        head = embedding if model.shares_embedding else self._read_matrix(model.head_name)
        assert not isinstance(embedding, TrellisWeight)  # whose rows cannot be looked up
        self._embed = embedding.__getitem__ if isinstance(embedding, Tensor) else embedding.look_up
        self.rounded_head = head_bits if isinstance(head, Tensor) else None
        self._head = self._lm_head(head, head_bits)

    def _block(self, index: int) -> BlockWeights:
        model = self._model
        assert model.packed
        prefix = model.block_names[index]
        names = [f"{prefix}.{name}" for name in _MATRICES]
        packed = model.packed.read(names)
        floats = model.weights.read(model.tensor_names(index))
        # Qwen sets a sliding window for each block, and Mistral one for the model.
        attention = model.skeleton.get_submodule(prefix).self_attn
        window = self.config.sliding_window if self.config.model_type == "mistral" else None
        return BlockWeights(
            [packed[name] for name in names],
            [floats.get(f"{name}.bias") for name in names],
            [floats.get(f"{prefix}.{name}.weight") for name in _NORMS],
            getattr(attention, "sliding_window", window),
        )

    def _read_matrix(self, name: str) -> Tensor | Matrix:
        """The embedding or the LM head [vocab_size, hidden_size], on the device."""
        packed, runtime = self._model.packed, self._model.runtime
        if packed and name in packed.names:
            return packed.read([name])[name].to(runtime.device)
        weights = self._model.weights
        stored = weights.aliases.get(f"{name}.weight", f"{name}.weight")
        matrix = weights.read([stored])[stored]
        return matrix if runtime.device.type == "cpu" else matrix.to(runtime.device, runtime.dtype)

    def _lm_head(self, head: Tensor | Matrix, bits: int | None) -> Step:
        """The function from hidden states [tokens, hidden_size] to logits [tokens, vocab_size]."""
        prepare = self._model.runtime.backend.prepare
        if isinstance(head, PackedWeight):
            return prepare(head.for_kernels())
        if isinstance(head, TrellisWeight):
            return prepare(head)
        if bits is None:
            weight = head.to(self._model.runtime.dtype)
            return lambda hidden: dense.linear(hidden.to(weight.dtype), weight).float()
        group_size = next((size for size in _HEAD_GROUPS if head.shape[1] % size == 0), 32)
        scheme = Scheme(bits, group_size, symmetric=False)
        strips = (head[rows].float() for rows in row_spans(head))
        parts = [round_to_nearest(strip, MinMaxGrid(), scheme).pack(bits) for strip in strips]
        return prepare(PackedWeight.join(parts).for_kernels())

    def stepper(self, length: int) -> CachedStep:
        """Start a text of up to `length` tokens.

        The function takes its next tokens [1, count], and gives the next logits [1, vocabulary].
        """
        cosines, sines = self._rotary(torch.empty(0), torch.arange(length)[None])
        run = self._decoder.start(cosines[0], sines[0], self._embed, self._head)

        def step(tokens: Tensor, keep: int | None = None) -> Tensor:
            [text] = tokens
            return run(text, keep)

        return step
