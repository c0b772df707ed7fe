"""The GGUF files that a name stands for: a file, a folder that has only them, or a Hub's file."""

import re
from pathlib import Path

from quant.errors import Refusal, some
from quant.formats.gguf.header import MAGIC
from quant.model.download import download_files
from quant.model.kinds import WrongKind, gguf_models
from quant.model.quantization import read_settings
from quant.model.weight_files import has_weights

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_OWN = re.compile(r"model(-\d{5}-of-\d{5})?\.gguf")  # the names that our checkpoints use
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/([^@]+\.gguf)(?:@(.+))?")


def find_files(name: str) -> list[Path] | None:
    """A lone model's files, in order. None for any other name, a checkpoint of ours included."""
    path = Path(name).expanduser()
    if path.is_dir():
        path = _only_model(path) or path
    if path.is_file():
        if not _is_gguf(path) or (_OWN.fullmatch(path.name) and _is_checkpoint(path.parent)):
            return None
        return _all_parts(path)
    if path.exists() or not name.partition("@")[0].endswith(".gguf"):
        return None
    if "@" in name and Path(name.partition("@")[0]).expanduser().exists():
        raise Refusal(f"{name} is a file with a revision, which is for the Hub. Leave that out.")
    on_hub = _ON_THE_HUB.fullmatch(name)
    if not on_hub or path.parent.is_dir():
        raise Refusal(f"There is no file {name}. One on the Hub is named as ORG/REPO/FILE.gguf.")
    repo, file, revision = on_hub.groups()
    return download_files(repo, _parts(file), revision)


def own_files(folder: Path) -> list[Path]:
    """The weights of a checkpoint of ours, but no other model that was put beside them."""
    files = sorted(file for file in folder.iterdir() if _OWN.fullmatch(file.name))
    if files:
        _all_parts(files[0])  # which refuses if one is missing
    return files


def _all_parts(path: Path) -> list[Path]:
    files = [path.with_name(part) for part in _parts(path.name)]
    if missing := [file.name for file in files if not file.is_file()]:
        raise Refusal(f"{path} is a part of a model, and {some(missing)} must lie beside it.")
    return files


def _parts(name: str) -> list[str]:
    """The names of all parts of a split model, given any of them."""
    if not (split := _PART.fullmatch(name)):
        return [name]
    stem, count = split.groups()
    return [f"{stem}-{n:05}-of-{count}.gguf" for n in range(1, int(count) + 1)] or [name]


def _is_gguf(file: Path) -> bool:
    """Ollama keeps its files without a suffix."""
    if file.suffix == ".gguf":
        return True
    with file.open("rb") as handle:
        return handle.read(len(MAGIC)) == MAGIC


def _is_checkpoint(folder: Path) -> bool:
    has_config = (folder / "config.json").is_file()
    return has_config and (read_settings(folder) or {}).get("quant_method") == "gguf"


def _only_model(folder: Path) -> Path | None:
    """The folder's GGUF model, if it has no other weights. Downloads often include a config."""
    names = [file.name for file in folder.iterdir()]
    models = gguf_models(names)
    if not models or (folder / "model" / "config.json").is_file():
        return None
    if "config.json" in names and (has_weights(names) or _is_checkpoint(folder)):
        return None
    if len(models) > 1:
        raise WrongKind(f"{folder} has several GGUF models. Name one: {some(models, 12)}.")
    return folder / models[0]
