"""Finding a model's folder, and reading its configuration."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from quant import hub
from quant.errors import Refusal, first_line
from quant.files import read_json
from quant.source.shards import WEIGHT_FILES, shard_names

MAX_COUNT = 2048  # of blocks, and of a block's experts
_COUNTS = re.compile(r"(n|num)_(hidden_|local_|routed_)?(layers?|experts)")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "LICENSE*", "NOTICE*"]
_BAD_CONFIG = (OSError, ValueError, TypeError, KeyError, AttributeError, StrictDataclassError)


def locate(name: str) -> Path:
    """The folder of a model given by folder, by run folder or by Hub id, downloading if need be."""
    path = Path(name).expanduser()
    folders = [path, path / "model"]
    if path.suffix == ".gguf" and path.exists():
        folders.append(path.parent)
    for folder in folders:
        if (folder / "config.json").is_file():
            return folder
    if path.suffix == ".gguf" and path.exists():
        raise Refusal(
            f"{name} has no config.json beside it. A GGUF file is read only in the folder that "
            "quant wrote, with its config and tokenizer. llama.cpp runs the file by itself."
        )
    if path.exists():
        raise Refusal(
            f"{name} is not a model folder: it has no config.json. Name the folder that has."
        )
    try:
        return _download(name)
    except (hub.Unreachable, *hub.HUB_ERRORS) as error:
        raise Refusal(
            f"Cannot find the model {name}: there is no such folder, and it cannot be had from the "
            f"Hub ({hub.reason(error)}). Check the name, or `hf auth login` for a gated model."
        ) from error


def _download(repo: str) -> Path:
    """Fetch the small files and one kind of weights: repositories often hold several."""
    folder = hub.fetch(repo, "config.json").parent
    try:
        hub.probe(repo, "config.json")
    except hub.Unreachable:
        return folder  # an earlier download, which the shard checks will judge

    def download(patterns: list[str]) -> None:
        if not all((folder / name).exists() for name in patterns):
            snapshot_download(repo, allow_patterns=patterns, ignore_patterns=["*/*"])

    download(_SMALL_FILES)
    for single, index in WEIGHT_FILES:
        shards = shard_names(folder / index) if (folder / index).exists() else [single]
        download(shards)
        if any((folder / shard).exists() for shard in shards):
            break
    return folder


def read_config(folder: Path) -> tuple[PreTrainedConfig, dict[str, Any] | None]:
    """The model's configuration, and apart from it any quantization settings."""
    document = read_json(folder / "config.json")
    settings = document.get("quantization_config")
    _check_counts(document, folder)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except _BAD_CONFIG as error:
        raise Refusal(
            f"transformers cannot use {folder / 'config.json'}: {first_line(error)}. "
            "Only architectures that transformers ships are run, never a model's own code."
        ) from error
    vars(config).pop("quantization_config", None)
    if settings is None and (folder / "quantize_config.json").exists():
        settings = {"quant_method": "gptq", **read_json(folder / "quantize_config.json")}
    if not isinstance(settings, dict | None):
        raise Refusal(f"quantization_config in {folder / 'config.json'} is not an object.")
    return config, settings


def _check_counts(document: dict[str, Any], folder: Path) -> None:
    """Building the model comes before comparing it with its weights, so it must not take hours."""
    sub_configs = [value for value in document.values() if isinstance(value, dict)]
    for part in (document, *sub_configs):
        for key, value in part.items():
            if _COUNTS.fullmatch(key) and isinstance(value, int) and not 0 <= value <= MAX_COUNT:
                raise Refusal(
                    f"{folder / 'config.json'} has {key}={value}, and at most {MAX_COUNT:,} can be "
                    "built. Restore the file."
                )


def read_generation_config(folder: Path, config: PreTrainedConfig) -> GenerationConfig:
    """The folder's own, or else the one that transformers derives from `config`."""
    path = folder / "generation_config.json"
    if not path.exists():
        return GenerationConfig.from_model_config(config)
    try:
        return GenerationConfig.from_dict(read_json(path))
    except (ValueError, TypeError) as error:
        raise Refusal(f"Cannot use {path}: {first_line(error)}. Mend or remove it.") from error
