"""Open a checkpoint that `quant.load` may refuse, and run the checks that make it loadable."""

from collections.abc import Container
from copy import deepcopy
from pathlib import Path
from typing import Any

from quant.diagnosis.checkpoint import Checkpoint, plain_runtime
from quant.diagnosis.checks import configs, floats, gptq_headers, rotation
from quant.diagnosis.checks.trellis import check_trellis_headers
from quant.diagnosis.findings import CONFIG, Findings, Remedy
from quant.errors import Refusal
from quant.evaluation.pairing import is_lone
from quant.formats import Shape, read_config, stored_format
from quant.formats.gguf.finding import find_files
from quant.formats.gguf.lone import lone_folder
from quant.formats.gguf.store import GgufStore
from quant.formats.gptq import Gptq, version_settings
from quant.formats.trellis import TrellisFormat
from quant.model import LazyModel, ModelSpec, Shards, TensorStore
from quant.model.config_checks import BadConfig
from quant.model.folder import locate
from quant.model.joined import find_joined
from quant.model.kinds import WrongKind, check_no_adapter, check_no_task_head
from quant.model.names import Names
from quant.model.overlay import Overlay
from quant_kernels import WIDTHS, pack

_BARE_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
_BARE_TENSORS = (*Gptq.suffixes, "zeros")


def open_checkpoint(
    location: str, reference: LazyModel | None, device: str, findings: Findings
) -> Checkpoint | None:
    """The checkpoint with its headers checked, or None if its files cannot be read at all."""
    files = find_files(location)
    folder, bare_file = (Path(), None) if files else _locate(location, reference)
    try:
        folder = lone_folder(files) if files else folder
        config, settings = read_config(folder)
    except Refusal as refusal:
        _add_unreadable(refusal, findings)
        return None
    stated = {} if bare_file or not settings else settings
    stored = stored_format(folder, stated)
    if stated and not stored:
        method = stated.get("quant_method")
        raise Refusal(f"{location} is quantized as {method}, which is not read here.")
    lacks_config = bool(files) or is_lone(reference)
    if lacks_config:  # `checks.gguf` compares the two, once the reference has been fitted
        reference = None
    changes = configs.check_against(config, folder, reference, findings) if reference else {}
    try:
        shards = stored.open(folder, config) if stored else Shards(bare_file or folder)
        spec = ModelSpec(folder, config, plain_runtime("cpu"), shards.stored)
        shards = stored.fitted(shards, spec) if stored else shards
    except Refusal as refusal:
        _add_unreadable(refusal, findings)
        return None

    if not stored and any(key.endswith(".trellis") for key in shards.stored):
        evidence = "The tensors are trellises, but the config does not say so."
        findings.add("wrong_config", CONFIG, evidence, Remedy.RESTORE_CONFIG)
        return None
    if reference and (joined := find_joined(spec.skeleton)):
        raise Refusal(
            f"{location} holds {min(joined)} in parts, which are not compared with a float "
            "model. Leave reference unset."
        )
    tensors = Overlay(shards)
    checkpoint = Checkpoint(folder, config, stated, deepcopy(stated), tensors, device, changes)
    checkpoint.lacks_config = lacks_config
    checkpoint.reference = reference = reference and rotation.as_recorded(reference, stated)
    if isinstance(shards, GgufStore):
        checkpoint.decoded = shards.decoded_schemes()
        findings.unchecked += filter(None, [shards.note()])
    check_no_adapter(folder, tensors.stored)
    check_no_task_head(config, folder, tensors.stored, spec.names.has_place)
    packed = _packed_modules(tensors, spec.names, stored.suffixes if stored else _BARE_TENSORS)
    shapes = {packed[name]: shape for name, shape in spec.shapes.items() if name in packed}
    if shapes and not stored:
        if not bare_file:
            evidence = "The tensors are packed, but the config does not say so."
            findings.add("wrong_config", CONFIG, evidence, repaired=True)
        checkpoint.settings = _convert_to_gptq(tensors, shapes)
    if checkpoint.settings.get("quant_method") == "gptq":
        gptq_headers.check_headers(checkpoint, shapes, findings)
    if isinstance(stored, TrellisFormat):
        check_trellis_headers(checkpoint, stored, shapes, findings)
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
    if not (path.is_file() and path.suffix in _BARE_SUFFIXES):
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


def _convert_to_gptq(tensors: Overlay, shapes: dict[str, Shape]) -> dict[str, Any]:
    """Convert an early tool's bare state dict. Returns the settings, but no bits or group size.

    pyllama and the first GPTQ-for-LLaMa hold `scales` [N, 1], and `zeros` multiplied by the scales;
    those become version 2. Later GPTQ-for-LLaMa is version 1.
    """
    early = [name for name in shapes if f"{name}.zeros" in tensors.stored]
    for name in early:
        _pack_zeros(tensors, name, shapes[name])
    return {"quant_method": "gptq", "sym": False, **version_settings(2 if early else 1)}


def _pack_zeros(tensors: Overlay, name: str, shape: Shape) -> None:
    """Replace `zeros` by `qzeros`. If the other tensors do not fit, later checks miss `qzeros`."""
    outputs, inputs = shape
    scales_key, zeros_key = f"{name}.scales", f"{name}.zeros"
    for key in (scales_key, zeros_key):
        if key in tensors.stored and tensors.stored[key].shape in ((outputs,), (outputs, 1)):
            tensors.change(key, lambda grid: grid.reshape(1, -1))
    words = tensors.stored.get(f"{name}.qweight")
    scales = tensors.stored.get(scales_key)
    if words and scales and scales.shape == tensors.stored[zeros_key].shape:
        stored_bits = 8 * words.nbytes / (outputs * inputs)
        bits = min(WIDTHS, key=lambda each: abs(each - stored_bits))
        zeros = (tensors.one(zeros_key) / tensors.one(scales_key)).nan_to_num()
        qzeros = pack(zeros.round().clamp(0, 2**bits - 1).T, bits).T.contiguous()
        tensors.put(f"{name}.qzeros", qzeros.clone)
    tensors.drop(zeros_key)
