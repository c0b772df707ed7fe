"""Each fault is planted in an intact checkpoint, and must get its own diagnosis and no other."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import naive
import quant
import tiny
from outcomes import logits
from quant import doctor
from quant.diagnosis.checks.gptq_groups import balanced
from quant.formats import open_model
from quant_kernels import cpu, native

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
    common["method"] = "gptq"
    kinds = {"gptq": {"static_groups": False}, "sym": {"sym": True}, "plus": {"method": "plus"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_CACHE_DIR", str(folder / "cache"))
        for name, own in kinds.items():
            quant.quantize(folder / "float", text_file, out=folder / name, **common | own)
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


def edited(file, **changes):
    return lambda folder: tiny.edit_json(folder / file, **changes)


def without_bos(folder):
    tiny.tokenizer(bos=False).save_pretrained(folder)


def silent_template(folder):
    (folder / "chat_template.jinja").write_text("{{ 1 }}")


@dataclass
class Fault:
    checkpoint: str  # one of `made`
    plant: Callable
    kind: str
    module: str | None = None
    shows_alone: bool = True  # without a reference
    repairs: bool = True


def hidden(*arguments, repairs=True):
    """A fault that shows only beside the reference."""
    return Fault(*arguments, shows_alone=False, repairs=repairs)


def damaged(checkpoint, key, change, repairs=False):
    module = key.rpartition(".")[0]
    return hidden(checkpoint, tensor(key, change), "damaged_tensor", module, repairs=repairs)


def changed(checkpoint, key, change, kind, **outcome):
    return Fault(checkpoint, tensor(key, change), kind, key.rpartition(".")[0], **outcome)


def lost(_):
    return None


ONES = 0x11111111
FAULTS = {
    "one matrix's zeros": changed("sym", f"{UP}.qzeros", lambda z: z + ONES, "zero_convention"),
    "the same, asymmetric": changed(
        "plus", f"{Q}.qzeros", lambda z: z - ONES, "zero_convention", shows_alone=False
    ),
    "v2 read as v1": Fault("plus", version("gptq"), "zero_convention"),
    "v1 read as v2": Fault("sym", version("gptq_v2"), "zero_convention"),
    "no settings": Fault("sym", without_settings, "wrong_config"),
    "bit-width": Fault("gptq", setting(bits=3), "wrong_bits"),
    "group size": Fault("plus", setting(group_size=128), "wrong_group_size"),
    "symmetry": Fault("plus", setting(sym=True), "wrong_config"),
    "rules": Fault("sym", setting(dynamic={"+:(": {}}), "wrong_config", "config.json"),
    "second config": Fault(
        "sym", edited("quantize_config.json", bits=8), "wrong_config", "quantize_config.json"
    ),
    "long g_idx": changed("gptq", f"{Q}.g_idx", torch.Tensor.long, "g_idx"),
    "g_idx lost": changed("gptq", f"{Q}.g_idx", lost, "g_idx"),
    "g_idx sorted": hidden("gptq", tensor(f"{UP}.g_idx", lambda g: g.sort().values), "g_idx", UP),
    "g_idx shuffled": changed("plus", f"{UP}.g_idx", scrambled, "g_idx"),
    "g_idx too large": changed("plus", f"{Q}.g_idx", lambda g: g + 2**30, "g_idx"),
    "a slight gain": damaged("sym", f"{Q}.scales", lambda s: s * 1.3),
    "codes": damaged("plus", f"{UP}.qweight", scrambled),
    "a word": damaged("sym", f"{UP}.qweight", lambda w: w.index_fill(0, torch.tensor(2), 0)),
    "scales": damaged("plus", f"{Q}.scales", lambda s: s * 4),
    "three rows": damaged("gptq", f"{Q}.scales", lambda s: s.index_fill(1, torch.arange(3), 0.5)),
    "norm": damaged("gptq", f"{NORM}.weight", lambda g: g * 3, repairs=True),
    "scaled norm": damaged("plus", f"{NORM}.weight", lambda g: g * 3),
    "norms not loaded": hidden("gptq", ones_for_norms, "damaged_tensor"),
    "short norm": changed("sym", "model.norm.weight", lambda g: g[:5], "damaged_tensor"),
    "missing scales": changed("plus", f"{UP}.scales", lost, "missing_tensor", repairs=False),
    "missing norm": changed("plus", "model.norm.weight", lost, "missing_tensor"),
    "transposed": changed("plus", f"{Q}.qweight", torch.t, "transposed_tensor"),
    "head turned": changed("sym", "lm_head.weight", torch.t, "transposed_tensor"),
    "bias dropped": changed("gptq", f"{Q}.bias", lost, "lost_bias"),
    "bias zeroed": changed("plus", f"{Q}.bias", torch.zeros_like, "lost_bias", shows_alone=False),
    "bias added": changed("plus", f"{UP}.bias", lambda _: torch.zeros(96), "spurious_bias"),
    "NaN": changed("plus", f"{Q}.scales", lambda s: s / 0 * 0, "not_finite", repairs=False),
    "cut short": Fault("plus", cut, "damaged_file", repairs=False),
    "tokenizer": hidden("sym", other_tokenizer, "tokenizer"),
    "BOS": hidden("sym", without_bos, "bos"),
    "stop": Fault("sym", edited("generation_config.json", eos_token_id=999), "stop_token"),
    "template": Fault("sym", silent_template, "chat_template"),
}


def kinds(results):
    return [finding["kind"] for finding in results["findings"]]


def copy_of(made, checkpoint):
    return shutil.copytree(made / checkpoint / "model", Path("broken"))


PLANTED = [  # the quick tests take one in eight, and the slow ones the rest
    pytest.param(fault, id=name, marks=[pytest.mark.slow] if index % 8 else [])
    for index, (name, fault) in enumerate(FAULTS.items())
]


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault(made, fault):
    fault.plant(copy_of(made, fault.checkpoint))
    results = quant.diagnose("broken", made / "float", repair="repaired")
    assert kinds(results) == [fault.kind], results["findings"]
    [finding] = results["findings"]
    assert fault.module is None or finding["modules"] == [fault.module]
    assert finding["repairable"] == Path("repaired").exists() == fault.repairs
    if fault.repairs:
        assert finding["remedy"] == "Use the repaired copy, repaired."
        assert torch.equal(logits("repaired"), logits(made / fault.checkpoint))
    if fault.repairs and fault.module is None:
        assert quant.diagnose("repaired", made / "float")["healthy"]
    if fault.shows_alone:
        alone = quant.diagnose("broken")
        assert kinds(alone) == [fault.kind] and "Without reference" in alone["unchecked"][0]


def test_every_wrong_setting_is_named_and_repaired_under_its_older_key_too(made):
    scaling = {"rope_type": "linear", "factor": 4.0}
    edited("config.json", rms_norm_eps=0.1, rope_scaling=scaling)(copy_of(made, "sym"))
    [finding] = quant.diagnose("broken", made / "float", repair="repaired")["findings"]
    assert finding["kind"] == "wrong_config"
    assert "rms_norm_eps=0.1" in finding["evidence"] and "linear" in finding["evidence"]
    assert torch.equal(logits("repaired"), logits(made / "sym"))


def test_a_repaired_tensor_does_not_hide_damage_in_its_module(made):
    folder = copy_of(made, "sym")
    tensor(f"{Q}.bias", lost)(folder)
    tensor(f"{Q}.qweight", scrambled)(folder)
    results = quant.diagnose("broken", made / "float", repair="repaired")
    assert kinds(results) == ["lost_bias", "damaged_tensor"] and results["repaired"] is None


def test_a_rule_may_give_one_matrix_another_symmetry(made):
    folder = copy_of(made, "sym")
    tensor(f"{Q}.qzeros", lambda z: z + 1)(folder)
    setting(dynamic={f"+:{Q}": {"sym": False}})(folder)
    assert quant.diagnose("broken", repair="repaired")["healthy"]
    assert torch.equal(logits("repaired"), logits("broken"))


def test_an_input_that_fits_all_groups_alike_takes_the_free_place():
    sure, unsure = [0.005, 0.06, 0.1], [0.75, 0.9, 0.8]
    distances = torch.tensor([sure, unsure, [0.1, 0.1, 0.005]])
    sizes = torch.ones(3, dtype=torch.long)
    assert balanced(distances, sizes).tolist() == [0, 1, 2]
    assert balanced(distances[[0, 0, 2]], sizes).tolist() == [0, 0, 2]


def test_a_repair_puts_the_right_tokenizer_into_the_runtimes_own_file(run, llama):
    gguf = pytest.importorskip("gguf")
    checkpoint = Path(run(target="gguf_q8_0", method="rtn")["checkpoint"])
    silent_template(checkpoint)
    assert kinds(quant.diagnose(checkpoint, llama, repair="repaired")) == ["chat_template"]
    fields = gguf.GGUFReader("repaired/model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == tiny.TEMPLATE


def test_faults_in_compressed_tensors_are_named_and_its_g_idx_is_never_dropped(run):
    checkpoint = Path(run(target="compressed_tensors", method="rtn")["checkpoint"])
    tensor(f"{Q}.weight_g_idx", lambda _: torch.arange(64, dtype=torch.int32) % 2)(checkpoint)
    assert open_model(str(checkpoint)).packed.is_reordered()
    assert quant.diagnose(checkpoint, repair="repaired")["repaired"] is None
    tensor(f"{UP}.weight_zero_point", lost)(checkpoint)
    [finding] = quant.diagnose(checkpoint)["findings"]
    assert (finding["kind"], finding["module"]) == ("missing_tensor", UP)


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
    assert finding["kind"] == "float16_overflow"
    assert finding["module"] == "model.layers.1.mlp.down_proj"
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
    group_size, number = (-1, 2) if early else (32, 1)
    checkpoint = run(wbits=3, groupsize=group_size, **{"target.version": number})["checkpoint"]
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
