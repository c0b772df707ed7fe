"""Results, as a few lines for people."""

import math
from typing import Any

from quant.console import printable, size
from quant.errors import some

POOR = 2.0  # a model whose perplexity is more than this times the float model's is called poor


def _score_lines(name: str, score: dict[str, Any]) -> list[str]:
    perplexity, baseline = score["perplexity"], score["float_perplexity"]
    line = f"{name}: perplexity {perplexity:.2f}"
    if baseline is not None:
        line += f" (float {baseline:.2f}), KL {score['kl']:.4f}"
        line += f", top-1 agreement {score['top1_agreement']:.1%}"
    lines = [f"{line}, on {score['windows']} windows of {score['seqlen']:,} tokens"]
    if baseline is not None and math.isfinite(baseline) and perplexity > POOR * baseline:
        lines.append(
            f"  This model is poor: {perplexity / baseline:,.1f} times the float perplexity. "
            "More bits or a smaller groupsize will help."
        )
    return lines


def describe_scores(results: dict[str, Any]) -> str:
    lines = [printable(repr(s["prompt"] + s["text"])) for s in results["samples"]]
    lines += [""] if lines else []
    for name, score in results["eval"].items():
        lines += _score_lines(name, score)
    lines.append(f"Back end: {results['backend']} ({results['backend_detail']})")
    if notes := results["fallbacks"]:
        lines += [f"Note: {note['message']}" for note in notes[:5]]
        lines += [f"… and {len(notes) - 5} more notes."] if len(notes) > 5 else []
    return "\n".join(lines)


def describe_plan(results: dict[str, Any]) -> str:
    config, plan, calibration = results["config"], results["plan"], results["calibration"]
    grid = "symmetric" if config["sym"] else "asymmetric"
    groups = "whole rows" if plan["groupsize"] == -1 else f"groups of {plan['groupsize']}"
    mix = ", ".join(f"{count} at {bits} bits" for bits, count in plan["widths"].items())
    if config["bpw"] and "layers" not in results:
        mix = "widths to be measured"
    skipped = f"Skipped: {some(plan['skipped'], 14)}\n" if plan["skipped"] else ""
    return (
        f"{config['model']}: {plan['matrices']} matrices in {plan['blocks']} blocks ({mix})\n"
        f"{config['method']['name']}, {grid}, {groups}: {results['bits_per_weight']:.2f} bits a "
        f"weight\n{plan['float_share']:.1%} of the weights stay in float; the checkpoint takes "
        f"{size(plan['checkpoint_bytes'])}\n"
        f"{skipped}Calibration: {calibration['dataset']}, {calibration['tokens']:,} tokens"
    )


def describe_run(results: dict[str, Any]) -> str:
    if results["config"]["dry_run"]:
        return f"{describe_plan(results)}\nNothing was written to {results['out']}."
    resumed = f", {results['resumed_blocks']} blocks resumed" if results["resumed_blocks"] else ""
    return (
        f"\n{describe_scores(results)}\n{describe_plan(results)}\n"
        f"Quantized in {results['seconds']['quantize']:.0f} s{resumed}; "
        f"peak memory {size(results['peak_memory_bytes'])}\n"
        f"Checkpoint: {results['checkpoint']}"
    )
