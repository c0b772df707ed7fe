"""The Python interface, whose functions are attributes of `quant`."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel
from transformers import PreTrainedModel

from quant.cli.overrides import compose
from quant.cli.parts import split_parts
from quant.config import DoctorConfig, RunConfig, at_revision
from quant.data.named import CORPORA
from quant.diagnosis.examine import examine
from quant.errors import Refusal, some
from quant.formats import open_model
from quant.formats.gguf.store import note_decoded
from quant.formats.gptq import exact_rule, scheme_settings, version_settings
from quant.formats.reader import Reader
from quant.layers import capture
from quant.layers.capture import CapturedLayer
from quant.layers.quantize import QuantizedLayer, quantize_layer
from quant.methods import as_settings, with_parts
from quant.model import LazyModel
from quant.model.adapters import load_adapter, locate_adapter
from quant.model.frozen import present_as_linear
from quant.model.kinds import check_no_adapter
from quant.model.skeleton import skip_when_saving
from quant.model.tokenizer import Tokenizer, load_tokenizer
from quant.pipeline.run import execute
from quant.solver import Method
from quant.utils.console import Fallbacks
from quant.utils.devices import dtype_name, within_cpu_quota
from quant_eval.runs import Setting
from quant_kernels import QuantizedLinear

__all__ = ["CapturedLayer", "QuantizedLayer", "capture_layer", "capture_layers", "quantize_layer"]
__all__ += ["diagnose", "load", "load_runs", "quantize"]

Location = str | os.PathLike[str]


def load(
    path: Location,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    revision: str | None = None,
    adapter: Location | None = None,
) -> PreTrainedModel:
    """A transformers model with packed layers, from a checkpoint, a run's folder or a GGUF file.

    A float model loads too, and so does a Hub id or ORG/REPO/FILE.gguf, at a branch, tag or commit
    `revision`. With the folder or Hub id of a LoRA `adapter`, the result is a `peft.PeftModel`.
    Raises `Refusal` if the files are not valid.
    """
    location = at_revision(os.fspath(path), revision)
    lazy = open_model(location, str(device), dtype_name(dtype), backend)
    note_decoded(lazy, Fallbacks())
    adapter = locate_adapter(os.fspath(adapter), lazy, Fallbacks()) if adapter else None
    model = lazy.whole()
    if reader := lazy.packed:
        _make_saving_safe(model, lazy, reader)
        present_as_linear(model, lazy)
    if adapter:
        model = load_adapter(model, adapter)
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear) and not name.endswith(".table"):
            module.prepare()
    return model


def _make_saving_safe(model: PreTrainedModel, lazy: LazyModel, reader: Reader) -> None:
    """`save_pretrained` writes packed layers as they are in memory: for GPTQ, as version 2."""
    if reader.format.method == "gptq":
        model.config.quantization_config = _with_exact_rules(reader) | version_settings(2)
        if lazy.shares_embedding and lazy.embedding_name in reader.names:  # stored once
            skip_when_saving(model, {f"{lazy.head_name}.{end}" for end in reader.format.suffixes})
    elif reader.format.method == "trellis":  # whose layers hold what the file does
        model.config.quantization_config = reader.settings
    else:
        model.save_pretrained = _refuse_to_save


def _with_exact_rules(reader: Reader) -> dict[str, Any]:
    """The settings, with a `dynamic` rule for each module in the place of patterns.

    The first pattern that matches wins, but transformers sorts a config's keys as it saves.
    """
    settings = reader.settings
    if not settings.get("dynamic"):
        return settings
    is_unambiguous = re.compile(r"-:.*|\+:(\w|\\\.)+\$").fullmatch
    rules = {rule: own for rule, own in settings["dynamic"].items() if is_unambiguous(rule)}
    for name, scheme in reader.schemes.items():
        own = scheme_settings(scheme)
        if any(value != settings.get(key, False) for key, value in own.items()):
            rules[exact_rule(name)] = own
    return settings | {"dynamic": rules}


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise Refusal(
        "Only a GPTQ or trellis model can be saved again. Copy its folder, or use quant.export."
    )


@within_cpu_quota()
def quantize(
    model: Location | PreTrainedModel,
    calibration: Location | Iterable[Any] | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Do what `python -m quant.run` does, and return what it writes to results.json.

    `model` is a Hub id, a folder, or a model in memory, which is left unchanged and takes its
    `tokenizer` along. `calibration` is a dataset's name, a file, token ids [windows, length], or
    texts, chats or rows. `settings` are the command's keys: `wbits=3`, `eval="none"`,
    `eval={"windows": 4}`, and parts as for `quantize_layer`.
    Load the model with `quant.load(results["checkpoint"])`.
    """
    with tempfile.TemporaryDirectory(prefix="quant-") as scratch:
        return execute(_run_config(model, calibration, tokenizer, settings, scratch)).as_dict()


def _run_config(
    model: Any,
    calibration: Any,
    tokenizer: Tokenizer | None,
    settings: dict[str, Any],
    scratch: str,
) -> RunConfig:
    """A model or a calibration set in memory is written to the folder `scratch`."""
    given = {"model": _model_location(model, tokenizer, Path(scratch))}
    given |= _dataset_settings(calibration, Path(scratch))
    if isinstance(rules := settings.get("overrides"), dict):
        settings["overrides"] = [f"{pattern}:{bits}" for pattern, bits in rules.items()]
    if isinstance(settings.get("dtype"), torch.dtype):
        settings["dtype"] = dtype_name(settings["dtype"])
    settings, objects = split_parts(settings)
    if isinstance(settings.get("method"), Method):
        raise Refusal('A run takes a method by name, and its parts by slot: method="gptq", grid=….')
    parts = {slot: as_settings(slot, part) for slot, part in objects.items()}
    if twice := given.keys() & settings.keys():
        raise Refusal(f"{', '.join(twice)} is given twice: as an argument and as a setting.")
    return with_parts(compose("run", RunConfig, given | settings), parts)


def capture_layer(
    model: Location | PreTrainedModel,
    name: str,
    calibration: Location | Iterable[Any] | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    keep_inputs: bool = True,
    **settings: Any,
) -> CapturedLayer:
    """One linear layer of a float model, with its inputs and their Hessian.

    `name` is the module's, or enough of it to tell it apart: `layers.5.mlp.down_proj`. `model`,
    `calibration` and `tokenizer` are as for `quantize`, and so are the settings `nsamples`,
    `seqlen`, `seed`, `dataset`, `device` and `dtype`. One block is in memory at a time.
    """
    [found] = _capture(model, [name], calibration, tokenizer, keep_inputs, settings, True).values()
    return found


def capture_layers(
    model: Location | PreTrainedModel,
    names: str | Iterable[str],
    calibration: Location | Iterable[Any] | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    keep_inputs: bool = True,
    **settings: Any,
) -> dict[str, CapturedLayer]:
    """`capture_layer` in one pass, for each layer that a pattern like `layers.5` or `q_proj`
    matches. The result has them by their full names."""
    patterns = [names] if isinstance(names, str) else list(names)
    return _capture(model, patterns, calibration, tokenizer, keep_inputs, settings, False)


@within_cpu_quota()
def _capture(
    model: Any,
    patterns: list[str],
    calibration: Any,
    tokenizer: Tokenizer | None,
    keep_inputs: bool,
    settings: dict[str, Any],
    only_one: bool,
) -> dict[str, CapturedLayer]:
    capture.check_keys(settings)
    with tempfile.TemporaryDirectory(prefix="quant-") as scratch:
        config = _run_config(model, calibration, tokenizer, settings, scratch)
        return capture.capture(config, patterns, keep_inputs, only_one, Path(scratch))


@within_cpu_quota()
def diagnose(
    checkpoint: Location, reference: Location | None = None, **settings: Any
) -> dict[str, Any]:
    """Do what `python -m quant.doctor` does, and return `healthy`, `findings` and the rest."""
    given = {"checkpoint": checkpoint, "reference": reference}
    return examine(compose("doctor", DoctorConfig, given | settings)).as_dict()


def load_runs(folder: Location) -> list[Setting]:
    """The runs under `folder`, grouped by setting, for `quant_eval.runs` and `quant_eval.plots`."""
    from quant.evaluation.report import read_runs  # which imports matplotlib

    return read_runs(Path(folder).expanduser(), Fallbacks())


def _model_location(model: Any, tokenizer: Tokenizer | None, scratch: Path) -> str:
    """Where the model's files are. One in memory is saved first, since runs stream from files."""
    if not isinstance(model, torch.nn.Module):
        if tokenizer is not None:
            raise Refusal("`tokenizer` goes with a model in memory; a folder brings its own.")
        return os.fspath(model)
    check_no_adapter("This model", model.state_dict())
    model = extract_model_from_parallel(model, keep_torch_compile=False)  # also undoes DDP
    if not isinstance(model, PreTrainedModel):
        raise Refusal(f"A {type(model).__name__} is no transformers model. Pass the one within it.")
    if tokenizer is None:
        if not model.name_or_path:
            raise Refusal("This model does not say where it came from; pass its `tokenizer=`.")
        tokenizer = load_tokenizer(model.name_or_path)
    folder = scratch / (Path(model.name_or_path).name or model.config.model_type)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _dataset_settings(calibration: Any, scratch: Path) -> dict[str, str]:
    if calibration is None:
        return {}
    if isinstance(calibration, str | os.PathLike):
        is_name = calibration in (*CORPORA, "wikitext", "auto", "self", "none", "hub", "file")
        return {"dataset" if is_name else "dataset.path": os.fspath(calibration)}
    rows = [_token_ids_of(row) for row in _rows_of(_token_ids_of(calibration))]
    if rows and _is_token_ids(rows[0]):
        path = scratch / "calibration.npy"
        windows = [torch.as_tensor(row).cpu().flatten() for row in rows]
        if len({len(window) for window in windows}) > 1:
            raise Refusal("Windows of token ids must be of one length; or pass the texts.")
        np.save(path, torch.stack(windows).numpy())
    else:
        path = scratch / "calibration.jsonl"
        lines = (json.dumps(row, default=_plain) + "\n" for row in rows)
        path.write_text("".join(lines), encoding="utf-8")
    return {"dataset.path": str(path)}


def _rows_of(calibration: Any) -> Iterable[Any]:
    """A data frame and a mapping would iterate over their names, and not over their rows."""
    if hasattr(calibration, "iterrows"):  # pandas, which need not be imported for this
        return calibration.astype(object).where(calibration.notna(), None).to_dict("records")
    if isinstance(calibration, Mapping):
        raise Refusal(
            f"The calibration is a mapping of {some(map(str, calibration))}. Pass one of its "
            'splits or columns, such as `data["train"]`.'
        )
    return calibration


def _plain(value: Any) -> Any:
    """For JSON: pandas holds a chat in a cell as a NumPy array."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _token_ids_of(value: Any) -> Any:
    """What a tokenizer returned, as its ids; anything else as it is."""
    if not (isinstance(value, Mapping) and "input_ids" in value):
        return value
    masks = value.get("attention_mask", [])
    if not all(torch.as_tensor(mask).all() for mask in masks):
        raise Refusal("The calibration is padded. Pass the texts, or windows without padding.")
    return value["input_ids"]


def _is_token_ids(row: Any) -> bool:
    if isinstance(row, list | tuple):
        return bool(row) and isinstance(row[0], int | np.integer)
    return isinstance(row, torch.Tensor | np.ndarray)
