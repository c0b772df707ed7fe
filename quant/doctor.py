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

from quant.cli.command import Command
from quant.config import DoctorConfig
from quant.diagnosis.findings import Diagnosis, ReportedFinding


def _work(config: DoctorConfig) -> Diagnosis:
    from quant.diagnosis.examine import examine

    return examine(config)


def _describe(diagnosis: Diagnosis) -> str:
    lines = [f"Verdict: {diagnosis.verdict}"]
    for finding in diagnosis.findings:
        lines += ["", _heading(finding), f"  {finding.evidence}", f"  Remedy: {finding.remedy}"]
    if score := diagnosis.scores:
        repairs = " with the repairs" if any(f.repairable for f in diagnosis.findings) else ""
        lines += ["", f"Perplexity on a short text{repairs}: {score.perplexity:.2f}"]
        if score.kl is not None:
            lines[-1] += f", and the reference's {score.float_perplexity:.2f}"
    lines += diagnosis.unchecked
    if diagnosis.repaired:
        lines.append(f"Repaired copy: {diagnosis.repaired}")
    return "\n".join(lines)


def _heading(finding: ReportedFinding) -> str:
    if len(finding.modules) > 1:
        return f"{finding.kind}, first in {finding.module} (and {len(finding.modules) - 1} more)"
    return f"{finding.kind}, in {finding.module}" if finding.module else finding.kind


COMMAND = Command("doctor", __doc__, DoctorConfig, _work, _describe, lambda found: found.healthy)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
