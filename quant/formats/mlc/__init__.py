"""MLC-LLM's group quantization, for Llama and GPTBigCode.

Its zero point is one below the middle, so its grid is the usual symmetric one, mirrored.
The folder also holds the config, for reading it back.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig

from quant.errors import Refusal
from quant.formats.architectures import Loader, architecture_of, check_settings, supported
from quant.formats.base import Contents, Format, Headers, Shape, TensorSpecs
from quant.formats.mlc import cache
from quant.formats.mlc.chat import chat_config
from quant.formats.side_files import json_bytes
from quant.formats.tokenizer_checks import bare_tokenizer_files
from quant.formats.vllm import splits_inputs
from quant.model import ModelSpec, TensorStore
from quant.model.overlay import View, ViewStore
from quant.model.quantization import Settings
from quant.solver import Scheme, Storage
from quant.utils.console import Fallbacks
from quant_kernels import PackedWeight


@dataclass(frozen=True)
class _Mode:
    bits: int
    group: int  # the inputs whose codes fill four words
    dtype: torch.dtype
    is_transposed: bool = False  # in linear layers; embeddings never are


_MODES = {
    "q4f16_1": _Mode(4, 32, torch.float16),
    "q4f32_1": _Mode(4, 32, torch.float32),
    "q4f16_0": _Mode(4, 32, torch.float16, is_transposed=True),
    "q3f16_1": _Mode(3, 40, torch.float16),
}
_EMBEDDINGS = ("embed_tokens", "wte", "wpe")


class Mlc(Format):
    targets = tuple(f"mlc_{mode}" for mode in _MODES)
    method = "mlc"
    suffixes = ("q_weight", "q_scale")
    holds_tokenizer = True
    is_tensor_parallel = True

    @property
    def _mode_name(self) -> str:
        return self.name.removeprefix("mlc_")

    @property
    def _mode(self) -> _Mode:
        return _MODES[self._mode_name]

    @property
    def bit_widths(self) -> tuple[int, ...]:
        return (self._mode.bits,)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        return Scheme(bits, self._mode.group, True, Storage(signed=True))

    def default_outer_bits(self, model: ModelSpec) -> dict[str, int]:
        outer = [model.embedding_name, *model.other_embeddings, model.head_name]
        return dict.fromkeys(outer, self._mode.bits)

    def check_model(self, model: ModelSpec, fallbacks: Fallbacks) -> None:
        config = model.skeleton.config
        architecture = supported(config, Loader.MLC, "The mlc targets cover")
        check_settings("MLC", config, {**architecture.requires, **architecture.mlc_requires})
        rope = getattr(config, "rope_parameters", {}).get("rope_type", "default")
        if rope not in ("default", "llama3"):
            raise Refusal(f"MLC has no {rope} scaling of rotary positions. Use target=gptq.")
        bare_tokenizer_files(model, "MLC")
        if self.shards > 1:
            self._check_shards(model)
        chat_config(model, self._mode_name, self.shards, model.is_tied, fallbacks)  # for its notes

    def _check_shards(self, model: ModelSpec) -> None:
        config = model.skeleton.config
        kv_heads = 1 if architecture_of(config).is_multi_query else config.num_key_value_heads
        if kv_heads % self.shards:
            heads = "a single KV head" if kv_heads == 1 else f"{kv_heads} KV heads"
            others = "" if kv_heads == 1 else f", or another divisor of {kv_heads}"
            raise Refusal(
                f"The attention of {model.block_names[0]} has {heads}, which cannot be split over "
                f"{self.shards} shards: MLC never copies one. Use target.shards=1{others}."
            )
        if self._mode.is_transposed:
            raise Refusal(f"MLC splits {self.name} along the wrong side. Use target=mlc_q4f16_1.")

    def obstacle(self, model: ModelSpec, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            if name == model.head_name and model.is_tied:
                return None
            return f"{self.name} packs every matrix and embedding, so none can stay in float."
        if self._shards_evenly(model, name):
            return None
        other = replace(self, name="mlc_q4f16_1")
        other_fits = all(other._shards_evenly(model, each) for each in model.shapes)
        instead = f"target={other.name}, or " if other_fits else ""
        return (
            f"MLC cannot divide the groups of {scheme.group_size} in its {model.shapes[name][1]} "
            f"inputs evenly among {self.shards} shards. Use {instead}target.shards=1."
        )

    def _shards_evenly(self, model: ModelSpec, name: str) -> bool:
        inputs = model.shapes[name][1]
        group, shards = self._mode.group, self.shards
        if shards == 1 or name == model.embedding_name:
            return True
        if splits_inputs(model, name):
            return inputs % (shards * group) == 0
        return inputs * shards // group % shards == 0  # MLC asks this even where it splits outputs

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        outputs, inputs = shape
        groups = scheme.group_count(inputs)
        return {
            "q_weight": ((outputs, 4 * groups), torch.int32),
            "q_scale": ((outputs, groups), self._mode.dtype),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        shifts = _shifts(scheme)
        words = []
        for rows in weight.row_runs():
            mirrored = scheme.top - rows.codes().T
            padded = F.pad(mirrored, (0, -weight.inputs % scheme.group_size))
            fields = padded.unflatten(1, (-1, len(shifts))).int() << shifts
            words.append(fields.sum(2, dtype=torch.int32))
        return {"q_weight": torch.cat(words), "q_scale": -weight.scales.T.to(self._mode.dtype)}

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        _, inputs = shape
        g_idx = scheme.groups(inputs)
        strips = (tensors[end].split(PackedWeight.run_length(inputs)) for end in self.suffixes)
        runs = []
        for words, scales in zip(*strips, strict=True):
            mirrored = (words[..., None] >> _shifts(scheme)) & scheme.top
            codes = scheme.top - mirrored.flatten(1)[:, :inputs]
            zeros = torch.full(scales.shape, scheme.middle)
            runs.append(PackedWeight.from_codes(codes, -scales.float(), zeros, g_idx, scheme.bits))
        return PackedWeight.join(runs)

    def _oriented(self, key: str, tensor: Tensor) -> Tensor:
        """A tensor as the cache has it, or back again."""
        module, _, suffix = key.rpartition(".")
        is_linear = suffix in self.suffixes and not module.endswith(_EMBEDDINGS)
        return tensor.T if self._mode.is_transposed and is_linear else tensor

    def _cache_tensors(self, contents: Contents) -> Iterator[tuple[str, Tensor]]:
        source = contents.source
        embedding, head = source.embedding_name, source.head_name
        architecture = architecture_of(source.skeleton.config)
        copies_head = not architecture.mlc_ties and head not in contents.schemes
        for tensors in self.tensors(contents):
            _fuse(tensors, architecture.fusions)
            if copies_head:
                for key in [key for key in tensors if key.startswith(embedding)]:
                    tensors[key.replace(embedding, head)] = tensors[key]
            for key, tensor in tensors.items():
                if tensor.is_floating_point():
                    tensor = tensor.to(self._mode.dtype)
                    if not tensor.isfinite().all():
                        raise Refusal(f"{key} overflows float16. Use target=mlc_q4f32_1.")
                yield key, self._oriented(key, tensor)

    def write_weights(self, folder: Path, contents: Contents) -> None:
        weights = sum(each.numel() for each in contents.source.skeleton.parameters())
        cache.write(folder, self._cache_tensors(contents), contents.max_shard_size, weights)

    def documents(self, contents: Contents) -> dict[str, bytes]:
        model = contents.text_source
        is_tied = model.head_name not in contents.schemes
        chat = chat_config(model, self._mode_name, self.shards, is_tied, Fallbacks(quiet=True))
        return {"mlc-chat-config.json": json_bytes(chat)} | bare_tokenizer_files(model, "MLC")

    def open(self, folder: Path, config: PreTrainedConfig) -> TensorStore:
        def take(key: str, rows: slice, tensor: Tensor) -> Tensor:
            return self._oriented(key, tensor)[rows]

        headers = cache.read_headers(folder)
        views: dict[str, View] = {}
        for key, header in headers.items():
            if config.tie_word_embeddings and key.startswith("lm_head."):
                continue
            for own_key, rows in _unfused(key, config).items():
                views[own_key] = header, partial(take, key, rows)
        return ViewStore(sorted({header.file for header in headers.values()}), views)

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        return self.grid(self._mode.bits, self._mode.group, True)


def _shifts(scheme: Scheme) -> Tensor:
    """Where each code starts in a word. None straddles two, so 3-bit words waste two bits."""
    return torch.arange(32 // scheme.bits, dtype=torch.int32) * scheme.bits


def _fuse(tensors: dict[str, Tensor], fusions: Mapping[str, tuple[str, ...]]) -> None:
    """Replace the tensors of q, k and v, and of gate and up, by their concatenations."""
    for fused, members in fusions.items():
        first = members[0]
        for key in [key for key in tensors if f".{first}." in key]:
            rows = [tensors.pop(key.replace(first, member)) for member in members]
            tensors[key.replace(first, fused)] = torch.cat(rows)


def _unfused(key: str, config: PreTrainedConfig) -> dict[str, slice]:
    """transformers' tensors within one of the cache, and the rows of each."""
    architecture = architecture_of(config)
    fused = next((name for name in architecture.fusions if f".{name}." in key), None)
    if fused is None or not hasattr(config, "head_dim"):
        return {key: slice(None)}
    if fused == "gate_up_proj":
        counts = [config.intermediate_size] * 2
    else:
        heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
        counts = [count * config.head_dim for count in heads]
    spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
    members = zip(architecture.fusions[fused], spans, strict=True)
    return {key.replace(fused, member): slice(*span) for member, span in members}
