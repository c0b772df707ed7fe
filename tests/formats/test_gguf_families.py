"""Each family's record, against llama.cpp itself and against the source's own predictions."""

from pathlib import Path

import pytest
import torch
from gguf_families import GEMMA4_MOE, LANGUAGE_PARTS, TEXT_MODELS, save
from test_gguf import check_in_llama_cpp, needs_llama_cpp

import quant
from quant import export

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
