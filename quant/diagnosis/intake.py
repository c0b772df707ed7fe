"""Opening a checkpoint that `quant.load` may refuse, and naming what is wrong in its headers."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from quant.devices import choose_runtime
from quant.diagnosis import gptq_headers
from quant.diagnosis.chart import AGAIN, Chart
from quant.diagnosis.overlay import OneFile, Overlay
from quant.errors import Refusal
from quant.formats import stored_format
from quant.formats.reader import Reader
from quant.source.folder import locate, read_config
from quant.source.model import Source
from quant.source.names import Names
from quant.source.outline import Outline
from quant.source.shards import Shards
from quant_kernels.dense import is_finite

BARE = (".pt", ".pth", ".bin", ".safetensors")
_HARMLESS = (
    "_",
    "architectures",
    "transformers_version",
    "dtype",
    "use_cache",
    "tie_word",
    "auto_map",
)
_HARMLESS_PARTS = ("token_id", "dropout", "pdrop", "initializer", "max_position", "pretraining_tp")


@dataclass
class Patient:
    folder: Path  # of the config and the tokenizer
    config: PreTrainedConfig
    settings: dict[str, Any] | None
    tensors: Overlay
    device: str
    changes: dict[str, Any] = field(default_factory=dict)  # to config.json
    keys: dict[str, str] = field(default_factory=dict)  # on disk, by the model's own names

    def open(self) -> Source:
        """As it is now, in float32 and without kernels, so that only the file is on trial."""
        stored = stored_format(self.folder, self.settings)
        reader = Reader(stored, self.tensors, self.settings) if stored and self.settings else None
        runtime = choose_runtime(self.device, "float32", "reference", torch.float32)
        return Source(self.folder, self.config, self.tensors, runtime, reader)

    @property
    def says_rescaled(self) -> bool:
        return "scaling" in str((self.settings or {}).get("meta"))

    def is_rescaled(self, reference: Source) -> bool:
        """Whether the quantizer may have moved factors between tensors, as `plus` and AWQ do.

        One changed norm is damage, so this takes a word from the config, or several.
        """
        if self.says_rescaled:
            return True
        expected = reference.weights.expected
        gains = [
            k
            for k, v in expected.items()
            if v.dim() == 1 and k.endswith("weight") and k in self.keys
        ]
        pairs = (
            (self.tensors.one(self.keys[k]), reference.weights.read([k])[k]) for k in gains[:8]
        )
        return (
            sum(a.shape != b.shape or not a.float().allclose(b.float(), 0.02) for a, b in pairs) > 1
        )

    def restore(self, name: str, reference: Source) -> None:
        def read() -> Tensor:
            own = reference.weights.aliases.get(name, name)
            return reference.weights.read([own])[own]

        self.tensors.put(self.keys.setdefault(name, name), read)


def admit(checkpoint: str, reference: Source | None, device: str, chart: Chart) -> Patient | None:
    """None if the files cannot be read at all."""
    path = Path(checkpoint).expanduser()
    is_bare = path.is_file() and path.suffix in BARE
    if is_bare and path.name == "model.safetensors" and path.with_name("config.json").exists():
        checkpoint, is_bare = str(path.parent), False
    if is_bare and reference is None and not path.with_name("config.json").exists():
        raise Refusal(
            f"{path} has no config. Add reference=MODEL, the model that it was made from."
        )
    folder = (reference.folder if reference else path.parent) if is_bare else locate(checkpoint)
    try:
        config, settings = read_config(folder)
        stored = None if is_bare else stored_format(folder, settings)
        base = (
            OneFile(path) if is_bare else stored.open(folder, config) if stored else Shards(folder)
        )
        patient = Patient(folder, config, settings, Overlay(base), device)
        if reference:
            _check_config(patient, reference, chart)
        outline = Outline(
            folder,
            patient.config,
            choose_runtime("cpu", "float32", "reference", torch.float32),
            base.stored,
        )
    except Refusal as refusal:
        chart.add("damaged_file", None, str(refusal), AGAIN)
        return None
    if settings and not stored and not is_bare:
        raise Refusal(
            f"{checkpoint} is quantized as {settings.get('quant_method')}, which is not read here."
        )

    names, tensors = Names(outline.skeleton, outline.renamed), patient.tensors
    parts = stored.parts if stored else ("qweight", "qzeros", "zeros", "scales", "g_idx")
    modules = {key.rpartition(".")[0] for key in tensors.stored if key.rpartition(".")[2] in parts}
    packed = {names.of_module(module): module for module in modules}
    shapes = {packed[name]: shape for name, shape in outline.shapes.items() if name in packed}
    if shapes and not stored:
        if not is_bare:
            chart.add(
                "wrong_config",
                "config.json",
                "The tensors are packed, but the config does not say so.",
            )
        patient.settings = gptq_headers.adopt_bare(tensors, shapes)
    if patient.settings and patient.settings.get("quant_method") == "gptq":
        patient.settings = gptq_headers.check_headers(tensors, patient.settings, shapes, chart)
    patient.keys = {names.of_tensor(key)[0]: key for key in tensors.stored}
    _check_biases(patient, names, packed, bool(stored), chart)
    _check_floats(patient, outline, names, packed, reference, chart)
    return patient


def _check_config(patient: Patient, reference: Source, chart: Chart) -> None:
    ours, theirs = patient.config.to_dict(), read_config(reference.folder)[0]
    wanted = {
        key: value
        for key, value in theirs.to_dict().items()
        if key in ours
        and ours[key] != value
        and not isinstance(getattr(theirs, key), PreTrainedConfig)
        if not key.startswith(_HARMLESS) and not any(part in key for part in _HARMLESS_PARTS)
    }
    if "model_type" in wanted or wanted.keys() & {"hidden_size", "n_embd", "d_model", "vocab_size"}:
        raise OtherModel(
            f"{reference.folder} differs from the checkpoint in kind, width or vocabulary."
        )
    for key, value in wanted.items():
        kind = "wrong_config" if "bias" not in key else "lost_bias" if value else "spurious_bias"
        chart.add(
            kind, "config.json", f"config.json has {key}={ours[key]}, and the reference {value}."
        )
        setattr(patient.config, key, getattr(theirs, key))
    patient.changes |= wanted


class OtherModel(Exception):
    """The reference cannot be the checkpoint's original."""


def _check_biases(
    patient: Patient, names: Names, packed: dict[str, str], is_fault: bool, chart: Chart
) -> None:
    """Early tools gave every packed layer a bias of zeros, and expected it back."""
    for name, module in sorted(packed.items()):
        if (
            key := f"{module}.bias"
        ) in patient.tensors.stored and f"{name}.bias" not in names.known:
            size = float(patient.tensors.one(key).abs().max())
            if is_fault or size:
                values = f"values up to {size:.3g}" if size else "only zeros"
                chart.add(
                    "spurious_bias",
                    name,
                    f"The model has no place for {key}, which holds {values}.",
                )
            patient.tensors.drop(key)


def _check_floats(
    patient: Patient,
    outline: Outline,
    names: Names,
    packed: dict[str, str],
    reference: Source | None,
    chart: Chart,
) -> None:
    tensors, tied = patient.tensors, outline.skeleton.all_tied_weights_keys
    for name, like in names.parameters.items():
        module, _, attribute = name.rpartition(".")
        is_there = (attribute == "weight" and module in packed) or name in names.slices
        if is_there or (name in tied and name not in patient.keys):
            continue
        stored = tensors.stored.get(patient.keys.get(name, ""))
        if stored is None:
            if any(copy in patient.keys for copy, original in tied.items() if original == name):
                continue
            kind, evidence = (
                "lost_bias" if attribute == "bias" else "missing_tensor",
                "is not in the file",
            )
        elif len(stored.shape) == 2 and like.shape != stored.shape == like.shape[::-1]:
            if names.of_tensor(patient.keys[name])[1] is None:  # else transformers converts it
                chart.add(
                    "transposed_tensor",
                    module,
                    f"{name} is {list(stored.shape)}, not {list(like.shape)}.",
                )
                tensors.change(patient.keys[name], torch.t)
            continue
        elif stored.dtype.is_floating_point and not is_finite(tensors.one(patient.keys[name])):
            kind, evidence = "not_finite", "holds a NaN or an infinity"
        else:
            continue
        is_exact = reference is not None and name in reference.weights.expected
        if reference and is_exact:  # a matrix in a block was packed, and its codes are gone
            is_exact = outline.in_block(name, None) or (
                like.dim() == 1 and not patient.is_rescaled(reference)
            )
            patient.restore(name, reference)
        remedy = (
            None
            if is_exact
            else AGAIN
            if reference
            else f"Add reference=MODEL, which may have it. Or: {AGAIN}"
        )
        chart.add(kind, module, f"{name} {evidence}.", remedy)
    for name, module in packed.items():
        for key in filter(
            partial(_is_float, tensors), (f"{module}.{p}" for p in ("scales", "weight_scale"))
        ):
            if not is_finite(tensors.one(key)):
                chart.add("not_finite", name, f"{key} holds a NaN or an infinity.", AGAIN)


def _is_float(tensors: Overlay, key: str) -> bool:
    return key in tensors.stored and tensors.stored[key].dtype.is_floating_point
