"""A checkpoint's model card: its settings, its measured quality, and the command that runs it."""

import re
from pathlib import Path
from typing import Any

from quant.files import written_aside
from quant.formats.base import Format
from quant.formats.folder import CARD_MARK
from quant.summary import describe_calibration

_FIGURES = {"perplexity": ".2f", "float_perplexity": ".2f", "kl": ".4f", "top1_agreement": ".1%"}
_OWN_COMMAND = "quant generate checkpoint=. prompt=Hello"


def write_card(folder: Path, target: Format, results: dict[str, Any], can_chat: bool) -> None:
    """`results` are a run's. For a converted checkpoint they may hold only `bits_per_weight`."""
    model = results.get("config", {}).get("model", "")
    front_matter = ["---", CARD_MARK.strip()]
    if re.fullmatch(r"[\w.-]+/[\w.-]+", model) and not Path(model).exists():  # a Hub id
        title = model
        front_matter.append(f"base_model: {model}")
    else:
        title = Path(model).name or "A language model"
    own_command = _OWN_COMMAND + " chat=true" * can_chat
    sections = [
        [*front_matter, "---"],
        [f"# {_escaped(title)}, quantized"],
        _settings_table(target, results),
        ["## Quality"],
        _quality_table(results.get("eval", {})),
        ["## Running it"],
        ["In this folder:"],
        ["```sh", target.command(folder), "# With quant:", own_command, "```"],
    ]
    text = "\n\n".join("\n".join(lines) for lines in sections)
    with written_aside(folder / "README.md") as aside:
        aside.write_text(f"{text}\n", encoding="utf-8")


def _settings_table(target: Format, results: dict[str, Any]) -> list[str]:
    rows = {"Target": target.name, "Bits a weight": f"{results['bits_per_weight']:.2f}"}
    if config := results.get("config"):
        plan = results["plan"]
        widths = ", ".join(f"{count} at {bits} bits" for bits, count in plan["widths"].items())
        rows["Method"] = config["method"]["name"]
        rows["Solved for"] = f"{config['target']['name']}, with matrices: {widths}"
        rows["Solved in groups of"] = plan["groupsize"]
        rows["Solved on a symmetric grid"] = plan["symmetric"]
        rows["Calibration"] = describe_calibration(results)
    lines = [f"| {key} | {_escaped(value)} |" for key, value in rows.items()]
    return ["| Setting | Value |", "|---|---|", *lines]


def _quality_table(scores: dict[str, Any]) -> list[str]:
    if not scores:
        return ["Not measured. `quant evaluate checkpoint=. reference=MODEL` does so."]
    lines = ["| Text | Tokens | Perplexity | In float | KL | Top-1 agreement |", "|---" * 6 + "|"]
    for name, score in scores.items():
        cells = [_escaped(name), f"{score['windows']} × {score['seqlen']:,}"]
        for key, style in _FIGURES.items():
            cells.append("" if score[key] is None else format(score[key], style))
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _escaped(value: Any) -> str:
    """One line of text that means nothing to Markdown or HTML."""
    return re.sub(r"([\\`*<>\[\]|])", r"\\\1", " ".join(str(value).split()))
