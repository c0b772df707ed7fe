"""The settings, typed and checked. Their defaults are in conf/."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from quant.errors import Refusal

Count = Annotated[int, Field(strict=True, gt=0, le=2**31)]
Length = Annotated[int, Field(strict=True, ge=2, le=2**31)]
Seed = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
Text = Annotated[str, Field(min_length=1)]
MemorySize = Annotated[ByteSize, Field(ge=2**20)] | None
Listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Texts = Annotated[list[Text], Listed]
Auto = Literal["auto"]
BitWidth = Literal[2, 3, 4, 5, 6, 7, 8]  # only some formats have 5, 6 and 7
KernelBitWidth = Literal[2, 3, 4, 8]
ActivationBits = Annotated[
    Literal[2, 3, 4, 5, 6, 7, 8, 16, "fp8"] | None,
    Field(description="2 to 8, fp8, 16 for no rounding, or null"),
]
ShardSize = Annotated[
    Annotated[ByteSize, Field(ge=1000)] | Auto, Field(description="a size such as 2GiB, or auto")
]
Part = dict[str, Any]  # a `_target_` and its arguments


def is_group_size(size: int) -> bool:
    return size == -1 or (size > 0 and size % 8 == 0)


class Settings(BaseModel):
    """A field's `description` is shown where pydantic would list each way that a union failed."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class DatasetConfig(Settings):
    name: Literal["auto", "c4", "wikitext2", "ptb", "hub", "file", "self", "none"]
    path: Text | None
    column: Text | None
    encoding: Text | None
    subset: Text | None
    split: Text
    sampling: Literal["pack", "paper"]
    revision: Text | None = None

    @model_validator(mode="after")
    def _path_fits_name(self) -> Self:
        if self.name in ("file", "hub") and self.path is None:
            example = "texts.jsonl" if self.name == "file" else "owner/name"
            raise ValueError(f"dataset={self.name} needs a path, as in dataset.path={example}")
        if self.name not in ("auto", "file", "hub") and self.path is not None:
            raise ValueError(f"dataset={self.name} takes no dataset.path; give one or the other")
        is_file = self.name == "file" or (self.name == "auto" and self.path is not None)
        if self.revision and (is_file or self.name in ("self", "none")):
            raise ValueError("dataset.revision is for a dataset on the Hub; leave it out")
        return self


class MethodConfig(Settings):
    name: Text
    weighting: Part | None
    scaling: Part | None
    shrinkage: Part | None
    order: Part | None
    target: Part | None
    grid: Part
    rounding: Part | None
    refinement: Part | None
    gain: Part | None
    augmentation: Part | None
    guidance: Part | None
    tuning: Part | None
    distillation: Part | None
    rotation: Part | None = None


class TargetConfig(Settings):
    name: Text
    bits: BitWidth | None  # the bit-width that the format's name implies
    sym: bool  # whether it needs a symmetric grid
    shards: Annotated[int, Field(strict=True, gt=0, le=1024)]  # for tensor parallelism
    version: Literal["auto", 1, 2] = Field(description="auto, 1 or 2")
    parts: dict[str, Part | None] = {}  # that take the place of the method's, by slot


class EvalConfig(Settings):
    datasets: Texts
    windows: Count | Literal["auto", "all"] = Field(description="a positive count, all or auto")
    seqlen: Length | Auto = Field(description="at least 2, or auto")
    column: Text | None
    encoding: Text | None
    prompts: Texts
    chat: bool
    max_new_tokens: Count
    tasks: Texts
    task_limit: Count | None


class WandbConfig(Settings):
    mode: Literal["disabled", "offline", "online"]
    project: Text
    entity: Text | None
    group: Text | None


class CommonConfig(Settings):
    device: Text
    dtype: Literal["auto", "float32", "float16", "bfloat16"]
    backend: Literal["auto", "triton", "cpu", "reference"]
    max_memory: MemorySize = Field(description="a size such as 2GiB")
    max_gpu_memory: MemorySize = Field(description="a size such as 5.5GiB")
    as_json: bool = Field(alias="json")
    plugins: Texts = []  # modules to import, which register formats


class ModelConfig(CommonConfig):
    """The settings of a command that opens a model or a checkpoint."""

    revision: Text | None = None

    def pinned(self, name: str) -> str:
        """A Hub id with this revision, as `open_model` takes it."""
        return at_revision(name, self.revision)


def at_revision(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


class RunConfig(ModelConfig):
    model: Text
    out: Text | None
    dry_run: bool
    dequantize: bool
    max_shard_size: ShardSize
    wbits: BitWidth
    bpw: Annotated[float, Field(gt=0)] | None
    overrides: Texts
    skip: Texts
    head_bits: BitWidth | None
    embedding_bits: BitWidth | None
    abits: ActivationBits = None
    kv_bits: ActivationBits = None
    groupsize: Annotated[int, Field(strict=True)] | Auto = Field(
        description="a multiple of 8 (such as 32, 64 or 128), -1 for whole rows, or auto"
    )
    sym: bool
    nsamples: Count | Auto = Field(description="a positive count, or auto")
    seqlen: Length | Auto = Field(description="at least 2, or auto")
    seed: Seed
    damp: Annotated[float, Field(ge=0, le=100)]
    act_order: bool
    static_groups: bool
    true_sequential: bool
    dataset: DatasetConfig
    method: MethodConfig
    target: TargetConfig
    eval: EvalConfig
    wandb: WandbConfig
    phases: dict[str, Part] = {}
    _released_method: dict[str, Any] | None = None  # see cli/first_release.py

    def with_released_method(self, method: dict[str, Any] | None) -> Self:
        copy = self.model_copy()
        copy._released_method = method
        return copy

    def as_released(self) -> Self | None:
        """What the same command meant in the first release, if anything. Newer parts are off."""
        if self._released_method is None:
            return None
        parts = dict.fromkeys(MethodConfig.model_fields) | self._released_method
        return self.model_copy(update={"method": validate(MethodConfig, parts)})

    @field_validator("groupsize")
    @classmethod
    def _possible_group(cls, size: int | str) -> int | str:
        if isinstance(size, int) and not is_group_size(size):
            raise ValueError("impossible group size")
        return size


@dataclass(frozen=True)
class Multirun:
    """What a job is told of the Hydra multirun that it belongs to."""

    name: str  # the same for all of its jobs, wherever they run
    varies_eval: bool  # if so, each job's `out` is a folder of its own, beside the other jobs'


class EvaluateConfig(ModelConfig):
    checkpoint: Text
    adapter: Text | None = None
    reference: Text | None
    eval: EvalConfig
    abits: ActivationBits = None
    kv_bits: ActivationBits = None


class ExportConfig(ModelConfig):
    checkpoint: Text
    out: Text
    max_shard_size: ShardSize
    target: TargetConfig


class DoctorConfig(ModelConfig):
    checkpoint: Text
    reference: Text | None
    repair: Text | None


class ReportConfig(CommonConfig):
    runs: Text
    out: Text | None
    baseline: Text | None


class GenerateConfig(ModelConfig):
    checkpoint: Text
    adapter: Text | None = None
    prompt: str
    max_new_tokens: Count
    chat: bool
    temperature: Annotated[float, Field(ge=0)]
    top_p: Annotated[float, Field(gt=0, le=1)]
    lean: bool
    head_bits: KernelBitWidth | None
    seed: Seed


class ChatConfig(GenerateConfig):
    chat: Literal[True]
    system: str
    context: Annotated[int, Field(strict=True, gt=1, le=2**20)]


Side = Annotated[int, Field(strict=True, gt=0, le=2**15)]


class BenchConfig(CommonConfig):
    shapes: list[tuple[Side, Side]] = Field(
        description="like [[4096,4096]], with sides of at most 32768"
    )
    batches: Annotated[list[Side], Listed, Field(min_length=1)]
    wbits: Annotated[list[KernelBitWidth], Listed]
    tables: Annotated[list[Literal["nf4", "iq4", "mxfp4", "nvfp4", "fp8"]], Listed]
    threads: Annotated[int, Field(strict=True, gt=0, le=1024)] | None
    checkpoint: Text | None
    reference: Text | None
    tokens: Count
    out: Text


S = TypeVar("S", bound=Settings)


def validate(schema: type[S], values: Any) -> S:
    """`values` as settings, or one refusal with a line for each key that is wrong."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        lines = dict(_explain(schema, problem) for problem in error.errors())
        raise Refusal("\n".join(lines.values())) from None


def _explain(schema: Any, problem: Any) -> tuple[str, str]:
    """The key that a validation problem is about, and a sentence on it."""
    path, field = [], None
    for step in problem["loc"]:
        if not hasattr(schema, "model_fields"):
            break
        path.append(str(step))
        field = schema.model_fields.get(step)
        schema = field.annotation if field else None
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        return key, f"There is no key {key}."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if isinstance(problem["input"], dict):
        return key, f"{key}: {reason}."
    if field and field.description:
        reason = f"it must be {field.description}"
    return key, f"{key}={problem['input']} will not do: {reason}."
