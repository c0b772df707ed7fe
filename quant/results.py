"""The typed records that make up results.json. docs/formats.md explains their keys.

JSON has no infinity or NaN, so in a record that was read from a file such a figure is None.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, StrictFloat

from quant.errors import Refusal
from quant.utils.files import read_json, read_record
from quant_eval.runs import SCHEMA

POOR = 2.0  # a model is poor beyond this many times the float model's perplexity
Figure = StrictFloat | None


class Record(BaseModel, extra="allow"):
    """Keys that a record does not declare are kept, so a file is written back as it was read."""

    def as_dict(self) -> dict[str, Any]:
        """Plain values, as the Python API returns them. A field that was never set is absent."""
        return self.model_dump(exclude_unset=True, by_alias=True)


class Note(Record):
    """A retry, a substitution or an omission. Programs go by `kind`; `message` is for people."""

    kind: str
    message: str


class Layer(Record):
    """How one matrix was quantized."""

    name: str
    bits: int
    groupsize: int
    damping: Figure
    attempts: int  # Cholesky factorizations, each with more damping than the last
    error: Figure  # ‖(T − Q)Y‖² / ‖TY‖² on the calibration inputs
    tuning_gain: Figure
    scaled: bool
    adds_to_residual: bool


class Score(Record):
    """A model's quality on one text. Without a float reference, what compares the two is None."""

    perplexity: Figure
    perplexity_stderr: Figure = None
    float_perplexity: Figure = None
    kl: Figure = None
    kl_stderr: Figure = None
    top1_agreement: Figure = None
    window_losses: list[Figure] = []
    float_window_losses: list[Figure] | None = None
    window_kl: list[Figure] | None = None
    windows: int = 0
    seqlen: int = 0
    fingerprint: str | None = None  # of the tokens

    @property
    def has_baseline(self) -> bool:
        return self.float_perplexity is not None and math.isfinite(self.float_perplexity)

    @property
    def ratio(self) -> float:
        """The perplexity as a multiple of the float model's, which must have been measured."""
        assert self.float_perplexity is not None
        return math.inf if self.perplexity is None else self.perplexity / self.float_perplexity

    @property
    def is_poor(self) -> bool:
        """Whether the model has lost too much beside the float one, by perplexity or by KL.

        A KL of log 2 is what doubles a perplexity, on text that the float model itself would write.
        """
        return self.kl is None or self.kl > math.log(POOR) or self.ratio > POOR


class Sample(Record):
    """The greedy continuation of a prompt."""

    prompt: str
    text: str
    chat: bool = False
    token_ids: list[int] = []
    repetition: Figure = None
    stops: bool | None = None
    first_difference: int | None = None  # tokens that the float model would have written too


class Health(Record):
    verdict: Literal["healthy", "poor", "broken", "unmeasured"]
    detail: str


class RuntimeVerdict(Record):
    """Whether another program runs the checkpoint."""

    runtime: str
    status: Literal["runs", "rules only", "no"]
    reason: str | None
    command: str | None = None


class Conversion(Record):
    """A lossless export, and the further runtimes that it reaches, with their status."""

    runtimes: dict[str, str]
    settings: dict[str, str]
    command: str


class Runtimes(Record):
    verdicts: list[RuntimeVerdict]
    conversion: Conversion | None
    can_chat: bool = False  # whether the checkpoint has a chat template


class CalibrationSummary(Record):
    dataset: str
    tokens: int
    added_tokens: int  # self-generated, beside the dataset's


class ModuleSummary(Record):
    """The matrices that differ only in their block's or expert's number."""

    name: str
    shape: list[int]
    bits: int | None  # None if they stay in float
    groupsize: int | None
    count: int
    blocks: list[int]


class Forecast(Record):
    memory_bytes: int
    memory_is_tight: bool  # whether the run cannot afford the allocator's usual waste
    gpu_memory_bytes: int
    seconds: dict[str, float]  # to `quantize` and to `evaluate`


class PlanSummary(Forecast):
    """What will be quantized, and the forecast of what that costs."""

    blocks: int
    matrices: int
    groupsize: int
    symmetric: bool
    trellis: bool = False  # if so, there is no grid, and the two fields above say nothing
    widths: dict[str, int]  # the number of matrices at each bit-width
    skipped: list[str]
    float_share: float
    checkpoint_bytes: int
    modules: list[ModuleSummary]

    @property
    def bit_widths(self) -> str:
        return ", ".join(f"{count} at {bits} bits" for bits, count in self.widths.items())


class Rounding(Record):
    """How one kind of activations is rounded, in words. None is not at all."""

    in_file: str | None  # what the checkpoint tells a runtime to do
    scored: str | None  # what the solver and the evaluation did

    def __str__(self) -> str:
        if self.scored == self.in_file:
            return f"{self.in_file}, as the file says" if self.in_file else "not rounded"
        held = self.in_file or "nothing of it, so a runtime will not round them"
        return f"{self.scored or 'no rounding'}, simulated; the file holds {held}"


class RoundedActivations(Record):
    inputs: Rounding  # of the quantized matrices
    kv_cache: Rounding

    @property
    def by_title(self) -> dict[str, str]:
        parts = {"Activations": self.inputs, "Keys and values": self.kv_cache}
        return {title: str(each) for title, each in parts.items() if each.in_file or each.scored}


class Evaluation(Record):
    """What `quant.evaluate` measures, and what every run measures of its own checkpoint."""

    eval: dict[str, Score]  # by dataset
    samples: list[Sample]
    tasks: dict[str, dict[str, Any]]  # lm-eval's metrics, by task
    backend: str
    backend_detail: str
    fallbacks: list[Note]
    health: Health | None = None
    activations: RoundedActivations | None = None  # absent if none are rounded


class CheckpointEvaluation(Evaluation):
    """What `quant.evaluate` prints."""

    checkpoint: str  # as it was named
    adapter: str | None = None  # likewise; absent without one. The sizes leave it out
    file_bytes: int  # of the files that hold the weights
    file_bits_per_weight: float  # over all tensors, packed or not


class _Named(BaseModel):
    name: str


class _Settings(BaseModel):
    model: str
    method: _Named
    target: _Named


def _with_names(config: dict[str, Any]) -> dict[str, Any]:
    _Settings.model_validate(config)
    return config


class RunResults(Evaluation, validate_assignment=True):
    """A run's results.json. The fields with defaults are absent until the work is done."""

    schema_version: int = Field(alias="schema")
    config: Annotated[dict[str, Any], AfterValidator(_with_names)]  # its keys vary by release
    identity: dict[str, Any]
    model_commit: str | None = None
    environment: dict[str, Any]
    out: str
    checkpoint: str
    plan: PlanSummary
    bits_per_weight: StrictFloat
    calibration: CalibrationSummary
    layers: list[Layer] = []
    resumed_blocks: int = 0
    seconds: dict[str, StrictFloat] = {}
    peak_memory_bytes: int = 0
    checkpoint_bytes: int = 0
    runtimes: Runtimes | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises `Refusal` unless the file holds the results of a run that saved a checkpoint."""
        if read_json(path).get("schema") != SCHEMA:
            raise Refusal(f"{path} is from another tool, or from a newer release.")
        results = read_record(path, cls)
        if not (results.layers and "quantize" in results.seconds):
            raise Refusal(f"{path} is damaged: it lacks its layers or its seconds.")
        return results

    @property
    def method_name(self) -> str:
        return self.config["method"]["name"]

    @property
    def format_name(self) -> str:
        return self.config["target"]["name"]
