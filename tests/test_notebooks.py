"""The notebooks: their committed outputs, and their code, executed on a tiny model."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def checked_outputs(path, notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "garbage" not in path.name or "faulty: zero convention" in str(outputs)
    return outputs


@each_notebook
def test_it_is_small_and_has_the_clean_outputs_of_one_pass(path):
    """`notebooks/refresh.py` makes them."""
    notebook = json.loads(path.read_text(encoding="utf-8"))
    counts = [cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert path.stat().st_size < 200_000
    for output in checked_outputs(path, notebook):
        assert output["output_type"] != "error" and output.get("name") != "stderr"
        text = "".join(output.get("text") or output["data"]["text/plain"])
        assert not re.search(r"(?<![\w.])/\w+/|\d%\||Warning", text)


@pytest.mark.slow
@each_notebook
def test_it_runs_and_plots(path, llama, text_file, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("MODEL", str(llama))
    monkeypatch.setenv("TEXT", str(text_file))
    checked_outputs(path, nbclient.execute(nbformat.read(path, 4), timeout=300))
    if "rounding" in path.name:
        assert Path("rounding.pdf").read_bytes().startswith(b"%PDF")
