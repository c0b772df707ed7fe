"""A loaded model among a user's own code: its gradients, its saving, and the process around it."""

import logging
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

import naive
import quant
import tiny
from families import FAMILIES
from places import FAST_PLACES
from quant.utils import devices
from quant_kernels import PackedLinear, PackedWeight
from quant_kernels.checks import distance, random_weight

TOKENS = torch.arange(5, 37)[None]


@pytest.mark.parametrize(("backend", "device"), [*FAST_PLACES, ("reference", "cpu")])
@pytest.mark.parametrize(("bits", "dtype"), [(3, torch.float32), (4, torch.float16)])
def test_a_layer_passes_gradients_to_its_input(backend, device, bits, dtype, monkeypatch):
    monkeypatch.setattr(PackedWeight, "run_length", staticmethod(lambda inputs: 32))
    weight, matrix = random_weight(70, 96, 32, bits, True)
    layer = PackedLinear(weight, torch.randn(70), backend).to(device, dtype)
    x = torch.randn(2, 3, 96, dtype=dtype, device=device, requires_grad=True)
    upstream = torch.randn(2, 3, 70, dtype=dtype)
    y = layer(x)
    assert torch.equal(y, layer(x.detach()))
    y.mul_(2).backward(upstream.to(device))  # in place, as an adapter may add to it
    assert x.grad.dtype == dtype
    assert distance(x.grad, 2 * upstream.double() @ matrix) < 1e-3


@pytest.mark.slow
def test_a_model_has_the_gradients_of_its_float_copy(run):
    checkpoint = run(method="rtn")["checkpoint"]
    found = []
    for model in (quant.load(checkpoint, "cpu"), naive.decoded(checkpoint)):
        table = model.get_input_embeddings().weight.requires_grad_()
        model(TOKENS, labels=TOKENS).loss.backward()
        found.append(table.grad)
    assert distance(found[0], found[1].double()) < 0.05  # the cpu kernel rounds activations


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", {}, {"embedding_bits": 4}),
        ("llama", {"tie_word_embeddings": True}, {"embedding_bits": 4}),
        ("llama", {"tie_word_embeddings": True}, {"embedding_bits": 4, "head_bits": 8}),
        ("llama", {"tie_word_embeddings": True}, {"head_bits": 8, "overrides": ["*up_proj:3"]}),
        pytest.param("gpt2", {}, {"embedding_bits": 8}, marks=pytest.mark.slow),
        pytest.param("mixtral", FAMILIES["mixtral"][0], {"skip": ["*w2"]}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", FAMILIES["gpt_oss"][0], {}, marks=pytest.mark.slow),
    ],
)
def test_a_saved_model_loads_as_it_was(run, tmp_path, family, changes, settings):
    folder = tiny.save(family, tmp_path / "source", **changes)
    checkpoint = run(folder, None, method="rtn", **settings)["checkpoint"]
    model = quant.load(checkpoint, "cpu")
    expected = model(TOKENS).logits
    model.save_pretrained("again")
    assert naive.tensors("again").keys() == naive.tensors(checkpoint).keys()
    again = quant.load("again", "cpu")
    assert torch.equal(again(TOKENS).logits, expected)
    again.load_state_dict(model.state_dict())
    assert torch.equal(again(TOKENS).logits, expected)


def test_mixed_precision_survives_the_renaming_that_saving_does(run, tmp_path):
    folder = tiny.save("gpt_neox", tmp_path / "source")  # its lm_head is saved as embed_out
    model = quant.load(run(folder, None, method="rtn", head_bits=8)["checkpoint"], "cpu")
    model.save_pretrained("again")
    assert torch.equal(quant.load("again", "cpu")(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.slow
def test_a_data_frame_calibrates_as_its_rows_do(run):
    chats = [{"messages": [{"role": "user", "content": text}]} for text in tiny.documents()]
    frame = Dataset.from_list(chats).to_pandas()
    found = [run(calibration=rows, dry_run=True)["calibration"] for rows in (chats, frame)]
    assert found[0] == found[1]
    with pytest.raises(quant.Refusal, match="mapping of train"):
        run(calibration=DatasetDict(train=Dataset.from_list(chats)))


def process_state():
    return {
        "dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
        "precision": torch.get_float32_matmul_precision(),
        "random": torch.get_rng_state().tolist(),
        "methods": dict(vars(nn.Module)),
        "initializers": dict(vars(nn.init)),
        "factories": [torch.empty, torch.zeros, torch.linspace],
        "logging": [logging.root.level, *logging.root.handlers],
        "verbosity": transformers.logging.get_verbosity(),
        "warnings": list(warnings.filters),
        "environment": dict(os.environ),
    }


class Watcher(TorchFunctionMode):
    """Notes what another thread would find, each time that this one creates a tensor."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.add((torch.get_default_dtype(), nn.Module.register_parameter, nn.init.normal_))
        return func(*args, **kwargs or {})


def test_loading_changes_nothing_for_the_process(run, tmp_path, monkeypatch):
    checkpoint = run(method="rtn")["checkpoint"]
    (tmp_path / "cpu.max").write_text("100000 100000")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(devices.within_cpu_quota.__wrapped__, "__defaults__", (tmp_path,))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", pytest.fail)
    before = process_state()
    with Watcher() as watcher:
        expected = quant.load(checkpoint, "cpu", "bfloat16")(TOKENS).logits
    assert watcher.seen == {(torch.float32, nn.Module.register_parameter, nn.init.normal_)}

    with ThreadPoolExecutor(4) as pool:
        dtypes = ["bfloat16", "float16"] * 4
        models = list(pool.map(lambda dtype: quant.load(checkpoint, "cpu", dtype), dtypes))
    assert process_state() == before
    assert [devices.dtype_name(model.dtype) for model in models] == dtypes
    assert all(torch.equal(model(TOKENS).logits, expected) for model in models[::2])


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "gptj", "xglm"])
def test_types_and_buffers_are_those_of_from_pretrained(tmp_path, family):
    changes = FAMILIES[family][0] if family in FAMILIES else {"rotary_dim": 8, "ffn_dim": 96}
    folder = tiny.save(family, tmp_path / "source", **changes)
    ours = quant.load(folder, "cpu", "bfloat16")
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in ours.parameters()} == {torch.bfloat16}
    buffers = [dict(model.named_buffers()) for model in (ours, theirs)]
    assert buffers[0]
    torch.testing.assert_close(*buffers, rtol=0, atol=0)
