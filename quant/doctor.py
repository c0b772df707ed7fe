"""Say why a quantized model prints garbage. Exits 0 only if it is healthy.

  python -m quant.doctor checkpoint=my-run reference=HuggingFaceTB/SmolLM2-135M
  python -m quant.doctor checkpoint=llama7b-4bit.pt reference=my-llama repair=repaired

  checkpoint=  a checkpoint from any tool, a run's folder, or a bare .pt state dict
  reference=   the float model; without it, less can be checked
  repair=      a folder for a repaired copy, where the faults can be undone exactly
  dtype=       float16 also looks for overflow
  json=        true prints one JSON object

docs/troubleshooting.md explains each finding.
"""

import sys

from quant.cli.command import Command, Results
from quant.config import DoctorConfig


def _work(config: DoctorConfig) -> Results:
    from quant.diagnosis.examine import examine

    return examine(config)


def _describe(results: Results) -> str:
    lines = [f"Verdict: {results['verdict']}"]
    for finding in results["findings"]:
        lines += ["", _heading(finding)]
        lines += [f"  {finding['evidence']}", f"  Remedy: {finding['remedy']}"]
    if results["scores"]:
        lines += ["", _perplexities(results)]
    lines += results["unchecked"]
    if results["repaired"]:
        lines.append(f"Repaired copy: {results['repaired']}")
    return "\n".join(lines)


def _heading(finding: Results) -> str:
    if not finding["modules"]:
        return finding["kind"]
    first, *others = finding["modules"]
    if not others:
        return f"{finding['kind']}, in {first}"
    return f"{finding['kind']}, first in {first} (and {len(others)} more)"


def _perplexities(results: Results) -> str:
    scores = results["scores"]
    line = "Perplexity on a short text"
    if any(finding["repairable"] for finding in results["findings"]):
        line += " with the repairs"
    line += f": {scores['perplexity']:.2f}"
    if scores["kl"] is not None:
        line += f", and the reference's {scores['float_perplexity']:.2f}"
    return line


def _is_healthy(results: Results) -> bool:
    return results["healthy"]


COMMAND = Command("doctor", __doc__, DoctorConfig, _work, _describe, _is_healthy)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
