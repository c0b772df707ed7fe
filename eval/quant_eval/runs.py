"""Many runs' results as one table: a row for each setting, with its seeds summarized."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from quant_eval.uncertainty import margin, paired_ratio, pareto_front

Results = dict[str, Any]
_INCIDENTAL = ("seed", "out", "json", "eval", "wandb", "max_", "device", "backend", "dry_run")
_IMPLIED = ("target.bits", "target.sym")


@dataclass(frozen=True)
class Setting:
    label: str  # what tells it from the other settings
    runs: list[Results]  # one for each seed

    @property
    def bits(self) -> float:
        return statistics.fmean(run["bits_per_weight"] for run in self.runs)

    def scores(self, dataset: str) -> list[Results]:
        return [run["eval"][dataset] for run in self.runs if dataset in run["eval"]]

    def figure(self, dataset: str, key: str) -> tuple[float | None, float | None]:
        """The mean and half of its 95% interval: over seeds, or for one seed over text."""
        scores = self.scores(dataset)
        values = [score.get(key) for score in scores]
        numbers = [value for value in values if value is not None and math.isfinite(value)]
        if not numbers or len(numbers) < len(values):
            return None, None
        if len(set(numbers)) > 1:
            return statistics.fmean(numbers), margin(numbers)
        windows = scores[0].get({"perplexity": "window_losses", "kl": "window_kl"}.get(key, ""))
        spread = margin(windows) if windows else None
        return numbers[0], spread and spread * (numbers[0] if key == "perplexity" else 1)


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{key}.{name}".lstrip("."))
    elif not key.startswith(_INCIDENTAL) and key not in _IMPLIED:
        yield key, value if isinstance(value, str) else json.dumps(value)


def group(runs: Sequence[Results]) -> list[Setting]:
    """Runs that differ only in their seed, from the smallest model up."""
    grouped: dict[frozenset[tuple[str, str]], list[Results]] = defaultdict(list)
    distinct = {
        json.dumps([r.get("identity", n), r["config"].get("eval")]): r for n, r in enumerate(runs)
    }
    for run in distinct.values():  # a copy of a run is no further seed
        tokens = sorted(
            (name, str(score.get("fingerprint"))) for name, score in run["eval"].items()
        )
        scored = {"scored on": "+".join(f"{name}:{mark[:6]}" for name, mark in tokens)}
        grouped[frozenset((dict(_leaves(run["config"])) | scored).items())].append(run)
    configs = [dict(key) for key in grouped]
    keys = list(dict.fromkeys(key for run in runs for key, _ in _leaves(run["config"])))
    keys.sort(key=lambda key: key != "method.name")

    def label(config: dict[str, str]) -> str:
        """A method's parts are named only where they differ under one method's name."""
        alike = [other for other in configs if other["method.name"] == config["method.name"]]
        words = []
        for key in keys:
            others = alike if key.startswith("method.") and key != "method.name" else configs
            if key in config and any(other.get(key) != config[key] for other in others):
                value, values = config[key], [other.get(key) or "" for other in others]
                share = values.count(value) / len(values)
                if len({PurePath(each).name for each in values}) == len(set(values)):
                    value = PurePath(value).name or value
                if share <= (0.5 if key.startswith("method.") and key != "method.name" else 0.7):
                    words.append(f"{key.removesuffix('.name').removesuffix('._target_')}={value}")
        twins = [c for c in configs if c | {"scored on": ""} == config | {"scored on": ""}]
        words += [f"on {config['scored on'] or 'nothing'}"] * (len(twins) > 1)
        return " ".join(words) or config["method.name"]

    found = [
        Setting(label(config), own) for config, own in zip(configs, grouped.values(), strict=True)
    ]
    return sorted(found, key=lambda setting: (setting.bits, setting.label))


def datasets(settings: Sequence[Setting]) -> list[str]:
    return list(
        dict.fromkeys(name for each in settings for run in each.runs for name in run["eval"])
    )


def front(settings: Sequence[Setting], dataset: str) -> list[Setting]:
    """The Pareto front of perplexity against size, among those scored on the commonest tokens."""
    scored = [(each, each.figure(dataset, "perplexity")[0]) for each in settings]
    marks = [each.scores(dataset)[0].get("fingerprint") for each, value in scored if value]
    points = [
        (each, (round(each.bits, 6), value))
        for each, value in scored
        if value and each.scores(dataset)[0].get("fingerprint") == statistics.mode(marks)
    ]
    return [points[index][0] for index in pareto_front([point for _, point in points])]


def rows(
    settings: Sequence[Setting], dataset: str, baseline: Setting | None = None
) -> list[Results]:
    """Each is compared with `baseline`, or else with the setting of least perplexity."""
    best = front(settings, dataset)
    baseline = baseline or (best[-1] if best else None)
    found = []
    for setting in settings:
        figures = {key: setting.figure(dataset, key) for key in ("perplexity", "kl")}
        own, theirs = setting.scores(dataset), baseline.scores(dataset) if baseline else []
        ratio = paired_ratio(own, theirs) if own and theirs else None
        verdicts = (run.get("health", {}).get("verdict", "unmeasured") for run in setting.runs)
        found.append(
            {
                "setting": setting.label,
                "dataset": dataset,
                "seeds": len(setting.runs),
                "bits_per_weight": setting.bits,
                **{key: mean for key, (mean, _) in figures.items()},
                **{f"{key}_margin": spread for key, (_, spread) in figures.items()},
                "float_perplexity": setting.figure(dataset, "float_perplexity")[0],
                **dict(zip(("ratio", "ratio_low", "ratio_high"), ratio or [None] * 3, strict=True)),
                "baseline": baseline and baseline.label,
                "pareto": any(setting is each for each in best),
                "seconds": statistics.fmean(run["seconds"]["quantize"] for run in setting.runs),
                "health": "/".join(dict.fromkeys(verdicts)),
            }
        )
    return found


def cells(rows: Sequence[Results]) -> list[list[str]]:
    """Rows as text, under a header."""

    def within(row: Results, key: str, form: str) -> str:
        value, spread = row[key], row[f"{key}_margin"]
        return (
            "" if value is None else format(value, form) + (f" ± {spread:{form}}" if spread else "")
        )

    table = [["Setting", "Seeds", "Bits", "Perplexity", "KL", "Paired ratio", "Seconds", "Health"]]
    for row in rows:
        ratio = (
            "{ratio:.3f} ({ratio_low:.3f} to {ratio_high:.3f})".format(**row)
            if row["ratio"]
            else ""
        )
        table.append(
            [
                row["setting"] + " *" * row["pareto"],
                str(row["seeds"]),
                f"{row['bits_per_weight']:.2f}",
                within(row, "perplexity", ".2f"),
                within(row, "kl", ".4f"),
                "baseline" if row["setting"] == row["baseline"] else ratio,
                f"{row['seconds']:.0f}",
                row["health"],
            ]
        )
    return table
