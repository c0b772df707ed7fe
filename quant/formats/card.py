"""A checkpoint's model card: its settings, its measured quality, and the command that runs it."""

import re
from pathlib import Path
from typing import Any

from quant.files import written_aside
from quant.formats.base import Format
from quant.formats.folder import CARD_MARK


def _plain(value: Any) -> str:
    """Text that means nothing to Markdown or HTML."""
    return re.sub(r"([\\`*<>\[\]|])", r"\\\1", " ".join(str(value).split()))


def write_card(folder: Path, target: Format, results: dict[str, Any]) -> None:
    """`results` are a run's. For a converted checkpoint they may hold only `bits_per_weight`."""
    config, calibration = results.get("config", {}), results.get("calibration")
    model = config.get("model", "")
    is_on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", model) and not Path(model).exists()
    name = model if is_on_hub else Path(model).name or "A language model"
    settings = {"Target": target.name, "Bits a weight": f"{results['bits_per_weight']:.2f}"}
    if config:
        widths = ", ".join(f"{n} at {bits} bits" for bits, n in results["plan"]["widths"].items())
        settings |= {
            "Method": config["method"]["name"],
            "Solved for": f"{config['target']['name']}, with matrices: {widths}",
            "Solved in groups of": results["plan"]["groupsize"],
            "Solved on a symmetric grid": results["plan"]["symmetric"],
        }
    if calibration:
        settings["Calibration"] = "{dataset}, {tokens:,} tokens".format(**calibration)
    lines = ["---", CARD_MARK.strip(), *[f"base_model: {model}"] * bool(is_on_hub), "---", ""]
    lines += [f"# {_plain(name)}, quantized", "", "| Setting | Value |", "|---|---|"]
    lines += [f"| {key} | {_plain(value)} |" for key, value in settings.items()]
    lines += ["", "## Quality", "", *_quality(results.get("eval", {})), "", "## Running it", ""]
    commands = (
        target.command(folder),
        "# With quant:",
        "quant generate checkpoint=. prompt=Hello",
    )
    lines += ["In this folder:", "", "```sh", *commands, "```", ""]
    with written_aside(folder / "README.md") as aside:
        aside.write_text("\n".join(lines), encoding="utf-8")


def _quality(scores: dict[str, Any]) -> list[str]:
    if not scores:
        return ["Not measured. `quant evaluate checkpoint=. reference=MODEL` does so."]
    keys = {"perplexity": ".2f", "float_perplexity": ".2f", "kl": ".4f", "top1_agreement": ".1%"}
    lines = ["| Text | Tokens | Perplexity | In float | KL | Top-1 agreement |", "|---" * 6 + "|"]
    for name, score in scores.items():
        figures = ("" if score[k] is None else format(score[k], form) for k, form in keys.items())
        size = f"{score['windows']} × {score['seqlen']:,}"
        lines.append(f"| {_plain(name)} | {size} | {' | '.join(figures)} |")
    return lines
