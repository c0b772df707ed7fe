"""What becomes of each causal language model that transformers ships, and the docs' table of that.

`python tests/every_family.py [MODEL_TYPE ...]` writes the table into docs/models.md.
"""

import re
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import quant
import shrunk
import tiny
from quant_eval.generation import decode
from sources import ROOT

# Multimodal models are opened too, though transformers does not list most as causal.
FAMILIES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3", "qwen3_vl", "qwen3_vl_moe"})
WINDOWS = torch.randint(3, 300, (5, 32), generator=torch.Generator().manual_seed(0))
_PAGE, _HEAD = ROOT / "docs/models.md", "| Outcome | `model_type` |\n|---|---|\n"
_TABLE = re.compile(rf"(?<={re.escape(_HEAD)})(\|.*\n)*")


def distance(found, expected):
    """The median over positions, since a router's near tie may send a few tokens elsewhere."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def _save(family, folder):
    """The model. Of one that makes music, or needs a missing package, only the config is saved."""
    if not family.startswith("musicgen"):
        with suppress(ImportError):
            return shrunk.save(family, folder)
    shrunk.config(family).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    save_file({"lm_head.weight": torch.zeros(tiny.VOCABULARY, 64)}, folder / "model.safetensors")
    return None


@torch.no_grad()
def outcome(family, folder):
    """A row's first cell. Any failure of ours but a refusal in preflight is raised."""
    original = _save(family, folder / "source")
    settings = {"wbits": 8, "groupsize": 32, "method": "gptq", "eval": "none", "device": "cpu"}
    settings |= {"out": folder / "out"}
    skipped = []
    while True:
        try:
            results = quant.quantize(folder / "source", WINDOWS[:-1], skip=skipped, **settings)
            break
        except quant.Refusal as refusal:
            assert not settings["out"].exists(), f"refused after preflight: {refusal}"
            remedy = re.search(r"Add skip=\[(.+?)\]", str(refusal))
            if not remedy or set(remedy[1].split(",")) <= set(skipped):
                return f"Refused: {_reason(str(refusal))}"
            skipped += remedy[1].split(",")

    expected = original(WINDOWS, use_cache=False).logits
    model = quant.load(results["checkpoint"], "cpu", "float32")
    away = distance(model(WINDOWS, use_cache=False).logits, expected)
    assert 0 < away < 0.05, f"{away:.3f} away from the float model at 8 bits"
    assert len(list(decode(model, WINDOWS[-1:, :4], 2))) == 2
    if skipped:
        return "Quantizes with the `skip=` that preflight names"
    if any("no plain matrices" in note["message"] for note in results["fallbacks"]):
        return "Quantizes; some large weights are no plain matrices, and stay in float"
    return "Quantizes"


def _reason(message):
    """Without the folder, the remedy or the names of modules."""
    message = message.removeprefix("This architecture cannot be quantized yet. ")
    reason = re.sub(r"/[^\s:,]+", "it", re.split(r"\.(?: |$)", message)[0])
    reason = re.sub(r"^\w+( fails when .*?) \(.*", r"it\1", reason)
    reason = re.split(r": Multiple| but it was not|, as embedding", reason)[0]
    reason = re.sub(r"\b(\w+(?:\.\w+)+)", r"`\1`", reason)
    return reason[0].lower() + reason[1:]


def listed():
    """Each family's outcome, as the docs have it."""
    rows = [row.split(" | ") for row in _TABLE.search(_PAGE.read_text())[0].splitlines()]
    return {name: said[2:] for said, names in rows for name in re.findall(r"`(.+?)`", names)}


def main(families):
    outcomes = {name: said for name, said in listed().items() if name in FAMILIES}
    for family in families:
        with TemporaryDirectory() as folder:
            outcomes[family] = outcome(family, Path(folder))
    write(outcomes)


def write(outcomes):
    rows = defaultdict(list)
    for family, said in sorted(outcomes.items()):
        rows[said].append(f"`{family}`")
    table = "".join(f"| {said} | {', '.join(rows[said])} |\n" for said in sorted(rows))
    _PAGE.write_text(_TABLE.sub(lambda _: table, _PAGE.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:] or FAMILIES)
