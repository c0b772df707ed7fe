"""The table of runtimes against the runtimes themselves.

vLLM needs an environment of its own, whose interpreter `QUANT_TESTS_VLLM_PYTHON` names.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import tiny
from families import FAMILIES
from outcomes import logits
from quant import export
from quant.formats import open_spec
from quant.formats.runtimes import TABLE
from quant.model.experts import find_experts

CHANGES = {family: changes for family, (changes, _) in FAMILIES.items()} | {
    "llama": {},
    "mistral": {"sliding_window": None},
    "gemma": {"head_dim": 32},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gpt_neo": {"attention_types": [[["global"], 2]]},
    "gpt_neox": {"num_key_value_heads": 4},
    "qwen3_moe": FAMILIES["qwen3_moe"][0] | {"mlp_only_layers": []},
}
WIDE = (
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "ffn_dim",
    "word_embed_proj_dim",
)
FOR_VLLM, COMPRESSED = {"target": "vllm"}, {"target": "compressed_tensors"}
AWQ = {"target": "awq"}
SOME_AWQ = "llama", AWQ | {"skip": "0.mlp", "sym": True, "groupsize": 128}
NEAR = 0.04  # the runtimes compute in bfloat16


def source(family, **sizes):
    """In bfloat16, and of sizes that every runtime's kernels take."""
    changes = CHANGES.get(family, {}) | {"hidden_size": 128, "initializer_range": 0.05}
    changes |= {} if family == "gpt2" else {"intermediate_size": 128}
    changes |= {key: 128 for key in WIDE if key in changes}
    changes |= {"head_dim": 32} if "head_dim" in changes else {}
    changes, folder = changes | sizes, Path(family)
    return folder if folder.exists() else tiny.save(family, folder, dtype=torch.bfloat16, **changes)


def status(results, runtime):
    verdicts = results["runtimes"]["verdicts"]
    return next(each["status"] for each in verdicts if each["runtime"] == runtime)


def errors_in(loader, folders, checkpoints=None, python=sys.executable):
    """For each folder its relative error against ours, or the runtime's own error as text."""
    script = Path(__file__).with_name("runtime_loaders.py")
    done = subprocess.run([python, script, loader, *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for folder, checkpoint in zip(folders, checkpoints or folders, strict=True):
        theirs = torch.load(f"{folder}.{loader}", weights_only=True)
        if isinstance(theirs, str):
            yield theirs[-400:]
            continue
        ours = logits(checkpoint)[0]
        ours, theirs = (each - each.mean(-1, keepdim=True) for each in (ours, theirs))
        errors = (theirs - ours).norm(dim=-1) / ours.norm(dim=-1)
        if find_experts(open_spec(str(checkpoint)).skeleton):
            yield float(errors.quantile(0.8))  # rounding sends a few tokens to other experts
        else:
            yield float((theirs - ours).norm() / ours.norm())


def check(run, runtime, loader, by_method, cases, python=sys.executable):
    """Each listed family runs, with the settings in `by_method`. So do the `cases`, or else they
    fail, just as the table says."""
    rows = [row for row in TABLE if row.name == runtime and row.method in by_method]
    listed = [(name, by_method[row.method](name)) for row in rows for name in row.families]
    cases = [*listed, *cases]
    results = [
        run(source(family), method="rtn", out=f"run-{number}", **settings)
        for number, (family, settings) in enumerate(cases)
    ]
    statuses = [status(each, runtime) for each in results]
    assert set(statuses[: len(listed)]) == {"runs"} and set(statuses) <= {"runs", "no"}
    errors = errors_in(loader, [each["checkpoint"] for each in results], python=python)
    untrue = [
        (case, said, error)
        for case, said, error in zip(cases, statuses, errors, strict=True)
        if (said == "runs") != (isinstance(error, float) and error < NEAR)
    ]
    assert not untrue, "\n".join(map(str, untrue))


def needs(*modules):
    return pytest.mark.skipif(not all(map(find_spec, modules)), reason="needs the `runtimes` extra")


@pytest.mark.slow
@needs("gptqmodel", "compressed_tensors")
def test_transformers(run):
    by_method = {"gptq": lambda _: {}, "compressed-tensors": lambda _: COMPRESSED | {"sym": True}}
    cases = [(family, {}) for family in ("qwen3_moe", "falcon", "gpt2")]
    cases += [(family, COMPRESSED) for family in ("llama", "qwen3_moe", "gpt_oss")]
    cases += [("llama", {"head_bits": 4}), ("llama", COMPRESSED | {"head_bits": 4})]
    cases += [("qwen3_moe", COMPRESSED | {"sym": True, "skip": "experts"})]
    cases += [("qwen3_moe", COMPRESSED | {"sym": True, "overrides": "layers.0:8"})]
    by_method["awq"] = lambda _: AWQ
    cases += [SOME_AWQ, ("qwen3_moe", AWQ), ("gpt_neox", AWQ)]
    check(run, "transformers", "transformers", by_method, cases)


@pytest.mark.slow
@needs("gptqmodel")
def test_gptqmodel(run):
    cases = [(family, {}) for family in ("mixtral", "gpt_oss", "phi3")]
    cases += [("llama", {"target.version": 1}), ("llama", {"head_bits": 8, "groupsize": 16})]
    cases += [("gpt_neox", FOR_VLLM | {"overrides": "layers.0:8"})]
    by_method = {"gptq": lambda _: {}, "awq": lambda _: AWQ}
    check(run, "GPTQModel", "gptqmodel", by_method, [*cases, SOME_AWQ])


@pytest.mark.slow
@needs("gptqmodel")
def test_gptqmodel_runs_exl3(run, command):
    """Its kernel takes no padding, so every side is a multiple of 128 but in the last case."""

    def unpadded(family):
        sizes = {"vocab_size": 384, "num_key_value_heads": 4, "num_hidden_layers": 1}
        sizes |= {"layer_types": ["sliding_attention"]} if family == "gemma3_text" else {}
        sizes |= {"num_experts": 2} if family == "qwen3_moe" else {}
        return source(family, **sizes)

    [row] = (row for row in TABLE if (row.name, row.method) == ("GPTQModel", "exl3"))
    cases = [(unpadded(name), {"wbits": 2 + n % 7}) for n, name in enumerate(row.families)]
    cases += [(unpadded("llama"), {"method": "plus", "bpw": 4.4, "skip": "o_proj"})]
    cases += [(unpadded("gemma2"), {"target": "trellis"}), (tiny.save("llama", "padded"), {})]
    common = {"target": "exl3", "method": "rtn", "groupsize": "auto"}
    *results, trellis, padded = (
        run(model, out=f"run-{number}", **common | own) for number, (model, own) in enumerate(cases)
    )
    arguments = f"checkpoint={trellis['checkpoint']}", "target=exl3", "out=exported", "json=true"
    results += [command(export, *arguments)[1], padded]
    assert [status(each, "GPTQModel") for each in results] == ["runs"] * (len(cases) - 1) + ["no"]
    *errors, failure = errors_in("gptqmodel_exl3", [each["checkpoint"] for each in results])
    assert all(isinstance(error, float) and error < NEAR for error in errors), errors
    assert "shape" in failure


@pytest.mark.slow
@needs("onnxruntime_genai", "onnx_ir")
def test_onnxruntime_genai(run):
    cases = [{}, {"target.version": 1, "wbits": 2}, FOR_VLLM | {"wbits": 8, "head_bits": 8}]
    cases += [FOR_VLLM | {"overrides": "layers.0:8"}]
    cases = [("llama", settings) for settings in cases]
    check(run, "onnxruntime-genai", "onnxruntime_genai", {"gptq": lambda _: FOR_VLLM}, cases)


@pytest.mark.slow
@pytest.mark.skipif("QUANT_TESTS_VLLM_PYTHON" not in os.environ, reason="needs vLLM")
def test_vllm(run):
    def mixed(family):
        blocks = "h" if family in ("falcon", "gpt2", "gpt_bigcode") else "layers"
        return FOR_VLLM | {"overrides": f"{blocks}.0:4:64"}

    by_method = {"gptq": mixed, "compressed-tensors": lambda _: COMPRESSED}
    cases = [("llama", {}), ("llama", {"sym": True}), ("gpt_oss", COMPRESSED)]
    cases += [("gpt_neox", {"sym": True, "overrides": "layers.0:4:64"})]
    for target in (FOR_VLLM, COMPRESSED):
        cases += [(family, target | {"head_bits": 4}) for family in ("llama", "gpt_neox", "gemma2")]
        cases += [("llama", target | {"groupsize": -1, "skip": "0.mlp"})]
    check(run, "vLLM", "vllm", by_method, cases, os.environ["QUANT_TESTS_VLLM_PYTHON"])


@pytest.mark.slow
@needs("mlx_lm")
def test_mlx_lm_refuses_gptq(run):
    results = run(source("llama"), method="rtn")
    [refusal] = errors_in("mlx_lm", [results["checkpoint"]])
    assert "g_idx" in refusal and status(results, "mlx-lm") == "no"


@pytest.mark.slow
@needs("mlx_lm")
def test_mlx_lm_runs_awq(run):
    check(run, "mlx-lm", "mlx_lm", {"awq": lambda _: AWQ}, [("qwen3_moe", AWQ), SOME_AWQ])
