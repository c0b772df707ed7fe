"""Execute notebooks in an empty folder, and save them with their outputs.

    python notebooks/refresh.py notebooks/*.ipynb

Standard error is left out, since its progress bars and notes differ from one machine to the next.
"""

import sys
import tempfile

import nbclient
import nbformat


def refresh(path):
    notebook = nbformat.read(path, as_version=4)
    metadata = dict(notebook.metadata)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, record_timing=False, coalesce_streams=True)
    notebook.metadata = metadata
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        refresh(path)
