"""Damaged models and checkpoints are refused by name, before any work."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import LlamaModel

import naive
import quant
import tiny
from damage import UP, change_tensors, changed, other_config
from quant import Refusal


def test_every_bad_shard_is_named_at_once(run, tmp_path):
    folder = tiny.save("llama", tmp_path / "source", shard="100KB")
    first, second, *_, last = sorted(folder.glob("*.safetensors"))
    first.write_text("version https://git-lfs.github.com/spec/v1\n")
    second.write_bytes(second.read_bytes()[:-10])
    last.unlink()
    names = f"{first.name} is a Git LFS.*{second.name} is damaged.*{last.name} is missing"
    with pytest.raises(Refusal, match=names):
        run(folder)
    assert not Path("out").exists()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def only_a_pickle(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(), protocol=2))


def own_code(folder):
    (folder / "code.py").write_text("open('sprung', 'w')")
    tiny.edit_json(folder / "config.json", model_type="new", auto_map={"AutoConfig": "code.C"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "Cannot read"),
        (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
        (lambda f: [p.unlink() for p in f.glob("tokenizer*")], "tokenizer"),
        (other_config(intermediate_size=80), "calls for"),
        (other_config(hidden_size="wide"), "config.json"),
        (other_config(quantization_config={"quant_method": "bitnet"}), "bitnet"),
        (lambda f: change_tensors(f, lambda s: s.pop(f"{UP}.weight")), f"lacks {UP}"),
        (lambda f: change_tensors(f, lambda s: s[f"{UP}.weight"][3, 4].fill_(torch.nan)), UP),
        (other_config(num_hidden_layers=10**9), "at most 2,048"),
        (lambda f: (f / "config.json").write_text("[" * 10**5), "Cannot read"),
        (changed(f"{UP}.weight", torch.Tensor.char), f"{UP}.weight holds torch.int8"),
        (only_a_pickle, "never unpickled"),
        (own_code, "own code"),
    ],
)
def test_damaged_models(run, llama, damage, message):
    folder = shutil.copytree(llama, Path("source"))
    damage(folder)
    with pytest.raises(Refusal, match=message):
        run(folder)
    assert not Path("out").exists()
    assert not Path("sprung").exists()


def test_overflow_is_not_called_a_singular_hessian(run, llama):
    folder = shutil.copytree(llama, Path("source"))
    change_tensors(folder, lambda state: state["model.embed_tokens.weight"][7].mul_(0))
    change_tensors(folder, lambda state: state["model.layers.1.input_layernorm.weight"].fill_(6e4))
    with pytest.raises(Refusal, match=r"model\.layers\.1.*dtype=float32") as refusal:
        run(folder, dtype="float16")
    assert "singular" not in str(refusal.value)


def test_a_model_that_cannot_be_replayed(run, monkeypatch):
    forward = LlamaModel.forward

    def with_a_step_between_blocks(model, *args, **kwargs):
        hook = model.layers[1].register_forward_pre_hook(lambda _, given: (given[0] * 2,))
        try:
            return forward(model, *args, **kwargs)
        finally:
            hook.remove()

    monkeypatch.setattr(LlamaModel, "forward", with_a_step_between_blocks)
    with pytest.raises(Refusal, match=r"input of model\.layers\.1"):
        run()


def test_a_matrix_that_is_read_and_never_called(run, tmp_path):
    folder = tiny.save("mamba", tmp_path / "source")
    with pytest.raises(Refusal, match=r"skip=\[mixer.dt_proj\]"):
        run(folder)
    assert run(folder, skip=["mixer.dt_proj"], **{"eval.prompts": ["the cat"]})["samples"]


def test_a_model_that_reaches_into_its_blocks(run, tmp_path):
    with pytest.raises(Refusal, match="from outside their blocks"):
        run(tiny.save("rwkv", tmp_path / "source"))


def test_the_source_is_never_the_output(run, llama):
    folder = shutil.copytree(llama, Path("parent/model"))
    Path("link").symlink_to(folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for out in (folder, "parent", "link", folder / "inside"):
        with pytest.raises(Refusal, match="source model"):
            run(folder, out=out)
    with pytest.raises(Refusal, match="not from this run"):
        run(out="parent")
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def truncate(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])


def other_settings(**changes):
    def damage(folder):
        stated = json.loads((folder / "config.json").read_text())["quantization_config"]
        tiny.edit_json(folder / "config.json", quantization_config=stated | changes)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (other_settings(group_size=64), "group_size=64"),
        (other_settings(bits=3), "bits=3"),
        (truncate, r"ends before model\.layers\.1\.self_attn\.v_proj\.scales"),
        (changed(f"{UP}.qweight", torch.Tensor.long), f"{UP}.qweight is torch.int64"),
        (lambda f: change_tensors(f, lambda s: s[f"{UP}.g_idx"][5].fill_(-1)), f"{UP}.g_idx"),
        (other_settings(checkpoint_format="marlin"), "marlin"),
        (lambda f: change_tensors(f, lambda s: s.pop(f"{UP}.qzeros")), f"{UP}.qzeros is missing"),
        (lambda f: change_tensors(f, lambda s: s[f"{UP}.g_idx"][0].fill_(9)), f"{UP}.g_idx"),
        (lambda f: change_tensors(f, lambda s: s[f"{UP}.scales"].fill_(torch.inf)), f"{UP}.scales"),
        (changed(f"{UP}.bias", lambda _: torch.ones(96)), f"{UP}.bias"),
    ],
)
def test_damaged_checkpoints(run, damage, message):
    folder = Path(run()["checkpoint"])
    damage(folder)
    with pytest.raises(Refusal, match=message):
        quant.load(folder, "cpu")


@pytest.fixture(scope="module")
def checkpoint(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("packed")
    quant.quantize(llama, method="rtn", wbits=3, groupsize=40, eval="none", device="cpu", out=out)
    return out / "model"


def is_refused(checkpoint, damage):
    """Otherwise the damaged copy loads and runs: nothing else may happen."""
    folder = shutil.copytree(checkpoint, Path("copy"), dirs_exist_ok=True)
    damage(folder)
    try:
        model = quant.load(folder, "cpu")
    except Refusal as refusal:
        return str(refusal)
    assert model(torch.tensor([[1, 5]])).logits.shape == (1, 2, tiny.VOCABULARY)
    return None


sharing_a_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=3,
)


@sharing_a_folder
@given(st.integers(0, 9000), st.binary(min_size=1, max_size=8), st.booleans())
def test_any_damage_to_the_bytes(checkpoint, position, noise, cut):
    def damage(folder):
        data = (folder / "model.safetensors").read_bytes()
        rest = b"" if cut else data[position + len(noise) :]
        (folder / "model.safetensors").write_bytes(data[:position] + noise + rest)

    assert is_refused(checkpoint, damage) or not cut


@sharing_a_folder
@given(st.data())
def test_any_tensor_of_another_shape_or_type_is_named(checkpoint, data):
    name = data.draw(st.sampled_from(sorted(naive.tensors(checkpoint))))
    changes = [lambda t: t[:-1], lambda t: t[None], lambda t: t.flatten()[0], torch.Tensor.short]
    change = data.draw(st.sampled_from(changes))
    assert name in is_refused(checkpoint, changed(name, change))


@sharing_a_folder
@given(
    st.sampled_from(["bits", "group_size", "sym", "dynamic", "checkpoint_format", "quant_method"]),
    VALUES,
)
def test_any_value_in_the_settings(checkpoint, key, value):
    refused = is_refused(checkpoint, other_settings(**{key: value}))
    is_harmless = key in ("sym", "dynamic") or value in (3, 40, "gptq", "gptq_v2")
    assert refused or is_harmless or 32 <= value < 48  # such group sizes give the same shapes
