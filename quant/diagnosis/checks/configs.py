"""Compare config.json with the reference's, and with the checkpoint's quantize_config.json."""

import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from quant.diagnosis.checkpoint import Checkpoint
from quant.diagnosis.findings import CONFIG, Findings
from quant.errors import Refusal
from quant.formats.gptq import version_label
from quant.model import LazyModel
from quant.model.folder import read_config
from quant.utils.files import read_json

_IDENTITY = {"model_type", "hidden_size", "n_embd", "d_model", "vocab_size"}
_HARMLESS = re.compile(  # keys that do not change the logits
    "^(_|architectures|transformers_version|dtype|use_cache|tie_word|auto_map)"
    "|token_id|dropout|pdrop|initializer|max_position|pretraining_tp"
)


def check_against(
    config: PreTrainedConfig, folder: Path, reference: LazyModel, findings: Findings
) -> dict[str, Any]:
    """Give `config` the reference's settings. Returns the changes to config.json in `folder`."""
    original, _ = read_config(reference.folder)
    own = config.to_dict()
    changes = {}
    for key, value in original.to_dict().items():
        is_nested = isinstance(getattr(original, key, None), PreTrainedConfig)
        if key in own and own[key] != value and not is_nested and not _HARMLESS.search(key):
            changes[key] = value
    if changes.keys() & _IDENTITY:
        raise Refusal(
            f"{reference.folder} differs from the checkpoint in model type, hidden size or "
            "vocabulary. Name the model that it was made from."
        )
    for key, value in changes.items():
        evidence = f"config.json has {key}={own[key]}, and the reference {value}."
        findings.add(_kind_of(key, value), CONFIG, evidence, repaired=True)
        setattr(config, key, getattr(original, key))
    if "rope_parameters" in changes:
        changes |= _legacy_rope_keys(read_json(folder / CONFIG), changes["rope_parameters"])
    return changes


def _kind_of(key: str, wanted: Any) -> str:
    if "bias" not in key or not isinstance(wanted, bool):
        return "wrong_config"
    wants_biases = not wanted if key == "no_bias" else wanted
    return "lost_bias" if wants_biases else "spurious_bias"


def _legacy_rope_keys(document: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    """`rope` under the legacy keys that `document` has, which would otherwise overrule it."""
    is_scaled = rope.get("rope_type", "default") != "default"
    older = {"rope_scaling": rope if is_scaled else None}
    if "rope_theta" in rope:
        older["rope_theta"] = rope["rope_theta"]
    return {key: value for key, value in older.items() if key in document}


def check_quantize_config(checkpoint: Checkpoint, findings: Findings) -> None:
    """GPTQModel reads quantize_config.json first, so a fault there affects GPTQModel alone.

    Call this after the settings are repaired, when a fault that config.json shares is on record.
    """
    path = checkpoint.folder / "quantize_config.json"
    if not (checkpoint.stated and path.exists()):
        return
    try:
        found = _grid_settings(read_json(path))
    except Refusal as refusal:
        findings.add("damaged_file", path.name, str(refusal), repaired=True)
        return
    stated = _grid_settings(checkpoint.stated)
    right = _grid_settings(checkpoint.settings)
    for key, value in found.items():
        if key in right and value not in (right[key], stated.get(key)):
            evidence = f"{path.name}, which GPTQModel reads, has {key}={value}, not {right[key]}."
            findings.add("wrong_config", path.name, evidence, repaired=True)


def _grid_settings(settings: dict[str, Any]) -> dict[str, Any]:
    given = {key: settings[key] for key in ("bits", "group_size", "sym") if key in settings}
    return given | {"format": version_label(settings)}
