"""Results, as a few lines for people."""

import math
from pathlib import Path
from typing import Any

from quant.errors import some
from quant.utils.console import printable, size

POOR = 2.0  # times the float model's perplexity
_MOST_NOTES = 5


def is_poor(score: dict[str, Any]) -> bool:
    """Whether a model has lost too much beside the float one, by perplexity or by KL.

    A KL of log 2 is what doubles a perplexity, on text that the float model itself would write.
    """
    if score["kl"] is None:  # read back from JSON, which has no infinity
        return True
    return score["kl"] > math.log(POOR) or score["perplexity"] > POOR * score["float_perplexity"]


def describe_run(results: dict[str, Any]) -> str:
    """What `quant.run` prints at its end."""
    if results["config"]["dry_run"]:
        plan = describe_plan(results, with_modules=True)
        return f"{plan}\nNothing was written to {results['out']}."
    resumed = f", {results['resumed_blocks']} blocks resumed" if results["resumed_blocks"] else ""
    return (
        f"\n{describe_scores(results)}\n{describe_plan(results)}\n"
        f"Quantized in {results['seconds']['quantize']:.0f} s{resumed}; "
        f"peak memory {size(results['peak_memory_bytes'])}\n"
        f"Checkpoint: {results['checkpoint']}, {size(results['checkpoint_bytes'])} in all"
        f"{describe_runtimes(results)}"
    )


def describe_runtimes(results: dict[str, Any]) -> str:
    """Further lines on where the checkpoint runs. The first release's results do not say."""
    if not (runtimes := results.get("runtimes")):
        return ""
    verdicts, conversion = runtimes["verdicts"], runtimes["conversion"]
    taking = {each["runtime"]: each["status"] for each in verdicts if each["status"] != "no"}
    lines = ["", f"It runs in {runtime_names({'quant': 'runs'} | taking)}."]
    for each in verdicts:
        if each["status"] == "no":
            lines.append(f"  Not in {each['runtime']}: {each['reason']}.")
    if conversion:
        lines.append(f"For {runtime_names(conversion['runtimes'])}, convert it without loss:")
        lines.append(f"  {conversion['command']}")
    return "\n".join(lines)


def runtime_names(statuses: dict[str, str]) -> str:
    caveat = " (only its rules were checked)"
    return ", ".join(name + caveat * (status != "runs") for name, status in statuses.items())


def describe_scores(results: dict[str, Any]) -> str:
    """The samples, each dataset's and each task's figures, and the first few notes."""
    lines = [_sample_line(sample) for sample in results["samples"]]
    if lines:
        lines.append("")
    for name, score in results["eval"].items():
        lines += _score_lines(name, score)
    for name, task in results["tasks"].items():
        lines.append(_task_line(name, task))
    if any("±" in line for line in lines[len(results["samples"]) :]):
        lines.append("± is one standard error.")
    if health := results.get("health"):
        lines.append(f"Health: {health['verdict']}. {health['detail']}")
    lines.append(f"Back end: {results['backend']} ({results['backend_detail']})")
    notes = results["fallbacks"]
    lines += [f"Note: {note['message']}" for note in notes[:_MOST_NOTES]]
    if len(notes) > _MOST_NOTES:
        lines.append(f"… and {len(notes) - _MOST_NOTES} more notes.")
    return "\n".join(lines)


def _sample_line(sample: dict[str, Any]) -> str:
    if sample.get("chat"):
        return printable(f"{sample['prompt']!r} → {sample['text']!r}")
    return printable(repr(sample["prompt"] + sample["text"]))


def _score_lines(name: str, score: dict[str, Any]) -> list[str]:
    if score["perplexity"] is None:
        return [f"{name}: the perplexity is not finite"]
    line = f"{name}: perplexity {_with_error(score, 'perplexity', '.2f')}"
    baseline = score["float_perplexity"]
    if baseline is not None:
        line += f" (float {baseline:.2f}), KL {_with_error(score, 'kl', '.4f')}"
        line += f", top-1 agreement {score['top1_agreement']:.1%}"
    lines = [f"{line}, on {score['windows']} windows of {score['seqlen']:,} tokens"]
    if baseline is not None and math.isfinite(baseline) and is_poor(score):
        lines.append(
            f"  This model is poor: {score['perplexity'] / baseline:,.1f} times the float "
            "perplexity, with that KL. More bits or a smaller groupsize will help."
        )
    return lines


def _task_line(name: str, task: dict[str, Any]) -> str:
    metrics = [
        f"{key} {_with_error(task, key, '.3f')}"
        for key, value in task.items()
        if isinstance(value, float) and "_stderr" not in key
    ]
    return f"{name}: {', '.join(metrics)}"


def _with_error(figures: dict[str, Any], key: str, form: str) -> str:
    """A figure in the format `form`, with its standard error if it has one."""
    if figures[key] is None:
        return "not finite"
    text = format(figures[key], form)
    error = figures.get(f"{key}_stderr")
    return f"{text} ± {error:{form}}" if isinstance(error, float) else text


def describe_plan(results: dict[str, Any], with_modules: bool = False) -> str:
    """The widths, size and calibration; `with_modules`, each kind of matrix and the estimates."""
    config = results["config"]
    plan = results["plan"]
    if config["bpw"] and "layers" not in results:
        widths = "widths to be measured"
    else:
        widths = ", ".join(f"{count} at {bits} bits" for bits, count in plan["widths"].items())
    grid = "symmetric" if plan["symmetric"] else "asymmetric"
    groups = "whole rows" if plan["groupsize"] == -1 else f"groups of {plan['groupsize']}"
    lines = [
        f"{config['model']}: {plan['matrices']} matrices in {plan['blocks']} blocks ({widths})",
        f"{config['method']['name']} for {config['target']['name']}, {grid}, {groups}: "
        f"{results['bits_per_weight']:.2f} bits a weight",
        f"{plan['float_share']:.1%} of the weights stay in float; the tensors take "
        f"{size(plan['checkpoint_bytes'])}",
    ]
    if plan["skipped"]:
        lines.append(f"Skipped: {some(plan['skipped'], 14)}")
    lines.append(_calibration_line(results))
    if with_modules:
        if not config["bpw"]:
            lines += _module_lines(plan["modules"])
        lines.append(_estimates_line(plan))
    return "\n".join(lines)


def describe_calibration(results: dict[str, Any]) -> str:
    """Its name and size. A file or a folder goes without its path, since cards are published."""
    name, path = results["calibration"]["dataset"], results["config"]["dataset"]["path"]
    if name == "file" or (name == "hub" and Path(path).expanduser().exists()):
        name = Path(path).name
    elif name == "hub":
        name = path
    return f"{name}, {results['calibration']['tokens']:,} tokens"


def _calibration_line(results: dict[str, Any]) -> str:
    line = f"Calibration: {describe_calibration(results)}"
    if added := results["calibration"]["added_tokens"]:
        line += f", and {added:,} that the model writes"
    return line


def _module_lines(modules: list[dict[str, Any]]) -> list[str]:
    name_width = max(len(module["name"]) for module in modules)
    lines = []
    for module in modules:
        outputs, inputs = module["shape"]
        line = f"  {module['name']:{name_width}}  {outputs:>6} x {inputs:<6} "
        if module["bits"]:
            line += f"{module['bits']} bits, groupsize {module['groupsize']}"
        else:
            line += "float"
        if module["blocks"]:
            line += f", blocks {_ranges(module['blocks'])}"
        lines.append(line)
    return lines


def _estimates_line(plan: dict[str, Any]) -> str:
    times = [f"{_duration(time)} to {step}" for step, time in plan["seconds"].items() if time]
    line = f"Estimates: {', '.join(times)}; a peak of {size(plan['memory_bytes'])} in memory"
    if plan["gpu_memory_bytes"]:
        line += f" and {size(plan['gpu_memory_bytes'])} on the GPU"
    return line


def _ranges(numbers: list[int]) -> str:
    """[0, 1, 2, 5] as 0-2,5."""
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    spans = zip(firsts, lasts, strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
