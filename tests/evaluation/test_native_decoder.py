"""The native and Triton decoders, against transformers running the same checkpoint."""

import json
import math
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import quant
import tiny
from fake_cuda import fake_cuda
from places import on_three_threads
from quant import bench, generate
from quant.evaluation import generation, native_decoder
from quant.formats import open_model
from quant.memory import estimates
from quant.memory.budget import Budget
from quant.utils.console import Fallbacks
from quant_kernels import Backend, backends, checks, native
from quant_kernels.checks import distance

needs_native = pytest.mark.skipif(not native.library(), reason="built without a C compiler")
needs_triton = pytest.mark.skipif(not backends.has_triton(), reason="Triton is not installed")
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
CASES = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}, {}),
    "tied": (
        "llama",
        {"tie_word_embeddings": True, "num_key_value_heads": 1, "intermediate_size": 88},
        {"embedding_bits": 8, "head_bits": 8, "static_groups": False},
    ),
    "mistral": ("mistral", {"sliding_window": 9}, {"overrides": ["k_proj:3", "up_proj:2:16"]}),
    "qwen2": ("qwen2", SLIDING, {"head_bits": 4}),
    "qwen3": ("qwen3", {"head_dim": 48, "tie_word_embeddings": True}, {}),
}


def follow(model, tokens, prompt):
    step = model.stepper(tokens.shape[1])
    return torch.cat([step(part) for part in tokens.split([prompt] + [1] * 20, dim=1)])


@pytest.fixture(params=CASES)
def checkpoint(request, run, tmp_path):
    family, changes, settings = CASES[request.param]
    model = tiny.model(family, max_position_embeddings=512, **changes)
    for name, gains in model.named_parameters():
        if "norm" in name:
            gains.data.uniform_(0.5, 1.5)
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    return run(tmp_path / "model", **settings)["checkpoint"]


def triton_error(checkpoint, device, dtype, parts):
    """Against transformers in float32, on a text that comes in `parts` of those lengths."""
    tokens, ends = torch.randint(tiny.VOCABULARY, (1, sum(parts))), torch.tensor(parts).cumsum(0)
    exact = quant.load(checkpoint, "cpu", "float32", "reference")(tokens).logits[0, ends - 1]
    step = native_decoder.NativeModel(open_model(checkpoint, device, dtype, "triton")).stepper(
        sum(parts)
    )
    found = torch.cat([step(part) for part in tokens.split(parts, dim=1)])
    with pytest.raises(ValueError, match="room"):
        step(tokens[:, :1])
    return distance(found, exact.double())


@needs_triton
@pytest.mark.parametrize(
    "checkpoint",
    [pytest.param(n, marks=[] if n == "mistral" else pytest.mark.slow) for n in CASES],
    indirect=True,
)
@pytest.mark.slow
def test_interpreted_logits_are_those_of_transformers(checkpoint, monkeypatch):
    monkeypatch.setattr("quant_kernels.triton_decoder.TILE", 64)  # so that splits take turns
    monkeypatch.setattr("quant_kernels.triton_decoder.TOKENS_AT_ONCE", 12)
    assert triton_error(checkpoint, "cpu", "float32", [22, 1]) < 1e-4


@needs_triton
@pytest.mark.slow
def test_the_interpreted_decoder_in_float16_with_every_option():
    assert checks.decoder_error("cpu", torch.float16, 3, 1) < checks.DECODER_TOLERANCE / 3


@needs_triton
@pytest.mark.slow
def test_a_trellis_model_takes_the_triton_decoder(run, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 16}
    settings = {"target": "trellis", "groupsize": "auto", "method": "rtn", "head_bits": 5}
    checkpoint = run(tiny.save("llama", tmp_path / "model", **sizes), **settings)["checkpoint"]
    tokens = torch.randint(tiny.VOCABULARY, (1, 3))
    exact = quant.load(checkpoint, "cpu", "float32", "reference")(tokens).logits[0, 1:]
    with fake_cuda() as gpu, pytest.MonkeyPatch.context() as patch:
        patch.setattr("quant_kernels.triton_decoder.MOST_SPLITS", 1)
        model, tokens = open_model(checkpoint, "cuda", "float16"), tokens.cuda()
        assert native_decoder.obstacle(model) is None
        decoder = native_decoder.NativeModel(model)
        with gpu.counting() as warming:
            step = decoder.stepper(3)
        found = [step(part) for part in tokens.split(2, dim=1)]
        assert distance(torch.cat(found), exact.double()) < 0.01
    # Gate and up are joined. q, k and v are too narrow for that, and the head is the seventh.
    assert warming.launches["triton input_kernel"] == 7


@needs_triton
@pytest.mark.slow
def test_a_step_is_one_graph_whose_position_moves(run):
    checkpoint = run(method="rtn", embedding_bits=3)["checkpoint"]
    tokens = torch.randint(tiny.VOCABULARY, (1, 4))
    exact = quant.load(checkpoint, "cpu", "float32", "reference")(tokens).logits[0, 2:]
    with fake_cuda() as gpu, pytest.MonkeyPatch.context() as patch:
        patch.setattr("quant_kernels.triton_decoder.MOST_SPLITS", 1)
        model, tokens = (
            native_decoder.NativeModel(open_model(checkpoint, "cuda", "float16")),
            tokens.cuda(),
        )
        with gpu.counting() as warming:
            step = model.stepper(4)
        step(tokens[:, :2])
        with gpu.counting() as counts:
            found = [step(token) for token in tokens[:, 2:].split(1, dim=1)]
        assert distance(torch.cat(found), exact.double()) < 0.01
    assert counts.launches == {"copy_": 2, "graph": 2, "clone": 2} and not counts.syncs
    assert sum(n for name, n in warming.launches.items() if "triton" in name) == 2 * 10 + 1


@needs_triton
@pytest.mark.parametrize(("tokens", "shares"), [(33, False), (65, False), (64, True)])
def test_a_lone_last_query_gets_keys_that_torch_masks_correctly(tokens, shares, monkeypatch):
    from quant_kernels import triton_decoder

    attend, strides = triton_decoder.F.scaled_dot_product_attention, []

    def noted(queries, keys, values, mask):
        strides.extend([keys.stride(1), values.stride(1)])
        return attend(queries, keys, values, mask)

    monkeypatch.setattr(triton_decoder.F, "scaled_dot_product_attention", noted)
    triton_decoder._attend_at_once(torch.randn(tokens, 4, 8), torch.randn(tokens, 2, 2, 8), 0)
    assert [stride == 0 for stride in strides] == [shares, shares]


@pytest.mark.gpu
@pytest.mark.parametrize("checkpoint", ["tied", "mistral", "qwen3"], indirect=True)
def test_logits_on_a_gpu_are_those_of_transformers(checkpoint):
    assert triton_error(checkpoint, "cuda", "float16", [65, 1, 1, 1, 33, 1, 1]) < 0.01


@pytest.mark.gpu
def test_generate_on_a_gpu_uses_the_native_decoder(run, command):
    arguments = f"checkpoint={run(method='rtn')['checkpoint']}", "prompt=the cat", "device=cuda"
    _, results, _ = command(generate, *arguments, "max_new_tokens=5", "json=true")
    assert (results["decoder"], results["head_rounded_to_bits"]) == ("lean", 8)
    assert results["token_ids"] and not results["fallbacks"]


@needs_native
def test_logits_are_those_of_transformers(checkpoint, monkeypatch):
    tokens = torch.randint(tiny.VOCABULARY, (1, 290))  # past a chunk of rows and a span of scores
    exact, packed = (
        quant.load(checkpoint, "cpu", "float32", backend)(tokens).logits[0, 269:].double()
        for backend in ("reference", "cpu")
    )
    for isa in native.supported():
        monkeypatch.setenv("QUANT_CPU_ISA", isa)
        found = follow(
            native_decoder.NativeModel(open_model(checkpoint, "cpu", "float32")), tokens, 270
        )
        # Both round activations to int8, and that is all that may part them from exact arithmetic.
        assert distance(found, exact) < 1.3 * distance(packed, exact) < 0.05


@needs_native
@pytest.mark.parametrize(
    "settings",
    [
        {"target": "trellis", "head_bits": 6},
        pytest.param({"target": "trellis"}, marks=pytest.mark.slow),
        pytest.param({"target": "exl3"}, marks=pytest.mark.slow),
    ],
    ids=["packed-head", "float-head", "padded"],
)
def test_trellis_logits_are_those_of_transformers(settings, run, tmp_path, monkeypatch):
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 3, "head_dim": 16}
    sizes |= {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
    model = tiny.save("llama", tmp_path / "model", **sizes)
    mixed = {"groupsize": "auto", "wbits": 4, "overrides": ["k_proj:3", "up_proj:5"]}
    checkpoint = run(model, **mixed, **settings)["checkpoint"]
    tokens, source = (
        torch.randint(tiny.VOCABULARY, (1, 90)),
        open_model(checkpoint, "cpu", "float32"),
    )
    exact = quant.load(checkpoint, "cpu", "float32", "reference")(tokens).logits[0, 69:].double()
    assert not native_decoder.obstacle(source)
    decoder = native_decoder.NativeModel(source)
    for isa in native.supported():
        monkeypatch.setenv("QUANT_CPU_ISA", isa)
        found = follow(decoder, tokens, 70)
        assert distance(found, exact) < 1e-3  # most of it from the float16 KV cache
    rounded = native_decoder.NativeModel(source, 8)  # torch's float head depends on its threads
    assert torch.equal(on_three_threads(follow, rounded, tokens, 70), follow(rounded, tokens, 70))
    held = quant.load(checkpoint, "cpu", "float32").get_memory_footprint()
    forecast = estimates.model_bytes(source) - estimates.float_block_bytes(source)
    assert forecast == pytest.approx(held, abs=100)  # RoPE's frequencies


@needs_native
def test_threads_change_nothing_and_the_cache_has_an_end(run):
    model = native_decoder.NativeModel(open_model(run()["checkpoint"], "cpu"), 8)
    tokens = torch.randint(tiny.VOCABULARY, (1, 90))
    alone = follow(model, tokens, 70)
    torch.set_num_threads(3)
    try:
        assert torch.equal(follow(model, tokens, 70), alone)
    finally:
        torch.set_num_threads(1)
    with pytest.raises(ValueError, match="room"):
        model.stepper(89)(tokens)


@needs_native
def test_generate_says_which_decoder_and_head_it_used(run, command, gpt2, tmp_path):
    def decoder(checkpoint, *settings):
        arguments = f"checkpoint={checkpoint}", "prompt=the cat", "max_new_tokens=3", "device=cpu"
        _, results, _ = command(generate, *arguments, "json=true", *settings)
        return results["decoder"], results["head_rounded_to_bits"]

    checkpoint = run(method="rtn")["checkpoint"]
    assert decoder(checkpoint) == ("lean", 8)
    assert decoder(checkpoint, "head_bits=null") == ("lean", None)
    assert decoder(checkpoint, "lean=false") == ("transformers", None)
    for name, changes in {"a": {"model": gpt2}, "b": {"skip": "k_proj"}}.items():
        other = run(method="rtn", out=tmp_path / name, **changes)["checkpoint"]
        assert decoder(other) == ("transformers", None)


@needs_native
def test_bench_reports_every_kernel_and_decoder(run, command, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("quant_kernels.benchmark.CYCLED_BYTES", 2**16)
    monkeypatch.setattr("quant_kernels.benchmark._ROUND_SECONDS", 0)
    models = f"checkpoint={run(method='rtn')['checkpoint']}", f"reference={llama}", "tokens=4"
    settings = "shapes=[[32,128]]", "batches=[1,2]", "wbits=3", "out=b", "device=cpu", *models
    _, results, _ = command(bench, *settings, "tables=nvfp4", "json=true")
    [timed] = results["tables"]
    assert {"sweep", "trials", "batch 2", "solve"} < timed["ratios"].keys()
    assert "nvfp4  sweep" in bench.COMMAND.describe(results)
    for name, size in {"quant 3 bits": 1536 + 128, "trellis 3 bits": 1536 + 320}.items():
        ours = [row for row in results["kernels"] if row["name"] == name]
        assert [set(row["speedups"]) for row in ours] == [{"bfloat16", "float32", "torch int4"}] * 2
        assert ours[0]["bytes_per_second"] * ours[0]["seconds"] == pytest.approx(size)
    [search] = results["search"]
    assert search["bits"] == 3 and 0 < search["seconds_per_weight"] < 0.01
    assert "search at 3 bits" in bench.COMMAND.describe(results)
    exact, rounded, packed, floats = results["decoding"]
    assert 0 < rounded["kl"] < floats["kl"] > packed["kl"] and "kl" not in exact
    assert (tmp_path / "b" / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert "x torch int4" in bench.COMMAND.describe(results)
    assert "nothing to time" in command(bench, "shapes=[]")[2]


def hollow_70b(folder):
    """Make a 4-bit checkpoint one of Llama-3-70B's shape, in sparse files. Gives their bytes."""
    width, inner, shared, vocabulary = 8192, 28672, 1024, 128256
    sizes = {"hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    sizes |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    tiny.edit_json(folder / "config.json", **sizes, head_dim=128, quantization_config=settings)
    shards = [{f"{name}.weight": [vocabulary, width]} for name in ("lm_head", "model.embed_tokens")]
    shards[0]["model.norm.weight"] = [width]
    outputs = width, shared, shared, width, inner, inner, width
    for block in (f"model.layers.{index}" for index in range(80)):
        shards.append({f"{block}.{name}.weight": [width] for name in native_decoder._NORMS[:2]})
        for name, m, n in zip(
            native_decoder._MATRICES, outputs, [width] * 6 + [inner], strict=True
        ):
            parts = {"qweight": [n // 8, m], "qzeros": [n // 128, m // 8], "scales": [n // 128, m]}
            shards[-1] |= {f"{block}.{name}.{k}": v for k, v in (parts | {"g_idx": [n]}).items()}
    files = {}
    for number, shapes in enumerate(shards):
        header, size = {}, 0
        for name, shape in shapes.items():
            kind, each = ("F16", 2) if name.endswith((".weight", "scales")) else ("I32", 4)
            span = [size, size := size + each * math.prod(shape)]
            header[name] = {"dtype": kind, "shape": shape, "data_offsets": span}
            files[name] = f"{number}.safetensors"
        with (folder / files[name]).open("wb") as file:
            file.write(len(text := json.dumps(header)).to_bytes(8, "little") + text.encode())
            file.truncate(file.tell() + size)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.skipif(sys.platform != "linux", reason="writes 40 GB of sparse files")
def test_a_70b_at_4_bits_generates_from_the_memory_of_an_80_gb_card(run, monkeypatch):
    folder = Path(run(method="rtn")["checkpoint"])
    size, source = hollow_70b(folder), open_model(str(folder), "cpu", "float16")
    shutil.rmtree(folder)
    assert size < estimates.model_bytes(source) < 1.08 * size
    gpu = replace(source.runtime, device=torch.device("cuda"), backend=Backend("triton", ""))
    monkeypatch.setattr(Budget, "measure", lambda *_: Budget(gpu, 2**34, 80 * 10**9, 0))
    monkeypatch.setattr(native_decoder, "NativeModel", lambda *_: "lean")
    monkeypatch.setattr(source, "whole", lambda: "transformers")
    for length, decoder in {8192: "lean", 131072: "transformers"}.items():  # its KV cache: 43 GB
        assert generation._runnable(source.on(gpu), None, Fallbacks(), length) == (decoder, True)
