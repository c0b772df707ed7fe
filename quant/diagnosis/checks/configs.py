"""config.json against the reference's, and against the checkpoint's own quantize_config.json."""

import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from quant.diagnosis.checkpoint import Checkpoint
from quant.diagnosis.findings import CONFIG, MENDED, Findings
from quant.errors import Refusal
from quant.formats.gptq_reading import version_label
from quant.model.folder import read_config
from quant.model.lazy import LazyModel
from quant.utils.files import read_json

_SECOND = "quantize_config.json"
_IDENTITY = {"model_type", "hidden_size", "n_embd", "d_model", "vocab_size"}
_HARMLESS = re.compile(  # keys that do not change the logits
    "^(_|architectures|transformers_version|dtype|use_cache|tie_word|auto_map)"
    "|token_id|dropout|pdrop|initializer|max_position|pretraining_tp"
)


def check_against(
    config: PreTrainedConfig, folder: Path, reference: LazyModel, chart: Findings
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
            f"{reference.folder} differs from the checkpoint in kind, width or vocabulary. "
            "Name the model that it was made from."
        )
    for key, value in changes.items():
        evidence = f"config.json has {key}={own[key]}, and the reference {value}."
        chart.add(_kind_of(key, value), CONFIG, evidence, MENDED)
        setattr(config, key, getattr(original, key))
    if "rope_parameters" in changes:
        changes |= _older_rotary_keys(read_json(folder / CONFIG), changes["rope_parameters"])
    return changes


def _kind_of(key: str, wanted: Any) -> str:
    if "bias" not in key or not isinstance(wanted, bool):
        return "wrong_config"
    wants_biases = not wanted if key == "no_bias" else wanted
    return "lost_bias" if wants_biases else "spurious_bias"


def _older_rotary_keys(document: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    """`rope` under the older keys that `document` has, which would otherwise overrule it."""
    is_scaled = rope.get("rope_type", "default") != "default"
    older = {"rope_scaling": rope if is_scaled else None}
    if "rope_theta" in rope:
        older["rope_theta"] = rope["rope_theta"]
    return {key: value for key, value in older.items() if key in document}


def check_second_config(patient: Checkpoint, chart: Findings) -> None:
    """GPTQModel reads quantize_config.json first, so a fault there shows in it alone.

    Call this once the settings are mended. A fault that config.json shares is on the chart by then.
    """
    path = patient.folder / _SECOND
    if not (patient.stated and path.exists()):
        return
    try:
        second = _grid_settings(read_json(path))
    except Refusal as refusal:
        chart.add("damaged_file", _SECOND, str(refusal), MENDED)
        return
    stated = _grid_settings(patient.stated)
    right = _grid_settings(patient.settings)
    for key, value in second.items():
        if key in right and value not in (right[key], stated.get(key)):
            evidence = f"{_SECOND}, which GPTQModel reads, has {key}={value}, not {right[key]}."
            chart.add("wrong_config", _SECOND, evidence, MENDED)


def _grid_settings(settings: dict[str, Any]) -> dict[str, Any]:
    given = {key: settings[key] for key in ("bits", "group_size", "sym") if key in settings}
    return given | {"format": version_label(settings)}
