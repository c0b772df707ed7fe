"""Which format, family and setting runs in which runtime.

The model card, a run's summary, docs/formats.md and the tests all read `TABLE`. A family's record
in `architectures` names a loader only once it has predicted there what `quant.load` does.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from quant.formats import traits as t
from quant.formats.architectures import ARCHITECTURES, Loader, families_in
from quant.formats.mlx.families import FAMILIES as MLX_FAMILIES
from quant.formats.traits import Files, Trait

VLLM, EXLLAMA_3 = "vLLM", "ExLlamaV3"


@dataclass(frozen=True)
class Runtime:
    """What one runtime does with one format."""

    name: str
    release: str  # that was checked
    method: str  # the format's `quant_method`
    loader: Loader
    command: str = ""  # runs the checkpoint from within its folder
    checked: Literal["in CI", "by hand", "rules only"] = "in CI"
    takes_others: bool = False  # whether its rules admit other dense families too
    fails_on: tuple[Trait, ...] = ()  # with an error
    misreads: tuple[Trait, ...] = ()  # with no error, and wrong output
    untried: tuple[Trait, ...] = ()  # which its rules admit
    listed: tuple[str, ...] = ()  # the families of a format that keeps records of its own

    @property
    def families(self) -> list[str]:
        return [*self.listed] or families_in(self.loader)

    @property
    def all_failures(self) -> tuple[Trait, ...]:
        failing = (name for name, each in ARCHITECTURES.items() if self.loader & each.fails_in)
        return (*map(t.family, failing), *self.fails_on)

    @property
    def all_misreads(self) -> tuple[Trait, ...]:
        misread = (name for name, each in ARCHITECTURES.items() if self.loader & each.misread_in)
        return (*map(t.family, misread), *self.misreads)


@dataclass(frozen=True)
class Verdict:
    runtime: Runtime
    status: Literal["runs", "rules only", "no"]
    reason: str = ""  # for people; programs go by the other fields
    is_misread: bool = False  # whether it would run without an error, and give wrong output

    @property
    def is_accepted(self) -> bool:
        return self.status != "no"


def _python(script: str, packages: str) -> str:
    return f'pip install {packages}\npython -c "{script}"'


_PIPELINE = "from transformers import pipeline; print(pipeline('text-generation', '.')('Hi'))"
_GPTQMODEL = "from gptqmodel import GPTQModel; print(GPTQModel.load('.').generate('Hi'))"
_EXLLAMA_3 = (
    "from exllamav3 import *; c = Config.from_directory('.'); m = Model.from_config(c); "
    "kv = Cache(m, 4096); m.load(); g = Generator(m, kv, Tokenizer.from_config(c)); "
    "print(g.generate('Hi', max_new_tokens=32))"
)
_ONNX = (
    "pip install onnxruntime-genai onnx-ir\npython -m onnxruntime_genai.models.builder -i . "
    "-o ../onnx -p int4 -e cpu --extra_options nodes_to_exclude=/lm_head/MatMul"
)
_MLX = "pip install mlx-lm\nmlx_lm.generate --model . --prompt Hello"
# transformers expects a layer of AutoAWQ's own in these, and fills it with arbitrary values.
_AWQ_ACTIVATIONS = ("bloom", "falcon", "gpt_bigcode", "gpt_neox", "gptj", "mpt", "starcoder2")
_HEADLESS_IN_VLLM = tuple(t.family(name) & t.PACKED_HEAD for name in ("gemma", "gemma2"))
_OPTIMUM_GROUPS = t.groups_other_than(32, 64, 128, 256, -1)  # the sizes that it cannot take
_GPTQMODEL_GROUPS = t.groups_other_than(16, 32, 64, 128, 256, 512, 1024, -1)
_EXLLAMA_FAILS = (t.OTHER_BIASES, t.NO_TOKENIZER_JSON)
_transformers = partial(Runtime, "transformers", "5.27", takes_others=True)
_vllm = partial(Runtime, VLLM, "0.32", command="vllm serve .", checked="by hand", takes_others=True)
_exllama = partial(
    Runtime,
    "ExLlamaV2",
    "0.3.2",
    loader=Loader.EXLLAMA,
    command="python PATH_TO_EXLLAMAV2/test_inference.py -m . -p 'Once upon a time'",
    checked="rules only",
)

TABLE = (
    _transformers(
        "gptq",
        Loader.TRANSFORMERS_GPTQ,
        _python(_PIPELINE, "optimum gptqmodel"),
        fails_on=(t.MIXED, t.PACKED_EMBEDDING, _OPTIMUM_GROUPS, t.ODD_3_BITS),
        misreads=(t.MOE, t.LINEAR_SUBCLASS, t.PACKED_HEAD),
    ),
    Runtime(
        "GPTQModel",
        "7.6",
        "gptq",
        Loader.GPTQMODEL,
        _python(_GPTQMODEL, "gptqmodel"),
        takes_others=True,
        fails_on=(t.ASYMMETRIC & t.VERSION_1, t.PACKED_EMBEDDING, _GPTQMODEL_GROUPS, t.ODD_3_BITS),
        misreads=(t.DENSE_BLOCKS,),
        untried=(t.FLOAT_EXPERTS,),
    ),
    _vllm(
        "gptq",
        Loader.VLLM_GPTQ,
        fails_on=(
            *_HEADLESS_IN_VLLM,
            t.ASYMMETRIC,
            t.ACT_ORDER,
            t.bits_other_than(4, 8),
            t.groups_other_than(32, 64, 128, -1),
            t.SHORT_GROUPS,
            t.PACKED_EMBEDDING,
            t.SPLIT_FUSED,
            t.UNMATCHED_RULES,
        ),
        untried=(t.bits_other_than(4), t.SHARDED, t.FLOAT_EXPERTS),
    ),
    Runtime(
        "onnxruntime-genai",
        "0.18",
        "gptq",
        Loader.ONNX,
        _ONNX,
        fails_on=(t.bits_other_than(2, 4, 8), t.MIXED, t.SKIPPED, t.SHORT_GROUPS),
        misreads=(t.VERSION_2,),
        untried=(t.SCALED_ROPE, t.PACKED_EMBEDDING, t.OTHER_HEAD),
    ),
    _exllama(
        "gptq",
        fails_on=(t.bits_other_than(4), t.PACKED_EMBEDDING, t.SHORT_GROUPS, *_EXLLAMA_FAILS),
        misreads=(t.VERSION_2, t.NEW_ROPE_KEYS, t.YARN),
    ),
    Runtime("mlx-lm", "0.32", "gptq", Loader.NONE, fails_on=(t.ANY,)),
    _transformers(
        "compressed-tensors",
        Loader.TRANSFORMERS_CT,
        _python(_PIPELINE, "compressed-tensors"),
        fails_on=(
            *(t.MOE & trait for trait in (t.ASYMMETRIC, t.MIXED, t.BLOCKS_OR_INT8)),
            t.FLOAT_EXPERTS,
            t.FP4_NOT_IN_BFLOAT16,
        ),
        misreads=(t.MOE & t.NVFP4,),  # it leaves out the experts' global scales
        untried=(t.UNTRIED_PRESET,),
    ),
    _vllm(
        "compressed-tensors",
        Loader.VLLM_CT,
        fails_on=(*_HEADLESS_IN_VLLM, t.UNLISTED),
        untried=(
            t.PRESET,
            t.bits_other_than(4),
            t.groups_other_than(32, 64, 128, -1),
            t.FLOAT_EXPERTS,
        ),
    ),
    Runtime("llama.cpp", "b9222", "gguf", Loader.LLAMA_CPP, "llama-server -m {gguf}"),
    Runtime(
        "Ollama",
        "0.24",
        "gguf",
        Loader.LLAMA_CPP,
        "ollama create quantized && ollama run quantized",
        fails_on=(t.SPLIT_GGUF,),
        misreads=(t.NO_MODELFILE, t.family("qwen3") & t.YARN),
    ),
    Runtime("MLC-LLM", "July 2026", "mlc", Loader.MLC, "mlc_llm chat .", "rules only"),
    _exllama("exl2", fails_on=_EXLLAMA_FAILS, misreads=(t.NEW_ROPE_KEYS, t.YARN)),
    Runtime(
        EXLLAMA_3,
        "1.7.4",
        "exl3",
        Loader.EXLLAMA_3,
        _python(_EXLLAMA_3, "exllamav3"),
        "rules only",
        fails_on=(t.NO_TOKENIZER_JSON, t.DYNAMIC_ROPE, t.RAW_ROUTING),
    ),
    Runtime(
        "GPTQModel",
        "7.6",
        "exl3",
        Loader.GPTQMODEL_EXL3,
        _python(_GPTQMODEL, "gptqmodel"),
        fails_on=(t.PADDED, t.HALF_BITS),
    ),
    Runtime("mlx-lm", "0.32", "mlx", Loader.NONE, _MLX, listed=tuple(MLX_FAMILIES)),
    _transformers(
        "awq",
        Loader.AWQ,
        _python(_PIPELINE, "gptqmodel"),
        misreads=(t.MOE, *map(t.family, _AWQ_ACTIVATIONS)),
    ),
    Runtime(
        "GPTQModel",
        "7.6",
        "awq",
        Loader.AWQ,
        _python(_GPTQMODEL, "gptqmodel"),
        misreads=(t.SKIPPED,),
    ),
    Runtime("mlx-lm", "0.32", "awq", Loader.AWQ, _MLX, untried=(t.SCALED_ROPE,)),
)


def verdicts(files: Files) -> list[Verdict]:
    """Of each runtime that reads the checkpoint's format."""
    return [_verdict(row, files) for row in TABLE if row.method == files.format.method]


def _verdict(runtime: Runtime, files: Files) -> Verdict:
    def first(traits: tuple[Trait, ...]) -> str | None:
        return next((trait.text for trait in traits if trait.holds(files)), None)

    if trait := first(runtime.all_misreads):
        return Verdict(runtime, "no", f"it silently misreads {trait}", is_misread=True)
    if trait := first(runtime.all_failures):
        return Verdict(runtime, "no", f"it fails on {trait}")
    if files.family not in runtime.families:
        # A runtime that does not find a family's experts tends to go on without them.
        is_admitted = runtime.takes_others and not files.is_moe
        status: Literal["rules only", "no"] = "rules only" if is_admitted else "no"
        return Verdict(runtime, status, f"it has not run our {files.family} files")
    if runtime.checked == "rules only":
        return Verdict(runtime, "rules only", "it has not run our files")
    if trait := first(runtime.untried):
        return Verdict(runtime, "rules only", f"it has not run our files with {trait}")
    return Verdict(runtime, "runs")


def markdown() -> str:
    """The table as docs/formats.md has it. The cells are too long to be aligned."""
    headers = ["Format", "Runtime", "Checked", "Families", "Fails on", "Silently misreads"]
    lines = [[*headers, "Untried"], ["---"] * 7]
    for row in TABLE:
        limits = (row.all_failures, row.all_misreads, row.untried)
        cells = [row.method, f"{row.name} {row.release}", row.checked, ", ".join(row.families)]
        lines.append(cells + ["; ".join(trait.text for trait in traits) for traits in limits])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    print(markdown())
