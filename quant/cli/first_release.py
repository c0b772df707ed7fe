"""Support commands that were written for the first release, whose methods had other defaults.

conf/released/ holds that release's methods. A run's arguments are composed a second time over them,
which tells what the command meant then: the class that an argument belongs to, and the settings of
a run that it may have begun.
"""

from functools import cache
from importlib.resources import files
from inspect import signature
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.utils import create_config_search_path
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from quant.config import Part, RunConfig

Parts = dict[str, Any]  # a method's config: its name, and a part or None in each slot
_OTHER_SETTINGS = RunConfig.model_fields.keys() - {"method"}


def released_method(config: DictConfig, hydra: Any, configs: str) -> Parts | None:
    """The method that a job's arguments gave in the first release; None if they gave none.

    `hydra` is that section of the job's `config`, and `configs` the source of today's defaults.
    """
    sources = []
    for source in hydra.runtime.config_sources:
        if source.path == configs.removeprefix("pkg://"):
            sources.append(("released", f"file://{files('quant_conf') / 'released'}"))
        sources.append((source.provider, f"{source.schema}://{source.path}"))
    overrides = []  # only those that can choose parts, so that most jobs share one composition
    for override in hydra.overrides.task:
        key = override.partition("=")[0].lstrip("+~")
        if key in hydra.runtime.choices or key.partition(".")[0] not in _OTHER_SETTINGS:
            overrides.append(override)
    try:
        method = _composed(hydra.job.config_name, tuple(sources), tuple(overrides))
        parts: Any = OmegaConf.to_container(OmegaConf.create(method, config), resolve=True)
    except (HydraException, OmegaConfBaseException):  # it sets a key that came later
        return None
    return parts


@cache
def _composed(name: str, sources: tuple[tuple[str, str], ...], overrides: tuple[str, ...]) -> Parts:
    path = ConfigSearchPathImpl()
    for provider, location in sources:
        path.append(provider, location)
    loader = ConfigLoaderImpl(path)
    return _parts(loader.load_configuration(name, list(overrides), RunMode.RUN, from_shell=False))


def reconciled(method: Parts, released: Parts, configs: str) -> Parts:
    """Today's `method`, with each argument given to the class that it was meant for."""
    return method | {
        slot: _reconciled_part(slot, part, released[slot], configs)
        for slot, part in method.items()
        if isinstance(part, dict) and isinstance(released.get(slot), dict)
    }


def _reconciled_part(slot: str, part: Part, released: Part, configs: str) -> Part:
    kind, released_kind = part.get("_target_"), released.get("_target_")
    if kind is None:  # the part has left the default, and an argument switches it on again
        return released | part
    if kind != released_kind:  # the default has another class, which may not know the argument
        given = (part.keys() & released.keys()) - {"_target_"}
        is_for_released = given and not _takes(kind, given) and _takes(released_kind, given)
        return released if is_for_released else part
    # What the default has gained for its own class is not for one that is put in its place.
    gained = {key: _classes_given(configs).get((slot, key)) for key in part.keys() - released}
    return {key: value for key, value in part.items() if kind in (gained.get(key) or [kind])}


def _takes(kind: str | None, arguments: set[str]) -> bool:
    """Whether `kind` is a class of ours with all these arguments."""
    if not (kind and kind.startswith("quant.solver.")):
        return False
    return arguments <= signature(get_object(kind)).parameters.keys()


@cache
def _classes_given(configs: str) -> dict[tuple[str, str], set[str]]:
    """For each slot and argument, the classes that today's methods give it to."""
    loader = ConfigLoaderImpl(create_config_search_path(configs))
    classes: dict[tuple[str, str], set[str]] = {}
    for name in loader.get_group_options("method"):
        method = _parts(loader.load_configuration(f"method/{name}", [], RunMode.RUN))
        for slot, part in method.items():
            if isinstance(part, dict) and "_target_" in part:
                for key in part:
                    classes.setdefault((slot, key), set()).add(part["_target_"])
    return classes


def _parts(config: DictConfig) -> Parts:
    parts: Any = OmegaConf.to_container(config.method)
    return parts
