"""Short names for settings: only the `key=value` words that tell one from the others."""

from collections.abc import Sequence
from pathlib import PurePath

Choices = dict[str, str]  # a run's config, by dotted key

METHOD = "method.name"
SCORED_ON = "scored on"  # no key of the config: it stands for the tokens that were scored
# A value is the usual one, and is not named, if more than this share of the settings have it.
_USUAL = 0.7
_USUAL_PART = 0.5


def label(own: Choices, everyone: Sequence[Choices], keys: Sequence[str]) -> str:
    """The name of `own`, which is one of `everyone`, with its words in the order of `keys`."""
    words = [word for key in keys if (word := _word(key, own, everyone))]
    twins = [other for other in everyone if other | {SCORED_ON: own[SCORED_ON]} == own]
    if len(twins) > 1:
        words.append(f"on {own[SCORED_ON] or 'nothing'}")
    return " ".join(words) or own[METHOD]


def _word(key: str, own: Choices, everyone: Sequence[Choices]) -> str | None:
    """`key=value`, if that is worth saying."""
    if key not in own:
        return None
    is_part = key.startswith(("method.", "target.parts.")) and key != METHOD
    if is_part:  # another method's name, or target's, already says that its parts differ
        owner = f"{key.partition('.')[0]}.name"
        everyone = [other for other in everyone if other.get(owner) == own.get(owner)]
    value = own[key]
    values = [other.get(key, "") for other in everyone]
    share = values.count(value) / len(values)
    if share > (_USUAL_PART if is_part else _USUAL):
        return None
    last_parts = {PurePath(each).name for each in values}
    if len(last_parts) == len(set(values)):  # of a path or a Hub id, the last part is enough
        value = PurePath(value).name or value
    return f"{key.removesuffix('.name').removesuffix('._target_')}={value}"
