"""Evidence for a refactoring: every method and format gives the same files before and after it.

    PYTHONPATH=tests python benchmarks/same_weights.py SCRATCH [WORD ...]

Run it at one commit and then at the other, on one machine and with one SCRATCH. The first run
records, for each case, a hash of every file of the checkpoint and the figures of results.json.
Later runs compare with that record, and exit with 1 if anything differs. WORDs select cases.
"""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

import quant
import tiny
from quant import export

MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "wide": ("llama", {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}),
    "gpt2": ("gpt2", {}),
    "moe": ("mixtral", {"num_local_experts": 3}),
    "bfloat16": ("qwen3", {"dtype": torch.bfloat16, "head_dim": 16, "tie_word_embeddings": True}),
}
VARIATIONS: list[dict[str, Any]] = [
    {"bpw": 5.0},
    {"bpw": 4.2, "method": "distilled"},
    {"head_bits": 8, "embedding_bits": 4, "method": "distilled", "wbits": 2},
    {"static_groups": False, "sym": True},
    {"true_sequential": False, "groupsize": -1, "wbits": 8},
    {"skip": "o_proj", "overrides": "down_proj:8"},
    {"calibration": "self"},
]
EXPORTS = ("vllm", "compressed_tensors", "gguf_q4_0", "mlc_q4f16_1")
FIGURES = ("identity", "layers", "bits_per_weight", "calibration", "samples")


def _options(group: str) -> list[str]:
    return sorted(Path(file.name).stem for file in (files("quant_conf") / group).iterdir())


def cases() -> Iterator[dict[str, Any]]:
    for method in _options("method"):
        for model in ("llama", "gpt2", "moe", "bfloat16"):
            yield {"model": model, "method": method, "wbits": 3}
        for target in _options("target"):
            yield {"model": "wide", "method": method, "target": target, "groupsize": "auto"}
    for variation in VARIATIONS:
        yield {"model": "llama", **variation}
    for target in EXPORTS:
        yield {"model": "wide", "sym": True, "export": target}


def outcome(case: dict[str, Any]) -> dict[str, Any]:
    """What a case leaves behind, without what depends on the time or on the wording."""
    settings = {"calibration": "text.txt", "nsamples": 8, "seqlen": 32, "groupsize": 32}
    settings |= {"eval": {"datasets": ["text.txt"], "windows": 2, "seqlen": 32, "prompts": []}}
    settings |= {"device": "cpu", "out": f"runs-{os.getpid()}/run", **case}
    target = settings.pop("export", None)
    results = quant.quantize(**settings)
    folder = Path(results["checkpoint"])
    found = {key: results[key] for key in FIGURES}
    found["scores"] = [(each["perplexity"], each["kl"]) for each in results["eval"].values()]
    found["fallbacks"] = sorted({note["kind"] for note in results["fallbacks"]} - {"cache"})
    if target:
        arguments = [f"checkpoint={folder}", f"target={target}", f"out={folder.parent}/exported"]
        found["exit code"] = export.COMMAND.main(arguments)
        folder = folder.parent / "exported"
    for file in sorted(folder.glob("*")):
        if file.is_file() and file.name != "README.md" and "checksums" not in file.name:
            found[file.name] = hashlib.sha256(file.read_bytes()).hexdigest()
    shutil.rmtree(f"runs-{os.getpid()}")
    return json.loads(json.dumps(found))


def main(scratch: str, *words: str) -> int:
    Path(scratch, "records").mkdir(parents=True, exist_ok=True)
    os.chdir(scratch)
    os.environ["QUANT_CACHE_DIR"] = cache = f"cache-{os.getpid()}"
    torch.set_num_threads(1)
    Path("text.txt").write_text("\n\n".join(tiny.documents()), encoding="utf-8")
    for name, (family, changes) in MODELS.items():
        if not Path(name).exists():
            tiny.save(family, name, **changes)
    verdicts = []
    for case in cases():
        name = ",".join(f"{key}={value}" for key, value in case.items())
        if all(word in name for word in words):
            record, found = Path("records", f"{name}.json"), outcome(case)
            if record.exists():
                before = json.loads(record.read_text())
                changed = [key for key in before | found if before.get(key) != found.get(key)]
                verdicts.append(f"DIFFERS in {', '.join(changed)}" if changed else "same")
            else:
                record.write_text(json.dumps(found))
                verdicts.append("recorded")
            print(f"{name}: {verdicts[-1]}", flush=True)
    shutil.rmtree(cache, ignore_errors=True)
    return int(any(verdict.startswith("DIFFERS") for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
