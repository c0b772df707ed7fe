"""Standard errors and intervals, over windows, since a window's tokens are not independent."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

MAX_EXPONENT = 700  # math.exp overflows a little above it


def standard_error(values: Sequence[float]) -> float | None:
    """The standard error of their mean; None unless there are several values, all finite."""
    if len(values) < 2 or None in values or not all(map(math.isfinite, values)):
        return None
    return statistics.stdev(values) / math.sqrt(len(values))


def margin(values: Sequence[float]) -> float | None:
    """Half the width of a 95% interval for their mean, by Student's t."""
    error = standard_error(values)
    return None if error is None else _student(len(values) - 1) * error


def _student(degrees: int) -> float:
    """The 97.5% quantile of Student's t distribution."""
    from scipy.special import stdtrit  # here, and not from scipy.stats, which takes seconds to load

    return float(stdtrit(degrees, 0.975))


def paired_ratio(
    ours: Sequence[dict[str, Any]], theirs: Sequence[dict[str, Any]]
) -> tuple[float, float, float] | None:
    """Our perplexity over theirs, and its 95% interval over text, from the same windows.

    Each side is the scores of one setting's seeds. How hard a window is cancels out, so this
    resolves gaps far below either side's own standard error. None if the tokens differ.
    """
    scores = [*ours, *theirs]
    fingerprints = {score.get("fingerprint") for score in scores}
    if not (ours and theirs and len(fingerprints) == 1 and all(map(_has_losses, scores))):
        return None
    pairs = zip(_mean_losses(ours), _mean_losses(theirs), strict=True)
    gaps = [our_loss - their_loss for our_loss, their_loss in pairs]
    spread = margin(gaps)
    if spread is None or abs(mean := statistics.fmean(gaps)) + spread > MAX_EXPONENT:
        return None
    return math.exp(mean), math.exp(mean - spread), math.exp(mean + spread)


def is_within_seed_noise(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Whether Welch's test at 5% fails to tell two settings' figures, one for each seed, apart.

    A setting with one seed shows no noise, so two such settings are always told apart.
    """
    sides = [(standard_error(side), len(side) - 1) for side in (ours, theirs)]
    variances = [(error**2, degrees) for error, degrees in sides if error]
    if not variances:
        return False
    total = sum(variance for variance, _ in variances)
    degrees = total**2 / sum(variance**2 / own for variance, own in variances)
    gap = abs(statistics.fmean(ours) - statistics.fmean(theirs))
    return gap <= _student(round(degrees)) * math.sqrt(total)


def _has_losses(score: dict[str, Any]) -> bool:
    """In scores read back from JSON, a loss that is not finite is None."""
    return bool(score.get("window_losses")) and None not in score["window_losses"]


def _mean_losses(seeds: Sequence[dict[str, Any]]) -> list[float]:
    """Each window's loss, averaged over the seeds."""
    by_window = zip(*(score["window_losses"] for score in seeds), strict=True)
    return [statistics.fmean(losses) for losses in by_window]


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The indices of the points (size, loss) that no other beats in both, from the smallest up."""
    front = []
    least = math.inf
    for index, (_, loss) in sorted(enumerate(points), key=lambda item: item[1]):
        if loss < least:
            front.append(index)
            least = loss
    return front
