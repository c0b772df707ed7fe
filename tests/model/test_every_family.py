"""Every causal language model in transformers quantizes or is refused, as the docs' table says."""

from importlib.util import find_spec

import pytest

from every_family import FAMILIES, listed, outcome


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_fares_as_the_docs_say(family, tmp_path):
    expected = "Quantizes" if family == "gemma3n" and find_spec("timm") else listed().get(family)
    assert outcome(family, tmp_path) == expected, f"Run python tests/every_family.py {family}"


@pytest.mark.slow
def test_the_docs_list_no_other_family():
    assert listed().keys() <= set(FAMILIES)
