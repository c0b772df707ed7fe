"""The files of a checkpoint that come from its source: the tokenizer, the licence and such."""

import re
from pathlib import Path
from typing import Any

from quant.files import to_json
from quant.source.model import Source
from quant.source.tokenizer import mended_files

CARD_MARK = "quantized_by: quant\n"  # in the front matter of our own model cards
MAX_SIDE_FILE_BYTES = 2**27
_WEIGHT_SUFFIX = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx|ot|tflite)")
_WRITTEN_ANEW = {
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "mlc-chat-config.json",
    "tensor-cache.json",
}


def side_files(source: Source) -> tuple[list[Path], list[str]]:
    """The source's files that a checkpoint takes along, and the names of those that it does not."""
    copied: list[Path] = []
    left = []
    for path in sorted(source.folder.iterdir()):
        is_read = path.name.endswith(".index.json") or path in source.weights.shards.files
        if is_read or path.name.startswith(".") or path.name in _WRITTEN_ANEW:
            continue
        if path.name == "additional_chat_templates" and path.is_dir():
            copied += filter(Path.is_file, sorted(path.iterdir()))
        elif _is_side_file(path):
            copied.append(path)
        else:
            left.append(path.name)
    return copied, left


def _is_side_file(path: Path) -> bool:
    if not path.is_file() or _WEIGHT_SUFFIX.fullmatch(path.suffix):
        return False
    return path.stat().st_size <= MAX_SIDE_FILE_BYTES


def side_contents(source: Source) -> dict[str, bytes]:
    """The checkpoint's files that do not depend on the weights, by their paths within it."""
    copied, _ = side_files(source)
    files = {path.relative_to(source.folder).as_posix(): path.read_bytes() for path in copied}
    card = files.pop("README.md", None)
    if card is not None and CARD_MARK.encode() not in card:
        files["README.source.md"] = card  # it describes another model
    generation = source.skeleton.generation_config.to_diff_dict()
    generation.pop("_from_model_config", None)  # or transformers may derive it afresh
    documents = mended_files(source.folder) | {"generation_config.json": generation}
    return files | {name: json_bytes(document) for name, document in documents.items()}


def json_bytes(document: Any) -> bytes:
    return to_json(document).encode()
