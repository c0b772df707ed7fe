"""docs/examples/nf4.py adds a codebook from outside the package, and whole runs use it."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra.core.config_store import ConfigStore
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import naive
import quant
from quant import export, generate
from quant.formats.registry import READERS, TARGETS
from quant.pipeline.journal import Journal
from quant_kernels import choose_backend
from sources import ROOT

PUBLISHED = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0]
PUBLISHED += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1]
SLOW = [pytest.param(method, marks=pytest.mark.slow) for method in ("plus", "distilled")]


@pytest.fixture(autouse=True)
def nf4():
    runpy.run_path(str(ROOT / "docs" / "examples" / "nf4.py"))
    yield
    del TARGETS["nf4"], READERS["nf4"]
    ConfigStore.instance().repo.pop("target", None)


def naively_decoded(checkpoint, source):
    """The source's architecture with the checkpoint's weights, decoded without our code."""
    model = AutoModelForCausalLM.from_pretrained(source)
    stored = load_file(Path(checkpoint, "model.safetensors"))
    for name, weight in model.state_dict().items():
        module = name.removesuffix(".weight")
        if name in stored:
            weight.copy_(stored[name])
            continue
        inputs = weight.shape[1]
        codes = naive.unpack(stored[f"{module}.codes"], 4, inputs)
        scales = stored[f"{module}.scales"].repeat_interleave(64, dim=0)[:inputs]
        weight.copy_((torch.tensor(PUBLISHED)[codes] * scales).T)
    return model


@pytest.mark.parametrize("method", ["gptq", *SLOW])
def test_a_run_scores_and_loads_what_a_naive_decoder_reads_and_beats_rtn(run, llama, method):
    tokens = torch.randint(3, 50, (32, 32), generator=torch.Generator().manual_seed(0))
    np.save("tokens.npy", tokens)
    scoring = {"datasets": ["tokens.npy"], "seqlen": 32, "prompts": []}
    settings = {"target": "nf4", "groupsize": "auto", "nsamples": 32, "eval": scoring}
    results = run(llama, tokens, method=method, **settings)
    [scores] = results["eval"].values()
    with torch.no_grad():
        expected = naively_decoded(results["checkpoint"], llama)(tokens, labels=tokens)
        found = quant.load(results["checkpoint"], "cpu", backend="reference")(tokens)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)
    assert scores["perplexity"] == pytest.approx(float(expected.loss.exp()), rel=1e-3)
    assert results["backend"] == choose_backend("auto", torch.device("cpu")).name
    [baseline] = run(llama, tokens, method="rtn", out="rtn", **settings)["eval"].values()
    assert scores["kl"] < 0.8 * baseline["kl"]


@pytest.mark.slow
def test_an_interrupted_run_resumes_from_its_journal(run, monkeypatch):
    settings, write = {"target": "nf4", "groupsize": "auto"}, Journal.write

    def interrupted(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "write", interrupted)
        run(**settings)
    folders = run(**settings)["checkpoint"], run(**settings, out="whole")["checkpoint"]
    assert len({Path(folder, "model.safetensors").read_bytes() for folder in folders}) == 1


@pytest.mark.slow
def test_the_native_decoder_runs_it_and_what_assumes_a_uniform_grid_is_refused(
    run, command, monkeypatch
):
    settings = {"target": "nf4", "groupsize": "auto"}
    checkpoint = f"checkpoint={run(**settings, method='rtn')['checkpoint']}"
    code, found, err = command(generate, checkpoint, "prompt=a", "max_new_tokens=2", "json=true")
    assert code == 0, err
    assert (found["decoder"], found["backend"]) == ("lean", "cpu")
    code, _, err = command(export, checkpoint, "target=gptq", "out=exported")
    assert code != 0 and "codebook" in err
    monkeypatch.syspath_prepend(ROOT / "docs" / "examples")
    with pytest.raises(quant.Refusal, match=r"method\.grid \(QuantileGrid\)"):
        run(**settings, out="other", **{"method.grid._target_": "quantile_grid.QuantileGrid"})
