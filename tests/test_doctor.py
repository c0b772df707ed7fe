"""Each fault is planted in a sound checkpoint, and must get its own diagnosis and no other."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import naive
import quant
import tiny
from quant import doctor
from quant_kernels import cpu, native
from test_targets import logits

Q, UP = "model.layers.1.self_attn.q_proj", "model.layers.0.mlp.up_proj"
NORM = "model.layers.0.input_layernorm"


@pytest.fixture(scope="module")
def made(tmp_path_factory, text_file):
    """A float model with biases and uneven weights, and three checkpoints of it."""
    folder, model = tmp_path_factory.mktemp("doctor"), tiny.model("qwen2")
    for name, tensor in model.named_parameters():
        tensor.data *= 0.5 + torch.rand(tensor.shape[-1])
        tensor.data *= 0.5 if "proj.weight" in name else 1
    model.save_pretrained(folder / "float")
    tiny.tokenizer().save_pretrained(folder / "float")
    common = {"nsamples": 16, "seqlen": 32, "groupsize": 32, "eval": "none", "device": "cpu"}
    kinds = {"gptq": {"static_groups": False}, "sym": {"sym": True}, "plus": {"method": "plus"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_CACHE_DIR", str(folder / "cache"))
        for name, own in kinds.items():
            quant.quantize(
                folder / "float", text_file, out=folder / name, **common | {"method": "gptq"} | own
            )
    return folder


def tensor(key, change):
    def plant(folder):
        tensors = load_file(folder / "model.safetensors")
        tensors[key] = change(tensors.get(key))
        kept = {name: each.contiguous() for name, each in tensors.items() if each is not None}
        save_file(kept, folder / "model.safetensors")

    return plant


def setting(**changes):
    def plant(folder):
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        tiny.edit_json(folder / "config.json", quantization_config=settings | changes)

    return plant


def other_tokenizer(folder):
    rules = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = rules["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(rules))


def scrambled(words):
    return words.flatten()[torch.randperm(words.numel())].view_as(words)


def cut(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-500])


def without_settings(folder):
    tiny.edit_json(folder / "config.json", quantization_config=None)
    (folder / "quantize_config.json").unlink()


def ones_for_norms(folder):
    for name in load_file(folder / "model.safetensors"):
        if "layernorm" in name:
            tensor(name, torch.ones_like)(folder)


def version(name):
    return setting(format=name, checkpoint_format=name)


# The checkpoint, the fault, the diagnosis and its module; whether it shows without a reference,
# and whether it can be undone.
FAULTS = {
    "one matrix's zeros": (
        "sym",
        tensor(f"{UP}.qzeros", lambda z: z + 0x11111111),
        "zero_convention",
        UP,
        True,
        True,
    ),
    "the same, asymmetric": (
        "plus",
        tensor(f"{Q}.qzeros", lambda z: z - 0x11111111),
        "zero_convention",
        Q,
        False,
        True,
    ),
    "no settings": ("sym", without_settings, "wrong_config", None, True, True),
    "long g_idx": ("gptq", tensor(f"{Q}.g_idx", torch.Tensor.long), "g_idx", Q, True, True),
    "a slight gain": (
        "sym",
        tensor(f"{Q}.scales", lambda s: s * 1.3),
        "damaged_tensor",
        Q,
        False,
        False,
    ),
    "norms not loaded": ("gptq", ones_for_norms, "damaged_tensor", None, False, True),
    "v2 read as v1": ("plus", version("gptq"), "zero_convention", None, True, True),
    "v1 read as v2": ("sym", version("gptq_v2"), "zero_convention", None, True, True),
    "width": ("gptq", setting(bits=3), "wrong_bits", None, True, True),
    "group size": ("plus", setting(group_size=128), "wrong_group_size", None, True, True),
    "symmetry": ("plus", setting(sym=True), "wrong_config", None, True, True),
    "g_idx lost": ("gptq", tensor(f"{Q}.g_idx", lambda _: None), "g_idx", Q, True, True),
    "g_idx sorted": (
        "gptq",
        tensor(f"{UP}.g_idx", lambda g: g.sort().values),
        "g_idx",
        UP,
        False,
        True,
    ),
    "g_idx shuffled": ("plus", tensor(f"{UP}.g_idx", scrambled), "g_idx", UP, True, True),
    "g_idx too large": ("plus", tensor(f"{Q}.g_idx", lambda g: g + 5), "g_idx", Q, True, True),
    "codes": ("plus", tensor(f"{UP}.qweight", scrambled), "damaged_tensor", UP, False, False),
    "one row of words": (
        "sym",
        tensor(f"{UP}.qweight", lambda w: w.index_fill(0, torch.tensor(2), 0)),
        "damaged_tensor",
        UP,
        False,
        False,
    ),
    "scales": ("plus", tensor(f"{Q}.scales", lambda s: s * 4), "damaged_tensor", Q, False, False),
    "three rows": (
        "gptq",
        tensor(f"{Q}.scales", lambda s: s.index_fill(1, torch.arange(3), 0.5)),
        "damaged_tensor",
        Q,
        False,
        False,
    ),
    "norm": (
        "gptq",
        tensor(f"{NORM}.weight", lambda g: g * 3),
        "damaged_tensor",
        NORM,
        False,
        True,
    ),
    "scaled norm": (
        "plus",
        tensor(f"{NORM}.weight", lambda g: g * 3),
        "damaged_tensor",
        NORM,
        False,
        False,
    ),
    "missing scales": (
        "plus",
        tensor(f"{UP}.scales", lambda _: None),
        "missing_tensor",
        UP,
        True,
        False,
    ),
    "missing norm": (
        "plus",
        tensor("model.norm.weight", lambda _: None),
        "missing_tensor",
        "model.norm",
        True,
        True,
    ),
    "transposed": ("plus", tensor(f"{Q}.qweight", torch.t), "transposed_tensor", Q, True, True),
    "head turned": (
        "sym",
        tensor("lm_head.weight", torch.t),
        "transposed_tensor",
        "lm_head",
        True,
        True,
    ),
    "bias dropped": ("gptq", tensor(f"{Q}.bias", lambda _: None), "lost_bias", Q, True, True),
    "bias zeroed": ("plus", tensor(f"{Q}.bias", torch.zeros_like), "lost_bias", Q, False, True),
    "bias added": (
        "plus",
        tensor(f"{UP}.bias", lambda _: torch.zeros(96)),
        "spurious_bias",
        UP,
        True,
        True,
    ),
    "NaN": ("plus", tensor(f"{Q}.scales", lambda s: s / 0 * 0), "not_finite", Q, True, False),
    "cut short": ("plus", cut, "damaged_file", None, True, False),
    "epsilon": (
        "sym",
        lambda f: tiny.edit_json(f / "config.json", rms_norm_eps=0.1),
        "wrong_config",
        None,
        False,
        True,
    ),
    "tokenizer": ("sym", other_tokenizer, "tokenizer", None, False, True),
    "BOS": (
        "sym",
        lambda f: tiny.tokenizer(bos=False).save_pretrained(f),
        "bos",
        None,
        False,
        True,
    ),
    "stop": (
        "sym",
        lambda f: tiny.edit_json(f / "generation_config.json", eos_token_id=999),
        "stop_token",
        None,
        True,
        True,
    ),
    "template": (
        "sym",
        lambda f: (f / "chat_template.jinja").write_text("{{ 1 }}"),
        "chat_template",
        None,
        True,
        True,
    ),
}


def kinds(results):
    return [finding["kind"] for finding in results["findings"]]


@pytest.mark.parametrize(
    ("sound", "plant", "kind", "module", "shows", "mends"), FAULTS.values(), ids=FAULTS
)
def test_a_planted_fault(made, sound, plant, kind, module, shows, mends):
    plant(shutil.copytree(made / sound / "model", Path("broken")))
    results = quant.diagnose("broken", made / "float", repair="mended")
    assert kinds(results) == [kind], results["findings"]
    assert module is None or results["findings"][0]["modules"] == [module]
    assert results["findings"][0]["repairable"] == Path("mended").exists() == mends
    if mends:
        assert torch.equal(logits("mended"), logits(made / sound))
    if mends and module is None:
        assert quant.diagnose("mended", made / "float")["healthy"]
    if shows:
        alone = quant.diagnose("broken")
        assert kinds(alone) == [kind] and "Without reference" in alone["unchecked"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"method": "plus", "wbits": 8, "head_bits": 8}),
        ("gpt2", {"method": "plus", "wbits": 3, "static_groups": False, "embedding_bits": 8}),
        ("gemma2", {"method": "tuned", "groupsize": -1}),
        ("mixtral", {"skip": "k_proj"}),
        ("qwen2", {"method": "plus", "target": "gguf_q4_1"}),
        ("llama", {"method": "plus", "target": "compressed_tensors"}),
        ("gpt_bigcode", {"method": "plus", "target": "mlc_q4f16_1"}),
    ],
)
def test_a_healthy_checkpoint_has_no_finding(run, tmp_path, family, settings):
    folder = tiny.save(family, tmp_path / "source", initializer_range=0.05)
    checkpoint = run(folder, **settings)["checkpoint"]
    assert quant.diagnose(checkpoint, folder)["findings"] == []
    assert quant.diagnose(checkpoint)["findings"] == []


def test_a_coarse_grid_is_told_from_a_fault(run, command, tmp_path):
    folder = tiny.save("llama", tmp_path / "source", initializer_range=0.3)
    scored = {"eval.datasets": ["pydoc"], "eval.windows": 2}
    results = run(folder, wbits=2, groupsize=-1, overrides="self_attn:4", **scored)
    assert results["health"]["verdict"] == "poor"
    [finding] = quant.diagnose("out", folder)["findings"]
    assert finding["kind"] == "too_coarse" and all("mlp" in name for name in finding["modules"])
    assert "groupsize=32" in finding["remedy"]
    code, out, _ = command(doctor, "checkpoint=out", f"reference={folder}")
    assert code == 1 and out.startswith("Verdict: too coarse")


def test_overflow_counts_only_in_float16(run, command, tmp_path):
    model = tiny.model("llama")
    model.model.layers[1].mlp.down_proj.weight.data *= 1e5
    model.save_pretrained(tmp_path / "source")
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    run(tmp_path / "source", method="rtn")
    [finding] = quant.diagnose("out", dtype="float16")["findings"]
    assert (finding["kind"], finding["module"]) == (
        "float16_overflow",
        "model.layers.1.mlp.down_proj",
    )
    assert command(doctor, "checkpoint=out", "json=true")[1]["healthy"]


@pytest.mark.skipif(not native.library(), reason="built without a C compiler")
def test_a_wrong_kernel_is_blamed_and_fails_a_run(made, run, monkeypatch):
    multiply = cpu._multiply
    monkeypatch.setattr(cpu, "_multiply", lambda x, *rest: multiply(x, *rest) * (1 + (len(x) > 64)))
    assert kinds(quant.diagnose(made / "plus", made / "float", device="cpu")) == ["kernel"]
    with pytest.raises(quant.Refusal, match="At batch 70, the cpu kernel"):
        run(method="rtn")
    assert json.loads(Path("out/results.json").read_text())["health"]["verdict"] == "broken"


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["pyllama", "GPTQ-for-LLaMa"])
def test_a_bare_state_dict(run, llama, tool):
    early = tool == "pyllama"
    checkpoint = run(
        wbits=3, groupsize=-1 if early else 32, **{"target.version": 2 if early else 1}
    )["checkpoint"]
    state = naive.tensors(checkpoint)
    for name in [key.removesuffix(".g_idx") for key in state if key.endswith(".g_idx")]:
        scales = state[f"{name}.scales"].T.float()
        state[f"{name}.bias"] = torch.zeros(len(scales))
        del state[f"{name}.g_idx"]
        if early:
            zeros = naive.unpack(state.pop(f"{name}.qzeros").T, 3, len(scales))
            state |= {f"{name}.scales": scales, f"{name}.zeros": zeros * scales}
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    torch.save(state if early else {"model": state}, "bare.pt")
    assert quant.diagnose("bare.pt", llama, repair="folder")["findings"] == []
    assert torch.equal(logits("folder"), logits(checkpoint))
    torch.save(state | {f"{Q}.qweight": scrambled(state[f"{Q}.qweight"])}, "bare.pt")
    assert kinds(quant.diagnose("bare.pt", llama)) == ["damaged_tensor"]
    with pytest.raises(quant.Refusal, match="Add reference="):
        quant.diagnose("bare.pt")
