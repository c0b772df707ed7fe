"""The faults that the doctor has found, and its report on them."""

from enum import Enum

from pydantic import Field, computed_field, field_serializer

from quant.errors import some
from quant.results import Record, Score

CONFIG = "config.json"  # takes the place of the module in a finding about a setting
_NOT_IN_THE_FILES = ("too_coarse", "kernel", "float16_overflow")


class Remedy(Enum):
    """What the user should do about a finding. The finding's `detail` replaces `{}`."""

    REPAIR = "Add repair=FOLDER to write a repaired copy."
    USE_COPY = "Use the repaired copy, {}."
    COPY_AGAIN = "Copy the checkpoint again. If the fault stays, quantize the model again."
    RESTORE_CONFIG = "Restore config.json."
    RESTORE_EITHER = "Restore the config, or else the tensor."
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
    # For a lone GGUF file
    OTHER_FILE = "Download the file again. If the fault stays, convert or quantize the model again."
    EDIT_METADATA = "Write a copy with the right tokens or template, with `gguf-new-metadata`."
    LARGER_FILE = "Take a file with more bits per weight, or make one with quant.run."


class Finding(Record):
    kind: str  # docs/troubleshooting.md lists the kinds
    modules: list[str]  # the first is where things first go wrong
    evidence: str
    remedy: Remedy
    detail: object = Field(default=None, exclude=True)
    # Whether a check has undone the fault exactly, in memory.
    repaired: bool = Field(serialization_alias="repairable")

    @computed_field
    def module(self) -> str | None:
        return self.modules[0] if self.modules else None

    @field_serializer("remedy")
    def advice(self, remedy: Remedy) -> str:
        return remedy.value.format(self.detail)


class ProbeScore(Score):
    layer_errors: dict[str, float]  # ‖ΔY‖² / ‖Y‖² of each packed layer, given a reference


class Findings(Record):
    """What the checks have found so far. `quant.doctor` prints it, and `diagnose` returns it."""

    items: list[Finding] = Field(serialization_alias="findings")
    unchecked: list[str]  # notes on what was not done
    scores: ProbeScore | None  # on a short text, with the repairs in place
    repaired: str | None  # the folder of the repaired copy

    def add(
        self,
        kind: str,
        module: str | None,
        evidence: str,
        remedy: Remedy = Remedy.COPY_AGAIN,
        repaired: bool = False,
    ) -> Finding:
        """Record a fault. `remedy` applies only if it has not been `repaired`.

        Faults of one kind and remedy make one finding, with the evidence of its first module.
        """
        remedy = Remedy.REPAIR if repaired else remedy
        found = next((f for f in self.items if f.kind == kind and f.remedy is remedy), None)
        if module is None or found is None:
            found = Finding(
                kind=kind, modules=[], evidence=evidence, remedy=remedy, repaired=repaired
            )
            self.items.append(found)
        elif found.modules[:1] == [module]:
            found.evidence += f" {evidence}"
        if module and module not in found.modules:
            found.modules.append(module)
        return found

    def has(self, *kinds: str) -> bool:
        return any(finding.kind in kinds for finding in self.items)

    def unrepaired(self) -> list[Finding]:
        """The faults in the files that no check could undo."""
        return [f for f in self.items if not f.repaired and f.kind not in _NOT_IN_THE_FILES]

    @computed_field
    def healthy(self) -> bool:
        return not self.items

    @computed_field
    def verdict(self) -> str:
        kinds = dict.fromkeys(finding.kind for finding in self.items)
        words = [kind if kind == "g_idx" else kind.replace("_", " ") for kind in kinds]
        return some(words) or "healthy"
