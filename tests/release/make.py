"""Writes the fixtures of test_release.py. Run it with commit 7fe0cd7 installed, and no other:

    PYTHONPATH=tests python tests/release/make.py

files.tar.xz holds what that commit stored, and expected.json what it said of it. They stand for
files on users' disks, so a failing test is never a reason to make them again.
"""

import contextlib
import importlib
import io
import json
import lzma
import os
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file

import quant
import tiny
from quant.formats import TARGETS
from quant.pipeline.journal import Journal
from release import surface

HERE = Path(__file__).resolve().parent
TOKENS = torch.arange(3, 43)[None]
COMMON = ["model=source", "dataset.path=prose.txt", "nsamples=8", "seqlen=32", "device=cpu"]
COMMON += ["dtype=float32"]
SCORED = ["eval.datasets=[prose.txt]", "eval.windows=2", "eval.seqlen=32", "eval.prompts=[the cat]"]
SCORED += ["eval.max_new_tokens=4"]
UNFINISHED = {
    "out": ["out=unfinished"],
    "default folder": [],
    "tuned": ["method=tuned", "out=unfinished-tuned"],
    "gptq": ["method=gptq", "wbits=3", "out=unfinished-gptq"],
}
COMMANDS = {  # in the order in which they run
    "run": [*COMMON, *SCORED, "wbits=8"],
    "evaluate": ["checkpoint=targets/gptq", "reference=source", *SCORED, "device=cpu"],
    "generate": ["checkpoint=targets/gptq", "prompt=the cat", "max_new_tokens=2", "device=cpu"],
    "export": ["checkpoint=targets/vllm", "target=compressed_tensors", "out=scratch/export"],
    "doctor": ["checkpoint=targets/gptq", "device=cpu"],
    "report": ["runs=outputs", "out=scratch/report"],
    "bench": ["shapes=[[32,128]]", "batches=1", "wbits=4", "device=cpu", "out=scratch/bench"],
}
VARIANTS = [[f"method={name}"] for name in ("rtn", "gptq", "plus", "tuned", "distilled")]
VARIANTS += [[name.replace("/", "=")] for name in surface.config_files() if "without/" in name]
VARIANTS += [[f"target={name}"] for name in ("vllm", "compressed_tensors", "exl2", "gguf_q4_1")]
VARIANTS += [
    ["target=gguf_q4_k", "model=wide"],
    ["bpw=6.5", "head_bits=8", "skip=o_proj", "overrides=down_proj:8"],
    ["act_order=false", "damp=0.1", "static_groups=false"],
    ["method.refinement.rounds=3"],
    ["method.gain.power=0.5"],
    ["method=tuned", "without=target"],
]


def command(name, *arguments):
    """What it prints with json=true."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main = importlib.import_module(f"quant.{name}").COMMAND.main
        code = main([*arguments, "json=true"])
    assert code in (0, 130) or name == "doctor", (name, arguments)
    return json.loads(printed.getvalue() or "null")


def save_sources():
    tiny.save("llama", "source", dtype=torch.float16)
    Path("prose.txt").write_text("\n\n".join(tiny.documents()), encoding="utf-8")
    # K-quants need 256 inputs. Rows that repeat at a prime distance compress, and still show a
    # reader that takes them in another order.
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    wide = tiny.model("llama", torch.float16, initializer_range=0.05, **sizes)
    for matrix in (each for each in wide.parameters() if each.ndim == 2):
        matrix.data = matrix.data[torch.arange(len(matrix)) % 11]
    wide.save_pretrained("wide")
    tiny.tokenizer().save_pretrained("wide")


def save_targets():
    logits = {}
    for target in TARGETS:
        model = ["model=wide"] if target.endswith("_k") else []
        settings = [*COMMON, *model, "eval=none", f"target={target}", f"out=scratch/{target}"]
        shutil.move(command("run", *settings)["checkpoint"], f"targets/{target}")
        loaded = quant.load(f"targets/{target}", "cpu", "float32", "reference")
        logits[target] = loaded(TOKENS).logits[0, -4:].detach().clone()
    save_file(logits, "logits.safetensors")


def save_unfinished():
    write = Journal.write

    def interrupted(journal, index, entry, kind="block"):
        if (index, kind) == (1, "block"):
            raise KeyboardInterrupt
        write(journal, index, entry, kind)

    runs = {}
    for name, settings in UNFINISHED.items():
        arguments = [*COMMON, "eval=none", *settings]
        out = command("run", *arguments, "dry_run=true")["out"]
        with patch.object(Journal, "write", interrupted):
            command("run", *arguments)
        # The same run at its end, of which the first block is kept for comparison.
        shutil.copytree(out, f"scratch/ended/{name}")
        ended = command("run", *arguments, f"out=scratch/ended/{name}")
        state = quant.load(ended["checkpoint"], "cpu").state_dict()
        first = {key: value for key, value in state.items() if ".layers.0." in key}
        save_file(first, f"first-block-{name}.safetensors")
        runs[name] = {"arguments": arguments, "out": out}
    return runs


def record():
    expected = {"common": COMMON, "commands": {}, "identities": []}
    save_sources()
    Path("targets").mkdir()
    save_targets()
    expected["unfinished"] = save_unfinished()
    for name, arguments in COMMANDS.items():
        keys = sorted(surface.leaves(command(name, *arguments)))
        expected["commands"][name] = {"arguments": arguments, "keys": keys}
    expected["finished"] = command("run", *COMMANDS["run"], "dry_run=true")["out"]
    expected["report columns"] = Path("scratch/report/report.csv").read_text().split("\n")[0]
    expected["bench keys"] = sorted(
        surface.leaves(json.loads(Path("scratch/bench/bench.json").read_text()))
    )
    expected["cached"] = [*COMMON, *SCORED, "method=rtn", "bpw=4.5", "out=scratch/cached"]
    command("run", *expected["cached"])
    for settings in VARIANTS:
        plan = command("run", *COMMON, "eval=none", "dry_run=true", *settings)
        expected["identities"].append(
            {"settings": settings, "identity": plan["identity"], "out": plan["out"]}
        )
    expected["names"] = {
        name: surface.describe(surface.find(name)) for name in surface.public_names()
    }
    expected["modules"] = [*surface.modules_under("quant.solver"), "quant.api", "quant.config"]
    expected["modules"] += ["quant.errors", "quant_kernels.gpu_check"]
    expected["config files"] = {
        name: [] if name.startswith(("method/", "without/", "experiment/")) else keys_of(config)
        for name, config in surface.config_files().items()
    }
    return expected


def keys_of(config):
    values = OmegaConf.to_container(config)
    return sorted(surface.leaves({k: v for k, v in values.items() if k != "defaults"}))


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["QUANT_CACHE_DIR"] = "cache"
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record().items()]
        (HERE / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
        shutil.rmtree("scratch")
        with tarfile.open(HERE / "files.tar.xz", "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=without_owner)
