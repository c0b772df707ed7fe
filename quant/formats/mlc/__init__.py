"""MLC-LLM's group quantization, for Llama and GPTBigCode.

Its zero point is one below the middle, so its grid is the usual symmetric one, mirrored.
The folder also holds the config, by which we read it back.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig

from quant.console import Fallbacks
from quant.errors import Refusal, some
from quant.formats.base import Contents, Format, Layout, Shape
from quant.formats.folder import json_bytes
from quant.formats.mlc import cache
from quant.formats.mlc.chat import chat_config
from quant.formats.translated import Translated, View
from quant.formats.vllm import splits_inputs
from quant.solver import Scheme, Storage
from quant.source.outline import Outline
from quant.source.shards import Shards, Stored
from quant_kernels import PackedWeight


@dataclass(frozen=True)
class _Mode:
    bits: int
    group: int  # four words
    dtype: torch.dtype
    is_transposed: bool = False  # in linear layers; tables never are


_MODES = {
    "q4f16_1": _Mode(4, 32, torch.float16),
    "q4f32_1": _Mode(4, 32, torch.float32),
    "q4f16_0": _Mode(4, 32, torch.float16, is_transposed=True),
    "q3f16_1": _Mode(3, 40, torch.float16),
}
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_NEEDS: dict[str, dict[str, tuple[Any, ...]]] = {
    "llama": {"hidden_act": ("silu",), "attention_bias": (False,), "mlp_bias": (False,)},
    "gpt_bigcode": {
        "activation_function": ("gelu_pytorch_tanh", "gelu_new", "gelu"),
        "multi_query": (True,),
        "scale_attn_weights": (True,),
    },
}
_TABLE = r"(embed_tokens|wte|wpe)\.q_"


class Mlc(Format):
    targets = tuple(f"mlc_{mode}" for mode in _MODES)
    method = "mlc"
    parts = ("q_weight", "q_scale")
    holds_tokenizer = splits = True

    @property
    def _mode(self) -> _Mode:
        return _MODES[self.name.removeprefix("mlc_")]

    @property
    def widths(self) -> tuple[int, ...]:
        return (self._mode.bits,)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        return Scheme(bits, self._mode.group, True, Storage(signed=True))

    def table_widths(self, model: Outline) -> dict[str, int]:
        return dict.fromkeys(
            [model.embedding_name, *model.lookups, model.head_name], self._mode.bits
        )

    def check_model(self, model: Outline, fallbacks: Fallbacks) -> None:
        config, shards = model.skeleton.config, self.shards
        if config.model_type not in _NEEDS:
            raise Refusal(
                f"The mlc targets cover {some(_NEEDS)}, not {config.model_type}. Use target=gptq."
            )
        for key, allowed in _NEEDS[config.model_type].items():
            if (value := getattr(config, key)) not in allowed:
                raise Refusal(
                    f"MLC cannot run {config.model_type} with {key}={value}. Use target=gptq."
                )
        rope = getattr(config, "rope_parameters", {}).get("rope_type", "default")
        if rope not in ("default", "llama3"):
            raise Refusal(f"MLC has no {rope} scaling of rotary positions. Use target=gptq.")
        if not hasattr(model.tokenizer, "backend_tokenizer"):
            raise Refusal("MLC needs a tokenizer.json, which this tokenizer cannot write.")
        shared = config.num_key_value_heads if config.model_type == "llama" else 1
        if shared % shards:
            heads = "a single KV head, which" if shared == 1 else f"{shared} KV heads, which"
            raise Refusal(
                f"The attention of {model.block_names[0]} has {heads} cannot be split over "
                f"{shards} shards: MLC never copies one. Use target.shards=1"
                + (f", or another divisor of {shared}." if shared > 1 else ".")
            )
        if shards > 1 and self._mode.is_transposed:
            raise Refusal(f"MLC splits {self.name} along the wrong side. Use target=mlc_q4f16_1.")
        chat_config(model, self.name, shards, model.is_tied, fallbacks)

    def obstacle(self, model: Outline, name: str, scheme: Scheme | None) -> str | None:
        if scheme is None:
            is_shared = name == model.head_name and model.is_tied
            return (
                None
                if is_shared
                else f"{self.name} packs every matrix and table, so none can stay in float."
            )
        if self._shards_evenly(model, name):
            return None
        other = replace(self, name="mlc_q4f16_1")
        fits = all(other._shards_evenly(model, each) for each in model.shapes)
        instead = "target=mlc_q4f16_1, or " * fits
        return (
            f"MLC cannot deal the groups of {scheme.group_size} in its {model.shapes[name][1]} "
            f"inputs out evenly to {self.shards} shards. Use {instead}target.shards=1."
        )

    def _shards_evenly(self, model: Outline, name: str) -> bool:
        inputs, group, shards = model.shapes[name][1], self._mode.group, self.shards
        if shards == 1 or name == model.embedding_name:
            return True
        if splits_inputs(model, name):
            return inputs % (shards * group) == 0
        return inputs * shards // group % shards == 0  # MLC asks this even where it splits outputs

    def layout(self, shape: Shape, scheme: Scheme) -> Layout:
        groups = scheme.group_count(shape[1])
        return {
            "q_weight": ((shape[0], 4 * groups), torch.int32),
            "q_scale": ((shape[0], groups), self._mode.dtype),
        }

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        words, group = [], self._mode.group
        for rows in weight.row_runs():
            codes = F.pad(scheme.top - rows.codes().T, (0, -weight.inputs % group))
            fields = codes.unflatten(1, (-1, group // 4)).int() << _shifts(scheme)
            words.append(fields.sum(2, dtype=torch.int32))
        return {"q_weight": torch.cat(words), "q_scale": -weight.scales.T.to(self._mode.dtype)}

    def decode(self, parts: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        runs, length = [], PackedWeight.run_length(shape[1])
        for words, scales in zip(*(parts[k].split(length) for k in self.parts), strict=True):
            codes = (~words[..., None] >> _shifts(scheme) & scheme.top).flatten(1)[:, : shape[1]]
            grids = (
                -scales.float(),
                torch.full(scales.shape, scheme.middle),
                scheme.groups(shape[1]),
            )
            runs.append(PackedWeight.from_codes(codes, *grids, scheme.bits))
        return PackedWeight.join(runs)

    def _oriented(self, name: str, tensor: Tensor) -> Tensor:
        turns = self._mode.is_transposed and ".q_" in name[-9:] and not re.search(_TABLE, name)
        return tensor.T if turns else tensor

    def _stored(self, contents: Contents) -> Iterator[tuple[str, Tensor]]:
        source = contents.source
        repeats = (
            source.skeleton.config.model_type != "llama"
            and source.head_name not in contents.schemes
        )
        for part in self.tensors(contents):
            for fused, members in _FUSED.items():
                for first in [key for key in part if f".{members[0]}." in key]:
                    rows = [part.pop(first.replace(members[0], member)) for member in members]
                    part[first.replace(members[0], fused)] = torch.cat(rows)
            for key in [key for key in part if repeats and key.startswith(source.embedding_name)]:
                part[key.replace(source.embedding_name, source.head_name)] = part[key]
            for key, tensor in part.items():
                tensor = tensor.to(self._mode.dtype) if tensor.is_floating_point() else tensor
                if not tensor.isfinite().all():
                    raise Refusal(f"{key} overflows float16. Use target=mlc_q4f32_1.")
                yield key, self._oriented(key, tensor)

    def write_weights(self, folder: Path, contents: Contents) -> None:
        weights = sum(each.numel() for each in contents.source.skeleton.parameters())
        cache.write(folder, self._stored(contents), contents.max_shard_size, weights)

    def documents(self, contents: Contents) -> dict[str, bytes]:
        source, mode = contents.source, self.name.removeprefix("mlc_")
        is_tied = source.head_name not in contents.schemes
        chat = chat_config(source, mode, self.shards, is_tied, Fallbacks(quiet=True))
        files = {"mlc-chat-config.json": json_bytes(chat)}
        if not (source.folder / "tokenizer.json").exists():
            files["tokenizer.json"] = source.tokenizer.backend_tokenizer.to_str().encode()
        return files

    def command(self, folder: Path) -> str:
        return "mlc_llm chat ."

    def open(self, folder: Path, config: PreTrainedConfig) -> Shards:
        places, views = cache.read_places(folder), dict[str, View]()

        def rows(name: str, span: slice, tensor: Tensor) -> Tensor:
            return self._oriented(name, tensor)[span]

        for name, place in places.items():
            fused = next((key for key in _FUSED if f".{key}." in name), None)
            if fused and config.model_type == "llama":
                start = 0
                for member, count in zip(_FUSED[fused], _row_counts(config, fused), strict=True):
                    span, start = slice(start, start + count), start + count
                    views[name.replace(fused, member)] = place, partial(rows, name, span)
            elif not (config.tie_word_embeddings and name.startswith("lm_head.")):
                views[name] = place, partial(rows, name, slice(None))
        return Translated(sorted({place.file for place in places.values()}), views)

    def stored_scheme(
        self, settings: dict[str, Any], name: str, parts: Mapping[str, Stored], shape: Shape
    ) -> Scheme:
        return self.grid(self._mode.bits, self._mode.group, True)


def _shifts(scheme: Scheme) -> Tensor:
    """Of the codes in a word. None straddles two words, so at 3 bits the top two are unused."""
    return torch.arange(32 // scheme.bits, dtype=torch.int32) * scheme.bits


def _row_counts(config: PreTrainedConfig, fused: str) -> list[int]:
    if fused == "gate_up_proj":
        return [config.intermediate_size] * 2
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    return [count * config.head_dim for count in heads]
