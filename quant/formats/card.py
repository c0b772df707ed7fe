"""A checkpoint's model card: its settings, its measured quality, and the commands that run it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from tabulate import tabulate

from quant.formats.base import Format
from quant.formats.side_files import CARD_MARK
from quant.formats.source_card import card_text, front_matter
from quant.results import Record, RunResults, Runtimes, Score
from quant.summary import describe_calibration, runtime_names
from quant.utils.checksums import is_replaceable, write_output
from quant.utils.console import Fallbacks, command
from quant.utils.files import read_json

_NAME = "README.md"
_CHAT, _GENERATE = "quant chat checkpoint=.", "quant generate checkpoint=. prompt=Hello"


class Converted(Record):
    """What is known of a checkpoint that export or the doctor wrote, without a run's results."""

    bits_per_weight: float
    runtimes: Runtimes


def write_card(
    folder: Path,
    format: Format,
    results: RunResults | Converted,
    can_chat: bool,
    fallbacks: Fallbacks,
) -> None:
    assert results.runtimes
    run = results if isinstance(results, RunResults) else None
    model = run.config["model"] if run else ""
    is_hub_id = re.fullmatch(r"[\w.-]+/[\w.-]+", model) and not Path(model).exists()
    title = model if is_hub_id else Path(model).name or "A language model"
    base_model = f"base_model: {model}\n" if is_hub_id else ""
    settings = {"Format": format.name, "Bits per weight": f"{results.bits_per_weight:.2f}"}
    settings |= {"Weights": format.weight_type} if format.weight_type else {}
    sections = [
        f"---\n{CARD_MARK}{base_model}{_licence(folder)}---",
        f"# {_escaped(title)}, quantized",
        *_remarks(folder, format),
        _table(["Setting", "Value"], (settings | (_solver_settings(run) if run else {})).items()),
        *(_escaped(n.message) for n in (run.fallbacks if run else ()) if n.kind == "rotation"),
        "## Quality",
        _quality(run.eval if run else {}),
        "## Running it",
        *_running(results.runtimes, _CHAT if can_chat else _GENERATE),
    ]
    data = ("\n\n".join(sections) + "\n").encode()
    if is_replaceable(folder, _NAME, data):
        write_output(folder, _NAME, data, fallbacks)
    else:
        fallbacks.add(
            "files",
            f"{folder / _NAME} was edited, or is from an earlier release, so it is left as it is. "
            "Delete it and run again for a new one.",
        )


def _licence(folder: Path) -> str:
    """The source card's lines on its licence, which binds a derived model too."""
    fields = front_matter(card_text(folder / "README.source.md"))
    stated = {key: value for key, value in fields.items() if key.startswith("license")}
    return yaml.safe_dump(stated) if stated else ""


def _remarks(folder: Path, format: Format) -> list[str]:
    """What the format's settings say that the checkpoint lacks, such as a vision tower."""
    remark = read_json(folder / "config.json").get(format.config_key, {}).get("remark")
    return [_escaped(remark)] if remark else []


def _running(runtimes: Runtimes, own_command: str) -> Iterator[str]:
    """Commands use relative paths, since cards are published."""
    yield _shell("In this folder, with quant", own_command)
    refusals = []
    for verdict in runtimes.verdicts:
        if verdict.status == "no":
            refusals.append(f"- Not in {verdict.runtime}: {verdict.reason}.")
        else:
            caveat = f" (only its rules were checked: {verdict.reason})" if verdict.reason else ""
            yield _shell(f"In {verdict.runtime}{caveat}", verdict.command)
    if refusals:
        yield "\n".join(refusals)
    if conversion := runtimes.conversion:
        settings = conversion.settings
        line = command("export", checkpoint=".", **settings, out=f"../{settings['target']}")
        names = runtime_names(conversion.runtimes)
        yield _shell(f"For {names}, convert it without loss", line.strip("`"))


def _shell(introduction: str, line: str | None) -> str:
    return f"{introduction}:\n\n```sh\n{line}\n```"


def _solver_settings(run: RunResults) -> dict[str, Any]:
    plan = run.plan
    grid = {"Solved in groups of": plan.groupsize, "Solved on a symmetric grid": plan.symmetric}
    trellis = {"Codes": "a trellis, with a scale for each input and each output"}
    return {
        "Method": run.method_name,
        "Solved for": f"{run.format_name}, with matrices: {plan.bit_widths}",
        **(trellis if plan.trellis else grid),
        **(run.activations.by_title if run.activations else {}),
        "Calibration": describe_calibration(run),
    }


def _quality(scores: dict[str, Score]) -> str:
    if not scores:
        return "Not measured. `quant evaluate checkpoint=. reference=MODEL` does so."
    styles = {"perplexity": ".2f", "float_perplexity": ".2f", "kl": ".4f", "top1_agreement": ".1%"}
    rows = []
    for name, score in scores.items():
        figures = ((getattr(score, key), style) for key, style in styles.items())
        cells = ["" if value is None else f"{value:{style}}" for value, style in figures]
        rows.append([name, f"{score.windows} × {score.seqlen:,}", *cells])
    return _table(["Text", "Tokens", "Perplexity", "In float", "KL", "Top-1 agreement"], rows)


def _table(headers: list[str], rows: Iterable[Iterable[Any]]) -> str:
    cells = [list(map(_escaped, row)) for row in rows]
    return tabulate(cells, headers, "github", disable_numparse=True)


def _escaped(value: Any) -> str:
    """One line of text that means nothing to Markdown or HTML."""
    return re.sub(r"([\\`*<>\[\]|])", r"\\\1", " ".join(str(value).split()))
