"""What the source model's card says, for our own card and for GGUF's metadata."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml


def card_text(card: Path) -> str:
    return card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""


def front_matter(card: str) -> dict[str, Any]:
    """Empty if the card has none that can be read, since it only describes the model."""
    found = re.match(r"---\n(.*?\n)---", card, re.DOTALL)
    with suppress(yaml.YAMLError):
        fields = yaml.load(found[1], yaml.BaseLoader) if found else None  # Norwegian's `no` is text
        return fields if isinstance(fields, dict) else {}
    return {}


def source_fields(folder: Path) -> dict[str, Any]:
    """The front matter of the original model's card, in its own folder or in a checkpoint's."""
    return front_matter(card_text(folder / "README.source.md") or card_text(folder / "README.md"))
