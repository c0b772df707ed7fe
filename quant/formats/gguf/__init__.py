"""llama.cpp's GGUF. The folder also holds the config and the tokenizer, for reading it back."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from quant.errors import Refusal
from quant.formats.architectures import Architecture, Loader, check_settings, supported
from quant.formats.base import Contents, Headers, InvalidCheckpoint, Shape, TensorSpecs
from quant.formats.gguf import container, metadata, modelfile
from quant.formats.gguf.blocks import BY_SCHEME, TYPES
from quant.formats.gguf.grids import GgufGrids
from quant.formats.gguf.metadata import arrange, check_all_are_read, stored_names
from quant.formats.gguf.vocabulary import vocabulary
from quant.model import ModelSpec, TensorStore, skeleton
from quant.model.overlay import View, ViewStore
from quant.model.quantization import Settings
from quant.solver import Scheme
from quant.utils.console import Fallbacks
from quant_kernels import PackedWeight

_DIVISORS = "rope_freqs.weight"


class Gguf(GgufGrids):
    """A matrix is one tensor of blocks, whose name ends in their type."""

    method = "gguf"
    suffixes = tuple(TYPES)
    holds_tokenizer = True

    def check_model(self, model: ModelSpec, fallbacks: Fallbacks) -> None:
        container.package()
        config = model.skeleton.config
        check_settings("llama.cpp", config, _architecture(config).requires)
        check_all_are_read(model.skeleton)
        metadata.describe(model)  # for its refusals
        if (context := metadata.context_length(model)) != model.context:
            note = f"llama.cpp has no sliding window here, so the context is {context:,}."
            fallbacks.add("target", note)
        vocabulary(model, fallbacks)
        modelfile.modelfile(model, fallbacks)  # for its notes

    def tensor_specs(self, shape: Shape, scheme: Scheme) -> TensorSpecs:
        outputs, inputs = shape
        kind = BY_SCHEME[scheme]
        return {kind.name: ((outputs, inputs // kind.length * kind.size), torch.uint8)}

    def encode(self, weight: PackedWeight, scheme: Scheme) -> dict[str, Tensor]:
        kind = BY_SCHEME[scheme]
        return {kind.name: torch.cat([kind.encode(rows) for rows in weight.row_runs()])}

    def decode(self, tensors: Mapping[str, Tensor], shape: Shape, scheme: Scheme) -> PackedWeight:
        kind = BY_SCHEME[scheme]
        runs = tensors[kind.name].split(PackedWeight.run_length(shape[1]))
        return PackedWeight.join([kind.decode(run) for run in runs])

    def write_weights(self, folder: Path, contents: Contents) -> None:
        container.write(
            folder / "model.gguf",
            _metadata(contents, self.file_type(contents)),
            contents.text_source.tokenizer.chat_template,
            partial(self._named_tensors, contents),
            contents.max_shard_size,
        )

    def _named_tensors(self, contents: Contents) -> Iterator[container.NamedTensor]:
        """Every tensor, as llama.cpp names and arranges it."""
        model = contents.source.skeleton
        names = stored_names(model)
        if (divisors := metadata.rotary_divisors(contents.source)) is not None:
            yield _DIVISORS, divisors, "f32"
        for tensors in self.tensors(contents):
            for key, tensor in tensors.items():
                module, _, suffix = key.rpartition(".")
                stored = names[module]
                name = f"{stored}.bias" if suffix == "bias" else f"{stored}.weight"
                if tensor.dim() == 1 or stored == "position_embd" or tensor.dtype == torch.double:
                    tensor = tensor.float()
                kind = suffix if suffix in TYPES else container.FLOAT_NAMES[tensor.dtype]
                yield name, arrange(model.config, key, tensor), kind

    def documents(self, contents: Contents) -> dict[str, bytes]:
        text = modelfile.modelfile(contents.text_source, Fallbacks(quiet=True))
        return {modelfile.NAME: text.encode()} if text else {}

    def unusable_documents(self, folder: Path) -> list[str]:
        """Ollama reads no model that is split into several files."""
        return [] if (folder / "model.gguf").exists() else [modelfile.NAME]

    def open(self, folder: Path, config: PreTrainedConfig) -> TensorStore:
        _architecture(config)
        files = sorted(folder.glob("model*.gguf"))
        if not files:
            raise Refusal(f"{folder} has no model.gguf. Copy the model again.")
        model = skeleton.build(deepcopy(config), torch.float32, folder)  # for its modules' names
        modules = {stored: module for module, stored in stored_names(model).items()}
        views: dict[str, View] = {}
        for file in files:
            for name, (header, kind) in container.read_headers(file).items():
                if name == _DIVISORS:
                    continue
                stored, _, suffix = name.rpartition(".")
                key = f"{modules.get(stored, stored)}.{kind if kind in TYPES else suffix}"
                views[key] = header, partial(arrange, config, key, back=True)
        return ViewStore(files, views)

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        kind, *others = stored
        if others or shape[1] % TYPES[kind].length:
            raise InvalidCheckpoint(f"{name} cannot be of type {kind}")
        return TYPES[kind].scheme


def _architecture(config: PreTrainedConfig) -> Architecture:
    return supported(config, Loader.LLAMA_CPP, "The gguf targets cover")


def _metadata(contents: Contents, file_type: int) -> dict[str, Any]:
    gguf, name = container.package(), _architecture(contents.source.skeleton.config).gguf_name
    general = gguf.Keys.General
    keys = {
        general.ARCHITECTURE: name,
        general.FILE_TYPE: file_type,
        general.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION,
        general.QUANTIZED_BY: "quant",
    }
    sizes = metadata.describe(contents.source)
    tokenizer = vocabulary(contents.text_source, Fallbacks(quiet=True))
    keys |= {key.format(arch=name): value for key, value in sizes.items()}
    return keys | {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
