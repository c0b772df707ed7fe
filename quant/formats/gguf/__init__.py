"""llama.cpp's GGUF. The folder also holds the config and the tokenizer, to read it back by."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from quant.console import Fallbacks
from quant.errors import Refusal
from quant.formats.base import Contents, Format, Layout, Shape, Unsound
from quant.formats.gguf import architectures, container
from quant.formats.gguf.blocks import BY_SCHEME, TYPES
from quant.formats.gguf.vocabulary import vocabulary
from quant.formats.translated import Translated, View
from quant.solver import Scheme
from quant.source.outline import Outline
from quant.source.shards import Shards, Stored
from quant_kernels import PackedWeight

_BY_WIDTH = {2: "q2_k", 3: "q3_k", 5: "q5_0", 6: "q6_k", 8: "q8_0"}
_FILE_TYPES = {
    "q4_0": 2,
    "q4_1": 3,
    "q8_0": 7,
    "q5_0": 8,
    "q2_k": 10,
    "q3_k": 11,
    "q4_k": 14,
    "q6_k": 18,
}
_DIVISORS = "rope_freqs.weight"


class Gguf(Format):
    """A matrix is one tensor of blocks, whose name ends in their type."""

    targets = tuple(f"gguf_{name}" for name in TYPES)
    method = "gguf"
    parts = tuple(TYPES)
    holds_tokenizer = True

    @property
    def widths(self) -> tuple[int, ...]:
        return (2, 3, 4, 5, 6, 8)

    def grid(self, bits: int, group_size: int, symmetric: bool) -> Scheme:
        own = TYPES[self.name.removeprefix("gguf_")]
        four = "q4_k" if own.length > 32 else "q4_0"
        return (own if bits == own.scheme.bits else TYPES[_BY_WIDTH.get(bits, four)]).scheme

    def table_widths(self, model: Outline) -> dict[str, int]:
        """As llama.cpp's own quantizer has them: the head is finer than the rest."""
        bits = TYPES[self.name.removeprefix("gguf_")].scheme.bits
        head = 8 if bits == 8 or model.width % 256 else 6
        if model.is_tied:
            return {model.embedding_name: head}
        return {model.embedding_name: bits, model.head_name: head}

    def check_model(self, model: Outline, fallbacks: Fallbacks) -> None:
        container.package()
        architectures.check(model, fallbacks)
        vocabulary(model, fallbacks)

    def obstacle(self, model: Outline, name: str, scheme: Scheme | None) -> str | None:
        inputs = model.shapes[name][1]
        if scheme is None or inputs % (kind := BY_SCHEME[scheme]).length == 0:
            return None
        remedy = "Use target=gptq" if inputs % 32 else "Use target=gguf_q4_0, or 5 or 8 bits there"
        return f"{kind.name} needs a multiple of {kind.length} inputs, not {inputs}. {remedy}."

    def layout(self, shape: Shape, scheme: Scheme) -> Layout:
        kind = BY_SCHEME[scheme]
        return {kind.name: ((shape[0], shape[1] // kind.length * kind.size), torch.uint8)}

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        kind = BY_SCHEME[scheme]
        return {kind.name: torch.cat([kind.encode(rows) for rows in weight.row_runs()])}

    def decode(self, parts: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        kind = BY_SCHEME[scheme]
        runs = parts[kind.name].split(PackedWeight.run_length(shape[1]))
        return PackedWeight.join([kind.decode(run) for run in runs])

    def write_weights(self, folder: Path, contents: Contents) -> None:
        source, config = contents.source, contents.source.skeleton.config
        architecture, words = (
            architectures.architecture_of(config),
            vocabulary(source, Fallbacks(quiet=True)),
        )
        metadata = {
            "general.architecture": architecture.name,
            "general.file_type": _FILE_TYPES[BY_SCHEME[contents.default].name],
            "general.quantization_version": 2,
            "general.quantized_by": "quant",
            **{f"{architecture.name}.{k}": v for k, v in architectures.metadata(source).items()},
            **{f"tokenizer.ggml.{key}": value for key, value in words.items()},
        }

        def entries() -> Iterator[container.Entry]:
            if (divisors := architectures.rotary_divisors(source)) is not None:
                yield _DIVISORS, divisors, "f32"
            for key, tensor in (item for part in self.tensors(contents) for item in part.items()):
                module, _, part = key.rpartition(".")
                name = (
                    f"{architecture.stored_name(module)}.{'bias' if part == 'bias' else 'weight'}"
                )
                if (
                    tensor.dim() == 1
                    or name.startswith("position_embd")
                    or tensor.dtype == torch.double
                ):
                    tensor = tensor.float()
                kind = next((k for k, v in container.FLOATS.items() if v == tensor.dtype), part)
                yield name, architecture.arrange(key, tensor, config), kind

        templates = source.tokenizer.chat_template
        container.write(
            folder / "model.gguf", metadata, templates, entries, contents.max_shard_size
        )

    def command(self, folder: Path) -> str:
        return f"llama-server -m {min(folder.glob('model*.gguf')).name}"

    def open(self, folder: Path, config: PreTrainedConfig) -> Shards:
        architecture, files = (
            architectures.architecture_of(config),
            sorted(folder.glob("model*.gguf")),
        )
        if not files:
            raise Refusal(f"{folder} has no model.gguf. Copy the model again.")
        views: dict[str, View] = {}
        for name, (place, kind) in (i for f in files for i in container.read_places(f).items()):
            module, _, part = name.rpartition(".")
            key = f"{architecture.module_name(module)}.{kind if kind in TYPES else part}"
            if name != _DIVISORS:
                views[key] = place, partial(architecture.arrange, key, config=config, back=True)
        return Translated(files, views)

    def stored_scheme(
        self, settings: dict[str, Any], name: str, parts: Mapping[str, Stored], shape: Shape
    ) -> Scheme:
        [kind, *others] = parts
        if others or shape[1] % TYPES[kind].length:
            raise Unsound(f"{{name}} cannot be of type {kind}")
        return TYPES[kind].scheme
