"""Sources with MXFP4 experts, against transformers' own dequantization."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

import naive
import shrunk
import tiny
from damage import change_tensors
from families import FAMILIES
from outcomes import same_weights
from quant import Refusal
from quant.formats import open_float

DOWN = "model.layers.1.mlp.experts.down_proj"


def random_bytes(*shape, among=(0, 256)):
    return torch.randint(*among, shape, dtype=torch.uint8)


def gpt_oss():
    def pack(state):
        for key in [key for key in state if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = state.pop(key).shape
            state[f"{key}_blocks"] = random_bytes(experts, outputs, inputs // 32, 16)
            state[f"{key}_scales"] = random_bytes(experts, outputs, inputs // 32, among=(119, 124))

    folder = tiny.save("gpt_oss", Path("source"), dtype=torch.bfloat16, **FAMILIES["gpt_oss"][0])
    change_tensors(folder, pack)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, Mxfp4Config(dequantize=True)


def deepseek_v4():
    """FP8 with E8M0 scales, but for the routed experts."""

    def pack(state):
        for key in [key for key in state if ".experts." in key or key.endswith("wo_b.weight")]:
            outputs, inputs = state[key].shape
            if ".experts." in key:
                state[key] = random_bytes(outputs, inputs // 2).view(torch.int8)
            else:
                state[key], outputs = torch.randn(outputs, inputs).to(torch.float8_e4m3fn), 2
            scales = random_bytes(outputs, inputs // 32, among=(119, 124))
            state[key.replace(".weight", ".scale")] = scales.view(torch.float8_e8m0fnu)

    folder = Path("source")
    shrunk.model("deepseek_v4", moe_intermediate_size=64).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    change_tensors(folder, pack)
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return folder, FineGrainedFP8Config(dequantize=True)


@pytest.mark.parametrize("make", [gpt_oss, pytest.param(deepseek_v4, marks=pytest.mark.slow)])
def test_mxfp4_is_read_on_request_as_transformers_reads_it(run, make):
    folder, request = make()
    with pytest.raises(Refusal, match=r"already quantized, as (mxfp4|fp8).*dequantize=true"):
        run(folder)
    theirs = AutoModelForCausalLM.from_pretrained(folder, quantization_config=request)
    plain = AutoModelForCausalLM.from_config(type(theirs.config).from_pretrained(folder))
    del plain.config.quantization_config
    plain.bfloat16().load_state_dict(theirs.state_dict())
    plain.save_pretrained("plain")
    tiny.tokenizer().save_pretrained("plain")

    ours, expected = (
        open_float(f, "cpu", "auto", "auto", True).weights for f in ("source", "plain")
    )
    ours, expected = ours.read(ours.expected), expected.read(expected.expected)
    assert all(torch.equal(ours[name], expected[name]) for name in expected)
    results = run(folder, dequantize=True)
    assert same_weights(results, run("plain", out="expected"))
    assert "mxfp4" not in Path("out/model/config.json").read_text()
    assert not any(key.endswith("_blocks") for key in naive.tensors("out/model"))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda state: state.pop(f"{DOWN}_scales"), "lacks its MXFP4 blocks or scales"),
        (lambda state: state.update({f"{DOWN}_scales": random_bytes(3, 64, 2)}), "do not fit"),
    ],
)
def test_damaged_mxfp4_is_refused(damage, said):
    folder, _ = gpt_oss()
    change_tensors(folder, damage)
    with pytest.raises(Refusal, match=f"{DOWN} {said}"):
        open_float(str(folder), "cpu", "auto", "auto", True)
