"""A GGUF model without our folder around it, as people download one.

What a model's folder would hold beside its weights is made from the metadata, and kept in the
cache. That folder names the GGUF files, so all other code takes it as it would any checkpoint.
"""

import atexit
import shutil
import tempfile
from pathlib import Path

from quant.errors import Refusal
from quant.formats.gguf.config import config_document
from quant.formats.gguf.header import Header, read_header
from quant.formats.gguf.tokenizer import tokenizer_files
from quant.formats.side_files import json_bytes
from quant.model.kinds import WrongKind
from quant.utils.files import atomic_write, cache_folder, digest, file_stamp, read_json

VERSION = 1  # raise it when the same metadata would give another tokenizer
_SOURCE = ".gguf-source.json"
_OTHER_KINDS = {  # by `general.type`
    "mmproj": "the vision or audio part of a model (mmproj). Name its language model's file",
    "imatrix": "an importance matrix. Name a model's file",
    "adapter": "an adapter (such as LoRA). Merge it into its model with `llama-export-lora`",
}


def lone_folder(files: list[Path]) -> Path:
    """The folder that stands for the model in these files."""
    files = [file.absolute() for file in files]
    header = read_header(files)
    _check_is_model(header)
    config = config_document(header) | {"quantization_config": {"quant_method": "gguf"}}
    folder = cache_folder() / "gguf" / digest(VERSION, files, [*map(file_stamp, files)], config)
    if (folder / _SOURCE).is_file():
        return folder
    documents = tokenizer_files(read_header(files[:1], with_vocabulary=True).metadata, files[0])
    documents["config.json"] = json_bytes(config)
    documents[_SOURCE] = json_bytes({"version": VERSION, "files": files})
    try:
        _write(folder, documents)
    except Refusal:
        if not (folder / _SOURCE).is_file():  # or else another process was first
            scratch = tempfile.mkdtemp(prefix="quant-")
            atexit.register(shutil.rmtree, scratch, ignore_errors=True)
            _write(folder := Path(scratch, "gguf"), documents)
    return folder


def lone_files(folder: Path) -> list[Path]:
    """The GGUF files that a `lone_folder` stands for; empty for any other folder."""
    source = folder / _SOURCE
    return [Path(file) for file in read_json(source)["files"]] if source.is_file() else []


def _write(folder: Path, documents: dict[str, bytes]) -> None:
    with atomic_write(folder) as aside:
        for name, data in documents.items():
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (aside / name).write_bytes(data)


def _check_is_model(header: Header) -> None:
    keys, file = header.metadata, header.files[0]
    kind = "mmproj" if keys.get("general.architecture") == "clip" else keys.get("general.type")
    if kind in _OTHER_KINDS:
        raise WrongKind(f"{file} is {_OTHER_KINDS[kind]}.")
    if (count := keys.get("split.count", 0)) > len(header.files):
        raise Refusal(
            f"{file} is one of {count} parts of a model. Keep them together, under their own "
            f"names, which end as in -00001-of-{count:05}.gguf."
        )
    if not header.tensors:
        raise WrongKind(f"{file} has no tensors. Name a model's file.")
