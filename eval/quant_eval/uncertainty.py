"""Standard errors and intervals. A window's tokens depend on each other, so windows count."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)  # 97.5%, by degrees


def standard_error(values: Sequence[float]) -> float | None:
    """Of their mean; None where it cannot be told."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    return statistics.stdev(values) / math.sqrt(len(values))


def margin(values: Sequence[float]) -> float | None:
    """Half the width of a 95% interval for their mean, by Student's t."""
    error, degrees = standard_error(values), len(values) - 1
    if error is None:
        return None
    factor = (
        _STUDENT[degrees - 1]
        if degrees <= len(_STUDENT)
        else 1.96 + 2.37 / degrees + 3.1 / degrees**2
    )
    return factor * error


def paired_ratio(
    ours: Sequence[dict[str, Any]], theirs: Sequence[dict[str, Any]]
) -> tuple[float, float, float] | None:
    """Our perplexity over theirs, and its 95% interval over text, from the same windows.

    Each side is the scores of one setting's seeds. How hard a window is cancels out, so this
    resolves gaps far below either side's own standard error. None if the tokens differ.
    """
    scores = [*ours, *theirs]
    if len({score.get("fingerprint") for score in scores}) > 1 or not all(
        score.get("window_losses") and None not in score["window_losses"] for score in scores
    ):
        return None
    a, b = (
        map(statistics.fmean, zip(*(s["window_losses"] for s in side), strict=True))
        for side in (ours, theirs)
    )
    gaps = [x - y for x, y in zip(a, b, strict=True)]
    mean, spread = statistics.fmean(gaps), margin(gaps)
    if spread is None or abs(mean) + spread > 700:
        return None
    return math.exp(mean), math.exp(mean - spread), math.exp(mean + spread)


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The points (size, loss) that no other beats in both, from the smallest up."""
    front, least = list[int](), math.inf
    for index in sorted(range(len(points)), key=points.__getitem__):
        if points[index][1] < least:
            front, least = [*front, index], points[index][1]
    return front
