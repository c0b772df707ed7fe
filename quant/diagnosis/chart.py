"""What the doctor has found so far."""

from dataclasses import dataclass, field

from quant.errors import some


@dataclass
class Finding:
    kind: str
    modules: list[str]  # the first is where things first go wrong
    evidence: str
    remedy: str
    is_mended: bool  # exactly, in the copy that `repair` writes

    def record(self) -> dict[str, object]:
        return {
            "kind": self.kind,
            "module": next(iter(self.modules), None),
            "modules": self.modules,
            "evidence": self.evidence,
            "remedy": self.remedy,
            "repairable": self.is_mended,
        }


@dataclass
class Chart:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def add(self, kind: str, module: str | None, evidence: str, remedy: str | None = None) -> None:
        """With no `remedy`, the caller has mended the fault. Faults of a kind make one finding."""
        is_mended = remedy is None
        same = (f for f in self.findings if (f.kind, f.is_mended) == (kind, is_mended))
        if module and (earlier := next(same, None)):
            earlier.modules += [] if module in earlier.modules else [module]
            return
        remedy = remedy or "Add repair=FOLDER to write a mended copy."
        self.findings.append(Finding(kind, [module] if module else [], evidence, remedy, is_mended))

    def names(self, module: str, but: tuple[str, ...]) -> bool:
        """Whether a finding of any other kind is about the module."""
        return any(module in f.modules for f in self.findings if f.kind not in but)

    def summary(self) -> str:
        return some(dict.fromkeys(finding.kind.replace("_", " ") for finding in self.findings))


AGAIN = "Copy the checkpoint again. If the fault stays, quantize the model again."
