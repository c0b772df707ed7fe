"""Say why a quantized model prints garbage. Exits 0 only if it is healthy.

  python -m quant.doctor checkpoint=my-run reference=HuggingFaceTB/SmolLM2-135M
  python -m quant.doctor checkpoint=llama7b-4bit.pt reference=my-llama repair=repaired

  checkpoint=  a checkpoint from any tool, a run's folder, a GGUF file, or a bare .pt state dict
  reference=   the float model; without it, less can be checked
  repair=      a folder for a repaired copy, where the faults can be undone exactly
  dtype=       float16 also looks for overflow
  json=        true prints one JSON object

docs/troubleshooting.md explains each finding.
"""

import sys

from quant.cli.command import Command
from quant.config import DoctorConfig
from quant.diagnosis.findings import Finding, Findings


def _work(config: DoctorConfig) -> Findings:
    from quant.diagnosis.examine import examine

    return examine(config)


def _describe(diagnosis: Findings) -> str:
    lines = [f"Verdict: {diagnosis.verdict}"]
    for finding in diagnosis.items:
        remedy = finding.advice(finding.remedy)
        lines += ["", _heading(finding), f"  {finding.evidence}", f"  Remedy: {remedy}"]
    if score := diagnosis.scores:
        repairs = " with the repairs" if any(f.repaired for f in diagnosis.items) else ""
        lines += ["", f"Perplexity on a short text{repairs}: {score.perplexity:.2f}"]
        if score.kl is not None:
            lines[-1] += f", and the reference's {score.float_perplexity:.2f}"
    lines += diagnosis.unchecked
    if diagnosis.repaired:
        lines.append(f"Repaired copy: {diagnosis.repaired}")
    return "\n".join(lines)


def _heading(finding: Finding) -> str:
    kind, modules = finding.kind, finding.modules
    if len(modules) > 1:
        return f"{kind}, first in {modules[0]} (and {len(modules) - 1} more)"
    return f"{kind}, in {modules[0]}" if modules else kind


COMMAND = Command("doctor", __doc__, DoctorConfig, _work, _describe, lambda found: not found.items)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
