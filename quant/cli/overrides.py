"""From `key=value` arguments to typed settings, by way of Hydra and the user's plugins."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from traceback import walk_tb
from typing import Any

# Hydra's public `compose` needs its global state, which a calling program may be using.
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from quant.cli.first_release import reconciled, released_method
from quant.config import RunConfig, S, Settings, validate
from quant.errors import Refusal, did_you_mean, first_line
from quant.utils.files import cache_folder, flatten

CONFIGS = "pkg://quant_conf"
# Keys whose values are free text or paths, most of which Hydra's grammar rejects unquoted.
TEXT_KEYS = {
    *("model", "checkpoint", "reference", "out", "repair", "runs", "baseline", "prompt"),
    *("dataset.column", "dataset.path", "dataset.split", "dataset.subset", "eval.column"),
    *("wandb.entity", "wandb.group", "wandb.project", "system", "adapter"),
}
TEXT_LIST_KEYS = {"eval.datasets", "eval.prompts", "eval.tasks", "overrides", "skip", "plugins"}
_PROSE_KEYS = ("prompt", "system")
_RUN_PRESETS = ("experiment", "without")  # config groups that leave no key of their own
_MULTIRUN_WORDS = ("-m", "--multirun", "hydra.mode=MULTIRUN")
_ITEM = re.compile(
    r"""\s*( '[^']*' (?=\s*(?:,|$))  # quoted from its start to its end, so it may hold commas
           | "[^"]*" (?=\s*(?:,|$))
           | [^,]+ )""",
    re.VERBOSE,
)

OmegaConf.register_new_resolver("quant.cache", lambda: str(cache_folder()), replace=True)
OmegaConf.register_new_resolver("quant.either", lambda first, second: first or second, replace=True)


def split_arguments(schema: type[Settings], arguments: list[str]) -> tuple[list[str], list[str]]:
    """A command line's overrides, quoted for Hydra, and its options, such as `--cfg job`.

    Hydra takes overrides only as consecutive arguments, and people put options between them.
    """
    is_multirun = any(word in _MULTIRUN_WORDS for word in arguments)
    overrides, options = [], []
    for word in arguments:
        if re.match(r"[^-].*=|~\w", word):  # `~key` deletes a key
            overrides.append(_quote_text(word, is_multirun))
        else:
            options.append(word)
    parsed, unknown = get_args_parser().parse_known_args(options)
    if unknown and unknown[0].startswith("-"):
        option = unknown[0].partition("=")[0]
        hint = did_you_mean(option.lstrip("-"), [f"{key}=…" for key in _keys(schema)])
        raise Refusal(f"There is no option {option}: write settings as key=value. {hint}".strip())
    if strays := parsed.overrides + unknown:
        raise Refusal(f"Cannot read {strays[0]!r}: write each argument as key=value.")
    return overrides, options


def compose(command: str, schema: type[S], settings: Mapping[str, Any]) -> S:
    """The command's defaults, with `settings` (nested, or under dotted keys) laid over them."""
    overrides = [f"{_settable(key)}={_literal(value)}" for key, value in flatten(settings)]
    loader = ConfigLoaderImpl(create_config_search_path(CONFIGS))
    with explained(schema, overrides):
        offer_formats(overrides)
        config = loader.load_configuration(command, overrides, RunMode.RUN, from_shell=False)
    own_keys = [str(key) for key in config if key != "hydra"]
    return to_settings(schema, OmegaConf.masked_copy(config, own_keys), config.hydra)


def to_settings(schema: type[S], config: DictConfig, hydra: Any) -> S:
    """A composed config, resolved and checked. `hydra` is the section that says how it was made."""
    try:
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise Refusal(f"{error.full_key}=… is required; see --help.") from None
    except OmegaConfBaseException as error:
        raise Refusal(f"Cannot read {error.full_key}: {first_line(error)}.") from None
    assert isinstance(values, dict)
    keys = _keys(schema)
    for path, value in flatten(values):
        key = _setting(path)
        if key not in keys:
            raise _no_such_key(schema, key)
        if inner := [each for each in keys if each.startswith(f"{key}.")]:
            raise Refusal(f"{key}={value} will not do: set one of {', '.join(inner)}.")
    import_plugins(values.get("plugins", []))  # a multirun's job may be in another process
    if schema is RunConfig and (released := released_method(config, hydra, CONFIGS)):
        values["method"] = reconciled(values["method"], released, CONFIGS)
        settings: Any = validate(schema, values)
        return settings.with_released_method(released)
    return validate(schema, values)


@contextmanager
def explained(schema: type[Settings], overrides: list[str]) -> Iterator[None]:
    """Turn a fault of the arguments or of a YAML file into a refusal. A job's own errors pass."""
    try:
        yield
    except HydraException as error:
        raise _explain(schema, error) from None
    except OmegaConfBaseException as error:
        raise Refusal(f"Cannot read {error.full_key}: {first_line(error)}.") from None
    except (YAMLError, ValueError, RecursionError) as error:  # Hydra does not wrap these
        callers = [frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)]
        if "load_configuration" not in callers:
            raise
        raise Refusal(_explain_unwrapped(error, overrides)) from None


def _explain_unwrapped(error: Exception, overrides: list[str]) -> str:
    if isinstance(error, YAMLError):
        return f"A config file is not valid YAML: {' '.join(str(error).split())}."
    if isinstance(error, UnicodeDecodeError):
        return "A config file is not UTF-8. Save it again as UTF-8."
    if isinstance(error, RecursionError):
        return "A config file names itself in its `defaults`, directly or through another."
    if "Config group override" in str(error):
        loader = ConfigLoaderImpl(create_config_search_path(CONFIGS))
        for override in overrides:
            key, _, value = override.lstrip("+").partition("=")
            options = loader.get_group_options(key)
            if options and not set(value.split(",")) <= set(options):
                return f"There is no {key}={value}. Choose from {', '.join(options)}."
    return f"Cannot compose the config: {first_line(error)}. Check the arguments and YAML files."


def _explain(schema: type[Settings], error: HydraException) -> Refusal:
    """Hydra's complaint, in terms of what the user typed."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return Refusal(f"There is no {group}={choice}. Choose from {', '.join(error.options)}.")
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        return _no_such_key(schema, unknown[1])
    # Under a mistyped key, free text has not been quoted, and Hydra trips over the text first.
    if isinstance(error, OverrideParseException):
        unreadable = Refusal(f"Cannot read {error.override!r}: write each argument as key=value.")
        return _mistyped(schema, error.override) or unreadable
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
        needs_multirun = Refusal(f"{first_line(error)}. To run each value in turn, add -m.")
        return _mistyped(schema, ambiguous[1]) or needs_multirun
    if isinstance(cause := error.__cause__ or error.__context__, OmegaConfBaseException):
        where = re.match(r"In '[^']*'", str(error))
        return Refusal(f"{where[0] if where else 'In a config file'}: {first_line(cause)}.")
    return Refusal(f"{first_line(error)}.")


def _keys(schema: type[Settings]) -> list[str]:
    """What may stand before `=`: `wbits`, `eval`, `eval.windows`, and so on."""
    keys = list(_RUN_PRESETS) if schema is RunConfig else []
    for name, field in schema.model_fields.items():
        keys.append(field.alias or name)
        keys += [f"{name}.{inner}" for inner in getattr(field.annotation, "model_fields", ())]
    return keys


def _no_such_key(schema: type[Settings], key: str) -> Refusal:
    hint = did_you_mean(key, _keys(schema)) or "`--cfg job` lists the keys."
    return Refusal(f"There is no key {key}. {hint}")


def _mistyped(schema: type[Settings], override: str) -> Refusal | None:
    """The refusal of an override's key, if there is no such key."""
    key = _setting(override.partition("=")[0].lstrip("+~"))
    if key in _keys(schema) or key.startswith("hydra"):
        return None
    return _no_such_key(schema, key)


def _setting(key: str) -> str:
    """`method.grid` for `method.grid.tail`: only a part or a phase knows its own arguments."""
    return "phases" if key.startswith("phases.") else ".".join(key.split(".")[:2])


def _quote_text(override: str, is_multirun: bool) -> str:
    """The override, with a value that is free text or a path in quotes."""
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if not equals:
        return override
    if name in TEXT_LIST_KEYS:
        lists = [f"[{','.join(items)}]" for items in _lists(name, value)]
        return f"{key}={','.join(lists)}"
    if name not in TEXT_KEYS or (value == "null" and name not in _PROSE_KEYS):
        return f"{_settable(key)}={value}"
    if is_multirun and name not in (*_PROSE_KEYS, "out"):
        return f"{key}={','.join(_items(value))}"
    return f"{key}={_quoted(_unquoted(value))}"


def _lists(name: str, value: str) -> list[list[str]]:
    """The quoted items of `a,b` or `[a,b]`, or in a multirun those of each list in `[a],[b,c]`."""
    if re.fullmatch(r"\[.*\]", value):
        return [_items(text) for text in re.split(r"\]\s*,\s*\[", value[1:-1])]
    if value == "null":
        return [[]]
    if name == "eval.prompts":  # a prompt's commas are a part of it
        return [[_quoted(value)]]
    return [_items(value)]


def _items(text: str) -> list[str]:
    """The comma-separated items of `text`, each in quotes."""
    items = [item.strip() for item in _ITEM.findall(text)]
    return [_quoted(_unquoted(item)) for item in items if item]


def _quoted(text: str) -> str:
    """`text` in the form that Hydra and OmegaConf read back as exactly that text."""
    # `${` would open an interpolation. Escaping it means doubling the backslashes before it too.
    literal = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)
    return QuotedString(literal, Quote.single).with_quotes()


def _unquoted(text: str) -> str:
    """Without the quotes that someone who knows Hydra's grammar would have added."""
    is_quoted = re.fullmatch(r"'[^']*'|\"[^\"]*\"", text)
    return text[1:-1] if is_quoted else text


def _settable(key: str) -> str:
    """A part's arguments are in its class and seldom in YAML, so Hydra must let them be added."""
    return (
        f"++{key.lstrip('+')}"
        if re.fullmatch(r"\+?(method|phases|target\.parts)\.\w+\.[\w.]+", key)
        else key
    )


def _literal(value: Any) -> str:
    """A Python value in Hydra's grammar."""
    if isinstance(value, str | os.PathLike):
        return _quoted(os.fspath(value))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_literal, value))}]"
    return "null" if value is None else str(value)


def import_plugins(modules: Any) -> None:
    """Import the user's modules that register formats. `modules` is one name, or a list."""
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
