"""Opening a checkpoint that `quant.load` may refuse, and running the checks that let it load."""

from collections.abc import Collection
from copy import deepcopy
from pathlib import Path

from quant.diagnosis import legacy
from quant.diagnosis.checkpoint import Checkpoint, plain_runtime
from quant.diagnosis.checks import configs, floats, gptq_headers
from quant.diagnosis.findings import AGAIN, CONFIG, MENDED, Findings
from quant.errors import Refusal
from quant.formats import stored_format
from quant.model.config_checks import BadConfig
from quant.model.folder import locate, read_config
from quant.model.kinds import WrongKind, check_no_adapter, check_no_task_head
from quant.model.lazy import LazyModel
from quant.model.names import Names
from quant.model.overlay import Overlay
from quant.model.spec import ModelSpec
from quant.model.store import Shards


def admit(
    checkpoint: str, reference: LazyModel | None, device: str, chart: Findings
) -> Checkpoint | None:
    """The checkpoint with its headers checked, or None if its files cannot be read at all."""
    folder, bare_file = _locate(checkpoint, reference)
    try:
        config, settings = read_config(folder)
    except Refusal as refusal:
        _chart_unreadable(refusal, chart)
        return None
    stated = {} if bare_file or not settings else settings
    stored = stored_format(folder, stated)
    if stated and not stored:
        method = stated.get("quant_method")
        raise Refusal(f"{checkpoint} is quantized as {method}, which is not read here.")
    changes = configs.check_against(config, folder, reference, chart) if reference else {}
    try:
        if bare_file:
            shards: Shards = legacy.OneFile(bare_file)
        else:
            shards = stored.open(folder, config) if stored else Shards(folder)
        outline = ModelSpec(folder, config, plain_runtime("cpu"), shards.stored)
    except Refusal as refusal:
        _chart_unreadable(refusal, chart)
        return None

    tensors = Overlay(shards)
    patient = Checkpoint(folder, config, stated, deepcopy(stated), tensors, device, changes)
    names = Names(outline.skeleton, outline.renamed)
    check_no_adapter(folder, tensors.stored)
    check_no_task_head(config, folder, tensors.stored, names.has_place)
    packed = _packed_modules(tensors, names, stored.suffixes if stored else legacy.PARTS)
    shapes = {packed[name]: shape for name, shape in outline.shapes.items() if name in packed}
    if shapes and not stored:
        if not bare_file:
            evidence = "The tensors are packed, but the config does not say so."
            chart.add("wrong_config", CONFIG, evidence, MENDED)
        patient.settings = legacy.adopt(tensors, shapes)
    if patient.settings.get("quant_method") == "gptq":
        gptq_headers.check_headers(patient, shapes, chart)
    patient.keys = {names.of_tensor(key)[0]: key for key in tensors.stored}
    floats.check_spurious_biases(patient, names, packed, chart)
    floats.check_parameters(patient, outline, names, packed, reference, chart)
    floats.check_scales(patient, packed, chart)
    return patient


def _chart_unreadable(refusal: Refusal, chart: Findings) -> None:
    if isinstance(refusal, WrongKind):  # nothing is wrong with it
        raise refusal
    if isinstance(refusal, BadConfig):
        chart.add("wrong_config", CONFIG, str(refusal), "Restore config.json.")
    else:
        chart.add("damaged_file", None, str(refusal), AGAIN)


def _locate(checkpoint: str, reference: LazyModel | None) -> tuple[Path, Path | None]:
    """The folder that has the config, and the checkpoint's file if it is a bare state dict."""
    path = Path(checkpoint).expanduser()
    if not (path.is_file() and path.suffix in legacy.SUFFIXES):
        return locate(checkpoint), None
    has_config = path.with_name("config.json").exists()
    if has_config and path.name == "model.safetensors":
        return path.parent, None
    if reference:
        return reference.folder, path
    if has_config:
        return path.parent, path
    raise Refusal(f"{path} has no config. Add reference=MODEL, the model that it was made from.")


def _packed_modules(tensors: Shards, names: Names, parts: Collection[str]) -> dict[str, str]:
    """The name on disk of each module that has one of the `parts`, by its name in the model."""
    modules = {}
    for key in tensors.stored:
        module, _, part = key.rpartition(".")
        if part in parts:
            modules[names.of_module(module)] = module
    return modules
