"""PEFT's LoRA on packed models, against the same adapter on a float copy."""

import io
import re
import runpy
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.pytorch_utils import Conv1D

import naive
import quant
import tiny
from quant import Refusal, chat, evaluate, generate
from quant_kernels import QuantizedLinear
from quant_kernels.checks import distance
from sources import ROOT

pytestmark = pytest.mark.slow
TOKENS = torch.arange(5, 53).view(2, 24)


def packed(source, out, **settings):
    settings |= {"method": "rtn", "dataset": "none", "eval": "none", "device": "cpu"}
    return quant.quantize(source, out=out, **settings)["checkpoint"]


@pytest.fixture(scope="module")
def checkpoint(llama, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        return packed(llama, tmp_path_factory.mktemp("lora") / "run", groupsize=32)


def float_copy(source, model):
    copy = AutoModelForCausalLM.from_pretrained(source)
    copy.load_state_dict(dict(model.named_parameters()), strict=False)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            own, weight = copy.get_submodule(name), layer.packed.dequantize()
            own.weight.data = weight.T if isinstance(own, Conv1D) else weight
    return copy


def adapted(peft, model, **options):
    """With a random adapter, since a new one adds nothing."""
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def gradients(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "settings", "modules"),
    [
        ("llama", {"groupsize": 32}, None),
        ("llama", {"target": "nvfp4a16"}, ["o_proj", "down_proj"]),
        ("llama", {"target": "trellis", "wbits": 2}, "all-linear"),
        ("gpt2", {"groupsize": 32}, "all-linear"),
    ],
)
def test_outputs_and_gradients_are_a_float_copy_s(peft, family, settings, modules, request):
    source = request.getfixturevalue(family)
    folder = packed(source, "run", **settings)
    copy = adapted(peft, float_copy(source, quant.load(folder, "cpu")), target_modules=modules)
    wanted, logits = gradients(copy), copy(TOKENS).logits.detach().double()
    for backend, tolerance in (("reference", 1e-4), ("auto", 0.1)):  # a kernel rounds its inputs
        model = adapted(peft, quant.load(folder, "cpu", backend=backend), target_modules=modules)
        assert distance(model(TOKENS).logits.detach(), logits) < tolerance
        found = gradients(model)
        assert found.keys() == wanted.keys()
        assert max(distance(found[name], wanted[name].double()) for name in found) < tolerance


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_training_holds_no_float_matrix(peft, checkpoint, backend):
    model = quant.load(checkpoint, "cpu", backend=backend)
    layers = [each for each in model.modules() if isinstance(each, QuantizedLinear)]
    shapes = {(each.out_features, each.in_features) for each in layers}
    model, saved = adapted(peft, model, target_modules="all-linear", r=5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        gradients(model)
    held = [
        x.shape for x in (*saved, *model.parameters(), *model.buffers()) if x.is_floating_point()
    ]
    assert saved and not [shape for shape in held if {shape, shape[::-1]} & shapes]


def test_a_saved_adapter_is_loaded_scored_and_generates(
    peft, checkpoint, llama, command, hub, monkeypatch
):
    options = {"target_modules": "all-linear", "modules_to_save": ["model.norm", "lm_head"]}
    model = adapted(peft, quant.load(checkpoint, "cpu", backend="reference"), **options)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data.mul_(0.7)
    model.save_pretrained("adapter")
    hub.add("model", "someone/adapter", {f.name: f.read_bytes() for f in Path("adapter").iterdir()})
    state = torch.get_rng_state()
    for name in ("adapter", "someone/adapter"):
        loaded = quant.load(checkpoint, "cpu", backend="reference", adapter=name)
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert torch.equal(state, torch.get_rng_state())

    copy = peft.PeftModel.from_pretrained(naive.decoded(Path(checkpoint)), "adapter")
    np.save("test.npy", TOKENS.numpy())
    common = f"checkpoint={checkpoint}", "adapter=adapter", "device=cpu", "json=true"
    scoring = "eval.datasets=[test.npy]", "eval.seqlen=24", "eval.max_new_tokens=2"
    _, scores, _ = command(evaluate, *common, *scoring, f"reference={llama}", "backend=reference")
    assert scores["eval"]["test"]["perplexity"] == pytest.approx(
        naive.perplexity(copy, TOKENS), 1e-4
    )
    assert scores["adapter"] == "adapter" and not scores["fallbacks"]

    _, text, _ = command(generate, *common, "prompt=the cat", "max_new_tokens=6")
    prompt = torch.tensor([tiny.tokenizer()("the cat").input_ids])
    model = quant.load(checkpoint, "cpu", adapter="adapter")
    wanted = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    assert text["token_ids"] == wanted.tolist()
    with model.disable_adapter():
        plain = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    assert text["token_ids"] != plain.tolist()

    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    asked = *common, "prompt=the cat", "max_new_tokens=6", "temperature=0"
    [turn] = command(chat, *asked)[1]["turns"]
    assert turn["token_ids"] == command(generate, *asked, "chat=true")[1]["token_ids"]


def test_trainer_lowers_the_loss_in_bfloat16_with_checkpointing(peft, checkpoint):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(quant.load(checkpoint, "cpu", "bfloat16"), config)
    before = model(TOKENS, labels=TOKENS).loss
    options = {"use_cpu": True, "bf16": True, "activation_checkpointing": True, "report_to": "none"}
    arguments = TrainingArguments("trained", max_steps=4, learning_rate=1e-2, **options)
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    Trainer(model, arguments, train_dataset=rows).train()
    trained = quant.load(checkpoint, "cpu", adapter="trained/checkpoint-4")
    assert trained(TOKENS, labels=TOKENS).loss < before - 0.3


def test_what_needs_float_weights_is_refused_and_nothing_is_lost(peft, checkpoint):
    model = adapted(peft, quant.load(checkpoint, "cpu"))
    before = model(TOKENS).logits
    for merge in (model.merge_and_unload, lambda: model.merge_adapter(safe_merge=True)):
        with pytest.raises(Refusal, match="cannot be merged"):
            merge()
    assert torch.equal(deepcopy(model)(TOKENS).logits, before)
    for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}):
        with pytest.raises(Refusal, match="no float weight"):
            peft.get_peft_model(quant.load(checkpoint, "cpu"), peft.LoraConfig(**options))


def test_an_adapter_that_does_not_fit(peft, checkpoint, llama, capsys, monkeypatch):
    adapted(peft, AutoModelForCausalLM.from_pretrained(llama)).save_pretrained("of-float")
    quant.load(checkpoint, "cpu", adapter="of-float")
    assert f"was trained on {llama}" in capsys.readouterr().err
    for name, changes in {"wide": {"hidden_size": 128}, "deep": {"num_hidden_layers": 3}}.items():
        adapted(peft, tiny.model("llama", **changes)).save_pretrained(name)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(tiny.model("llama"), prompt).save_pretrained("prompt")
    Path("of-float/adapter_model.safetensors").write_bytes(b"cut")
    faults = {"wide": "size mismatch", "deep": "unexpected", "prompt": "not a plain LoRA"}
    faults |= {
        "of-float": "files are whole",
        checkpoint: "not an adapter",
        "no/such": "Cannot find",
    }
    for name, message in faults.items():
        with pytest.raises(Refusal, match=message):
            quant.load(checkpoint, "cpu", adapter=name)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(Refusal, match="pip install peft"):
        quant.load(checkpoint, "cpu", adapter="wide")


def test_the_examples(peft, checkpoint, capsys):
    page = (ROOT / "docs" / "fine-tuning.md").read_text(encoding="utf-8")
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    exec(code.replace('"my-run"', repr(checkpoint)), made := {})
    assert isinstance(made["model"], peft.PeftModel)

    text = " ".join(tiny.documents(8)).replace("\n", " ")
    Path("rows.jsonl").write_text(f'{{"text": "{text}"}}\n' * 8, encoding="utf-8")
    main = runpy.run_path(str(ROOT / "docs" / "examples" / "train_lora.py"))["main"]
    main([checkpoint, "out", "--data=rows.jsonl", "--steps=4", "--seqlen=32"])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 4 and losses[-1] < losses[0]
    assert Path("out/adapter_model.safetensors").exists()
    with pytest.raises(SystemExit):
        main([checkpoint, "none", "--data=rows.jsonl", "--seqlen=100000"])
    assert "fill only 0 steps" in capsys.readouterr().err and not Path("none").exists()


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_mixture_of_experts(peft, family, targets):
    source = tiny.save(family, Path("moe"), num_local_experts=3, num_experts_per_tok=2)
    folder = packed(source, "run", groupsize=32)
    model = adapted(peft, quant.load(folder, "cpu"), target_modules=targets)
    found = gradients(model)
    assert all(each.any() for name, each in found.items() if ".self_attn." in name)
    trained = [name for name, each in found.items() if each is not None and each.any()]
    assert any(".experts." in name for name in trained) == (targets == "all-linear")
    model.save_pretrained("adapter")
    loaded = quant.load(folder, "cpu", adapter="adapter")
    assert loaded.config.model_type == family
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
