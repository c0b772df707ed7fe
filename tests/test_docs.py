"""The commands that the README and the docs show, on a tiny model; and the pages' links."""

import importlib
import io
import re
import shlex
import shutil
from pathlib import Path

import pytest

import quant
import tiny
from quant.__main__ import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = {
    "run": {"nsamples": 4, "seqlen": 32, "device": "cpu", "eval.max_new_tokens": 2},
    "evaluate": {"eval.prompts": "a"},
    "generate": {"max_new_tokens": 2},
    "chat": {"max_new_tokens": 2},
    "bench": {"shapes": "[[32,128]]", "tokens": 2, "batches": 1},
}


def documented():
    """Those of benchmarks.md are left out: their sizes are the point."""
    texts = [page.read_text(encoding="utf-8") for page in PAGES if page.name != "benchmarks.md"]
    texts += [importlib.import_module(f"quant.{name}").__doc__ for name in COMMANDS]
    lines = re.findall(r"^ *python -m quant\.(\w+)( .*)?$", "\n".join(texts), re.MULTILINE)
    lines = [line for line in lines if line[0] in COMMANDS]  # the GPU check has its own tests
    return [
        line for line in dict.fromkeys(lines) if ".pt" not in line[1] and "baseline" not in line[1]
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arguments"), documented())
def test_a_documented_command(
    name, arguments, run, command, text_file, tmp_path, monkeypatch, request
):
    monkeypatch.setattr("quant_kernels.benchmark.CYCLED_BYTES", 2**16)
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\n"))
    shutil.copytree(ROOT / "docs" / "examples", tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does with the current folder
    model = tiny.save("llama", tmp_path / "source", initializer_range=0.02)
    words, small = shlex.split(arguments), dict(SMALL.get(name, {}))
    if name != "run":
        run(model, out="sweep/one" if name == "report" else "my-run")
    if "adapter=" in arguments:
        peft = request.getfixturevalue("peft")
        peft.get_peft_model(quant.load("my-run"), peft.LoraConfig()).save_pretrained("my-adapter")
    if "download.gguf" in arguments:
        shutil.copy(
            Path(run(model, target="gguf_q8_0")["checkpoint"], "model.gguf"), "download.gguf"
        )
    keys = [word.partition("=")[0] for word in words]
    small |= {"model": model, "dataset.path": text_file} if name == "run" else {}
    small |= (
        {"eval.datasets": "pydoc", "eval.windows": 2, "eval.seqlen": 32}
        if name in ("run", "evaluate")
        else {}
    )
    small |= {"reference": model} if "reference" in keys else {}
    small |= {"checkpoint": model} if "checkpoint=openai" in arguments else {}
    dropped = {*small, "dataset", "eval.tasks", "eval.task_limit"}
    words = [word for word, key in zip(words, keys, strict=True) if key not in dropped]
    module = importlib.import_module(f"quant.{name}")
    code, _, error = command(module, *words, *(f"{key}={value}" for key, value in small.items()))
    assert code == 0, error


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
