"""Many runs' results as one table: a row for each setting, with its seeds summarized."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from quant_eval.labels import METHOD, SCORED_ON, label
from quant_eval.uncertainty import is_within_seed_noise, margin, paired_ratio, pareto_front

SCHEMA = 1  # of results.json

Results = dict[str, Any]
# Keys that do not make another setting: the beginnings of some, and those that a format implies.
_INCIDENTAL = ("seed", "out", "json", "eval", "wandb", "max_", "device", "backend", "dry_run")
_IMPLIED = ("target.bits", "target.sym", "plugins")
_HEADER = ["Setting", "Seeds", "Bits", "Perplexity", "KL", "Paired ratio", "Seconds", "Health"]


@dataclass(frozen=True)
class Setting:
    label: str  # what tells it from the other settings
    runs: list[Results]  # one for each seed

    @property
    def bits(self) -> float:
        return statistics.fmean(run["bits_per_weight"] for run in self.runs)

    def scores(self, dataset: str) -> list[Results]:
        """Each seed's scores on a dataset."""
        return [run["eval"][dataset] for run in self.runs if dataset in run["eval"]]

    def figure(self, dataset: str, key: str) -> tuple[float | None, float | None]:
        """The mean and half of its 95% interval: over seeds, or for one seed over text.

        Both are None unless every seed has a finite figure.
        """
        scores = self.scores(dataset)
        values = [score[key] for score in scores if score.get(key) is not None]
        if not values or len(values) < len(scores) or not all(map(math.isfinite, values)):
            return None, None
        if len(set(values)) > 1:
            return statistics.fmean(values), margin(values)
        return values[0], _margin_over_text(scores[0], key)


def _margin_over_text(score: Results, key: str) -> float | None:
    if key == "kl":
        return margin(score.get("window_kl") or [])
    if key in ("perplexity", "float_perplexity"):  # exp(loss), so the loss's margin is a share
        share = margin(score.get(key.replace("perplexity", "window_losses")) or [])
        return None if share is None else share * score[key]
    return None


def group(runs: Sequence[Results]) -> list[Setting]:
    """Runs that differ only in their seed, from the smallest model up."""
    # The same weights scored on the same tokens are no further seed.
    distinct = {
        json.dumps([run.get("identity", number), _scored_on(run)]): run
        for number, run in enumerate(runs)
    }
    grouped: dict[frozenset[tuple[str, str]], list[Results]] = defaultdict(list)
    for run in distinct.values():
        choices = frozenset([*_choices(_settings(run)), (SCORED_ON, _scored_on(run))])
        grouped[choices].append(run)

    everyone = [dict(choices) for choices in grouped]
    keys = [key for run in runs for key, _ in _choices(run["config"])]
    keys = list(dict.fromkeys([METHOD, *keys]))
    settings = [
        Setting(label(dict(choices), everyone, keys), seeds) for choices, seeds in grouped.items()
    ]
    return sorted(settings, key=lambda setting: (setting.bits, setting.label))


def _settings(run: Results) -> dict[str, Any]:
    """Its config. A trellis is neither symmetric nor asymmetric, whatever that says."""
    is_trellis = run.get("plan", {}).get("trellis")
    return {key: value for key, value in run["config"].items() if key != "sym" or not is_trellis}


def _choices(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The dotted keys of a config that make a setting, with their values as text."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _choices(inner, f"{key}.{name}" if key else name)
    elif key.endswith(("revision", "abits", "kv_bits")) and value is None:  # as in older runs
        return
    elif not key.startswith(_INCIDENTAL) and key not in _IMPLIED:
        yield key, value if isinstance(value, str) else json.dumps(value)


def _scored_on(run: Results) -> str:
    """Each dataset's name, with the beginning of its tokens' fingerprint."""
    scores = run["eval"]
    return "+".join(f"{name}:{str(scores[name].get('fingerprint'))[:6]}" for name in sorted(scores))


def datasets(settings: Sequence[Setting]) -> list[str]:
    """The names of those that any run was scored on."""
    names = [name for setting in settings for run in setting.runs for name in run["eval"]]
    return list(dict.fromkeys(names))


def front(settings: Sequence[Setting], dataset: str) -> list[Setting]:
    """The Pareto front of perplexity against size, among those scored on the commonest tokens."""
    figures = [(setting, setting.figure(dataset, "perplexity")[0]) for setting in settings]
    scored = [(setting, value) for setting, value in figures if value is not None]
    tokens = [setting.scores(dataset)[0].get("fingerprint") for setting, _ in scored]
    scored = list(compress(scored, (each == statistics.mode(tokens) for each in tokens)))
    points = [(round(setting.bits, 6), perplexity) for setting, perplexity in scored]
    return [scored[index][0] for index in pareto_front(points)]


def rows(
    settings: Sequence[Setting], dataset: str, baseline: Setting | None = None
) -> list[Results]:
    """A row for each setting, compared with `baseline` or else with that of least perplexity."""
    best = front(settings, dataset)
    baseline = baseline or (best[-1] if best else None)
    return [_row(each, dataset, baseline, any(each is b for b in best)) for each in settings]


def _row(setting: Setting, dataset: str, baseline: Setting | None, is_on_front: bool) -> Results:
    perplexity, perplexity_margin = setting.figure(dataset, "perplexity")
    kl, kl_margin = setting.figure(dataset, "kl")
    float_perplexity, _ = setting.figure(dataset, "float_perplexity")
    float_margin = None  # over the text: the float model has no seed
    if float_perplexity is not None:
        float_margin = _margin_over_text(setting.scores(dataset)[0], "float_perplexity")
    paired = paired_ratio(setting.scores(dataset), baseline.scores(dataset)) if baseline else None
    ratio, ratio_low, ratio_high = paired or (None, None, None)
    verdicts = [run.get("health", {}).get("verdict", "unmeasured") for run in setting.runs]
    return {
        "setting": setting.label,
        "dataset": dataset,
        "seeds": len(setting.runs),
        "bits_per_weight": setting.bits,
        "perplexity": perplexity,
        "kl": kl,
        "perplexity_margin": perplexity_margin,
        "kl_margin": kl_margin,
        "float_perplexity": float_perplexity,
        "ratio": ratio,
        "ratio_low": ratio_low,
        "ratio_high": ratio_high,
        "baseline": baseline.label if baseline else None,
        "pareto": is_on_front,
        "seconds": statistics.fmean(run["seconds"]["quantize"] for run in setting.runs),
        "health": "/".join(dict.fromkeys(verdicts)),
        "float_perplexity_margin": float_margin,
        "within_noise": _is_within_noise(setting, baseline, dataset, paired),
        "model": setting.runs[0]["config"].get("model"),
    }


def _is_within_noise(
    setting: Setting, baseline: Setting | None, dataset: str, paired: tuple[float, ...] | None
) -> bool | None:
    """Whether the text or the seeds could explain the gap to the baseline, if there is one."""
    if paired is None or baseline is None or baseline is setting:
        return None
    ours, theirs = (
        [statistics.fmean(score["window_losses"]) for score in each.scores(dataset)]
        for each in (setting, baseline)
    )
    return paired[1] <= 1 <= paired[2] or is_within_seed_noise(ours, theirs)


def cells(rows: Sequence[Results]) -> list[list[str]]:
    """`rows` as text, under a header and the float model's row."""
    return [list(_HEADER), *_float_cells(rows), *map(_setting_cells, rows)]


def _setting_cells(row: Results) -> list[str]:
    name = f"{row['setting']} *" if row["pareto"] else row["setting"]
    quality = _figure_cell(row, "perplexity", ".2f"), _figure_cell(row, "kl", ".4f")
    bits, seconds = f"{row['bits_per_weight']:.2f}", f"{row['seconds']:.0f}"
    return [name, str(row["seeds"]), bits, *quality, _ratio_cell(row), seconds, row["health"]]


def _float_cells(rows: Sequence[Results]) -> list[list[str]]:
    """A row for each float model, and for each text that it was scored on."""
    found: dict[tuple[str | None, str], str] = {}
    for row in rows:
        if row["float_perplexity"] is not None:
            key = row.get("model"), f"{row['float_perplexity']:.2f}"
            found[key] = max(found.get(key, ""), _figure_cell(row, "float_perplexity", ".2f"))
    has_one_model = len({model for model, _ in found}) == 1
    return [
        ["float model" if has_one_model else f"float {model}", "", "", cell, "0", "", "", ""]
        for (model, _), cell in found.items()
    ]


def as_text(rows: Sequence[Results]) -> str:
    """`cells` in aligned columns, for a terminal."""
    from tabulate import tabulate  # not at the top, since every command imports this module

    return tabulate(cells(rows), tablefmt="plain", disable_numparse=True)


def _figure_cell(row: Results, key: str, form: str) -> str:
    if row[key] is None:
        return ""
    text = format(row[key], form)
    spread = row.get(f"{key}_margin")
    return f"{text} ± {spread:{form}}" if spread else text


def _ratio_cell(row: Results) -> str:
    if row["setting"] == row["baseline"]:
        return "baseline"
    if row["ratio"] is None:
        return ""
    text = f"{row['ratio']:.3f} ({row['ratio_low']:.3f} to {row['ratio_high']:.3f})"
    return f"{text}, within the noise" if row.get("within_noise") else text
