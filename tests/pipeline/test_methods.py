"""`plus`, `tuned` and mixed widths in whole runs on tiny models."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import naive
import quant
import tiny
from outcomes import TOKENS, interrupt_after_first_block, same_weights, scored_on_tokens
from quant import Refusal
from quant import run as run_command
from quant.blockwise.verify import verify
from quant.formats import open_model
from quant.memory import budget
from quant.pipeline.phases import mixed_precision
from sources import ROOT

WINDOWS = torch.randint(300, (64, 64), generator=torch.Generator().manual_seed(2))


def kl(results):
    return results["eval"]["test"]["kl"]


def widths_of(results):
    return {layer["name"]: layer["bits"] for layer in results["layers"]}


@pytest.mark.parametrize(
    ("family", "changes", "writers", "producers"),
    [
        (
            "llama",
            {},
            "o_proj down_proj",
            "input_layernorm v_proj post_attention_layernorm up_proj",
        ),
        ("gpt2", {}, "c_proj c_proj", "ln_1 c_attn ln_2"),
        (
            "gemma2",
            {"head_dim": 16},
            "",
            "input_layernorm v_proj pre_feedforward_layernorm up_proj",
        ),
        ("phi3", {}, "o_proj down_proj", "input_layernorm post_attention_layernorm gate_up_proj"),
        ("cohere", {}, "o_proj down_proj", "input_layernorm v_proj up_proj"),
        ("olmo2", {}, "", "v_proj up_proj"),
    ],
)
def test_probes_find_the_structure_and_folding_keeps_the_model(
    run, tmp_path, family, changes, writers, producers
):
    folder = tiny.save(family, tmp_path / "source", **changes)
    with torch.no_grad():
        [plan, _] = verify(open_model(str(folder), "cpu"), with_folds=True)
    assert [name.split(".")[-1] for name in plan.writers] == writers.split()
    assert [fold.producer.split(".")[-1] for fold in plan.folds.values()] == producers.split()

    results = run(folder, method="plus", wbits=8, **{"method.scaling.power": 0.5})
    assert any(layer["scaled"] for layer in results["layers"])
    with torch.no_grad():
        ours, theirs = (
            m(TOKENS).logits
            for m in (naive.decoded("out/model"), AutoModelForCausalLM.from_pretrained(folder))
        )
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


@pytest.mark.slow
@pytest.mark.parametrize("sym", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_method_loses_less_in_a_file_of_the_same_size(run, request, family, sym):
    settings = {"wbits": 3, "sym": sym, "eval.datasets": ["held.npy"]}

    np.save("held.npy", torch.randint(300, (16, 64)).numpy())
    found = [
        run(request.getfixturevalue(family), WINDOWS, method=m, out=m, **settings)
        for m in ("gptq", "plus", "tuned", "distilled")
    ]
    gptq, plus, tuned, distilled = (results["eval"]["held"]["kl"] for results in found)
    assert max(distilled, tuned) < plus < 0.85 * gptq
    assert tuned != distilled < 1.02 * tuned  # at 3 bits its gain is within rounding's noise
    layouts = [
        {k: (v.shape, v.dtype) for k, v in naive.tensors(r["checkpoint"]).items()} for r in found
    ]
    assert all(layout == layouts[0] for layout in layouts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"static_groups": False},
        {"true_sequential": False, "act_order": False},
        {"groupsize": -1, "head_bits": 4},
        {"groupsize": 40, "skip": ["up_proj", "layers.0.self_attn"]},
        {"dtype": "bfloat16", "bpw": 4.5},
        {"dtype": torch.float16},
    ],
    ids=str,
)
def test_tuning_resumes_and_offloads_to_the_same_weights(run, monkeypatch, settings):
    settings = {"method": "distilled", "calibration": WINDOWS[:20], **settings}
    straight = run(out="straight", **settings, **scored_on_tokens())
    assert kl(straight) < 0.1
    monkeypatch.setattr(budget.Budget, "place", lambda *_: None)
    monkeypatch.setattr(budget, "ALLOWANCE", 0)
    monkeypatch.setattr("quant.pipeline.phases.distillation.resident_bytes", lambda _: 2**60)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        run(**settings)
    resumed = run(**settings)
    assert resumed["resumed_blocks"] == 1
    assert same_weights(straight, resumed)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "distills"), [(2, True), (3, False)])
def test_tuned_distills_at_two_bits_only(run, bits, distills):
    plain = run(method="tuned", wbits=bits, out="plain", **{"method.distillation": None})
    assert same_weights(run(method="tuned", wbits=bits), plain) != distills


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["gptq", "plus", "distilled"])
def test_methods_on_a_gpu(run, method):
    settings = {"method": method, "calibration": WINDOWS, "bpw": 4.0, **scored_on_tokens()}
    assert kl(run(device="cuda", **settings)) == pytest.approx(
        kl(run(out="cpu", **settings)), rel=0.3
    )


def test_a_budget_is_met_and_its_measurement_reused(run, monkeypatch):
    first = run(calibration=WINDOWS, bpw=4.0, **scored_on_tokens())
    assert 3.9 < first["bits_per_weight"] <= 4.0
    assert len(set(widths_of(first).values())) > 1
    expected = naive.perplexity(naive.decoded(first["checkpoint"]), TOKENS)
    assert first["eval"]["test"]["perplexity"] == pytest.approx(expected, rel=5e-3)
    monkeypatch.setattr(mixed_precision, "_measure_block", None)
    assert widths_of(run(calibration=WINDOWS, bpw=4.0, method="rtn", out="again")) == widths_of(
        first
    )
    other = run(calibration=WINDOWS, bpw=3.2, overrides=["k_proj:8"], out="other")
    assert other["bits_per_weight"] <= 3.2
    assert {bits for name, bits in widths_of(other).items() if "k_proj" in name} == {8}


def test_sensitivity_predicts_the_divergence(run, llama):
    run(calibration=WINDOWS, bpw=4.0)
    [file] = Path("cache/sensitivities").iterdir()
    predicted = float(naive.tensors(file.parent)["value"][:, 2].sum())
    assert predicted == pytest.approx(
        kl(run(calibration=WINDOWS, out="four", **scored_on_tokens())), rel=0.5
    )


@pytest.mark.parametrize("bpw", [2.0, 9.0])
def test_a_budget_out_of_reach(run, bpw):
    with pytest.raises(Refusal, match=r"2\.563 to 8\.750"):
        run(bpw=bpw)
    assert not Path("out").exists()


def test_rules_match_whole_names(run, tmp_path):
    folder = tiny.save("llama", tmp_path / "source", num_hidden_layers=12, hidden_size=32)
    results = run(
        folder,
        method="rtn",
        skip=["layers.1.*"],
        overrides={"layers.2.mlp": "2:16", "*.down_proj": 8},
    )
    found = widths_of(results)
    assert {int(name.split(".")[2]) for name in found} == set(range(12)) - {1}
    assert [
        found[f"model.layers.{n}"]
        for n in ("2.mlp.down_proj", "10.mlp.down_proj", "10.mlp.up_proj")
    ] == [2, 8, 4]
    with torch.no_grad():
        ours = quant.load("out", "cpu", backend="reference")(TOKENS).logits
        torch.testing.assert_close(
            ours, naive.decoded("out/model")(TOKENS).logits, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"skip": ["layers.7"]}, "matches no matrix"),
        ({"skip": ["*"]}, "left to quantize"),
        ({"overrides": ["proj:4"]}, "matches no matrix"),
        ({"overrides": ["mlp:5"]}, "PATTERN:BITS"),
        ({"overrides": ["mlp:8", "up_proj:2"]}, "no effect"),
        ({"method": "plus", "method.target.alfa": 1}, "alfa"),
        ({"method": "plus", "method.target.alpha": -1}, "from 0 to 2"),
        ({"method.grid._target_": "quant.solver.ActOrder"}, "`fit`"),
    ],
)
def test_bad_rules_and_parts(run, settings, message):
    with pytest.raises(Refusal, match=message):
        run(**settings)


@pytest.mark.parametrize("family", ["llama", "gemma2"])  # Gemma's embedding scales its rows
@pytest.mark.parametrize(
    ("tied", "head", "embedding", "packed", "stays_tied"),
    [
        (False, 8, None, ["lm_head"], False),
        (False, None, 8, ["model.embed_tokens"], False),
        (True, 8, None, ["lm_head"], False),
        (True, None, 8, ["model.embed_tokens"], True),
        (True, 8, 8, ["model.embed_tokens"], True),
        (True, 4, 8, ["lm_head", "model.embed_tokens"], False),
    ],
)
def test_head_and_embedding(run, tmp_path, family, tied, head, embedding, packed, stays_tied):
    folder = tiny.save(family, tmp_path / "source", tie_word_embeddings=tied, head_dim=16)
    results = run(
        folder,
        wbits=8,
        head_bits=head,
        embedding_bits=embedding,
        backend="reference",
        **scored_on_tokens(),
    )
    stored = naive.tensors("out/model")
    assert sorted(k[:-8] for k in stored if k.endswith(".qweight") and "layers" not in k) == packed
    assert (
        json.loads(Path("out/model/config.json").read_text())["tie_word_embeddings"] == stays_tied
    )
    assert results["plan"]["checkpoint_bytes"] == sum(tensor.nbytes for tensor in stored.values())
    expected = naive.perplexity(naive.decoded("out/model"), TOKENS)
    assert results["eval"]["test"]["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert naive.perplexity(quant.load("out", "cpu"), TOKENS) == pytest.approx(expected, rel=5e-3)
    assert kl(results) < 0.02


def test_a_packed_embedding_generates_from_the_disk(run, monkeypatch):
    monkeypatch.setattr("quant.memory.estimates.model_bytes", lambda *_: 2**60)
    results = run(method="rtn", embedding_bits=4, **{"eval.prompts": ["the cat"]})
    assert results["samples"][0]["token_ids"]


def test_the_documented_grid_from_outside_the_package(command, llama, text_file, monkeypatch):
    example = ROOT / "docs" / "examples" / "quantile_grid.py"
    assert len(example.read_text(encoding="utf-8").splitlines()) < 40
    shutil.copy(example, ".")
    monkeypatch.setattr(sys, "path", [".", *sys.path])
    [typed] = re.findall(r"python -m quant\.run (.*)", example.read_text(encoding="utf-8"))
    small = [
        f"model={llama}",
        f"dataset.path={text_file}",
        "seqlen=32",
        "nsamples=8",
        "eval=none",
        "json=true",
    ]
    ours, usual = (
        command(run_command, *small, *extra)[1] for extra in (typed.split(), ["wbits=3"])
    )
    assert ours["identity"]["method"]["grid"] == {
        "_target_": "quantile_grid.QuantileGrid",
        "tail": 0.02,
    }
    assert not same_weights(ours, usual)
    assert all(layer["error"] < 0.1 for layer in ours["layers"])


@pytest.mark.slow
def test_the_ablation_changes_one_part_at_a_time(command, llama, text_file):
    small = [
        f"model={llama}",
        f"dataset.path={text_file}",
        "seqlen=32",
        "nsamples=8",
        "eval.datasets=[]",
    ]
    code, _, err = command(run_command, "experiment=ablation", *small, "out=sweep")
    assert code == 0, err
    methods = [
        json.loads(path.read_text())["identity"]["method"]
        for path in Path("sweep").glob("*/results.json")
    ]
    full = max(
        methods,
        key=lambda method: sum(method.get(k) == other.get(k) for other in methods for k in other),
    )
    changed = [
        [key for key in full if method.get(key) != full[key]]
        for method in methods
        if method != full
    ]
    assert sorted(changed) == [
        [k]
        for k in (
            "gain",
            "grid",
            "refinement",
            "rounding",
            "scaling",
            "shrinkage",
            "target",
            "target",
            "weighting",
        )
    ]
