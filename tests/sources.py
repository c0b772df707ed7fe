"""The project's own source files, for tests that read them."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent


def nodes(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    return [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
