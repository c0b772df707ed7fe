"""Which of the files in a folder or a repository hold the model's weights."""

import re
from collections.abc import Collection
from pathlib import Path

from quant.errors import Refusal, some
from quant.model.kinds import ADAPTER_CONFIG, WrongKind, adapter_refusal, gguf_models, gguf_refusal
from quant.model.quantization import read_settings

INDEX = ".index.json"
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")  # the first that is found is used
_USUAL = ("model.safetensors", "pytorch_model.bin")
_NO_MODEL = re.compile(r"adapter_|optimizer|scheduler|scaler|rng_state|training_args|openvino_")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_OTHER_FORMATS = {".h5": "TensorFlow", ".msgpack": "Flax", ".onnx": "ONNX"}
_OTHER_FORMATS |= {".xml": "OpenVINO", ".distcp": "sharded FSDP", ".npz": "NumPy"}


def main_weight_file(folder: Path, files: Collection[str], name: object) -> str:
    """The one of `files` that holds the weights, or that is their shards' index.

    `folder` has the configs, and `name` is what a refusal calls it.
    """
    named = [f"{stem}{suffix}" for stem in _gptq_stems(folder) for suffix in _SUFFIXES]
    for single in (*named, *_USUAL):
        for file in (single, single + INDEX):
            if file in files:
                return file
    others = sorted(file for file in files if not _NO_MODEL.match(file) and "/" not in file)
    for suffix in _SUFFIXES:
        for ending in (suffix + INDEX, suffix):
            if found := [file for file in others if file.endswith(ending)]:
                return _only(found, name)
    if ADAPTER_CONFIG in files:
        raise adapter_refusal(name)
    if gguf_models(files):
        raise gguf_refusal(name, files)
    if kinds := {kind for file in files if (kind := _OTHER_FORMATS.get(Path(file).suffix))}:
        raise WrongKind(
            f"{name} has only {some(sorted(kinds))} weights. Name the model's PyTorch version, "
            "as safetensors or .bin files."
        )
    raise Refusal(
        f"{name} has no weights: it needs {' or '.join(_USUAL)}, or shards with an index."
    )


def has_weights(files: Collection[str]) -> bool:
    """Whether any of them may hold a whole model's tensors, in PyTorch's formats."""
    return any(file.endswith(_SUFFIXES) and not _NO_MODEL.match(file) for file in files)


def _gptq_stems(folder: Path) -> list[str]:
    """The names under which AutoGPTQ looks first."""
    settings = read_settings(folder) or {}
    if settings.get("quant_method") != "gptq":
        return []
    stated = settings.get("model_file_base_name")
    usual = f"gptq_model-{settings.get('bits')}bit-{settings['group_size']}g"
    return [stated, usual] if isinstance(stated, str) else [usual]


def _only(found: list[str], name: object) -> str:
    shards = [file for file in found if _SHARD.search(file)]
    if shards and len(found) > 1:
        raise Refusal(f"{name} has {some(shards, 2)}, but not their index. Download or copy it.")
    if len(found) > 1:
        usual = _USUAL[0] if found[0].endswith(".safetensors") else _USUAL[1]
        raise WrongKind(
            f"{name} has several sets of weights: {some(found)}. In a folder of your own, keep "
            f"one, or rename the one to use to {usual}."
        )
    return found[0]
