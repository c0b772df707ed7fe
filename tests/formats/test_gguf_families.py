"""Each family's record, against llama.cpp itself and against the source's own predictions."""

from pathlib import Path

import pytest
import torch
from gguf_families import GEMMA4_MOE, LANGUAGE_PARTS, TEXT_MODELS, save
from test_gguf import check_in_llama_cpp, needs_llama_cpp
from transformers import AutoConfig

import quant
from quant import export
from quant.formats import open_spec
from quant.formats.gguf import metadata
from quant.formats.gguf.tensors import check_all_are_read
from quant.utils.console import Fallbacks

pytest.importorskip("gguf")
TOKENS = torch.arange(5, 45)[None]
CASES = {family: (family, {}) for family in TEXT_MODELS | LANGUAGE_PARTS}
CASES["gemma4_moe"] = "gemma4_text", GEMMA4_MOE


def logits(checkpoint):
    return quant.load(checkpoint, "cpu", "float32", "reference")(TOKENS).logits


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_predicts_what_we_do_and_the_file_holds_the_same_model(run, command, case):
    """The file is exported from another format, in which no tensor is changed."""
    family, changes = CASES[case]
    plain = run(save(family, **changes), method="rtn", wbits=8, sym=True)["checkpoint"]
    code, _, err = command(export, f"checkpoint={plain}", "out=gguf", "target=gguf_q8_0")
    assert code == 0, err
    check_in_llama_cpp("gguf")
    torch.testing.assert_close(logits("gguf"), logits(plain), rtol=0, atol=1e-5)
    is_said = "only the language part" in Path("gguf/README.md").read_text()
    assert is_said == (family in LANGUAGE_PARTS)


@pytest.mark.slow
@pytest.mark.parametrize("family", TEXT_MODELS)
def test_the_settings_of_a_published_model_are_accepted(family):
    """transformers' defaults are those of one, except for Qwen3's routing."""
    published = {"norm_topk_prob": True} if family == "qwen3_moe" else {}
    config = AutoConfig.for_model(family, num_hidden_layers=6, **published)
    config.save_pretrained("source")
    check_all_are_read(model := open_spec("source"))
    keys, _ = metadata.describe(model, Fallbacks(quiet=True))
    assert keys["embedding_length"] == config.hidden_size


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_runs_a_rotated_model_and_the_doctor_accepts_the_lone_file(run):
    source = save("qwen3", tie_word_embeddings=True)
    checkpoint = run(source, method="quarot", target="gguf_q8_0")["checkpoint"]
    check_in_llama_cpp(checkpoint)
    expected = logits(source)
    assert (logits(checkpoint) - expected).norm() < 0.05 * expected.norm()
    lone = next(Path(checkpoint).glob("*.gguf")).rename("lone.gguf")
    assert not quant.diagnose(lone, reference=source)["findings"]
