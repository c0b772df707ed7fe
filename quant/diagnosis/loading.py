"""Open a checkpoint that `quant.load` may refuse, and run the checks that make it loadable."""

from collections.abc import Container
from copy import deepcopy
from pathlib import Path

from quant.diagnosis import legacy
from quant.diagnosis.checkpoint import Checkpoint, plain_runtime
from quant.diagnosis.checks import configs, floats, gptq_headers
from quant.diagnosis.findings import CONFIG, Findings, Remedy
from quant.errors import Refusal
from quant.formats import read_config, stored_format
from quant.model.config_checks import BadConfig
from quant.model.folder import locate
from quant.model.kinds import WrongKind, check_no_adapter, check_no_task_head
from quant.model.lazy import LazyModel
from quant.model.names import Names
from quant.model.overlay import Overlay
from quant.model.spec import ModelSpec
from quant.model.store import Shards, TensorStore


def open_checkpoint(
    location: str, reference: LazyModel | None, device: str, findings: Findings
) -> Checkpoint | None:
    """The checkpoint with its headers checked, or None if its files cannot be read at all."""
    folder, bare_file = _locate(location, reference)
    try:
        config, settings = read_config(folder)
    except Refusal as refusal:
        _add_unreadable(refusal, findings)
        return None
    stated = {} if bare_file or not settings else settings
    stored = stored_format(folder, stated)
    if stated and not stored:
        method = stated.get("quant_method")
        raise Refusal(f"{location} is quantized as {method}, which is not read here.")
    changes = configs.check_against(config, folder, reference, findings) if reference else {}
    try:
        shards = stored.open(folder, config) if stored else Shards(bare_file or folder)
        spec = ModelSpec(folder, config, plain_runtime("cpu"), shards.stored)
    except Refusal as refusal:
        _add_unreadable(refusal, findings)
        return None

    tensors = Overlay(shards)
    checkpoint = Checkpoint(folder, config, stated, deepcopy(stated), tensors, device, changes)
    check_no_adapter(folder, tensors.stored)
    check_no_task_head(config, folder, tensors.stored, spec.names.has_place)
    packed = _packed_modules(tensors, spec.names, stored.suffixes if stored else legacy.TENSORS)
    shapes = {packed[name]: shape for name, shape in spec.shapes.items() if name in packed}
    if shapes and not stored:
        if not bare_file:
            evidence = "The tensors are packed, but the config does not say so."
            findings.add("wrong_config", CONFIG, evidence, repaired=True)
        checkpoint.settings = legacy.convert_to_gptq(tensors, shapes)
    if checkpoint.settings.get("quant_method") == "gptq":
        gptq_headers.check_headers(checkpoint, shapes, findings)
    checkpoint.keys = {spec.names.of_tensor(key)[0]: key for key in tensors.stored}
    floats.check_spurious_biases(checkpoint, spec.names, packed, findings)
    floats.check_parameters(checkpoint, spec, packed, reference, findings)
    floats.check_scales(checkpoint, packed, findings)
    return checkpoint


def _add_unreadable(refusal: Refusal, findings: Findings) -> None:
    if isinstance(refusal, WrongKind):  # nothing is wrong with it
        raise refusal
    if isinstance(refusal, BadConfig):
        findings.add("wrong_config", CONFIG, str(refusal), Remedy.RESTORE_CONFIG)
    else:
        findings.add("damaged_file", None, str(refusal))


def _locate(location: str, reference: LazyModel | None) -> tuple[Path, Path | None]:
    """The folder that has the config, and the checkpoint's file if it is a bare state dict."""
    path = Path(location).expanduser()
    if not (path.is_file() and path.suffix in legacy.SUFFIXES):
        return locate(location), None
    has_config = path.with_name("config.json").exists()
    if has_config and path.name == "model.safetensors":
        return path.parent, None
    if reference:
        return reference.folder, path
    if has_config:
        return path.parent, path
    raise Refusal(f"{path} has no config. Add reference=MODEL, the model that it was made from.")


def _packed_modules(tensors: TensorStore, names: Names, suffixes: Container[str]) -> dict[str, str]:
    """The name on disk of each module that has such a tensor, by its name in the model."""
    keys = (key.rpartition(".") for key in tensors.stored)
    return {names.of_module(module): module for module, _, suffix in keys if suffix in suffixes}
