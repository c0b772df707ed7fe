"""The `report` command: from a folder of runs to a table, a CSV file, a page and figures."""

import io
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from quant.config import ReportConfig
from quant.errors import Refusal, some
from quant.utils.checksums import write_output
from quant.utils.console import Fallbacks
from quant.utils.files import read_json
from quant_eval import page, plots, runs


class _Score(BaseModel, strict=True):
    perplexity: float | None
    kl: float | None = None
    float_perplexity: float | None = None
    window_losses: list[float | None] = []
    window_kl: list[float | None] | None = None
    float_window_losses: list[float | None] | None = None


class _Layer(BaseModel, strict=True):
    name: str
    error: float | None


class _Sample(BaseModel, strict=True):
    prompt: str
    text: str


class _Method(BaseModel, strict=True):
    name: str


class _Config(BaseModel, strict=True):
    model: str
    method: _Method


class _Seconds(BaseModel, strict=True):
    quantize: float


class _Health(BaseModel, strict=True):
    verdict: str


class _Results(BaseModel, strict=True):
    """What a report needs of results.json."""

    config: _Config
    bits_per_weight: float
    seconds: _Seconds
    eval: dict[str, _Score]
    layers: list[_Layer]
    samples: list[_Sample]
    health: _Health = _Health(verdict="unmeasured")


def read_runs(folder: Path, fallbacks: Fallbacks) -> list[runs.Setting]:
    """Every run under `folder`. One that is unfinished or cannot be read is noted and left out."""
    for journal in sorted(folder.rglob("journal/run.json")):
        out = journal.parent.parent
        if not (out / "results.json").exists():
            fallbacks.add("report", f"{out} has not finished, and is left out.")
    found = []
    for path in sorted(folder.rglob("results.json")):
        try:
            found.append(_read_results(path))
        except Refusal as refusal:
            fallbacks.add("report", f"{refusal} It is left out.")
    if not found:
        raise Refusal(f"There is no finished run under {folder}. Name a sweep's `out` folder.")
    return runs.group(found)


def _read_results(path: Path) -> dict[str, Any]:
    results = read_json(path)
    if results.get("schema") != runs.SCHEMA:
        raise Refusal(f"{path} is from another tool, or from a newer release.")
    try:
        _Results.model_validate(results)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise Refusal(f"{path} has no usable {key}.") from None
    return results


def _baseline(settings: list[runs.Setting], words: str) -> runs.Setting:
    """The one setting whose label has all of these words."""
    matches = [each for each in settings if set(words.split()) <= set(each.label.split())]
    if len(matches) != 1:
        labels = some((each.label for each in matches or settings), 8, "; ")
        raise Refusal(f"baseline={words} names {len(matches)} settings. Choose one of: {labels}.")
    return matches[0]


def write_report(config: ReportConfig) -> dict[str, Any]:
    """Write the files. Returns the table's `rows`, the `files`, and the `fallbacks`."""
    fallbacks = Fallbacks()
    settings = read_runs(Path(config.runs).expanduser(), fallbacks)
    baseline = _baseline(settings, config.baseline) if config.baseline else None
    datasets = runs.datasets(settings)
    # Runs that were not scored still have sizes and times, for a table with no name.
    tables = {name: runs.rows(settings, name, baseline) for name in datasets or [""]}
    rows = [row for table in tables.values() for row in table]
    notes = [note["message"] for note in fallbacks.records]

    out = Path(config.out or config.runs).expanduser()
    texts = {"report.csv": page.to_csv(rows), "report.html": page.to_html(settings, tables, notes)}
    contents = {name: text.encode("utf-8", "replace") for name, text in texts.items()}
    for dataset in datasets:
        plots.save_pdf(plots.plot_quality(settings, dataset), figure := io.BytesIO())
        contents[_figure_name(dataset)] = figure.getvalue()
    files = [str(write_output(out, name, data, fallbacks)) for name, data in contents.items()]
    return {"rows": rows, "files": files, "fallbacks": fallbacks.records}


def _figure_name(dataset: str) -> str:
    stem = re.sub(r"[\W_]+", "-", dataset)
    return f"quality-{stem}.pdf"
