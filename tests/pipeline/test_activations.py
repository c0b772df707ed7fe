"""Rounded activations and KV caches: in the solver, in files, and in loaded models."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import damage
import naive
import quant
import tiny
from families import FAMILIES
from outcomes import (
    PROBE_TOKENS,
    TOKENS,
    interrupt_after_first_block,
    logits,
    matrices,
    same_weights,
    scored_on_tokens,
)
from quant import evaluate, export, generate
from quant.blockwise import InputCapture
from quant.errors import Refusal
from quant.evaluation import native_decoder
from quant.formats import open_model
from quant.solver.activations import NVFP4, ActivationScheme

PRESET = {"groupsize": "auto"}


def round_tokens(x, bits):
    scales = x.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 0.5)
    return (x / scales).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * scales


def distance(found, expected):
    return float((found - expected).detach().norm() / expected.detach().norm())


def put_exact(weight, layer, _):
    torch.testing.assert_close(layer.weight.float(), weight, rtol=2**-7, atol=0)
    layer.weight.data = weight


def test_fp4_takes_the_nearest_level_and_passes_gradients():
    x = torch.randn(50, 32, requires_grad=True)
    overall = NVFP4.static_scale(float(x.detach().abs().max()))
    groups = x.detach().view(-1, 16)
    scales = (groups.abs().amax(1, True) / 6 * overall).to(torch.float8_e4m3fn).float() / overall
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = levels[((groups / scales).abs()[..., None] - levels).abs().argmin(-1)]
    rounded = NVFP4.round(x, overall)
    torch.testing.assert_close(rounded, (nearest * groups.sign() * scales).view_as(x))
    rounded.sum().backward()
    assert x.grad.eq(1).all()
    assert not ActivationScheme(4, symmetric=False).round(torch.zeros(2, 8)).any()


def test_simulated_inputs_are_scored_and_said(run, command):
    results = run(abits=4, **scored_on_tokens())
    model = quant.load(results["checkpoint"], "cpu")  # which rounds nothing
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            layer.register_forward_pre_hook(lambda _, args: round_tokens(args[0], 4))
    simulated = open_model("out", "cpu").simulating(4, None)
    torch.testing.assert_close(simulated.whole()(TOKENS).logits, model(TOKENS).logits)
    assert "round" in native_decoder.obstacle(simulated)
    assert results["activations"]["inputs"] == {"in_file": None, "scored": "INT4 per token"}
    assert "INT4 per token, simulated" in Path(results["checkpoint"], "README.md").read_text()
    arguments = "checkpoint=out", "eval.datasets=[test.npy]", "eval.prompts=[]", "device=cpu"
    again, plain = (
        command(evaluate, *arguments, f"abits={abits}", "json=true")[1]["eval"]["test"]
        for abits in (4, "null")
    )
    assert again["window_losses"] == results["eval"]["test"]["window_losses"]
    assert again["window_losses"] != plain["window_losses"]
    with pytest.raises(Refusal, match="abits"):
        run(abits=3)  # another run, in the same folder


@pytest.mark.slow
def test_the_solver_makes_up_for_rounded_activations(run, llama):
    windows = torch.randint(300, (16, 32), generator=torch.Generator().manual_seed(0))
    expected = quant.load(llama, "cpu")(windows).logits
    errors = []
    for name, keys in {"aware": {"abits": 3, "kv_bits": 3}, "unaware": {}}.items():
        results = run(llama, windows, method="plus", wbits=8, out=name, nsamples="auto", **keys)
        model = open_model(results["checkpoint"], "cpu").simulating(3, 3).whole()
        errors.append(distance(model(windows).logits, expected))
    assert errors[0] < 0.95 * errors[1]


def test_the_file_rounds_as_the_solver_did_and_resumes(run, llama, monkeypatch, command):
    """With channel scaling, tuning, global scales and the cache's scales."""
    windows, outputs, finish = PROBE_TOKENS.view(2, -1), [], InputCapture.finish
    settings = {"target": "nvfp4", "kv_bits": "fp8", "method": "plus", "nsamples": "auto", **PRESET}
    settings |= {"method.tuning._target_": "quant.solver.BlockTuning", "seqlen": "auto"}
    quantize = partial(run, llama, windows, **settings)

    def noted(passes):
        finish(passes)
        outputs.append(passes.activations.hidden[0].clone())

    with monkeypatch.context() as patch:
        patch.setattr(InputCapture, "finish", noted)
        results = quantize()
    model = quant.load(results["checkpoint"], "cpu", backend="reference")
    first = model(windows, output_hidden_states=True).hidden_states[1]
    original, solved = outputs[:2]
    assert distance(first, solved) < 0.5 * distance(first, original)
    assert any(layer["scaled"] for layer in results["layers"])

    tensors, attention = naive.tensors(results["checkpoint"]), "model.layers.0.self_attn"
    assert len({float(tensors[f"{attention}.{x}_proj.input_global_scale"]) for x in "qkv"}) == 1
    assert results["activations"]["kv_cache"]["in_file"] == "FP8 per tensor"

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        quantize(out="resumed")
    assert same_weights(quantize(out="resumed"), results)

    _, copied, _ = command(export, "checkpoint=out", "target=nvfp4", "out=copy", "json=true")
    assert same_weights(copied, results)
    _, plain, _ = command(export, "checkpoint=out", "target=nvfp4a16", "out=plain", "json=true")
    assert "does not round activations" in plain["fallbacks"][-1]["message"]
    assert "not solved for" in command(export, "checkpoint=plain", "target=nvfp4", "out=back")[2]

    damage.change_tensors(Path("copy"), lambda tensors: tensors.pop(f"{attention}.k_scale"))
    with pytest.raises(Refusal, match="k_scale is missing"):
        quant.load("copy")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "bloom", "mpt"])
def test_the_cache_holds_rounded_keys_and_values(family, tmp_path):
    folder = tiny.save(family, tmp_path / "model", **FAMILIES[family][0])
    model = open_model(str(folder), "cpu").simulating(None, 2).whole()
    cached = model(PROBE_TOKENS, use_cache=True)
    for held in (cached.cache.layers[1].keys, cached.cache.layers[1].values):
        assert max(len(row.unique()) for row in held.flatten(0, 2)) == 4
    torch.testing.assert_close(model(PROBE_TOKENS, use_cache=False).logits, cached.logits)


def test_static_scales_need_calibration(run):
    with pytest.raises(Refusal, match="calibrated scales"):
        run(calibration="none", method="rtn", target="nvfp4", **PRESET)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "method"), [("nvfp4", "rtn"), ("w8a8", "smoothquant"), ("w4a8", "distilled")]
)
def test_other_methods_and_commands(run, llama, command, target, method):
    keys = {"groupsize": 32 if target == "w4a8" else "auto", "nsamples": 2}
    keys |= {"method.distillation.up_to_bits": 4} if method == "distilled" else {}
    run(target=target, method=method, kv_bits="fp8", **keys)
    findings = quant.diagnose("out", llama, device="cpu")["findings"]
    assert {finding["kind"] for finding in findings} <= {"too_coarse"}
    _, made, _ = command(generate, "checkpoint=out", "prompt=a", "max_new_tokens=3", "json=true")
    assert made["decoder"] == "transformers"


@pytest.mark.slow
def test_experts_get_global_scales(run, tmp_path):
    """Most of these experts get no token."""
    folder = tiny.save(
        "qwen3_moe", tmp_path / "moe", **FAMILIES["qwen3_moe"][0] | {"num_experts": 8}
    )
    keys = {"target": "nvfp4", "method": "plus", "nsamples": "auto", "seqlen": "auto", **PRESET}
    results = run(folder, torch.tensor([[5, 5]]), kv_bits=4, **keys)
    assert any("No token reached" in note["message"] for note in results["fallbacks"])
    scales = [v for k, v in naive.tensors(results["checkpoint"]).items() if "input_global" in k]
    assert len(scales) == results["plan"]["matrices"] and min(scales) > 10
    assert logits(results["checkpoint"]).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["fp8_dynamic", "fp8_block", "w8a8", "w4a8", "nvfp4"])
def test_transformers_rounds_as_we_do(run, target, tmp_path):
    package = pytest.importorskip("compressed_tensors.quantization")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
    folder = tiny.save("llama", tmp_path / "model", **sizes)
    checkpoint = run(folder, target=target, kv_bits="fp8", method="plus", **PRESET)["checkpoint"]
    settings = json.loads(Path(checkpoint, "config.json").read_text())["quantization_config"]
    [group] = package.QuantizationConfig.model_validate(settings).config_groups.values()
    preset = package.preset_name_to_scheme(target.upper(), ["Linear"]).input_activations
    unlike = {"observer", "zp_dtype"}
    assert group.input_activations.model_dump(exclude=unlike) == preset.model_dump(exclude=unlike)

    theirs = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for name, weight in matrices(checkpoint).items() if target == "nvfp4" else ():
        # The package decodes these to bfloat16, whose error would move many activations a step.
        layer = theirs.get_submodule(name)
        layer.register_forward_pre_hook(partial(put_exact, weight))
    expected = theirs(PROBE_TOKENS).logits
    ours = open_model(checkpoint, "cpu", "float32", "reference")
    same, unrounded, float_cache = (
        distance(ours.simulating(*keys).whole()(PROBE_TOKENS).logits, expected)
        for keys in ((None, None), (16, None), (None, 16))
    )
    assert same < 0.2 * min(unrounded, float_cache)
