"""A run's identity: all that decides its weights. Its hash names the run's default folder.

Any change to it would orphan the runs on users' disks. So the keys of the first release are listed
here and always written, and a field that was added since is written only where it differs from its
default. That default must therefore be the behaviour from before the field existed.
"""

import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from quant.config import RunConfig
from quant.data.calibration import Calibration
from quant.methods import configured_parts, named_classes
from quant.pipeline.provenance import source_digest
from quant.solver import Method, Scheme
from quant.utils.files import digest

Identity = dict[str, Any]

_BIT_WIDTH_KEYS = {"bpw", "overrides", "skip", "head_bits", "embedding_bits"}
_TARGET_KEYS = {"name", "shards", "version"}
_RELEASED_FIELDS = {  # by class of quant.solver; subclasses inherit them. Never add to this.
    "Scheme": ("bits", "group_size", "symmetric", "storage"),
    "Storage": ("signed", "offsets", "least_zero", "bfloat16"),
    "Multiples": ("most", "shared"),
    "Method": ("damp", "static_groups", "true_sequential"),
    "TokenWeighting": ("sink", "samples"),
    "BalancedScaling": ("power",),
    "SamplingNoise": ("strength",),
    "CorrectedTarget": ("alpha", "ridge", "residual"),
    "SearchGrid": ("steps",),
    "Descent": ("rounds",),
    "Unbiased": ("power",),
    "OwnText": ("times", "limit"),
    "EndLoss": ("power", "row_sets", "damp"),
    "BlockTuning": ("passes", "scale_rate", "code_rate"),
    "Distillation": ("passes", "scale_rate", "code_rate", "up_to_bits"),
}
_HYDRA_KEYS = ("_target_", "_convert_", "_recursive_")


def identity_of(
    config: RunConfig,
    fingerprint: str,
    method: Method,
    scheme: Scheme,
    calibration: Calibration,
    as_released: bool = False,
    phases: Mapping[str, object] | None = None,
) -> Identity:
    """Of a run on the model with that `fingerprint`, whose default scheme is `scheme`.

    `as_released` leaves out what the first release did not record: an outside part's source, and
    the arguments that a part does not keep as plain attributes.
    """
    parts = configured_parts(config)
    sources = {} if as_released else _sources(vars(method), parts)
    added = [(name, _part(phase, config.phases[name])) for name, phase in (phases or {}).items()]
    return {
        "model": fingerprint,
        "calibration": calibration.fingerprint,
        "seed": config.seed if len(calibration.generated) else None,
        "scheme": _record(scheme),
        **config.model_dump(include=_BIT_WIDTH_KEYS),
        **config.model_dump(include={"abits", "kv_bits"}, exclude_none=True),
        "method": _method(method, dict.fromkeys(parts) if as_released else parts),
        "target": config.target.model_dump(include=_TARGET_KEYS),
        "dtype": config.dtype,
        **({"part_sources": sources} if sources else {}),
        **({"phases": added, "phase_sources": _sources(phases, config.phases)} if phases else {}),
    }


def folder_name(model: str, identity: Identity) -> str:
    """Of a run that was given no `out` of its own. `model` is a folder or a Hub id."""
    name = re.sub(r"[^\w.-]+", "-", Path(model).expanduser().resolve().name)
    return f"{name}-{digest(identity)[:8]}"


def differences(recorded: Identity, today: Identity) -> list[str]:
    """How a recorded method differs from today's, in the words of a command line."""
    words = []
    for slot in recorded["method"] | today["method"]:
        then, now = recorded["method"].get(slot), today["method"].get(slot)
        if then == now:
            continue
        if then is None:
            words.append(f"method.{slot}=null")
        elif now is None or then["_target_"] != now["_target_"]:
            words.append(f"method.{slot}._target_={then['_target_']}")
        else:
            changed = [key for key in then | now if then.get(key) != now.get(key)]
            words += [f"method.{slot}.{key}={then.get(key, '(not recorded)')}" for key in changed]
    unhashed = sorted(today.get("part_sources", {}).keys() - recorded.get("part_sources", {}))
    return words + [f"the code of method.{slot} (not recorded)" for slot in unhashed]


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("quant.solver.")


def _unwritten(value: Any) -> set[str]:
    """The fields that our classes have gained since the release, and that are at their defaults."""
    ours = [kind for kind in type(value).__mro__ if _is_ours(kind) and is_dataclass(kind)]
    released = {name for kind in ours for name in _RELEASED_FIELDS.get(kind.__name__, ())}
    gained = [field for field in fields(ours[0]) if field.name not in released] if ours else []
    defaults = {
        f.name: f.default_factory() if callable(f.default_factory) else f.default for f in gained
    }
    return {name for name, default in defaults.items() if getattr(value, name) == default}


def _record(value: Any) -> Any:
    """A dataclass as nested dicts, and anything else as it is."""
    if not is_dataclass(value):
        return value
    names = [field.name for field in fields(value) if field.name not in _unwritten(value)]
    return {name: _record(getattr(value, name)) for name in names}


def _method(method: Method, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The parts and settings. A part that is switched off is left out."""
    described = {}
    for name in (field.name for field in fields(method) if field.name not in _unwritten(method)):
        value = getattr(method, name)
        described[name] = _part(value, settings[name] or {}) if name in settings else _record(value)
    return described


def _part(part: Any, configured: dict[str, Any]) -> dict[str, Any]:
    """Its class, its plain attributes, and the arguments that it keeps in another form.

    Our classes go by their public names, whichever file they are in.
    """
    kind = type(part)
    module = "quant.solver" if _is_ours(kind) else kind.__module__
    attributes = {k: v for k, v in getattr(part, "__dict__", {}).items() if _is_plain(v)}
    left_out = {*_HYDRA_KEYS, *_unwritten(part)}
    arguments = {k: v for k, v in (configured | attributes).items() if k not in left_out}
    # A constructor may keep less than it was given, as in `self.share = share > 0`.
    given = {k: v for k, v in configured.items() if k not in left_out and v != arguments[k]}
    arguments |= {"_given_": given} if given else {}
    return {"_target_": f"{module}.{kind.__qualname__}", **arguments}


def _is_plain(value: Any) -> bool:
    """Whether JSON holds it as it is."""
    if isinstance(value, list | tuple):
        return all(each is None or _is_plain(each) or _is_mapping(each) for each in value)
    return isinstance(value, bool | int | float | str)


def _is_mapping(value: Any) -> bool:
    return isinstance(value, dict) and _is_plain([*value, *value.values()])


def _sources(parts: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    """By key, a hash of any outside code: the part's class, and what its config names."""
    sources = {}
    for key, configured in settings.items():
        if (part := parts.get(key)) is not None:
            definitions = [type(part), *named_classes(configured)]
            if digests := sorted({each for each in map(source_digest, definitions) if each}):
                sources[key] = digest(digests)
    return sources
