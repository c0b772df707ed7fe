"""The files of a checkpoint that come from its source: the tokenizer, the licence and such."""

from pathlib import Path
from typing import Any

from quant.files import to_json
from quant.source.model import Source
from quant.source.tokenizer import mended_files

CARD_MARK = "quantized_by: quant\n"  # in the front matter of our own model cards
MAX_SIDE_FILE_BYTES = 2**27
_WEIGHTS = {
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".h5",
    ".msgpack",
    ".gguf",
    ".onnx",
    ".ot",
    ".tflite",
}
_WRITTEN = {"config.json", "generation_config.json", "quantize_config.json"}
_WRITTEN |= {"mlc-chat-config.json", "tensor-cache.json"}


def side_files(source: Source) -> tuple[list[Path], list[str]]:
    """The source's files that a checkpoint takes along, and the names of those that it does not."""
    copied: list[Path] = []
    left = []
    for path in sorted(source.folder.iterdir()):
        is_read = path.name.endswith(".index.json") or path in source.weights.shards.files
        if path.name.startswith(".") or path.name in _WRITTEN or is_read:
            continue
        if path.name == "additional_chat_templates":
            copied += filter(Path.is_file, sorted(path.iterdir()))
        elif (
            path.is_file()
            and path.suffix not in _WEIGHTS
            and path.stat().st_size <= MAX_SIDE_FILE_BYTES
        ):
            copied.append(path)
        else:
            left.append(path.name)
    return copied, left


def side_contents(source: Source) -> dict[str, bytes]:
    """The checkpoint's files that do not depend on the weights."""
    # The source's model card describes another model, so it goes by another name.
    names = {"README.md": "README.source.md"}
    files = {file.relative_to(source.folder).as_posix(): file for file in side_files(source)[0]}
    generation = source.skeleton.generation_config.to_diff_dict()
    generation.pop("_from_model_config", None)  # or transformers may derive it afresh
    documents = mended_files(source.folder) | {"generation_config.json": generation}
    if "README.md" in files and CARD_MARK.encode() in files["README.md"].read_bytes():
        del files["README.md"]
    copied = {names.get(name, name): file.read_bytes() for name, file in files.items()}
    return copied | {name: json_bytes(document) for name, document in documents.items()}


def json_bytes(document: Any) -> bytes:
    return to_json(document).encode()
