"""MLX's and AWQ's tensors against independent decoders, their conversions, and their refusals."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from test_other_quantizers import assert_loads_as, awq_packed, published
from test_runtime_table import source

import naive
import quant
import tiny
from outcomes import logits, matrices
from quant import export
from quant.formats.mlx import Mlx

UP = "model.layers.1.mlp.up_proj"


def mlx_weights(words, scales, biases, bits):
    """scale · code + bias in float64, from each row's stream of bits."""
    raw = words.contiguous().view(torch.uint8).numpy()
    stream = np.unpackbits(raw, axis=-1, bitorder="little").reshape(*scales.shape, -1, bits)
    codes = torch.from_numpy(stream @ 2.0 ** np.arange(bits))
    return (codes * scales[..., None].double() + biases[..., None].double()).flatten(-2)


@given(
    st.sampled_from(Mlx.bit_widths),
    st.sampled_from([32, 64, 128]),
    st.sampled_from([torch.bfloat16, torch.float16]),
    st.integers(1, 5),
)
def test_any_mlx_tensors_decode_and_encode(bits, size, dtype, rows):
    format_ = Mlx("mlx", dtype=dtype)
    scheme = format_.scheme(bits, size, False)
    words = torch.randint(256, (rows, 3, size * bits // 8), dtype=torch.uint8)
    scales, biases = (torch.randn(2, rows, 3) / 16).to(dtype)
    scales[0, 0], scales[0, 1], words[0, 1] = 0, 1e-7, 0  # groups of equal weights
    stored = {"words": words.flatten(1).view(torch.uint32), "scales": scales, "biases": biases}
    expected = mlx_weights(*stored.values(), bits)
    weight = format_.decode(stored, (rows, 3 * size), scheme)
    torch.testing.assert_close(weight.dequantize().double(), expected, rtol=1e-6, atol=1e-6)
    assert weight.zeros()[:2, 0].half().isfinite().all()
    assert torch.equal(mlx_weights(*format_.encode(weight, scheme).values(), bits), expected)


def test_mlx_holds_the_solvers_grid_in_bfloat16_with_experts_stacked(run, monkeypatch):
    solved, encode = [], Mlx.encode
    monkeypatch.setattr(Mlx, "encode", lambda *a: solved.append(a[1].dequantize()) or encode(*a))
    settings = {"wbits": 3, "method": "plus", "overrides": "layers.1.mlp:5:64", "groupsize": 128}
    checkpoint = run(source("qwen3_moe", num_experts=2), target="mlx", **settings)["checkpoint"]
    stored, read = naive.tensors(checkpoint), matrices(checkpoint)
    for weight in read.values():
        assert any(each.shape == weight.shape and torch.equal(each, weight) for each in solved)
    stack = "model.layers.1.mlp.switch_mlp.up_proj"
    config = json.loads(Path(checkpoint, "config.json").read_text())["quantization"]
    assert (config["bits"], config[stack]["bits"], config[stack]["group_size"]) == (3, 5, 64)
    assert {"lm_head", "model.embed_tokens"} <= read.keys()
    assert {each.dtype for each in stored.values()} == {torch.bfloat16, torch.uint32}
    theirs = mlx_weights(*(stored[f"{stack}.{end}"] for end in ("weight", "scales", "biases")), 5)
    ours = read["model.layers.1.mlp.experts.1.up_proj"]
    torch.testing.assert_close(ours.double(), theirs[1], rtol=0, atol=1e-7)


@pytest.mark.parametrize(("sym", "dtype"), [(False, "float32"), (True, "float16")])
def test_gptq_goes_to_mlx_and_to_awq_and_back(run, command, sym, dtype):
    checkpoint = run(source("llama"), method="rtn", sym=sym)["checkpoint"]
    expected, notes = matrices(checkpoint), {}
    for start, target in [(checkpoint, "mlx"), (checkpoint, "awq"), ("mlx", "gptq")]:
        arguments = f"checkpoint={start}", f"target={target}", f"out={target}", "json=true"
        code, results, error = command(export, *arguments)
        assert code == 0, error
        assert all(torch.equal(each, expected[name]) for name, each in matrices(target).items())
        notes[target] = str(results["fallbacks"])
    assert f"scales and biases are {dtype} in a bfloat16 model" in notes["mlx"]


@pytest.mark.parametrize(
    ("settings", "target", "reason"),
    [
        ({"target": "mlx"}, "awq", "zero points are not whole numbers"),
        ({"wbits": 8}, "awq", "do not all lie on the format's grid of 4 bits"),
        ({"static_groups": False}, "mlx", "follow the activation order"),
        ({"groupsize": 16}, "mlx", "group size of 32, 64 or 128"),
    ],
)
def test_an_export_that_would_lose_says_why(run, command, settings, target, reason):
    checkpoint = run(**settings)["checkpoint"]
    code, _, error = command(export, f"checkpoint={checkpoint}", f"target={target}", "out=copy")
    assert code == 1 and reason in error and not Path("copy").exists()


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "changes", "settings", "message"),
    [
        ("llama", {}, {"target": "mlx", "groupsize": 64}, "96 inputs. Use groupsize=32"),
        ("llama", {}, {"target": "mlx", "sym": True}, "needs sym=false"),
        ("llama", {"hidden_act": "gelu"}, {"target": "mlx"}, "hidden_act=gelu"),
        ("bloom", {}, {"target": "mlx"}, "not bloom"),
        (
            "mixtral",
            {"rope_parameters": YARN, "head_dim": 16},
            {"target": "mlx"},
            "no yarn scaling",
        ),
        ("mixtral", {}, {"target": "mlx", "overrides": "experts.1:8"}, "fuses .*experts.0"),
        ("gpt2", {}, {"target": "mlx", "head_bits": 8}, "Set embedding_bits"),
        ("gpt2", {}, {"target": "awq"}, "not Conv1D"),
        ("llama", {}, {"target": "awq", "head_bits": 4}, "only the blocks"),
        ("llama", {}, {"target": "awq", "overrides": "o_proj:4:64"}, "one group size"),
    ],
)
def test_what_the_runtimes_would_not_run_is_refused(run, family, changes, settings, message):
    with pytest.raises(quant.Refusal, match=message):
        run(tiny.save(family, Path("source"), **changes), **settings)
    assert not Path("out").exists()


def test_damaged_mlx_tensors_are_named(run):
    folder = Path(run(target="mlx", method="rtn")["checkpoint"])
    whole = naive.tensors(folder)
    scales, biases = f"{UP}.scales", f"{UP}.biases"
    for tensors, message in [
        ({k: v for k, v in whole.items() if k != biases}, "up_proj.biases is missing"),
        (whole | {scales: whole[scales].repeat(1, 3)}, "no affine grid for 64 inputs"),
        (whole | {biases: whole[biases] * torch.nan}, "not finite"),
    ]:
        save_file(tensors, folder / "model.safetensors")
        with pytest.raises(quant.Refusal, match=message):
            logits(folder)
    tiny.edit_json(
        folder / "config.json", quantization={UP: {"mode": "nvfp4"}}, quantization_config={}
    )
    with pytest.raises(quant.Refusal, match="MLX's nvfp4 weights"):
        logits(folder)


def test_auto_awqs_files_are_read_and_written_to_the_bit(command):
    folder, state, model = published(0, lambda name: 16 if "o_proj" in name else 4)
    state = awq_packed(state)
    save_file(state, folder / "model.safetensors")
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings))
    assert_loads_as(folder, model)
    assert command(export, f"checkpoint={folder}", "target=awq", "out=copy")[0] == 0
    copy = naive.tensors("copy")
    assert copy.keys() == state.keys() and all(torch.equal(copy[k], state[k]) for k in state)
    for changes, message in [({"version": "GEMV"}, "gemv layout"), ({"w_bit": 3}, "at 3 bits")]:
        (folder / "quant_config.json").write_text(json.dumps(settings | changes))
        with pytest.raises(quant.Refusal, match=message):
            quant.load(folder)
