"""Compare a GGUF file with a reference, where one has no config.json or tokenizer files to compare.

The metadata holds less than those do, and spells it otherwise, so only what changes the output
counts.
"""

import math
import unicodedata
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from quant.diagnosis.checks.text import TEXT_KINDS, check_agreement, rendered
from quant.diagnosis.findings import Findings, Remedy
from quant.errors import Refusal, some
from quant.evaluation.pairing import moved_tokens
from quant.formats import read_config
from quant.formats.gguf.families import FAMILIES
from quant.formats.gguf.keys import Same
from quant.formats.reader import lazy_model
from quant.formats.tokenizer_checks import PROBE
from quant.model import LazyModel, ModelSpec, Stored
from quant.model.tokenizer import encode, leading_tokens

_METADATA = "the metadata"  # takes the place of the module in a finding
_SETTINGS = ("num_attention_heads", "rms_norm_eps", "layer_norm_epsilon", "query_pre_attn_scalar")
_KEPT_REMEDIES = (Remedy.WIDER_DTYPE, Remedy.OTHER_BACKEND, Remedy.ADD_REFERENCE)


def language_part(reference: LazyModel, model: ModelSpec) -> LazyModel:
    """As much of the reference as the GGUF `model` holds: no towers, and as many tokens."""
    if reference.towers or reference.vocab_size > model.vocab_size:
        config = read_config(reference.folder)[0].get_text_config()
        config.vocab_size = min(reference.vocab_size, model.vocab_size)
        config.tie_word_embeddings = reference.is_tied
        spec = ModelSpec(reference.folder, config, reference.runtime)
        reference = lazy_model(spec, _LanguagePart(reference, config.vocab_size))
    own, wanted = model.shapes, reference.shapes
    if others := [name for name in own | wanted if own.get(name) != wanted.get(name)]:
        raise Refusal(
            f"The reference differs from the checkpoint in the shape of {some(others, 2)}. Name "
            "the model that it was made from."
        )
    return reference


class _LanguagePart:
    """The `TensorStore` of a model's language part, with the first `rows` of its vocabulary."""

    def __init__(self, model: LazyModel, rows: int) -> None:
        self._weights = weights = model.weights
        self._rows = dict.fromkeys((model.embedding_name, model.head_name), rows)
        self._names = {
            name.replace("model.language_model.", "model."): name
            for name in weights.expected
            if not model.in_tower(name) and name not in weights.aliases
        }
        self.files = weights.store.files
        likes = {key: self._cut(name, weights.expected[name]) for key, name in self._names.items()}
        self.stored = {k: Stored(self.files[0], tuple(t.shape), t.dtype) for k, t in likes.items()}

    def _cut(self, name: str, tensor: Tensor) -> Tensor:
        rows = self._rows.get(name.rpartition(".")[0])
        return tensor[:rows] if rows else tensor

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        keys = {self._names[key]: key for key in names}
        return {keys[name]: self._cut(name, t) for name, t in self._weights.read(keys).items()}


def check_settings(model: ModelSpec, reference: ModelSpec, findings: Findings) -> None:
    own, wanted = _settings(model), _settings(reference)
    for key, value in own.items():
        if not math.isclose(value, wanted.get(key, value), rel_tol=1e-3):
            evidence = f"Here {key} is {value:.4g}, and in the reference {wanted[key]:.4g}."
            findings.add("wrong_config", _METADATA, evidence, Remedy.OTHER_FILE)


def _settings(model: ModelSpec) -> dict[str, Any]:
    """The numbers that change the output, and that no tensor's shape would show."""
    config = model.skeleton.config
    keys = FAMILIES[config.model_type].keys if config.model_type in FAMILIES else ()
    names = [*_SETTINGS, *(key.setting for key in keys if isinstance(key, Same))]
    found = {name: vars(config).get(config.attribute_map.get(name, name)) for name in names}
    for name, frequencies in model.skeleton.named_buffers():
        if name.endswith("inv_freq") and "original" not in name:  # any scaling shows at this end
            kind = name.rpartition(".")[2].removesuffix("inv_freq").replace("_", " ")
            found[f"the lowest {kind}rotary frequency"] = float(frequencies[frequencies > 0].min())
    return {name: value for name, value in found.items() if isinstance(value, int | float)}


def check_text(model: ModelSpec, reference: ModelSpec, findings: Findings) -> None:
    own, wanted = model.tokenizer, reference.tokenizer
    probe = unicodedata.normalize("NFC", PROBE)
    own_ids, wanted_ids = (encode(each, probe, special=False) for each in (own, wanted))
    if (moved := moved_tokens(model, reference)) or own_ids != wanted_ids:
        evidence = (
            f"Probe text becomes {own_ids[:6]}… here and {wanted_ids[:6]}… in the reference, and "
            f"{len(moved):,} of its tokens have another id or none."
        )
        findings.add("tokenizer", None, evidence, Remedy.COPY_TOKENIZER)
        return
    chat, wanted_chat = rendered(own), rendered(wanted)
    first, wanted_first = leading_tokens(own), leading_tokens(wanted)
    # Converters move a BOS from the chat template to every text.
    is_moved = first and (wanted_chat or "").startswith(own.bos_token)
    if first != wanted_first and not is_moved:
        evidence = f"Texts start with {first}, and in the reference with {wanted_first}."
        findings.add("bos", None, evidence, Remedy.COPY_TOKENIZER)
    bos = own.bos_token if first else ""  # llama.cpp starts a chat with it in any case
    if wanted_chat and (chat or "").removeprefix(bos) != wanted_chat.removeprefix(bos):
        evidence = f"A chat becomes {chat!r}; in the reference, {wanted_chat!r}."
        findings.add("chat_template", None, evidence, Remedy.COPY_TOKENIZER)
    else:
        check_agreement(model, findings)


def advise_on_file(findings: Findings) -> None:
    """Give the findings on a lone file remedies that apply to one. No such file is repaired."""
    for finding in findings.items:
        finding.repaired = False
        if finding.kind == "too_coarse":
            finding.remedy = Remedy.LARGER_FILE
        elif finding.remedy not in _KEPT_REMEDIES:
            is_editable = finding.kind in TEXT_KINDS and finding.kind != "tokenizer"
            finding.remedy = Remedy.EDIT_METADATA if is_editable else Remedy.OTHER_FILE
