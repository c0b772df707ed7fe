"""Every causal language model in transformers quantizes or is refused, as the docs' table says."""

from importlib.util import find_spec

import pytest
import torch

from every_family import FAMILIES, listed, outcome


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_fares_as_the_docs_say(family, tmp_path, monkeypatch):
    # As in a fresh process: torch.compile switches off the check on which BLT is refused.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    expected = "Quantizes" if family == "gemma3n" and find_spec("timm") else listed().get(family)
    assert outcome(family, tmp_path) == expected, f"Run python tests/every_family.py {family}"


@pytest.mark.slow
def test_the_docs_list_no_other_family():
    assert listed().keys() <= set(FAMILIES)
