"""Compare many runs: a table here, a CSV file, one HTML page, and PDF figures.

  python -m quant.run -m wbits=2,3,4 seed=0,1,2 out=sweep
  python -m quant.report runs=sweep
  python -m quant.report runs=sweep baseline='method=gptq wbits=3'

  runs=      a folder, which is searched for runs
  out=       the folder for the report's files; by default the same
  baseline=  the setting that the others are compared with, window by window

docs/research.md explains the figures.
"""

import sys
from itertools import groupby
from typing import Any

from quant.cli.command import Command
from quant.config import ReportConfig


def _work(config: ReportConfig) -> dict[str, Any]:
    from quant.evaluation.report import write_report

    return write_report(config)


def _describe(results: dict[str, Any]) -> str:
    from quant_eval import page, runs

    lines = []
    for name, rows in groupby(results["rows"], lambda row: row["dataset"]):
        lines += [name, runs.as_text(list(rows)), ""]
    lines.append(page.LEGEND)
    lines += [f"Wrote {file}" for file in results["files"]]
    return "\n".join(lines)


COMMAND = Command("report", __doc__, ReportConfig, _work, _describe)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
