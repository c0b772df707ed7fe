"""Say why a quantized model prints garbage. Exits 0 only if it is healthy.

  python -m quant.doctor checkpoint=my-run reference=HuggingFaceTB/SmolLM2-135M
  python -m quant.doctor checkpoint=llama7b-4bit.pt reference=my-llama repair=mended

  checkpoint=  a checkpoint from any tool, a run's folder, or a bare .pt state dict
  reference=   the float model; without it, less can be checked
  repair=      a folder for a mended copy, where the faults can be undone exactly
  dtype=       float16 also looks for overflow
  json=        true prints one JSON object

docs/troubleshooting.md explains each finding.
"""

import sys

from quant.cli import Command, Results
from quant.config import DoctorConfig
from quant.console import printable


def _work(config: DoctorConfig) -> Results:
    from quant.diagnosis.examination import examine

    return examine(config)


def _describe(results: Results) -> str:
    lines = [f"Verdict: {results['verdict']}"]
    for finding in results["findings"]:
        more = len(finding["modules"]) - 1
        where = f", first in {finding['module']}" if finding["module"] else ""
        lines += ["", f"{finding['kind']}{where}" + f" (and {more} more)" * (more > 0)]
        lines += [f"  {finding['evidence']}", f"  Remedy: {finding['remedy']}"]
    if scores := results["scores"]:
        mended = " with the mends" * any(finding["repairable"] for finding in results["findings"])
        theirs = (
            f", and the reference's {scores['float_perplexity']:.2f}"
            if scores["kl"] is not None
            else ""
        )
        lines += ["", f"Perplexity on a short text{mended}: {scores['perplexity']:.2f}{theirs}"]
    lines += results["unchecked"]
    lines += [f"Mended copy: {results['repaired']}"] * bool(results["repaired"])
    return printable("\n".join(lines))


COMMAND = Command("doctor", __doc__, DoctorConfig, _work, _describe, lambda r: r["healthy"])

if __name__ == "__main__":
    sys.exit(COMMAND.main())
