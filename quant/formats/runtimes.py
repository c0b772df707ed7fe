"""Which target, family and setting runs in which runtime.

The model card, a run's summary, docs/formats.md and the tests all read `TABLE`. A family is listed
only once it has run there and predicted what `quant.load` does.
"""

from dataclasses import dataclass
from typing import Literal

from quant.formats import traits as t
from quant.formats.traits import Files, Trait

VLLM = "vLLM"


@dataclass(frozen=True)
class Runtime:
    """What one runtime does with one format."""

    name: str
    release: str  # that was checked
    method: str  # the format's `quant_method`
    command: str = ""  # runs the checkpoint from within its folder
    checked: Literal["in CI", "by hand", "rules only"] = "in CI"
    families: tuple[str, ...] = ()  # by `model_type`
    takes_others: bool = False  # whether its rules admit other dense families too
    fails_on: tuple[Trait, ...] = ()  # with an error
    misreads: tuple[Trait, ...] = ()  # with no error, and wrong output
    untried: tuple[Trait, ...] = ()  # which its rules admit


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
_ONNX = (
    "pip install onnxruntime-genai onnx-ir\npython -m onnxruntime_genai.models.builder -i . "
    "-o ../onnx -p int4 -e cpu --extra_options nodes_to_exclude=/lm_head/MatMul"
)
_EXLLAMA = "python PATH_TO_EXLLAMAV2/test_inference.py -m . -p 'Once upon a time'"

_LLAMAS = ("llama", "mistral", "qwen2", "qwen3")
_DENSE = (*_LLAMAS, "gemma", "gemma2", "gemma3_text", "cohere", "olmo2", "opt", "gpt_neox")
_GGUF = (*_LLAMAS, "gpt2", "gpt_bigcode", "mpt")
_MOE = ("mixtral", "qwen2_moe", "qwen3_moe")
_GPT_OSS = t.family("gpt_oss")
_NOT_IN_VLLM = tuple(map(t.family, ("bloom", "gpt_neo", "mpt")))
_HEADLESS_IN_VLLM = tuple(t.family(name) & t.PACKED_HEAD for name in ("gemma", "gemma2"))
_EXLLAMA_FAMILIES = (*_LLAMAS, "gemma", "gemma2")
_EXLLAMA_FAILS = (t.OTHER_BIASES, t.NO_TOKENIZER_JSON)

TABLE = (
    Runtime(
        "transformers",
        "5.27",
        "gptq",
        _python(_PIPELINE, "optimum gptqmodel"),
        families=(*_DENSE, "phi3", "bloom", "gpt_neo", "mpt"),
        takes_others=True,
        fails_on=(
            *map(t.family, ("gpt2", "gpt_bigcode")),
            t.MIXED,
            t.PACKED_EMBEDDING,
            t.groups_other_than(32, 64, 128, 256, -1),
            t.ODD_3_BITS,
        ),
        misreads=(t.MOE, t.LINEAR_SUBCLASS, t.PACKED_HEAD),
    ),
    Runtime(
        "GPTQModel",
        "7.6",
        "gptq",
        _python(_GPTQMODEL, "gptqmodel"),
        families=(
            *_DENSE,
            *("bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "mpt", "qwen2_moe", "qwen3_moe"),
        ),
        takes_others=True,
        fails_on=(
            *map(t.family, ("phi3", "mixtral")),
            t.ASYMMETRIC & t.VERSION_1,
            t.PACKED_EMBEDDING,
            t.groups_other_than(16, 32, 64, 128, 256, 512, 1024, -1),
            t.ODD_3_BITS,
        ),
        misreads=(_GPT_OSS, t.DENSE_BLOCKS),
        untried=(t.FLOAT_EXPERTS,),
    ),
    Runtime(
        VLLM,
        "0.32",
        "gptq",
        "vllm serve .",
        "by hand",
        families=(*_DENSE, "phi3", "falcon", "gpt2", "gpt_bigcode", *_MOE),
        takes_others=True,
        fails_on=(
            *_NOT_IN_VLLM,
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
        misreads=(_GPT_OSS,),
        untried=(t.bits_other_than(4), t.SHARDED, t.FLOAT_EXPERTS),
    ),
    Runtime(
        "onnxruntime-genai",
        "0.18",
        "gptq",
        _ONNX,
        families=_LLAMAS,
        fails_on=(t.bits_other_than(2, 4, 8), t.MIXED, t.SKIPPED, t.SHORT_GROUPS),
        misreads=(t.VERSION_2,),
        untried=(t.SCALED_ROPE, t.PACKED_EMBEDDING, t.OTHER_HEAD),
    ),
    Runtime(
        "ExLlamaV2",
        "0.3.2",
        "gptq",
        _EXLLAMA,
        "rules only",
        families=_EXLLAMA_FAMILIES,
        fails_on=(t.bits_other_than(4), t.PACKED_EMBEDDING, t.SHORT_GROUPS, *_EXLLAMA_FAILS),
        misreads=(t.VERSION_2, t.NEW_ROPE_KEYS, t.YARN),
    ),
    Runtime("mlx-lm", "0.32", "gptq", families=_LLAMAS, takes_others=True, fails_on=(t.ANY,)),
    Runtime(
        "transformers",
        "5.27",
        "compressed-tensors",
        _python(_PIPELINE, "compressed-tensors"),
        families=(*_DENSE, "phi3", "bloom", "gpt_neo", "mpt", *_MOE),
        takes_others=True,
        fails_on=(
            *map(t.family, ("falcon", "gpt_bigcode", "nemotron_h")),
            t.MOE & t.ASYMMETRIC,
            t.MOE & t.MIXED,
            t.FLOAT_EXPERTS,
        ),
        misreads=(_GPT_OSS,),
    ),
    Runtime(
        VLLM,
        "0.32",
        "compressed-tensors",
        "vllm serve .",
        "by hand",
        families=(*_DENSE, "phi3", "falcon", "gpt_bigcode", *_MOE),
        takes_others=True,
        fails_on=(*_NOT_IN_VLLM, *_HEADLESS_IN_VLLM, t.UNLISTED),
        misreads=(_GPT_OSS,),
        untried=(t.bits_other_than(4), t.groups_other_than(32, 64, 128, -1), t.FLOAT_EXPERTS),
    ),
    Runtime("llama.cpp", "b9222", "gguf", "llama-server -m {gguf}", families=_GGUF),
    Runtime(
        "Ollama",
        "0.24",
        "gguf",
        "ollama create quantized && ollama run quantized",
        families=_GGUF,
        fails_on=(t.SPLIT_GGUF,),
        misreads=(t.NO_MODELFILE, t.family("qwen3") & t.YARN),
    ),
    Runtime(
        "MLC-LLM", "July 2026", "mlc", "mlc_llm chat .", "rules only", ("llama", "gpt_bigcode")
    ),
    Runtime(
        "ExLlamaV2",
        "0.3.2",
        "exl2",
        _EXLLAMA,
        "rules only",
        families=_EXLLAMA_FAMILIES,
        fails_on=_EXLLAMA_FAILS,
        misreads=(t.NEW_ROPE_KEYS, t.YARN),
    ),
)


def verdicts(files: Files) -> list[Verdict]:
    """Of each runtime that reads the checkpoint's format."""
    return [_verdict(row, files) for row in TABLE if row.method == files.format.method]


def _verdict(runtime: Runtime, files: Files) -> Verdict:
    def first(traits: tuple[Trait, ...]) -> str | None:
        return next((trait.text for trait in traits if trait.holds(files)), None)

    if trait := first(runtime.misreads):
        return Verdict(runtime, "no", f"it silently misreads {trait}", is_misread=True)
    if trait := first(runtime.fails_on):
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
    """The table as docs/formats.md has it."""
    lines = ["| Format | Runtime | Checked | Families | Fails on | Silently misreads | Untried |"]
    lines.append("|---" * 7 + "|")
    for row in TABLE:
        families = "" if t.ANY in row.fails_on else ", ".join(row.families)
        limits = (row.fails_on, row.misreads, row.untried)
        cells = [row.method, f"{row.name} {row.release}", row.checked, families]
        cells += ["; ".join(trait.text for trait in traits) for traits in limits]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())
