"""From `key=value` arguments to settings: the only module that knows Hydra's ways."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from quant.config import S, validate
from quant.errors import Refusal, first_line
from quant.files import cache_folder

CONFIGS = "pkg://quant_conf"
TEXT_KEYS = {"prompt", "model", "checkpoint", "reference", "out"}
TEXT_KEYS |= {"dataset.path", "dataset.column", "eval.column", "dataset.split", "dataset.subset"}
TEXT_KEYS |= {"wandb.project", "wandb.entity", "wandb.group", "repair", "runs", "baseline"}
TEXT_LIST_KEYS = {"eval.datasets", "eval.prompts", "eval.tasks", "overrides", "skip"}


OmegaConf.register_new_resolver("quant.cache", lambda: str(cache_folder()), replace=True)
OmegaConf.register_new_resolver("quant.either", lambda first, second: first or second, replace=True)


def _quoted(text: str) -> str:
    """`text` in the form that Hydra and OmegaConf read back as exactly that text."""
    literal = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)
    return QuotedString(literal, Quote.single).with_quotes()


def _unquoted(text: str) -> str:
    """Without the quotes that someone who knows Hydra's grammar would have added."""
    match = re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", text)
    return match[1] or match[2] or "" if match else text


def _items(text: str) -> list[str]:
    """The comma-separated items of `text`, each of which may be quoted."""
    found = re.findall(r"""\s*('[^']*'(?=\s*(?:,|$))|"[^"]*"(?=\s*(?:,|$))|[^,]+)""", text)
    return [_quoted(_unquoted(item.strip())) for item in found if item.strip()]


def _settable(key: str) -> str:
    """A part's arguments are in its class and not in YAML, so Hydra must let them be added."""
    return f"++{key}" if re.fullmatch(r"method\.\w+\.[\w.]+", key) else key


def protect(argument: str, sweep: bool) -> str:
    """Quote a free-text or path value, since Hydra's grammar rejects most ordinary text."""
    key, equals, value = argument.partition("=")
    name = key.lstrip("+")
    if name in TEXT_LIST_KEYS and equals:
        if re.fullmatch(r"\[.*\]", value):  # one list, or in a sweep several
            lists = [_items(text) for text in re.split(r"\]\s*,\s*\[", value[1:-1])]
        else:
            lists = [
                []
                if value == "null"
                else [_quoted(value)]
                if name == "eval.prompts"
                else _items(value)
            ]
        return f"{key}=" + ",".join(f"[{','.join(items)}]" for items in lists)
    if name not in TEXT_KEYS or not equals or (value == "null" and name != "prompt"):
        return _settable(key) + equals + value
    if sweep and name not in ("prompt", "out"):
        return f"{key}={','.join(_items(value))}"
    return f"{key}={_quoted(_unquoted(value))}"


def _literal(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return _quoted(os.fspath(value))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_literal, value))}]"
    return "null" if value is None else str(value)


def flatten(
    values: Mapping[Any, Any], prefix: str = "", separator: str = "."
) -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, under dotted keys."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}{separator}", separator)
        else:
            yield f"{prefix}{key}", value


def _load(command: str, overrides: list[str]) -> DictConfig:
    """Compose without Hydra's global state, which a calling program may be using."""
    loader = ConfigLoaderImpl(create_config_search_path(CONFIGS))
    config = loader.load_configuration(command, overrides, RunMode.RUN, from_shell=False)
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


def compose(command: str, schema: type[S], settings: Mapping[str, Any]) -> S:
    """The command's defaults, with `settings` (nested, or under dotted keys) laid over them."""
    overrides = [f"{_settable(key)}={_literal(value)}" for key, value in flatten(settings)]
    try:
        return to_settings(schema, _load(command, overrides))
    except HydraException as error:
        raise explain(command, error) from None


def to_settings(schema: type[S], config: DictConfig) -> S:
    try:
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise Refusal(f"{error.full_key}=… is required; see --help.") from None
    except OmegaConfBaseException as error:
        raise Refusal(f"Cannot read {error.full_key}: {first_line(error)}.") from None
    return validate(schema, values)


def explain(command: str, error: HydraException) -> Refusal:
    """Hydra's complaint, in terms of what the user typed."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return Refusal(f"There is no {group}={choice}. Choose from {', '.join(error.options)}.")
    if isinstance(error, OverrideParseException):
        return Refusal(f"Cannot read {error.override!r}: write each argument as key=value.")
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        defaults = OmegaConf.to_container(_load(command, []))
        assert isinstance(defaults, dict)
        keys = [*map(str, defaults), *dict(flatten(defaults))]
        close = difflib.get_close_matches(unknown[1], keys, n=1)
        hint = f"Did you mean {close[0]}?" if close else "`--cfg job` lists the keys."
        return Refusal(f"There is no key {unknown[1]}. {hint}")
    if "Ambiguous value" in str(error):
        return Refusal(f"{first_line(error)}. To run each value in turn, add -m.")
    return Refusal(f"{first_line(error)}.")
