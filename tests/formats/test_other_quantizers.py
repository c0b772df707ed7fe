"""GPTQ checkpoints as AutoGPTQ and AutoRound publish them, packed here a bit at a time."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import naive
import quant
import tiny
from quant import Refusal
from quant import export as export_command
from quant.formats import open_model

TOKENS = torch.arange(5, 37)[None]
UP = "model.layers.1.mlp.up_proj"
AUTO_GPTQ = {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}
AUTO_ROUND = {"bits": 4, "group_size": 32, "sym": False, "data_type": "int"}


def words(codes, bits):
    """Codes [K, N] as int32 [K·bits/32, N]."""
    stream = (codes.T.numpy()[..., None] >> np.arange(bits) & 1).astype(np.uint8)
    raw = np.packbits(stream.reshape(codes.shape[1], -1), axis=1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(raw).view(np.int32).T.copy())


def published(zero_offset=1, bits_of=lambda name: 4):
    """A folder with a float config, the tensors to put in it, and the model that they stand for."""
    model, folder = tiny.model("llama"), Path("published")
    model.config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    state = dict(model.state_dict())
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if not isinstance(layer, torch.nn.Linear) or (bits := bits_of(name)) == 16:
            continue
        groups = torch.arange(layer.in_features) // 32
        grid = int(groups[-1]) + 1, layer.out_features
        codes = torch.randint(2**bits, (layer.in_features, layer.out_features))
        zeros = torch.randint(zero_offset, 2**bits, grid)
        scales = (torch.randn(grid) / 2**bits / 4).half()  # AutoRound's may be negative
        del state[f"{name}.weight"]
        state[f"{name}.qweight"], state[f"{name}.scales"] = words(codes, bits), scales
        state[f"{name}.qzeros"] = words(zeros.T - zero_offset, bits).T.contiguous()
        layer.weight.data = ((codes - zeros[groups]) * scales.float()[groups]).T
    return folder, state, model


def assert_loads_as(folder, model):
    ours = quant.load(folder, "cpu", "float32", "reference")
    torch.testing.assert_close(ours(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-4)
    return ours


def with_zero_biases(state):
    names = [key.removesuffix(".scales") for key in state if key.endswith(".scales")]
    return state | {f"{n}.bias": torch.zeros(state[f"{n}.scales"].shape[1]).half() for n in names}


@pytest.mark.parametrize(
    ("weights", "config", "settings"),
    [
        ("gptq_model-4bit-32g.safetensors", "quantize_config.json", AUTO_GPTQ),
        ("gptq_model-4bit-32g.bin", "quantize_config.json", AUTO_GPTQ),
        ("llama-7b-4bit-32g.pt", "quantize_config.json", AUTO_GPTQ | {"quant_method": "GPTQ"}),
        ("mine.safetensors", "quantize_config.json", AUTO_GPTQ | {"model_file_base_name": "mine"}),
        ("model.safetensors", "quant_config.json", {"w_bit": 4, "q_group_size": 32}),
        ("pytorch_model.bin", "config.json", AUTO_GPTQ),
    ],
)
def test_older_names_and_file_types(weights, config, settings):
    folder, state, model = published()
    state = with_zero_biases(state) | {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)
    }
    (save_file if weights.endswith("safetensors") else torch.save)(state, folder / weights)
    torch.save({}, folder / "training_args.bin")
    if "model_file_base_name" in settings:
        save_file({"other": torch.ones(1)}, folder / "mine.act-order.safetensors")
    if config == "config.json":
        tiny.edit_json(folder / config, quantization_config=settings)
    else:
        (folder / config).write_text(json.dumps(settings))
    assert_loads_as(folder, model)


def test_shards_under_an_older_name():
    folder, state, model = published()
    stem, keys = "gptq_model-4bit-32g", sorted(state)
    shards = {key: f"{stem}-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(keys)}
    for file in set(shards.values()):
        save_file({key: state[key] for key in keys if shards[key] == file}, folder / file)
    (folder / "quantize_config.json").write_text(json.dumps(AUTO_GPTQ))
    with pytest.raises(Refusal, match="not their index"):
        quant.load(folder)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_loads_as(folder, model)


@pytest.mark.slow
def test_zero_biases_are_no_fault_and_are_not_passed_on(command):
    folder, state, model = published()
    save_file(with_zero_biases(state), folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config=AUTO_GPTQ | {"quant_method": "gptq"})
    kinds = {finding["kind"] for finding in quant.diagnose(folder, device="cpu")["findings"]}
    assert "spurious_bias" not in kinds
    assert command(export_command, f"checkpoint={folder}", "out=copy")[0] == 0
    assert not any(key.endswith("bias") for key in naive.tensors("copy"))
    assert_loads_as("copy", model)


@pytest.mark.parametrize(
    ("packing", "zero_offset"),
    [
        ({"packing_format": "auto_round:auto_gptq"}, 1),
        ({"packing_format": "auto_round"}, 0),
        ({"packing_format": "auto_round:gptqmodel"}, 0),
        ({"quant_method": "intel/auto-round", "backend": "auto_round:gptq:exllamav2"}, 1),
        ({"quant_method": "intel/auto-round", "backend": "auto_round:exllamav2"}, 0),
    ],
)
def test_auto_rounds_packings_with_mixed_precision(packing, zero_offset):
    def bits_of(name):
        return 3 if name == UP else 16 if "o_proj" in name else 8 if "up_proj" in name else 4

    folder, state, model = published(zero_offset, bits_of)
    save_file(state, folder / "model.safetensors")
    layers = {r".*up_proj.*": {"bits": 8}, UP: {"bits": 3}}
    layers |= {r".*o_proj.*": {"bits": 16, "data_type": "float"}}
    settings = AUTO_ROUND | {"quant_method": "auto-round", "extra_config": layers} | packing
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    assert_loads_as(folder, model).save_pretrained("again")
    assert_loads_as("again", model)


def awq_packed(state):
    """The same 4-bit tensors in AWQ's GEMM layout."""
    for name in [key.removesuffix(".scales") for key in state if key.endswith(".scales")]:
        groups, outputs = state[f"{name}.scales"].shape
        order = (
            torch.arange(0, outputs, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
        ).ravel()
        by_output = {
            "qweight": naive.unpack(state[f"{name}.qweight"], 4, 32 * groups).T,
            "qzeros": naive.unpack(state[f"{name}.qzeros"].T, 4, outputs),
        }
        state |= {f"{name}.{k}": words(v[order], 4).T.contiguous() for k, v in by_output.items()}
    return state


@pytest.mark.slow
def test_auto_rounds_awq_packing(command):
    folder, state, model = published(zero_offset=0)
    save_file(awq_packed(state), folder / "model.safetensors")
    settings = AUTO_ROUND | {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    assert_loads_as(folder, model)
    assert command(export_command, f"checkpoint={folder}", "out=copy")[0] == 0
    assert_loads_as("copy", model)
    assert quant.diagnose(folder, repair="repaired", device="cpu")["repaired"]
    assert_loads_as("repaired", model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"packing_format": "auto_round:mlx"}, "auto_round:mlx packing"),
        ({"act_bits": 8}, "quantized activations"),
        ({"extra_config": {UP: {"data_type": "mx_fp"}}}, "mx_fp weights"),
        ({"rotation_config": {"block_size": 32}}, "rotated weights"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "marlin"),
    ],
)
def test_what_only_looks_like_gptq_is_refused(settings, message):
    folder, state, _ = published()
    save_file(state, folder / "model.safetensors")
    stated = AUTO_ROUND | {"quant_method": "auto-round"} | settings
    tiny.edit_json(folder / "config.json", quantization_config=stated)
    with pytest.raises(Refusal, match=message):
        open_model(str(folder), "cpu")
