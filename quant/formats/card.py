"""A checkpoint's model card: its settings, its measured quality, and the command that runs it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quant.formats.base import Format
from quant.formats.side_files import CARD_MARK
from quant.results import RunResults
from quant.summary import describe_calibration, runtime_names
from quant.utils.checksums import is_replaceable, write_output
from quant.utils.console import Fallbacks, command

_NAME = "README.md"
_FIGURES = {"perplexity": ".2f", "float_perplexity": ".2f", "kl": ".4f", "top1_agreement": ".1%"}
_OWN_COMMAND = "quant generate checkpoint=. prompt=Hello"


def write_card(
    folder: Path, target: Format, results: dict[str, Any], can_chat: bool, fallbacks: Fallbacks
) -> None:
    """`results` are a run's. A converted checkpoint needs only `bits_per_weight` and `runtimes`."""
    model = results.get("config", {}).get("model", "")
    front_matter = ["---", CARD_MARK.strip()]
    if re.fullmatch(r"[\w.-]+/[\w.-]+", model) and not Path(model).exists():  # a Hub id
        title = model
        front_matter.append(f"base_model: {model}")
    else:
        title = Path(model).name or "A language model"
    own_command = _OWN_COMMAND + " chat=true" * can_chat
    sections = [
        [*front_matter, "---"],
        [f"# {_escaped(title)}, quantized"],
        _settings_table(target, results),
        ["## Quality"],
        _quality_table(results.get("eval", {})),
        ["## Running it"],
        *_running(results["runtimes"], own_command),
    ]
    data = ("\n\n".join("\n".join(lines) for lines in sections) + "\n").encode()
    if is_replaceable(folder, _NAME, data):
        write_output(folder, _NAME, data, fallbacks)
    else:
        fallbacks.add(
            "files",
            f"{folder / _NAME} was edited, or is from an earlier release, so it is left as it is. "
            "Delete it and run again for a new one.",
        )


def _running(runtimes: dict[str, Any], own_command: str) -> Iterator[list[str]]:
    """Commands go by relative paths, since cards are published."""
    yield ["In this folder, with quant:"]
    yield ["```sh", own_command, "```"]
    refusals = []
    for verdict in runtimes["verdicts"]:
        name, reason = verdict["runtime"], verdict["reason"]
        if verdict["status"] == "no":
            refusals.append(f"- Not in {name}: {reason}.")
            continue
        caveat = f" (only its rules were checked: {reason})" if reason else ""
        yield [f"In {name}{caveat}:"]
        yield ["```sh", verdict["command"], "```"]
    if refusals:
        yield refusals
    if conversion := runtimes["conversion"]:
        settings = conversion["settings"]
        line = command("export", checkpoint=".", **settings, out=f"../{settings['target']}")
        yield [f"For {runtime_names(conversion['runtimes'])}, convert it without loss:"]
        yield ["```sh", line.strip("`"), "```"]


def _settings_table(target: Format, results: dict[str, Any]) -> list[str]:
    rows = {"Target": target.name, "Bits a weight": f"{results['bits_per_weight']:.2f}"}
    if config := results.get("config"):
        plan = results["plan"]
        widths = ", ".join(f"{count} at {bits} bits" for bits, count in plan["widths"].items())
        rows["Method"] = config["method"]["name"]
        rows["Solved for"] = f"{config['target']['name']}, with matrices: {widths}"
        rows["Solved in groups of"] = plan["groupsize"]
        rows["Solved on a symmetric grid"] = plan["symmetric"]
        rows["Calibration"] = describe_calibration(RunResults(**results))
    lines = [f"| {key} | {_escaped(value)} |" for key, value in rows.items()]
    return ["| Setting | Value |", "|---|---|", *lines]


def _quality_table(scores: dict[str, Any]) -> list[str]:
    if not scores:
        return ["Not measured. `quant evaluate checkpoint=. reference=MODEL` does so."]
    lines = ["| Text | Tokens | Perplexity | In float | KL | Top-1 agreement |", "|---" * 6 + "|"]
    for name, score in scores.items():
        cells = [_escaped(name), f"{score['windows']} × {score['seqlen']:,}"]
        for key, style in _FIGURES.items():
            cells.append("" if score[key] is None else format(score[key], style))
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _escaped(value: Any) -> str:
    """One line of text that means nothing to Markdown or HTML."""
    return re.sub(r"([\\`*<>\[\]|])", r"\\\1", " ".join(str(value).split()))
