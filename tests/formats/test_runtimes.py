"""Our safetensors checkpoints in transformers and GPTQModel, and theirs in ours."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from outcomes import PROBE_TOKENS, logits
from quant_kernels.checks import distance

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not find_spec("gptqmodel"), reason="needs the `runtimes` extra")
def test_gptq_goes_both_ways(run, tmp_path):
    source = tiny.save("llama", tmp_path / "source", dtype=torch.bfloat16)
    ours = [
        ("transformers", {"wbits": 3, "static_groups": False}),
        ("transformers", {"wbits": 2, "target.version": 1, "skip": "down_proj"}),
        ("transformers", {"target": "vllm", "method": "plus"}),
        ("gptqmodel", {"overrides": ["k_proj:2", "up_proj:8:64"], "skip": "layers.1.mlp"}),
    ]
    jobs = [
        (tool, run(source, out=str(n), **own)["checkpoint"]) for n, (tool, own) in enumerate(ours)
    ]
    jobs.append(("make", str(tmp_path / "theirs")))
    script = Path(__file__).with_name("in_runtimes.py")
    command = [sys.executable, script, source, *map(":".join, jobs)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for tool, folder in jobs:
        theirs = torch.load(f"{folder}/{tool}.logits", weights_only=True)
        assert distance(logits(folder), theirs) < 0.04, folder  # they run in bfloat16


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"wbits": 3, "sym": True, "groupsize": -1},
        {"overrides": "mlp:6", "skip": "o_proj", "head_bits": 8},
    ],
)
def test_compressed_tensors_validates_and_runs_ours(run, settings):
    package = pytest.importorskip("compressed_tensors")
    checkpoint = run(target="compressed_tensors", **settings)["checkpoint"]
    config = json.loads(Path(checkpoint, "config.json").read_text())["quantization_config"]
    assert package.QuantizationConfig.model_validate(config).format == "pack-quantized"
    theirs = AutoModelForCausalLM.from_pretrained(checkpoint)(PROBE_TOKENS).logits
    assert distance(theirs.detach(), logits(checkpoint)) < 2e-3


@pytest.mark.parametrize("symmetric", [True, False])
def test_we_read_what_compressed_tensors_writes(tmp_path, symmetric):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {"num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": symmetric}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    model = tiny.model("llama")
    apply_quantization_config(
        model, package.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        ends = layer.weight.data.unflatten(1, (-1, 32)).aminmax(dim=2)
        grids = calculate_qparams(*ends, layer.quantization_scheme.weights)
        layer.weight_scale.data, layer.weight_zero_point.data = grids
    compressor = package.ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)(PROBE_TOKENS).logits
    assert distance(theirs.detach(), logits(tmp_path)) < 1e-5
