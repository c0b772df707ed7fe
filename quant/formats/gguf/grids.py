"""The gguf targets, and the block type that each gives a matrix."""

import torch
from torch import Tensor

from quant.formats.base import Contents, Format
from quant.formats.gguf import container, mixes
from quant.formats.gguf.blocks import BY_SCHEME, TYPES, BlockType
from quant.formats.gguf.tensors import movable_inputs
from quant.model import ModelSpec
from quant.solver import Scheme

_BY_BITS = {2: "q2_k", 3: "q3_k", 4: "q4_0", 5: "q5_0", 6: "q6_k", 8: "q8_0"}
_K_QUANTS = _BY_BITS | {4: "q4_k", 5: "q5_k"}


class GgufGrids(Format):
    """A target names one type for all the blocks' matrices, or one of llama-quantize's mixes."""

    targets = tuple(f"gguf_{name}" for name in {**TYPES, **mixes.MIXES})
    bit_widths = (2, 3, 4, 5, 6, 8)

    @property
    def implied_bits(self) -> int:
        return self._own_type.scheme.bits

    @property
    def _mix(self) -> mixes.Mix | None:
        return mixes.MIXES.get(self.name.removeprefix("gguf_"))

    @property
    def _own_type(self) -> BlockType:
        return TYPES[self._mix.base if self._mix else self.name.removeprefix("gguf_")]

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        own = self._own_type
        if bits == own.scheme.bits:
            return own.scheme
        takes_k_quant = self._mix or (bits == 4 and own.length == 256)
        return TYPES[(_K_QUANTS if takes_k_quant else _BY_BITS)[bits]].scheme

    def default_outer_bits(self, model: ModelSpec) -> dict[str, int]:
        """As llama.cpp's own quantizer has them: the LM head has more bits than the rest."""
        if mixed := self.mix(model):
            return {k: s.bits for k, s in mixed.items() if s and k not in model.block_shapes}
        bits = self._own_type.scheme.bits
        raised = mixes.token_embeddings(model) if model.is_tied else [model.head_name]
        return dict.fromkeys(mixes.token_embeddings(model), bits) | {
            name: 8 if bits == 8 or model.shapes[name][1] % 256 else 6 for name in raised
        }

    def mix(self, model: ModelSpec) -> dict[str, Scheme | None]:
        types = mixes.tensor_types(self._mix, model) if self._mix else {}
        return {name: TYPES[kind].scheme if kind else None for name, kind in types.items()}

    def fallback(self, model: ModelSpec, name: str, scheme: Scheme) -> Scheme | None:
        if not self._mix:
            return scheme
        kind = mixes.fallback(BY_SCHEME[scheme].name, movable_inputs(model, name))
        return TYPES[kind].scheme if kind else None

    def scheme_name(self, scheme: Scheme) -> str:
        return BY_SCHEME[scheme].name

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            return None
        kind = BY_SCHEME[scheme]
        inputs = movable_inputs(model, name)
        if inputs % kind.length == 0:
            return None
        remedy = "Use target=gguf_q4_0, or 5 or 8 bits there, or a mix such as gguf_q4_k_m"
        remedy = "Use target=gptq" if inputs % 32 else remedy
        return f"{kind.name} needs a multiple of {kind.length} inputs, not {inputs}. {remedy}."

    def runtime_inputs(self, inputs: Tensor, scheme: Scheme) -> Tensor:
        """llama.cpp's CPU kernels round them to int8, with one scale to a block of the weights."""
        blocks = inputs.float().unflatten(-1, (-1, BY_SCHEME[scheme].length))
        scales = blocks.abs().amax(-1, keepdim=True).clamp(min=torch.finfo().tiny) / 127
        return ((blocks / scales).round() * scales).flatten(-2).to(inputs.dtype)

    def file_type(self, contents: Contents) -> int:
        """The mix's number, unless `bpw` has taken most matrices to another type."""
        commonest, mix = BY_SCHEME[contents.default].name, self._mix
        if mix and commonest in (mix.base, mixes.fallback(mix.base, contents.source.hidden_size)):
            return container.file_type(self.name.removeprefix("gguf_"))
        return container.file_type(commonest)
