"""The notebooks, executed on a tiny model."""

from pathlib import Path

import pytest

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_plots(path, llama, text_file, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("MODEL", str(llama))
    monkeypatch.setenv("TEXT", str(text_file))
    notebook = nbclient.execute(nbformat.read(path, 4), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "garbage" not in path.name or "faulty: zero convention" in str(outputs)
