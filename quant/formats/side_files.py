"""The files of a checkpoint that come from its source: the tokenizer, the licence and such."""

import re
from pathlib import Path
from typing import Any

from quant.errors import some
from quant.model import LazyModel, Shards
from quant.model.folder import code_files, generation_document, read_document
from quant.model.kinds import ADAPTER_CONFIG, needs_own_code, own_model_classes
from quant.model.quantization import read_settings
from quant.model.tokenizer import MORE_TEMPLATES, recoded_files, repaired_files
from quant.utils.files import read_json, to_json

CARD_MARK = "quantized_by: quant\n"  # in the front matter of our own model cards
MAX_SIDE_FILE_BYTES = 2**27
_SETTINGS_FILE = re.compile(r"(tokenizer|(\w+_)?(pre)?processor)_config\.json")
_SIDE_FILE = re.compile(
    rf"{_SETTINGS_FILE.pattern}"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|tokenizer\.model(\.v\w+)?|merges\.txt|chat_template\.jinja|README(\.source)?\.md"
    r"|([A-Z_]*(LICEN[CS]E|NOTICES?|USE_POLICY|COPYING)([-_][\w-]+)?|(?i:licen[cs]e|notice))"
    r"(\.(txt|md|pdf))?"
)
_REWRITTEN = {"config.json", "generation_config.json", "quantize_config.json"}
_REWRITTEN |= {"mlc-chat-config.json", "tensor-cache.json"}
# Keys of config.json that describe a quantization. `register_format` adds each format's own.
QUANTIZATION_KEYS = {"quantization_config", "compression_config", "quantization"}


def side_files(source: LazyModel) -> tuple[list[Path], list[str]]:
    """The source's files that a checkpoint takes along, and the names of those that it does not.

    Checkpoints get published, and people keep data and logs beside their models. So a file is
    taken only if it is known to be as true of the checkpoint as of the source.
    """
    needed = _code_files(source)
    if source.has_tokenizer:  # its class may read further files, such as `spiece.model`
        needed.update(source.tokenizer.vocab_files_names.values())
    overruled = {name for conflict in source.tokenizer_conflicts for name in conflict.left_out}
    copied: list[Path] = []
    left = []
    for path in sorted(source.folder.iterdir()):
        name = path.name
        is_read = name.endswith(".index.json") or path in source.weights.store.files
        if is_read or name.startswith(".") or name in _REWRITTEN or name in overruled:
            continue
        is_wanted = name in needed or _SIDE_FILE.fullmatch(name)
        if name == MORE_TEMPLATES and path.is_dir():
            copied += filter(Path.is_file, sorted(path.glob("*.jinja")))
        elif is_wanted and path.is_file() and path.stat().st_size <= MAX_SIDE_FILE_BYTES:
            copied.append(path)
        else:
            left.append(name)
    return copied, left


def _keeps_model_code(source: LazyModel) -> bool:
    """The checkpoint is made for transformers' class, unless that lacks some of its biases."""
    return bool(source.added_biases)


def _code_files(source: LazyModel) -> set[str]:
    """The Python files that the configs which go into the checkpoint need."""
    configs = [path for path in source.folder.iterdir() if _SETTINGS_FILE.fullmatch(path.name)]
    if _keeps_model_code(source):
        configs.append(source.folder / "config.json")
    return {name for config in configs for name in code_files(config)}


def side_contents(source: LazyModel) -> dict[str, bytes]:
    """The checkpoint's files that do not depend on the weights, by their paths within it."""
    copied, _ = side_files(source)
    files = {path.relative_to(source.folder).as_posix(): path.read_bytes() for path in copied}
    files |= {name: data for name, data in recoded_files(source.folder).items() if name in files}
    card = files.pop("README.md", None)
    if card is not None and CARD_MARK.encode() not in card:
        files["README.source.md"] = card  # it describes another model
    generation = generation_document(source.skeleton.generation_config)
    documents = repaired_files(source.folder) | {"generation_config.json": generation}
    for conflict in source.tokenizer_conflicts:
        if conflict.changes:
            stated = documents.get(conflict.file) or read_json(source.folder / conflict.file)
            documents[conflict.file] = stated | conflict.changes
    return files | {name: json_bytes(document) for name, document in documents.items()}


def carried_config(source: LazyModel) -> dict[str, Any]:
    """The source's config.json, without what would not be true of a checkpoint."""
    config = read_document(source.folder)
    for part in (config, config.get("text_config")):
        if isinstance(part, dict):
            for key in QUANTIZATION_KEYS:
                part.pop(key, None)
    if not _keeps_model_code(source):
        config.pop("auto_map", None)
    if needs_own_code(source.skeleton):
        config["architectures"] = [type(source.skeleton).__name__]
    return config


def folder_notes(source: LazyModel) -> list[tuple[str, str]]:
    """The kind and the message of a note on each thing in a run's source that is ignored."""
    folder, model = source.folder, source.skeleton
    notes = [("tokenizer", conflict.note()) for conflict in source.tokenizer_conflicts]
    if isinstance(source.weights.store, Shards) and (settings := read_settings(folder)):
        stale = f"The folder's quantization settings ({settings['quant_method']}) are stale"
        notes.append(("files", f"{stale}, and are ignored: its weights are plain floats."))
    if classes := own_model_classes(model.config):
        is_kept = _keeps_model_code(source)
        outcome = "" if is_kept else " The checkpoint has neither it nor auto_map."
        message = (
            f"The model's own code ({some(classes, 2)}, in auto_map) is not run. transformers' "
            f"{type(model).__name__} is, so any difference between the two is lost.{outcome}"
        )
        notes.append(("files", message))
    if (folder / ADAPTER_CONFIG).exists():
        message = (
            "The adapter beside the model's weights is not applied. If they do not include it "
            "yet, merge it first with PEFT's `merge_and_unload`."
        )
        notes.append(("files", message))
    return notes


def json_bytes(document: Any) -> bytes:
    return to_json(document).encode()
