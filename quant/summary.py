"""Results, as a few lines for people."""

import math
from itertools import groupby
from typing import Any

from quant.console import printable, size
from quant.errors import some

POOR = 2.0  # a model whose perplexity is more than this times the float model's is called poor


def _error(score: dict[str, Any], key: str, form: str) -> str:
    error = score.get(f"{key}_stderr")
    return f" ± {error:{form}}" if isinstance(error, float) else ""


def _score_lines(name: str, score: dict[str, Any]) -> list[str]:
    perplexity, baseline = score["perplexity"], score["float_perplexity"]
    if perplexity is None:  # read back from JSON, which has no infinity
        return [f"{name}: the perplexity is not finite"]
    line = f"{name}: perplexity {perplexity:.2f}{_error(score, 'perplexity', '.2f')}"
    if baseline is not None:
        line += f" (float {baseline:.2f}), KL {score['kl']:.4f}{_error(score, 'kl', '.4f')}"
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
    for name, task in results["tasks"].items():
        keys = (k for k, v in task.items() if isinstance(v, float) and "_stderr" not in k)
        lines.append(
            f"{name}: " + ", ".join(f"{k} {task[k]:.3f}{_error(task, k, '.3f')}" for k in keys)
        )
    if health := results.get("health"):
        lines.append(f"Health: {health['verdict']}. {health['detail']}")
    lines.append(f"Back end: {results['backend']} ({results['backend_detail']})")
    if notes := results["fallbacks"]:
        lines += [f"Note: {note['message']}" for note in notes[:5]]
        lines += [f"… and {len(notes) - 5} more notes."] if len(notes) > 5 else []
    return "\n".join(lines)


def _ranges(numbers: list[int]) -> str:
    """[0, 1, 2, 5] as 0-2,5."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _outlook(results: dict[str, Any]) -> str:
    """The plan for each kind of matrix, and what the run is expected to take."""
    plan, lines = results["plan"], []
    width = max(len(module["name"]) for module in plan["modules"])
    for module in [] if results["config"]["bpw"] else plan["modules"]:
        grid = (
            f"{module['bits']} bits, groupsize {module['groupsize']}" if module["bits"] else "float"
        )
        blocks = f", blocks {_ranges(module['blocks'])}" if module["blocks"] else ""
        lines.append(
            "  {:{}}  {:>6} x {:<6} {}{}".format(
                module["name"], width, *module["shape"], grid, blocks
            )
        )
    gpu = f" and {size(plan['gpu_memory_bytes'])} on the GPU" if plan["gpu_memory_bytes"] else ""
    times = ", ".join(
        f"{_duration(time)} to {step}" for step, time in plan["seconds"].items() if time
    )
    return "\n".join(
        [*lines, f"Estimates: {times}; a peak of {size(plan['memory_bytes'])} in memory{gpu}"]
    )


def describe_plan(results: dict[str, Any], with_modules: bool = False) -> str:
    config, plan, calibration = results["config"], results["plan"], results["calibration"]
    grid = "symmetric" if plan["symmetric"] else "asymmetric"
    groups = "whole rows" if plan["groupsize"] == -1 else f"groups of {plan['groupsize']}"
    mix = ", ".join(f"{count} at {bits} bits" for bits, count in plan["widths"].items())
    if config["bpw"] and "layers" not in results:
        mix = "widths to be measured"
    added = calibration["added_tokens"]
    added = f", and {added:,} that the model writes" if added else ""
    skipped = f"Skipped: {some(plan['skipped'], 14)}\n" if plan["skipped"] else ""
    return (
        f"{config['model']}: {plan['matrices']} matrices in {plan['blocks']} blocks ({mix})\n"
        f"{config['method']['name']} for {config['target']['name']}, {grid}, {groups}: "
        f"{results['bits_per_weight']:.2f} bits a weight\n"
        f"{plan['float_share']:.1%} of the weights stay in float; the checkpoint takes "
        f"{size(plan['checkpoint_bytes'])}\n"
        f"{skipped}Calibration: {calibration['dataset']}, {calibration['tokens']:,} tokens{added}"
        + (f"\n{_outlook(results)}" if with_modules else "")
    )


def describe_run(results: dict[str, Any]) -> str:
    if results["config"]["dry_run"]:
        return (
            f"{describe_plan(results, with_modules=True)}\nNothing was written to {results['out']}."
        )
    resumed = f", {results['resumed_blocks']} blocks resumed" if results["resumed_blocks"] else ""
    return (
        f"\n{describe_scores(results)}\n{describe_plan(results)}\n"
        f"Quantized in {results['seconds']['quantize']:.0f} s{resumed}; "
        f"peak memory {size(results['peak_memory_bytes'])}\n"
        f"Checkpoint: {results['checkpoint']}"
    )
