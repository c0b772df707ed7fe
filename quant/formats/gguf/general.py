"""The `general` keys: a model's name, size, licence, origin and sampling defaults."""

import math
import re
from pathlib import Path
from typing import Any

from quant.formats.gguf.container import package
from quant.formats.gguf.tensors import expert_number
from quant.formats.gguf.vocabulary import strips_as_phi3
from quant.formats.side_files import CARD_MARK
from quant.formats.source_card import card_text, front_matter, source_fields
from quant.model import ModelSpec

# By the generation config's key: GGUF's under `general.sampling`, Ollama's, and the type
SAMPLING = {
    "temperature": ("temp", "temperature", float),
    "top_k": ("top_k", "top_k", int),
    "top_p": ("top_p", "top_p", float),
    "min_p": ("min_p", "min_p", float),
    "repetition_penalty": ("penalty_repeat", "repeat_penalty", float),
}
_CARD_TEXTS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
_CARD_LISTS = {"tags": "tags", "language": "languages"}
_HUB_ID = r"[\w.-]+/[\w.-]+"
_PHI3 = re.compile(r"(phi)-?3", re.IGNORECASE)


def describe(model: ModelSpec, text_source: ModelSpec) -> dict[str, Any]:
    """The keys without `general.`. The second model gives the card and the tokenizer."""
    folder = text_source.folder
    name, hub_id = _identity(folder)
    keys: dict[str, Any] = {"type": "model", "name": _name(name, text_source)}
    keys["size_label"] = _size_label(model)
    if hub_id:
        owner = hub_id.partition("/")[0]
        base = {"name": name, "organization": owner, "repo_url": f"https://huggingface.co/{hub_id}"}
        keys |= {"base_model.count": 1} | {f"base_model.0.{k}": v for k, v in base.items()}
    card = source_fields(folder)
    for field, key in (_CARD_TEXTS | _CARD_LISTS).items():
        if texts := _texts(card.get(field)):
            keys[key] = texts if field in _CARD_LISTS else ", ".join(texts)
    return keys | {f"sampling.{SAMPLING[k][0]}": v for k, v in sampling(text_source).items()}


def sampling(model: ModelSpec) -> dict[str, float]:
    """The settings that the model's generation config states, under its own keys."""
    stated = model.skeleton.generation_config.to_diff_dict()
    values = {key: stated.get(key) for key in SAMPLING}
    return {
        key: SAMPLING[key][2](value)
        for key, value in values.items()
        if isinstance(value, int | float) and 0 <= value < 2**31
    }


def _identity(folder: Path) -> tuple[str, str | None]:
    """The model's name and its Hub id, if known. A checkpoint's card tells of its source."""
    folder = folder.resolve()
    if cached := re.fullmatch(r"models--(.+?)--(.+)", folder.parent.parent.name):
        return cached[2], f"{cached[1]}/{cached[2]}"
    if CARD_MARK not in (card := card_text(folder / "README.md")):
        return folder.name, None
    if re.fullmatch(_HUB_ID, base := str(front_matter(card).get("base_model"))):
        return base.partition("/")[2], base
    title = re.search(r"^# (.+), quantized$", card, re.MULTILINE)
    return title[1] if title else folder.name, None


def _name(name: str, model: ModelSpec) -> str:
    """llama.cpp strips the space after added tokens if, and only if, the name says Phi-3."""
    name = name.encode(errors="replace").decode()
    if strips_as_phi3(model.tokenizer):
        return name if _PHI3.search(name) else f"{name} (Phi-3)"
    return _PHI3.sub(r"\1 3", name)


def _size_label(model: ModelSpec) -> str:
    """Such as 8.0B, or for a mixture the count of experts and the size with one, as in 8x7.2B."""
    sizes = {
        name: math.prod(tensor.shape)
        for name, tensor in model.skeleton.named_parameters()
        if not (model.in_tower(name) or (model.is_tied and name == f"{model.head_name}.weight"))
    }
    numbers = {name: number for name in sizes if (number := expert_number(name)) is not None}
    count = max(numbers.values(), default=-1) + 1
    total, in_experts = sum(sizes.values()), sum(sizes[name] for name in numbers)
    return package().size_label(total, total - in_experts, in_experts // max(count, 1), count)


def _texts(field: Any) -> list[str]:
    values = field if isinstance(field, list) else [field]
    return [value for value in values if isinstance(value, str) and value]
