"""The `report` command: from a folder of runs to a table, a CSV file, a page and figures."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from quant.config import ReportConfig
from quant.console import Fallbacks
from quant.errors import Refusal, some
from quant.files import read_json, written_aside
from quant_eval import page, plots, runs


class _Score(BaseModel, strict=True):
    perplexity: float | None
    kl: float | None = None
    float_perplexity: float | None = None
    window_losses: list[float | None] = []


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


class _Results(BaseModel, strict=True):
    """What a report needs of results.json."""

    config: _Config
    bits_per_weight: float
    seconds: _Seconds
    eval: dict[str, _Score]
    layers: list[_Layer]
    samples: list[_Sample]


def read_runs(folder: Path, fallbacks: Fallbacks) -> list[runs.Setting]:
    """Every run under `folder`. One that is unfinished or cannot be read is noted and left out."""
    found = []
    for journal in sorted(folder.rglob("journal/run.json")):
        if not (journal.parent.parent / "results.json").exists():
            fallbacks.add("report", f"{journal.parent.parent} has not finished, and is left out.")
    for path in sorted(folder.rglob("results.json")):
        try:
            results = read_json(path)
            if results.get("schema") != 1:
                raise Refusal(f"{path} is from another tool, or from a newer release.")
            _Results.model_validate(results)
        except Refusal as refusal:
            fallbacks.add("report", f"{refusal} It is left out.")
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            fallbacks.add("report", f"{path} has no usable {key}, and is left out.")
        else:
            found.append(results)
    if not found:
        raise Refusal(f"There is no finished run under {folder}. Name a sweep's `out` folder.")
    return runs.group(found)


def _baseline(settings: list[runs.Setting], words: str | None) -> runs.Setting | None:
    if words is None:
        return None
    matches = [each for each in settings if set(words.split()) <= set(each.label.split())]
    if len(matches) != 1:
        labels = some((each.label for each in matches or settings), 8, "; ")
        raise Refusal(f"baseline={words} names {len(matches)} settings. Choose one of: {labels}.")
    return matches[0]


def write_report(config: ReportConfig) -> dict[str, Any]:
    folder, fallbacks = Path(config.runs).expanduser(), Fallbacks()
    settings, out = read_runs(folder, fallbacks), Path(config.out or folder).expanduser()
    baseline = _baseline(settings, config.baseline)
    tables = {name: runs.rows(settings, name, baseline) for name in runs.datasets(settings) or [""]}
    rows = [row for table in tables.values() for row in table]
    notes = [note["message"] for note in fallbacks.records]
    texts = {"report.csv": page.to_csv(rows), "report.html": page.to_html(settings, tables, notes)}
    for name, text in texts.items():
        with written_aside(out / name) as aside:
            aside.write_bytes(text.encode("utf-8", "replace"))
    figures = {
        f"quality-{re.sub(r'[^A-Za-z0-9]+', '-', name)}.pdf": name for name in tables if name
    }
    for file, name in figures.items():
        with written_aside(out / file) as aside:
            plots.plot_quality(settings, name).savefig(aside, format="pdf")
    files = [str(out / name) for name in (*texts, *figures)]
    return {"rows": rows, "files": files, "fallbacks": fallbacks.records}
