"""The `report` command: from a folder of runs to a table, a CSV file, a page and figures."""

import io
import re
from pathlib import Path
from typing import Any

from quant.config import ReportConfig
from quant.errors import Refusal, some
from quant.results import RunResults
from quant.utils.checksums import write_output
from quant.utils.console import Fallbacks
from quant_eval import page, plots, runs


def read_runs(folder: Path, fallbacks: Fallbacks) -> list[runs.Setting]:
    """Every run under `folder`. One that is unfinished or cannot be read is noted and left out."""
    for journal in sorted(folder.rglob("journal/run.json")):
        out = journal.parent.parent
        if not (out / "results.json").exists():
            fallbacks.add("report", f"{out} has not finished, and is left out.")
    found = []
    for path in sorted(folder.rglob("results.json")):
        try:
            found.append(RunResults.read(path).as_dict())
        except Refusal as refusal:
            fallbacks.add("report", f"{refusal} It is left out.")
    if not found:
        raise Refusal(f"There is no finished run under {folder}. Name a multirun's `out` folder.")
    return runs.group(found)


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
        stem = re.sub(r"[\W_]+", "-", dataset)
        contents[f"quality-{stem}.pdf"] = figure.getvalue()
    files = [str(write_output(out, name, data, fallbacks)) for name, data in contents.items()]
    return {"rows": rows, "files": files, "fallbacks": fallbacks.records}
