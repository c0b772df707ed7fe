"""Every target holds the solver's own weights, reads back, and refuses what it cannot hold."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import quant
import tiny
from outcomes import logits, matrices
from quant import export
from quant.formats import TARGETS, open_model
from quant.formats.compressed_tensors import CompressedTensors
from quant.formats.dequantized import FromFloat8
from quant.formats.safetensors_writer import write_safetensors
from quant.model.store import Shards
from quant.pipeline import entries
from quant.results import RunResults
from quant.summary import describe_run
from quant_kernels.checks import distance

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
WIDE |= {"initializer_range": 0.05}
# The bits of an even grid with as much error, where levels are floats or activations are rounded.
COARSER = {"fp8_dynamic": 5, "fp8_block": 5, "w8a8": 7, "mxfp4a16": 3.5, "nvfp4": 3.5}
SLOW = {
    name for name in TARGETS if re.search(r"exl3|_k_[sl]|q5_|mlc_q4f.._1|fp8_d|w8a8|iq4_nl", name)
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in TARGETS]
)
def test_the_file_holds_what_the_solver_chose(run, llama, wide, monkeypatch, target):
    model = llama if target in ("trellis", "exl3") else wide  # their search is slow
    solved, to_tensors = {}, entries.to_tensors
    monkeypatch.setattr(entries, "to_tensors", lambda s, *a: solved.update(s) or to_tensors(s, *a))
    results = run(model, target=target, groupsize="auto", method="plus", max_shard_size=100_000)
    stored = matrices(results["checkpoint"])
    assert stored.keys() == solved.keys()
    for name, solution in solved.items():
        outputs, inputs = solution.quantized.shape
        gains, solved_for = torch.ones(1), solution.quantized.dequantize()[:outputs, :inputs]
        if re.search("v_proj|up_proj", name):  # their rows take the next matrix's input factors
            gains = stored[name].norm(dim=1) / solved_for.norm(dim=1)
        limit = 1e-6 if len(gains) == 1 else 2e-3
        assert distance(stored[name] / gains[:, None], solved_for) < limit
    floats, exact = logits(model), logits(results["checkpoint"])
    bits = COARSER.get(target) or min(layer["bits"] for layer in results["layers"])
    assert distance(exact, floats) < 4.5 / 2**bits
    apart = 0.2 if target == "nvfp4" else 0.03  # a kernel's small error flips FP4 activations
    assert distance(logits(results["checkpoint"], "auto"), exact) < apart
    folder = Path(results["checkpoint"])
    files = [f for f in folder.iterdir() if f.suffix in (".safetensors", ".gguf", ".bin")]
    assert len(files) > 1
    size = sum(file.stat().st_size for file in files)
    assert size == pytest.approx(results["plan"]["checkpoint_bytes"], rel=0.08)
    assert re.search(rf"\| Format +\| {target} +\|", (folder / "README.md").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gguf_q2_k", "gguf_q4_1", "exl2"])
def test_plus_beats_rounding_on_a_files_grid_and_tuning_stays_on_it(run, wide, target):
    floats, settings = logits(wide), {"target": target, "groupsize": "auto", "nsamples": 64}
    settings |= {"wbits": 2} if target == "exl2" else {}
    text = torch.randint(3, 43, (64, 40))
    errors = {}
    for method in ("rtn", "plus", "distilled"):
        results = run(wide, text, method=method, out=method, seqlen=40, **settings)
        errors[method] = distance(logits(results["checkpoint"]), floats)
    assert errors["plus"] < 0.8 * errors["rtn"]
    assert errors["distilled"] < 1.15 * errors["plus"]  # a random model gains nothing from it


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "gguf_q4_k"}, r"q_proj and \d+ more: q4_k needs a multiple of 256.*gguf_q4_0"),
        ({"target": "gguf_q4_0", "wbits": 3}, "needs wbits=4"),
        ({"target": "gguf_q4_0", "groupsize": 64, "sym": False}, "groupsize=32 and sym=true"),
        ({"target": "exl2", "static_groups": False}, "static_groups=true"),
        ({"target": "vllm", "wbits": 3}, "Choose from 4, 8"),
        ({"target": "vllm", "groupsize": 64}, "down_proj.*96 inputs.*groupsize=32"),
        ({"target": "vllm", "target.shards": 2}, "down_proj.*48 inputs.*groupsize=-1"),
        ({"target": "vllm", "overrides": "k_proj:8"}, "fuses .*q_proj.*k_proj"),
        ({"target": "vllm", "skip": "up_proj"}, "fuses .*gate_proj"),
        ({"target": "compressed_tensors", "groupsize": 64}, "down_proj.*groupsize=32"),
        ({"target": "mlc_q4f16_1", "skip": "o_proj"}, "o_proj.*none can stay in float"),
        ({"target": "mlc_q4f16_1", "bpw": 4.5}, "one bit-width"),
        ({"target": "exl2", "target.shards": 2}, "target.shards is for"),
        ({"wbits": 5}, "target=gptq has no 5-bit grid"),
    ],
)
def test_constraints_are_checked_before_any_work(run, tmp_path, settings, message):
    with pytest.raises(quant.Refusal, match=message):
        run(**{"groupsize": "auto"} | settings)
    assert not (tmp_path / "out").exists()


def test_vllm_gets_one_bit_width_for_each_fused_set_and_rules_for_its_own_names(run):
    results = run(target="vllm", bpw=6.5, skip="layers.1.self_attn")
    config = open_model(results["checkpoint"]).packed.settings
    assert (config["sym"], config["desc_act"], config["group_size"]) == (True, False, 32)

    def bits_in_vllm(name):
        name = re.sub("(gate|up)_proj", "gate_up_proj", re.sub("[qkv]_proj", "qkv_proj", name))
        rule = next((rule for rule in config["dynamic"] if re.match(rule[2:], name)), "+")
        return None if rule[0] == "-" else config["dynamic"].get(rule, config)["bits"]

    assert {layer["bits"] for layer in results["layers"]} == {4, 8}
    assert all(bits_in_vllm(layer["name"]) == layer["bits"] for layer in results["layers"])
    assert bits_in_vllm("model.layers.1.self_attn.k_proj") is None


def test_a_budget_takes_only_the_types_that_a_layer_can_hold(run):
    results = run(target="gguf_q4_0", groupsize="auto", bpw=6)
    assert {layer["bits"] for layer in results["layers"]} <= {4, 5, 8}
    assert 5.7 < results["bits_per_weight"] <= 6
    with pytest.raises(quant.Refusal, match=r"256 inputs.*embedding_bits") as refusal:
        run(target="gguf_q4_0", groupsize="auto", bpw=3)
    assert "groupsize" not in str(refusal.value)


def test_version_1_never_needs_a_zero_point_of_0(run, tmp_path):
    model = tiny.model("llama")
    model.model.layers[0].mlp.up_proj.weight.data.abs_()
    model.save_pretrained(tmp_path / "source")
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    for version, least in ((1, 1), (2, 0)):
        results = run(tmp_path / "source", out=f"v{version}", **{"target.version": version})
        reader = open_model(results["checkpoint"]).packed
        assert reader.settings["format"] == ("gptq", "gptq_v2")[version - 1]
        assert min(int(w.zeros().min()) for w in reader.read(reader.names).values()) == least


@pytest.mark.parametrize(
    ("settings", "route"),
    [
        ({"wbits": 3}, ["compressed_tensors", "gptq", "gguf_q4_0", "gguf_q8_0", "vllm"]),
        (
            {"sym": True, "embedding_bits": 4, "head_bits": 4},
            ["mlc_q4f16_0", "gguf_q4_0", "mlc_q4f32_1", "gptq"],
        ),
        ({"static_groups": False}, ["gptq"]),
        ({"sym": True, "groupsize": -1, "target": "gptq"}, ["gguf_q4_0"]),
        ({"target": "gguf_q4_0"}, ["vllm"]),
    ],
)
def test_export_changes_no_weight(run, command, settings, route):
    checkpoint = run(**settings)["checkpoint"]
    weights, expected = matrices(checkpoint), logits(checkpoint)
    for number, target in enumerate(route):
        code, _, error = command(
            export, f"checkpoint={checkpoint}", f"target={target}", f"out={number}"
        )
        assert code == 0, error
        checkpoint = str(number)
        assert all(torch.equal(weights[name], own) for name, own in matrices(checkpoint).items())
        assert distance(logits(checkpoint), expected) < 1e-5


def test_export_leaves_no_embedding_packed_that_the_runtime_cannot_read(run, command, tmp_path):
    source = tiny.save("gpt_bigcode", tmp_path / "source")
    checkpoint = run(source, target="mlc_q4f16_1")["checkpoint"]
    for target, outer in {"gguf_q4_0": {"transformer.wte"}, "gptq": set()}.items():
        code, *_ = command(export, f"checkpoint={checkpoint}", f"target={target}", f"out={target}")
        assert code == 0
        assert {name for name in matrices(target) if ".h." not in name} == outer
        assert distance(logits(target), logits(checkpoint)) < 1e-5


@pytest.mark.parametrize(
    ("settings", "target", "message"),
    [
        ({}, "gguf_q4_0", "symmetric grid of 4 bits.*quant run .*target=gguf_q4_0.*gguf_q5_0"),
        ({"overrides": ["layers.1:8"]}, "gguf_q4_0", r"path=\S+prose.txt`(?!.*gguf_q5_0)"),
        ({"static_groups": False}, "compressed_tensors", "activation order"),
        ({"wbits": 3, "sym": True}, "mlc_q3f16_1", "do not split into groups of 40"),
        ({"sym": True}, "mlc_q4f16_1", "(?s)lm_head.*float.*quant run"),
        ({"sym": True}, "exl2", "super-block scale"),
        ({"target": "gguf_q4_1"}, "gptq", "not whole numbers"),
    ],
)
def test_export_refuses_to_round_again(run, command, settings, target, message):
    checkpoint = run(**settings)["checkpoint"]
    code, _, error = command(export, f"checkpoint={checkpoint}", f"target={target}", "out=new")
    assert code == 1 and re.search(message, error), error
    assert not list(Path().glob("*new*"))


@pytest.mark.parametrize("target", ["gguf_q4_0", "mlc_q4f16_0", "exl2", "compressed_tensors"])
def test_a_cut_file_is_refused_and_a_whole_one_can_be_quantized_again(run, target):
    checkpoint = Path(run(target=target, method="rtn")["checkpoint"])
    again = run(checkpoint, dequantize=True, method="rtn", wbits=8, out="again")
    assert distance(logits(again["checkpoint"]), logits(checkpoint)) < 0.05
    file = max(checkpoint.iterdir(), key=lambda file: file.stat().st_size)
    data = file.read_bytes()
    for kept in (len(data) - 100, 300, 3):
        file.write_bytes(data[:kept])
        with pytest.raises(quant.Refusal, match="cut short"):
            quant.load(checkpoint)


def test_act_order_groups_are_declared(run):
    """vLLM discards `g_idx`, so it would misread a file that does not declare them."""
    results = run(sym=True, static_groups=False)
    assert open_model(results["checkpoint"]).packed.settings["desc_act"] is True
    assert "Not in vLLM: it fails on act-order" in describe_run(RunResults(**results))


def test_every_tensor_is_aligned_to_its_dtype(tmp_path):
    """Runtimes that map the file use the bytes where they lie."""
    tensors = {"a": torch.ones(3).half(), "b": torch.ones(3).int(), "c": torch.ones(1).long()}
    write_safetensors(tmp_path, lambda: [dict(tensors)], 1000)
    data = (tmp_path / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name, tensor in tensors.items():
        assert (start + header[name]["data_offsets"][0]) % tensor.itemsize == 0


def test_compressed_tensors_groups_are_chosen_in_that_packages_order():
    bit_widths = {"re:model.*": 8, "re:.*_proj": 3, "Linear": 4, "model.o_proj": 2}
    groups = {
        target: {"targets": [target], "weights": {"num_bits": bits, "group_size": 32}}
        for target, bits in bit_widths.items()
    }
    format = CompressedTensors("compressed_tensors")
    for name, bits in {"model.o_proj": 2, "model.q_proj": 3, "model.fc": 8, "embed_out": 4}.items():
        assert format.stored_scheme({"config_groups": groups}, name, {}, (64, 64)).bits == bits


def test_the_last_fp8_tile_may_be_short(tmp_path):
    weight = torch.ones(6, 4).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1.0], [2.0]])
    save_file({"a.weight": weight, "a.weight_scale": scales}, tmp_path / "model.safetensors")
    settings = {"config_groups": {"all": {"weights": {"block_structure": [4, 4]}}}}
    [floats] = FromFloat8(Shards(tmp_path), settings).read(["a.weight"]).values()
    assert floats[:, 0].tolist() == [1, 1, 1, 1, 2, 2]
