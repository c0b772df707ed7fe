"""Whole runs on trellis codes: each method, resuming, budgets and MoE models."""

import numpy as np
import pytest
import torch

import tiny
from outcomes import interrupt_after_first_block, same_weights, scored_on_tokens
from places import needs_native
from quant import Refusal

pytestmark = needs_native
TRELLIS = {"target": "trellis", "groupsize": "auto", "wbits": 3}
SMALL = {"hidden_size": 32, "intermediate_size": 80, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture
def kl(run, small):
    def scored(out, model=small, **settings):
        results = run(model, out=out, **scored_on_tokens() | TRELLIS | settings)
        return next(iter(results["eval"].values()))["kl"], results

    return scored


def notes(results, kind):
    return " ".join(note["message"] for note in results["fallbacks"] if note["kind"] == kind)


def test_it_beats_groups_and_names_the_parts_that_it_replaces(kl):
    trellis, results = kl("trellis", method="plus")
    assert trellis < 0.85 * kl("grid", method="plus", target="gptq", groupsize=32)[0]
    assert "method.scaling, method.order, method.rounding, method.refinement" in notes(
        results, "setting"
    )
    recorded = results["identity"]["method"]
    assert recorded["transform"]["_target_"] == "quant.solver.RandomHadamard"
    assert "scaling" not in recorded and "gain" in recorded


@pytest.mark.slow
def test_a_run_resumes_through_tuning_and_distillation(run, small, monkeypatch):
    settings = TRELLIS | {"method": "distilled", "head_bits": 4}
    whole = run(small, out="whole", **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_first_block(patch)
        run(small, **settings)
    resumed = run(small, **settings)
    assert resumed["resumed_blocks"] == 1 and same_weights(resumed, whole)


@pytest.mark.slow
def test_each_method_improves_on_the_one_before(kl, small):
    """On the text that they were calibrated on, as a random model has nothing to generalize."""
    text = {"calibration": "text.npy", "eval.datasets": ["text.npy"], "wbits": 2}
    np.save("text.npy", torch.randint(300, (32, 32)).numpy())
    text |= {"nsamples": 32, "method.augmentation": None}
    scores = [
        kl(method, method=method, **text)[0] for method in ("rtn", "gptq", "plus", "distilled")
    ]
    assert scores == sorted(scores, reverse=True)


@pytest.mark.slow
def test_a_budget_is_met_and_beats_one_bit_width(kl):
    mixed, results = kl("mixed", bpw=4.4, method="plus")
    even, plain = kl("even", method="plus")
    assert plain["bits_per_weight"] < results["bits_per_weight"] <= 4.4 and mixed < even
    assert len(results["plan"]["widths"]) > 1


@pytest.mark.slow
@pytest.mark.parametrize("target", ["trellis", "exl3"])
def test_experts_are_solved_and_one_without_tokens_is_rounded(kl, tmp_path, target):
    moe = tiny.save(
        "mixtral",
        tmp_path / "moe",
        **SMALL,
        num_local_experts=6,
        num_hidden_layers=1,
        num_experts_per_tok=1,
    )
    score, results = kl("out", moe, target=target, wbits=6, method="plus", nsamples=1, seqlen=4)
    assert score < 0.01 and "No token reached" in notes(results, "rtn")


def test_the_forecast_counts_the_search_in_the_head_and_in_plain_torch(run, small):
    def planned(**settings):
        return run(small, dry_run=True, method="rtn", **TRELLIS | settings)

    plain, with_head, slow = planned(), planned(head_bits=4), planned(backend="reference")
    seconds = [each["plan"]["seconds"]["quantize"] for each in (plain, with_head, slow)]
    assert 1.15 * seconds[0] < seconds[1] and 20 * seconds[0] < seconds[2]
    assert "plain torch" in notes(slow, "backend") and not notes(plain, "backend")


def test_a_parts_argument_is_a_key_and_a_part_that_does_not_suit_is_refused(run, small):
    def planned(**settings):
        return run(small, dry_run=True, **TRELLIS | settings)["identity"]

    assert planned(**{"target.parts.transform.seed": 1}) != planned()
    with pytest.raises(Refusal, match="does not suit a trellis"):
        planned(**{"target.parts.order._target_": "quant.solver.MinPivot"})
    with pytest.raises(Refusal, match=r"no key target\.parts\.lunch"):
        planned(**{"target.parts.lunch.x": 1})
