"""The faults that the doctor has found, and its report on them."""

from dataclasses import dataclass, field
from enum import Enum

from quant.errors import some
from quant.results import Record, Score

CONFIG = "config.json"  # takes the place of the module in a finding about a setting
_NOT_IN_THE_FILES = ("too_coarse", "kernel", "float16_overflow")


class Remedy(Enum):
    """What the user should do about a finding. The finding's `detail` replaces `{}`."""

    REPAIR = "Add repair=FOLDER to write a repaired copy."
    COPY_AGAIN = "Copy the checkpoint again. If the fault stays, quantize the model again."
    RESTORE_CONFIG = "Restore config.json."
    RESTORE_CONFIG_OR_TENSOR = "Restore the config, or else the tensor."
    TENSOR_FROM_REFERENCE = f"Add reference=MODEL, which may have it. Or: {COPY_AGAIN}"
    G_IDX_FROM_REFERENCE = "With reference=MODEL g_idx can often be recovered. Else quantize again."
    G_IDX_LOST = "g_idx cannot be recovered. Quantize again."
    COPY_TOKENIZER = (
        "Copy the original model's tokenizer files, or add reference=MODEL and repair=FOLDER."
    )
    ADD_STOP_TOKEN = "Add {} to eos_token_id in generation_config.json."
    WIDER_DTYPE = "Run it with dtype=bfloat16 or dtype=float32."
    OTHER_BACKEND = "Use backend=reference, and report this with the processor's or the GPU's name."
    ADD_REFERENCE = "Add reference=MODEL, which shows a wrong tokenizer or a damaged tensor."
    FINER_GRID = "Quantize again with {}."


@dataclass
class Finding:
    kind: str  # docs/troubleshooting.md lists the kinds
    modules: list[str]  # the first is where things first go wrong
    evidence: str
    remedy: Remedy
    repaired: bool = False  # whether a check has undone the fault exactly, in memory
    detail: object = None

    def reported(self, copy: str | None) -> "ReportedFinding":
        """`copy` is the folder of the repaired checkpoint, if one was written."""
        remedy = self.remedy.value.format(self.detail)
        return ReportedFinding(
            kind=self.kind,
            module=self.modules[0] if self.modules else None,
            modules=self.modules,
            evidence=self.evidence,
            remedy=f"Use the repaired copy, {copy}." if copy and self.repaired else remedy,
            repairable=self.repaired,
        )


@dataclass
class Findings:
    items: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # notes on what was not done

    def add(
        self,
        kind: str,
        module: str | None,
        evidence: str,
        remedy: Remedy = Remedy.COPY_AGAIN,
        repaired: bool = False,
    ) -> None:
        """Record a fault. `remedy` applies only if it has not been `repaired`.

        Faults of one kind and remedy make one finding, with the evidence of its first module.
        """
        remedy = Remedy.REPAIR if repaired else remedy
        alike = [each for each in self.items if each.kind == kind and each.remedy is remedy]
        if module is None or not alike:
            self.items.append(Finding(kind, [module] if module else [], evidence, remedy, repaired))
        elif module not in alike[0].modules:
            alike[0].modules.append(module)
        elif module == alike[0].modules[0]:
            alike[0].evidence += f" {evidence}"

    def has(self, *kinds: str) -> bool:
        return any(finding.kind in kinds for finding in self.items)

    def unrepaired(self) -> list[Finding]:
        """The faults in the files that no check could undo."""
        return [f for f in self.items if not f.repaired and f.kind not in _NOT_IN_THE_FILES]

    def verdict(self) -> str:
        kinds = dict.fromkeys(finding.kind for finding in self.items)
        words = [kind if kind == "g_idx" else kind.replace("_", " ") for kind in kinds]
        return some(words) or "healthy"


class ReportedFinding(Record):
    kind: str
    module: str | None
    modules: list[str]
    evidence: str
    remedy: str
    repairable: bool


class ProbeScore(Score):
    layer_errors: dict[str, float]  # ‖ΔY‖² / ‖Y‖² of each packed layer, given a reference


class Diagnosis(Record):
    """What `quant.doctor` prints, and `quant.diagnose` returns."""

    healthy: bool
    verdict: str
    findings: list[ReportedFinding]
    unchecked: list[str]
    scores: ProbeScore | None  # on a short text, with the repairs in place
    repaired: str | None  # the folder of the repaired copy
