"""Results, as a few lines for people."""

from pathlib import Path
from typing import Any

from quant.config import at_revision
from quant.errors import some
from quant.results import Evaluation, PlanSummary, RunResults, Runtimes, Score
from quant.utils.console import command, size


def describe_run(results: RunResults) -> str:
    """What `quant.run` prints at its end. The plan and the notes were printed as they came."""
    if results.config["dry_run"]:
        return f"{describe_plan(results, with_modules=True)}\nNothing was written to {results.out}."
    resumed = f", {results.resumed_blocks} blocks resumed" if results.resumed_blocks else ""
    count = len(results.fallbacks)
    notes = f", with {count} note{'s' * (count > 1)} under `fallbacks`" if count else ""
    lines = [
        "",
        *_sample_lines(results),
        f"{results.config['model']}, method {results.method_name}, format {results.format_name}: "
        f"{results.bits_per_weight:.2f} bits per weight (matrices: {results.plan.bit_widths})",
        *(_quality_lines(results) or ["Quality was not measured."]),
        f"Quantized in {_duration(results.seconds['quantize'])}{resumed}; "
        f"peak host memory {size(results.peak_memory_bytes)}; back end {results.backend}",
        f"Results: {Path(results.out, 'results.json')}{notes}",
        f"Checkpoint: {results.checkpoint}, {size(results.checkpoint_bytes)} in all"
        f"{describe_runtimes(results.runtimes)}",
    ]
    return "\n".join([*lines, *_next_lines(results)])


def _next_lines(results: RunResults) -> list[str]:
    """The commands with which to try the checkpoint."""
    runtimes, folder = results.runtimes, results.checkpoint
    to_load = {"checkpoint": results.out}
    if plugins := results.config.get("plugins"):
        to_load["plugins"] = f"[{','.join(plugins)}]"
    if runtimes and runtimes.can_chat:
        commands = [command("chat", **to_load)]
    else:
        commands = [command("generate", **to_load, prompt="Once upon a time")]
    if not (results.eval or results.tasks):
        source = at_revision(results.config["model"], results.config.get("revision"))
        commands.append(command("evaluate", **to_load, reference=source))
    lines = ["Next:", *(f"  {each.strip('`')}" for each in commands)]
    if runtimes and any(each.command for each in runtimes.verdicts):
        lines.append(f"{Path(folder, 'README.md')} has the command for each other runtime.")
    return lines


def describe_runtimes(runtimes: Runtimes | None) -> str:
    """Further lines on where the checkpoint runs. The first release's results do not say."""
    if not runtimes:
        return ""
    taking = {each.runtime: each.status for each in runtimes.verdicts if each.status != "no"}
    lines = ["", f"It runs in {runtime_names({'quant': 'runs', **taking})}."]
    for each in runtimes.verdicts:
        if each.status == "no":
            lines.append(f"  Not in {each.runtime}: {each.reason}.")
    if conversion := runtimes.conversion:
        lines.append(f"For {runtime_names(conversion.runtimes)}, convert it without loss:")
        lines.append(f"  {conversion.command}")
    return "\n".join(lines)


def runtime_names(statuses: dict[str, str]) -> str:
    caveat = " (only its rules were checked)"
    return ", ".join(name + caveat * (status != "runs") for name, status in statuses.items())


def describe_scores(results: Evaluation) -> str:
    """The samples, and each dataset's and each task's figures."""
    backend = f"Back end: {results.backend} ({results.backend_detail})"
    return "\n".join([*_sample_lines(results), *_quality_lines(results), backend])


def _sample_lines(results: Evaluation) -> list[str]:
    lines = [
        f"{each.prompt!r} → {each.text!r}" if each.chat else repr(each.prompt + each.text)
        for each in results.samples
    ]
    return [*lines, ""] if lines else []


def _quality_lines(results: Evaluation) -> list[str]:
    lines = [line for name, score in results.eval.items() for line in _score_lines(name, score)]
    lines += [_task_line(name, task) for name, task in results.tasks.items()]
    figures = [*(score.as_dict() for score in results.eval.values()), *results.tasks.values()]
    if any(isinstance(each[key], float) for each in figures for key in each if "_stderr" in key):
        lines.append("± is one standard error.")
    lines += _rounding_lines(results)
    if results.health and results.health.verdict == "broken":  # the scores show the other verdicts
        lines.append(f"Health: broken. {results.health.detail}")
    return lines


def _rounding_lines(results: Evaluation) -> list[str]:
    parts = results.activations.by_title if results.activations else {}
    return [f"{title}: {text}." for title, text in parts.items()]


def _score_lines(name: str, score: Score) -> list[str]:
    if score.perplexity is None:
        return [f"{name}: the perplexity is not finite"]
    line = f"{name}: perplexity {_with_error(score.perplexity, score.perplexity_stderr, '.2f')}"
    if score.float_perplexity is not None:
        line += f" (float {score.float_perplexity:.2f})"
        line += f", KL {_with_error(score.kl, score.kl_stderr, '.4f')}"
        line += f", top-1 agreement {score.top1_agreement:.1%}"
    lines = [f"{line}, on {score.windows} windows of {score.seqlen:,} tokens"]
    if score.has_baseline and score.is_poor:
        lines.append(
            f"  This model is poor: {score.ratio:,.1f} times the float perplexity, with that KL. "
            "More bits will help, or on a grid a smaller groupsize."
        )
    return lines


def _task_line(name: str, task: dict[str, Any]) -> str:
    metrics = [
        f"{key} {_with_error(value, task.get(f'{key}_stderr'), '.3f')}"
        for key, value in task.items()
        if isinstance(value, float) and "_stderr" not in key
    ]
    return f"{name}: {', '.join(metrics)}"


def _with_error(figure: float | None, error: object, form: str) -> str:
    """A figure in the format `form`, with its standard error if it has one."""
    if figure is None:
        return "not finite"
    return f"{figure:{form}} ± {error:{form}}" if isinstance(error, float) else f"{figure:{form}}"


def describe_plan(results: RunResults, with_modules: bool = False) -> str:
    """Bit-widths, size and calibration; `with_modules`, each kind of matrix and the forecast."""
    config, plan = results.config, results.plan
    is_open = config["bpw"] and not results.layers
    bit_widths = "bit-widths to be measured" if is_open else plan.bit_widths
    grid = "symmetric" if plan.symmetric else "asymmetric"
    groups = "whole rows" if plan.groupsize == -1 else f"groups of {plan.groupsize}"
    codes = "trellis codes" if plan.trellis else f"{grid}, {groups}"
    lines = [
        f"{config['model']}: {plan.matrices} matrices in {plan.blocks} blocks ({bit_widths})",
        f"Method {results.method_name}, format {results.format_name}, {codes}: "
        f"{results.bits_per_weight:.2f} bits per weight",
        f"{plan.float_share:.1%} of the weights stay in float; the tensors take "
        f"{size(plan.checkpoint_bytes)}",
    ]
    if plan.skipped:
        lines.append(f"Skipped: {some(plan.skipped, 14)}")
    lines.append(f"Calibration: {describe_calibration(results)}")
    if added := results.calibration.added_tokens:
        lines[-1] += f", and {added:,} self-generated"
    if with_modules:
        lines += _rounding_lines(results)
        if not config["bpw"]:
            lines += _module_lines(plan)
        lines.append(_estimates_line(plan))
    return "\n".join(lines)


def describe_calibration(results: RunResults) -> str:
    """Its name and size. A file or a folder goes without its path, since cards are published."""
    name, path = results.calibration.dataset, results.config["dataset"]["path"]
    if name == "file" or (name == "hub" and Path(path).expanduser().exists()):
        name = Path(path).name
    elif name == "hub":
        name = path
    return f"{name}, {results.calibration.tokens:,} tokens"


def _module_lines(plan: PlanSummary) -> list[str]:
    longest = max(len(module.name) for module in plan.modules)
    lines = []
    for module in plan.modules:
        outputs, inputs = module.shape
        line = f"  {module.name:{longest}}  {outputs:>6} x {inputs:<6} "
        line += f"{module.bits} bits" if module.bits else "float"
        if module.bits and not plan.trellis:
            line += f", groupsize {module.groupsize}"
        if module.blocks:
            line += f", blocks {_ranges(module.blocks)}"
        lines.append(line)
    return lines


def _estimates_line(plan: PlanSummary) -> str:
    times = [f"{_duration(time)} to {step}" for step, time in plan.seconds.items() if time]
    line = f"Estimates: {', '.join(times)}; a peak of {size(plan.memory_bytes)} in memory"
    if plan.gpu_memory_bytes:
        line += f" and {size(plan.gpu_memory_bytes)} on the GPU"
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
