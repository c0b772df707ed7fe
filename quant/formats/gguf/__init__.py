"""llama.cpp's GGUF. The folder also holds the config and the tokenizer, for reading it back."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from quant.errors import Refusal
from quant.formats.base import Contents, Headers, InvalidCheckpoint, Shape, TensorSpecs
from quant.formats.gguf import container, general, metadata, modelfile
from quant.formats.gguf.blocks import BY_SCHEME, TYPES
from quant.formats.gguf.families import family_of
from quant.formats.gguf.finding import own_files
from quant.formats.gguf.grids import GgufGrids
from quant.formats.gguf.header import read_header
from quant.formats.gguf.lone import lone_files
from quant.formats.gguf.store import GgufStore
from quant.formats.gguf.tensors import (
    check_all_are_read,
    stored_names,
    tensor_names,
    to_file,
    without_expert,
)
from quant.formats.gguf.vocabulary import vocabulary
from quant.model import LazyModel, ModelSpec
from quant.model.quantization import Settings
from quant.solver import Scheme
from quant.utils.console import Fallbacks
from quant.utils.devices import choose_runtime
from quant_kernels import PackedWeight

_LANGUAGE_ONLY = "The GGUF holds only the language part of the model, so it takes text alone."


class Gguf(GgufGrids):
    """A matrix is one tensor of blocks, whose name ends in their type."""

    method = "gguf"
    suffixes = tuple(TYPES)
    holds_tokenizer = True
    default_shard_bytes = 45 * 2**30  # Ollama reads no split model, and the Hub takes 50 GB a file

    def check_model(self, model: ModelSpec, fallbacks: Fallbacks) -> None:
        container.package()
        metadata.describe(model, fallbacks)  # for its refusals
        check_all_are_read(model)
        if _is_multimodal(model):
            fallbacks.add("target", _LANGUAGE_ONLY)
        vocabulary(model, fallbacks)
        modelfile.modelfile(model, fallbacks)  # for its notes

    def check(self, model: ModelSpec, schemes: Mapping[str, Scheme], fallbacks: Fallbacks) -> None:
        super().check(model, schemes, fallbacks)
        is_untied = not model.is_tied or (isinstance(model, LazyModel) and model.weights.untied)
        is_stored = is_untied or model.head_name in schemes
        if is_stored and model.head_name not in stored_names(model.skeleton):
            raise Refusal(
                "llama.cpp takes this family's embedding for its LM head, so the two must be one "
                "matrix. Leave head_bits unset, or use target=gptq."
            )

    def fused_name(self, model: ModelSpec, name: str) -> str:
        """A block's experts are stacked, into one tensor for each of their matrices."""
        return without_expert(name)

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
        source = contents.source
        names = tensor_names(source.skeleton)
        _, settings = metadata.describe(source, Fallbacks(quiet=True))
        for name, tensor in settings.items():
            yield name, tensor, "f32"
        for block in self.tensors(contents):
            for key in [key for key in block if source.in_tower(key)]:
                del block[key]
            yield from to_file(source.skeleton.config, names, block)

    def config(self, contents: Contents) -> dict[str, Any]:
        """Of a multimodal model, that of the language part, which is all that the file holds."""
        whole, source = super().config(contents), contents.source
        if not _is_multimodal(source):
            return whole
        family_of(source.skeleton.config)  # refuses those whose language part has no class
        text: str = source.skeleton.config.get_text_config().model_type
        dtypes: dict[str, Any] = {k: whole[k] for k in ("dtype", "torch_dtype") if k in whole}
        return whole.get("text_config", {}) | {
            **dtypes,
            "model_type": text,
            "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text]],
            "tie_word_embeddings": source.is_tied and not contents.is_untied,
            self.config_key: whole[self.config_key] | {"remark": _LANGUAGE_ONLY},
        }

    def documents(self, contents: Contents) -> dict[str, bytes]:
        text = modelfile.modelfile(contents.text_source, Fallbacks(quiet=True))
        return {modelfile.NAME: text.encode()} if text else {}

    def unusable_documents(self, folder: Path) -> list[str]:
        """Ollama reads no model that is split into several files."""
        return [] if (folder / "model.gguf").exists() else [modelfile.NAME]

    def open(self, folder: Path, config: PreTrainedConfig) -> GgufStore:
        family_of(config)
        files = lone_files(folder) or own_files(folder)
        if not files:
            raise Refusal(f"{folder} has no model.gguf. Copy the model again.")
        runtime = choose_runtime("cpu", "float32", "reference", torch.float32)
        return GgufStore(read_header(files), ModelSpec(folder, deepcopy(config), runtime))

    def stored_scheme(self, settings: Settings, name: str, stored: Headers, shape: Shape) -> Scheme:
        kind, *others = stored
        if others or shape[1] % TYPES[kind].length:
            raise InvalidCheckpoint(f"{name} cannot be of type {kind}")
        return TYPES[kind].scheme


def _is_multimodal(model: ModelSpec) -> bool:
    return model.skeleton.config.get_text_config() is not model.skeleton.config


def _metadata(contents: Contents, file_type: int) -> dict[str, Any]:
    gguf, name = container.package(), family_of(contents.source.skeleton.config).name
    about = {"architecture": name, **general.describe(contents.source, contents.text_source)}
    about |= {"file_type": file_type, "quantization_version": gguf.GGML_QUANT_VERSION}
    keys = {f"general.{key}": value for key, value in (about | {"quantized_by": "quant"}).items()}
    sizes, _ = metadata.describe(contents.source, Fallbacks(quiet=True))
    tokenizer = vocabulary(contents.text_source, Fallbacks(quiet=True))
    keys |= {f"{name}.{key}": value for key, value in sizes.items()}
    return keys | {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
