"""What the doctor has found so far."""

from dataclasses import dataclass, field

from quant.errors import some

# Remedies that many checks give. A check that gives MENDED has undone the fault exactly, in memory.
MENDED = "Add repair=FOLDER to write a mended copy."
AGAIN = "Copy the checkpoint again. If the fault stays, quantize the model again."
CONFIG = "config.json"  # stands for the module, in a finding about a setting

_NOT_IN_THE_FILES = ("too_coarse", "kernel", "float16_overflow")


@dataclass
class Finding:
    kind: str
    modules: list[str]  # the first is where things first go wrong
    evidence: str
    remedy: str

    @property
    def is_mended(self) -> bool:
        return self.remedy == MENDED

    def record(self, copy: str | None) -> dict[str, object]:
        """The finding as the results hold it. `copy` is the mended copy, if one was written."""
        return {
            "kind": self.kind,
            "module": self.modules[0] if self.modules else None,
            "modules": self.modules,
            "evidence": self.evidence,
            "remedy": f"Use the mended copy, {copy}." if copy and self.is_mended else self.remedy,
            "repairable": self.is_mended,
        }


@dataclass
class Findings:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # notes on what was not done

    def add(self, kind: str, module: str | None, evidence: str, remedy: str) -> None:
        """Faults of one kind and remedy make one finding, with the evidence of its first module."""
        alike = [each for each in self.findings if (each.kind, each.remedy) == (kind, remedy)]
        if module is None or not alike:
            self.findings.append(Finding(kind, [module] if module else [], evidence, remedy))
        elif module not in alike[0].modules:
            alike[0].modules.append(module)
        elif module == alike[0].modules[0]:
            alike[0].evidence += f" {evidence}"

    def has(self, *kinds: str) -> bool:
        return any(finding.kind in kinds for finding in self.findings)

    def lasting(self) -> list[Finding]:
        """The faults in the files that have not been mended."""
        in_files = (each for each in self.findings if each.kind not in _NOT_IN_THE_FILES)
        return [finding for finding in in_files if not finding.is_mended]

    def verdict(self) -> str:
        kinds = dict.fromkeys(finding.kind for finding in self.findings)
        words = [kind if kind == "g_idx" else kind.replace("_", " ") for kind in kinds]
        return some(words) or "healthy"
