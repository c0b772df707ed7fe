"""Finding a model's folder, and reading its configuration."""

import json
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_relative_import_files

from quant.errors import Refusal, first_line
from quant.model.config_checks import BadConfig, check_document, check_values
from quant.model.download import download_model
from quant.model.kinds import WrongKind, no_config_refusal, own_code_refusal
from quant.model.quantization import read_settings
from quant.utils.files import read_json

_BAD_CONFIG = (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def locate(name: str) -> Path:
    """The folder of a model given by folder, by run folder or by Hub id, downloading if need be.

    A Hub id may end in `@revision`.
    """
    path = Path(name).expanduser()
    folders = [path, path / "model"]
    if path.suffix == ".gguf" and path.exists():  # the weights of a checkpoint of ours
        folders.append(path.parent)
    for folder in folders:
        if (folder / "config.json").is_file():
            return folder
    if path.exists():
        inside = [*path.glob("*"), *path.glob("*/config.json")]
        raise no_config_refusal(name, [file.relative_to(path).as_posix() for file in inside])
    repo, _, revision = name.partition("@")
    if revision and Path(repo).expanduser().exists():
        raise Refusal(f"revision={revision} is for a Hub id, but {repo} is a folder. Leave it out.")
    return download_model(repo, revision or None)


def read_document(folder: Path) -> dict[str, Any]:
    """config.json. mlx-lm drops a multimodal model's towers, which leaves its language model."""
    document = read_json(folder / "config.json")
    text = document.get("text_config")
    if "quantization" not in document or "vision_config" in document or not isinstance(text, dict):
        return document
    shared = ("dtype", "torch_dtype", "tie_word_embeddings", "eos_token_id", "quantization")
    return {key: document[key] for key in shared if key in document} | text


def read_config(folder: Path) -> tuple[PreTrainedConfig, dict[str, Any] | None]:
    """The model's configuration, and apart from it any quantization settings."""
    document = read_document(folder)
    check_document(document, folder)
    _check_model_type(document, folder)
    settings = read_settings(folder)
    with TemporaryDirectory() as scratch:  # transformers reads only UTF-8, and no byte order mark
        Path(scratch, "config.json").write_text(json.dumps(document), encoding="utf-8")
        try:
            config = AutoConfig.from_pretrained(scratch, trust_remote_code=False)
            text = config.get_text_config()
        except (*_BAD_CONFIG, StrictDataclassError) as error:
            check_values(document, folder)
            raise BadConfig(folder, first_line(error.__cause__ or error)) from error
    config.name_or_path = folder
    for part in (config, text):
        vars(part).pop("quantization_config", None)
    return config, settings


def _check_model_type(document: dict[str, Any], folder: Path) -> None:
    kind = document.get("model_type")
    if isinstance(kind, str) and kind in CONFIG_MAPPING:
        return
    if document.get("auto_map"):
        raise own_code_refusal(folder, f"transformers has no model_type {kind}")
    if not isinstance(kind, str):
        raise BadConfig(folder, "it has no model_type")
    raise WrongKind(
        f"transformers has no model_type {kind}, which {folder / 'config.json'} names. Only "
        "architectures that it ships are run, never a model's own code."
    )


def read_generation_config(folder: Path, config: PreTrainedConfig) -> GenerationConfig:
    """The folder's own, or else the one that transformers derives from `config`."""
    path = folder / "generation_config.json"
    if not path.exists():
        return GenerationConfig.from_model_config(config)
    try:
        document = read_json(path)
        if stops := document.get("eos_token_id"):  # one that was typed as text would stop nothing
            is_list = isinstance(stops, list)
            document["eos_token_id"] = [int(stop) for stop in stops] if is_list else int(stops)
        return GenerationConfig.from_dict(document)
    except (ValueError, TypeError) as error:
        raise Refusal(f"Cannot use {path}: {first_line(error)}. Fix or remove it.") from error


def generation_document(config: GenerationConfig) -> dict[str, Any]:
    """As generation_config.json, without the flag that lets transformers derive it again."""
    return {k: v for k, v in config.to_diff_dict().items() if k != "_from_model_config"}


def code_files(config: Path) -> set[str]:
    """The Python files that a config's `auto_map` names, and those that they import."""
    found = set()
    with suppress(Refusal, OSError, UnicodeError):  # then that code cannot be loaded either
        for module in re.findall(r"'(\w+)\.\w+'", str(read_json(config).get("auto_map"))):
            file = config.with_name(f"{module}.py")
            found |= {file.name, *(Path(each).name for each in get_relative_import_files(file))}
    return found
