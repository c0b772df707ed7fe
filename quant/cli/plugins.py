"""The `plugins` setting: the user's modules that register formats, which `target=` then offers."""

import sys
from importlib import import_module
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser

from quant.errors import Refusal, first_line


def import_plugins(modules: Any) -> None:
    """`modules` is the setting's value: one name, or a list."""
    for module in map(str, modules if isinstance(modules, list) else [modules]):
        if not all(part.isidentifier() for part in module.split(".")) or module.endswith(".py"):
            raise Refusal(f"plugins takes the names of modules, such as my_format, not {module}.")
        try:
            import_module(module)
        except ImportError as error:
            raise Refusal(
                f"Cannot import the plugin {module}: {first_line(error)}. For a module in this "
                "folder, set PYTHONPATH=. first."
            ) from error


def offer_formats(overrides: list[str]) -> None:
    """Give Hydra an option of `target` for each format that has no YAML file of ours.

    This precedes composition, so the plugins are taken from the `overrides`.
    """
    given = [override for override in overrides if override.startswith("plugins=")]
    for override in OverridesParser.create().parse_overrides(given):
        import_plugins(override.value())
    # Nothing is registered before this module is imported, which takes seconds.
    if registry := sys.modules.get("quant.formats.registry"):
        for name, kind in registry.TARGETS.items():
            if not kind.__module__.startswith("quant.formats."):
                ConfigStore.instance().store(name, kind(name).defaults().model_dump(), "target")
