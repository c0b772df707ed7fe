"""compressed-tensors' presets: their levels and scales, and their files beside the package's."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import naive
import quant
import tiny
from outcomes import PROBE_TOKENS, interrupt_after_first_block, logits, matrices, same_weights
from quant import export
from quant.formats import open_float
from quant.formats.compressed_tensors.presets import PRESETS
from quant.pipeline import entries
from quant.solver import MinMaxGrid, SearchGrid, nearest
from quant.solver.float_levels import E2M1, E4M3, from_bit_patterns, to_bit_patterns
from quant_kernels.checks import distance

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
SIZES |= {"num_hidden_layers": 1, "initializer_range": 0.05, "dtype": torch.bfloat16}
NEAREST = {"groupsize": "auto", "method": "rtn"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("source"), **SIZES)


def test_bit_patterns_are_those_of_the_float_types():
    codes = torch.arange(256, dtype=torch.uint8)
    patterns = to_bit_patterns(codes, 8)
    assert torch.equal(patterns.view(torch.float8_e4m3fn).float(), E4M3.decode(codes))
    assert torch.equal(from_bit_patterns(patterns, 8)[1:-1], codes[1:-1])
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    levels = E2M1.decode(from_bit_patterns(codes[:16], 4))
    assert levels.tolist() == magnitudes + [-each for each in magnitudes]
    assert torch.equal(to_bit_patterns(from_bit_patterns(codes[:16], 4), 4), codes[:16])


@pytest.mark.parametrize(
    ("target", "dtype"), [("nvfp4a16", torch.float8_e4m3fn), ("mxfp4a16", torch.float8_e8m0fnu)]
)
def test_the_search_tries_distinct_scales_that_the_format_holds(target, dtype):
    scheme, weight = PRESETS[target], torch.randn(40, 64) * torch.logspace(0, 2, 40)[:, None]
    scales, _ = SearchGrid().candidates(scheme.grouped(weight), scheme)
    assert torch.equal(scales.to(dtype).float(), scales)
    assert (scales.sort(0).values.diff(dim=0) > 0).all()
    searched, plain = (nearest(weight, scheme, grid) for grid in (SearchGrid(), MinMaxGrid()))
    assert searched.error < plain.error


def test_a_tile_has_one_scale_however_its_rows_are_split(monkeypatch):
    monkeypatch.setitem(quant.solver.strips.WEIGHTS_AT_ONCE, "cpu", 100 * 256)
    weight = torch.randn(256, 256) * torch.linspace(1, 9, 256)[:, None]
    scales = nearest(weight, PRESETS["fp8_block"], SearchGrid()).quantized.scales
    peaks = weight.view(2, 128, 2, 128).abs().amax((1, 3))
    assert torch.equal(scales, (peaks / 448).half().float().repeat_interleave(128, 0))


def test_fused_matrices_share_a_global_scale_and_bfloat16_holds_every_weight(run):
    folder = tiny.save("mixtral", Path("moe"), num_local_experts=2, num_hidden_layers=1)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.layers[0].self_attn.k_proj.weight.data *= 20
    model.model.layers[0].mlp.experts.gate_up_proj.data[0, :96] *= 20
    model.save_pretrained(folder)
    checkpoint = run(folder, target="nvfp4a16", **NEAREST)["checkpoint"]
    found = {
        key.removeprefix("model.layers.0.").removesuffix(".weight_global_scale"): float(value)
        for key, value in naive.tensors(checkpoint).items()
        if key.endswith("global_scale")
    }
    q, k, v, o = (found.pop(f"self_attn.{each}_proj") for each in "qkvo")
    assert q == k == v < o
    first, second = ([found[key] for key in found if f"experts.{e}." in key] for e in (0, 1))
    assert first.count(min(first)) == 2 and min(first) < min(second)
    assert all(torch.equal(w.bfloat16().float(), w) for w in matrices(checkpoint).values())


def test_shapes_that_do_not_fit_and_lossy_exports_are_refused(run, source, command):
    with pytest.raises(quant.Refusal, match=r"128 × 128 do not divide.*fp8_dynamic"):
        run(target="fp8_block", **NEAREST)
    with pytest.raises(quant.Refusal, match="needs groupsize=16"):
        run(target="nvfp4a16", groupsize=32)
    run(source, target="compressed_tensors", sym=True, **NEAREST)
    for target, reason in {"w4a8": "INT8 per token", "mxfp4a16": "table of levels"}.items():
        code, _, error = command(export, "checkpoint=out", f"target={target}", "out=new")
        assert code and reason in error


@pytest.mark.slow
@pytest.mark.parametrize("target", ["nvfp4", "mxfp4a16", "fp8_block"])
def test_tuned_weights_survive_a_resume_and_the_file(run, monkeypatch, target):
    source = tiny.save("llama", Path("source"), **SIZES | {"num_hidden_layers": 2})
    settings = {"target": target, "groupsize": "auto", "method": "tuned", "dtype": "float32"}
    settings |= {"method.augmentation": None}
    solved, to_tensors = {}, entries.to_tensors
    monkeypatch.setattr(entries, "to_tensors", lambda s, *a: solved.update(s) or to_tensors(s, *a))
    whole = run(source, out="whole", **settings)
    for name, weight in matrices(whole["checkpoint"]).items():
        assert torch.equal(weight, solved[name].quantized.dequantize())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        run(source, **settings)
    assert same_weights(whole, run(source, **settings))
    assert quant.diagnose(whole["checkpoint"], source)["findings"] == []


def error_in_transformers(folder, target):
    """In float32, once a first pass has decompressed the weights. For FP4 that needs bfloat16."""
    dtype = torch.bfloat16 if "fp4" in target else torch.float32
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    theirs(PROBE_TOKENS)
    torch.nn.Module.float(theirs)  # which transformers' own method refuses
    return distance(theirs(PROBE_TOKENS).logits.detach(), logits(folder))


def verdicts(results):
    return {each["runtime"]: each["status"] for each in results["runtimes"]["verdicts"]}


@pytest.mark.slow
@pytest.mark.parametrize("target", PRESETS)
def test_the_package_validates_ours_and_transformers_runs_it(run, source, target):
    package = pytest.importorskip("compressed_tensors.quantization")
    results = run(source, target=target, groupsize="auto")
    folder = Path(results["checkpoint"])
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    [group] = package.QuantizationConfig.model_validate(settings).config_groups.values()
    preset = package.preset_name_to_scheme(target, ["Linear"])
    unused = {"observer", "zp_dtype"}
    assert group.weights.model_dump(exclude=unused) == preset.weights.model_dump(exclude=unused)
    assert error_in_transformers(folder, target) < 5e-3
    assert verdicts(results) == {"transformers": "runs", "vLLM": "rules only"}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["nvfp4a16", "mxfp4a16", "fp8_block", "w8a8"])
def test_the_table_says_which_experts_transformers_reads(run, target):
    pytest.importorskip("compressed_tensors")
    source = tiny.save("mixtral", Path("moe"), num_local_experts=2, **SIZES)
    results = run(source, target=target, **NEAREST)
    try:
        runs = error_in_transformers(results["checkpoint"], target) < 5e-3
    except RuntimeError:
        runs = False
    assert verdicts(results)["transformers"] == ("runs" if runs else "no")


def made_by_the_package(folder, preset):
    """Rounded to nearest, with the package's own scales."""
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = tiny.model("llama", **SIZES)
    config = package.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        weight, (bands, groups), divisor = layer.weight.data, layer.weight_scale.shape, None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = divisor = generate_gparam(*weight.aminmax())
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data.fill_(300)
        peaks = weight.view(bands, len(weight) // bands, groups, -1).abs().amax((1, 3))
        scales, _ = calculate_qparams(-peaks, peaks, layer.quantization_scheme.weights, divisor)
        layer.weight_scale.data = scales.to(layer.weight_scale)
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("target", PRESETS)
def test_we_read_what_the_package_writes(source, command, target):
    folder = made_by_the_package(Path("theirs"), target.upper())
    # Their NVFP4 weights are not exact in bfloat16, which sends some activations to other levels.
    limit = {"nvfp4a16": 0.02, "nvfp4": 0.2}.get(target, 5e-3)
    assert error_in_transformers(folder, target) < limit
    assert quant.diagnose(folder, source)["findings"] == []
    assert command(export, "checkpoint=theirs", f"target={target}", "out=copy")[0] == 0
    assert torch.equal(logits("copy"), logits(folder))
    floats = open_float(str(folder), "cpu", "auto", "auto", dequantize=True).weights
    for name, weight in matrices(folder).items():
        assert torch.equal(floats.read([f"{name}.weight"])[f"{name}.weight"], weight.bfloat16())
        if target == "mxfp4a16":  # our baseline has the usual scales
            original = naive.tensors(source)[f"{name}.weight"]
            rounded = nearest(original, PRESETS[target], MinMaxGrid()).quantized.scales
            scales = naive.tensors(folder)[f"{name}.weight_scale"]
            assert torch.equal(rounded, 2 ** (scales.float() - 127))
