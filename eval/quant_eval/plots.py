"""Figures, made without pyplot so that they need no screen and touch no global state."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from quant_eval import runs

PAGE_WIDTH = 7.0  # inches: a paper's two columns, so that the text is printed at its own size
_MEASURES = {"perplexity": "perplexity", "kl": "KL from the float model"}
_MARKERS = "os^Dv"
_MEAN = "mean, 95% interval"
_SEED: dict[str, Any] = {"marker": "x", "markersize": 4, "linestyle": "", "color": "k", "zorder": 3}
_FLOAT: dict[str, Any] = {"color": "grey", "linewidth": 1, "label": "float model"}
_LEGEND: dict[str, Any] = {"loc": "outside lower center", "fontsize": "small", "frameon": False}


def save_pdf(figure: Figure, path: Path | str | IO[bytes]) -> None:
    """With TrueType fonts: publishers reject the Type 3 fonts that matplotlib writes by default."""
    with rc_context({"pdf.fonttype": 42}):
        figure.savefig(path, format="pdf", metadata={"CreationDate": None})


def plot_quality(settings: Sequence[runs.Setting], dataset: str) -> Figure:
    """Perplexity and KL, each as the mean with its 95% interval, and as each seed's own figure.

    They are drawn against size. Settings that are all of one size get a row each instead.
    """
    scored = [setting for setting in settings if setting.scores(dataset)]
    is_one_size = len({round(setting.bits, 2) for setting in scored}) == 1
    figure = _in_rows(scored, dataset) if is_one_size else _against_size(scored, dataset)
    handles, names = figure.axes[0].get_legend_handles_labels()
    entries = dict(zip(names, handles, strict=True))  # each name once
    if entries:
        columns = max(1, 90 // (max(map(len, entries)) + 8))  # a line holds about 90 characters
        figure.legend(entries.values(), entries.keys(), ncols=columns, **_LEGEND)
    return figure


def _in_rows(settings: Sequence[runs.Setting], dataset: str) -> Figure:
    names = [textwrap.fill(_plain(each.label), 28, break_long_words=False) for each in settings]
    row_height = 0.2 + 0.15 * max(len(name.splitlines()) for name in names)
    figure = Figure(figsize=(PAGE_WIDTH, 1.4 + row_height * len(names)), layout="constrained")
    figure.suptitle(f"{_plain(dataset)}, {settings[0].bits:.2f} bits per weight", size="medium")
    for axes, key in zip(figure.subplots(1, 2, sharey=True), _MEASURES, strict=True):
        for row, setting in enumerate(settings):
            if point := _mean_and_bars(setting, dataset, key):
                mean, bars = point
                axes.errorbar(mean, row, xerr=bars, fmt="oC0", capsize=3, label=_MEAN)
                if seeds := _seeds(setting, dataset, key):
                    axes.plot(seeds, [row] * len(seeds), label="one seed", **_SEED)
        if key == "perplexity" and (floor := _float_perplexity(settings, dataset)):
            axes.axvline(floor, **_FLOAT)
        if axes.has_data():
            axes.set_xscale("log")
            _plain_ticks(axes.xaxis)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel=_MEASURES[key], ylim=(len(names) - 0.5, -0.5))
    return figure


def _against_size(settings: Sequence[runs.Setting], dataset: str) -> Figure:
    figure = Figure(figsize=(PAGE_WIDTH, 3.4 + 0.09 * len(settings)), layout="constrained")
    figure.suptitle(_plain(dataset), fontsize="medium")
    for axes, key in zip(figure.subplots(1, 2), _MEASURES, strict=True):
        for number in range(len(settings)):
            _draw_at_size(axes, settings, number, dataset, key)
        if key == "perplexity":
            _draw_front(axes, settings, dataset)
        if axes.has_data():
            axes.set_yscale("log")
            axes.margins(x=0.1)
            _plain_ticks(axes.yaxis)
        axes.set(xlabel="bits per weight", ylabel=_MEASURES[key])
    return figure


def _draw_at_size(
    axes: Axes, settings: Sequence[runs.Setting], number: int, dataset: str, key: str
) -> None:
    """Draw one of the settings. Those of one size stand a few points apart, so that all show."""
    setting = settings[number]
    point = _mean_and_bars(setting, dataset, key)
    if point is None:
        return
    mean, bars = point
    alike = [n for n, other in enumerate(settings) if abs(other.bits - setting.bits) < 0.005]
    shift = (alike.index(number) - (len(alike) - 1) / 2) * min(7, 28 / len(alike))
    shifted = axes.transData + ScaledTranslation(shift / 72, 0, axes.figure.dpi_scale_trans)
    marker = _MARKERS[number // 10 % len(_MARKERS)]  # there are ten colours
    name = _plain(setting.label)
    style = f"{marker}C{number % 10}"
    bar = axes.errorbar(setting.bits, mean, yerr=bars, fmt=style, capsize=3, label=name)
    drawn = bar.get_children()
    if seeds := _seeds(setting, dataset, key):
        drawn += axes.plot([setting.bits] * len(seeds), seeds, label="one seed", **_SEED)
    for artist in drawn:  # only now, since shifted artists would not set the axes' limits
        artist.set_transform(shifted)


def _draw_front(axes: Axes, settings: Sequence[runs.Setting], dataset: str) -> None:
    best = runs.front(settings, dataset)
    if len(best) > 1:
        sizes = [setting.bits for setting in best]
        heights = [setting.figure(dataset, "perplexity")[0] or math.nan for setting in best]
        axes.plot(sizes, heights, "k:", label="Pareto front", zorder=0)
    if floor := _float_perplexity(settings, dataset):
        axes.axhline(floor, **_FLOAT)


def _mean_and_bars(
    setting: runs.Setting, dataset: str, key: str
) -> tuple[float, list[list[float]]] | None:
    """The mean, and the bars' lengths below and above it, as a logarithmic axis can show them."""
    mean, spread = setting.figure(dataset, key)
    if mean is None or mean <= 0:
        return None
    above = spread or 0.0
    below = min(above, 0.9 * mean)
    return mean, [[below], [above]]


def _seeds(setting: runs.Setting, dataset: str, key: str) -> list[float]:
    """Each seed's figure, if there are several."""
    values = [score[key] for score in setting.scores(dataset)]
    return values if len(values) > 1 else []


def _float_perplexity(settings: Sequence[runs.Setting], dataset: str) -> float | None:
    """The float model's, unless the settings differ in it: in their model, or in their tokens."""
    figures = [setting.figure(dataset, "float_perplexity")[0] for setting in settings]
    values = [value for value in figures if value]
    return values[0] if values and max(values) < 1.01 * min(values) else None


def _plain_ticks(axis: Axis) -> None:
    """Label a logarithmic axis with a few plain numbers, however short or long its range."""
    low, high = axis.get_view_interval()
    if high < 6 * low:
        axis.set_major_locator(MaxNLocator(nbins=6, steps=[1, 2, 5, 10]))
        axis.set_minor_locator(NullLocator())
    elif high < 100 * low:
        axis.set_major_locator(LogLocator(subs=(1, 3)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def plot_layer_errors(settings: Sequence[runs.Setting]) -> Figure:
    """For each setting, its first run's error by block and kind of matrix, on one scale."""
    maps = [_by_block(setting.runs[0]["layers"]) for setting in settings]
    errors = [error for cells in maps for error in cells.values()] or [1.0]
    scale = LogNorm(min(errors), 1.001 * max(errors))
    columns = min(2, len(settings))
    rows = math.ceil(len(settings) / columns)
    figure = Figure(figsize=(10, 0.4 + 2 * rows), layout="constrained")
    for number, (setting, cells) in enumerate(zip(settings, maps, strict=True), start=1):
        kinds = list(dict.fromkeys(kind for kind, _ in cells))
        blocks = range(1 + max((block for _, block in cells), default=0))
        grid = [[cells.get((kind, block), math.nan) for block in blocks] for kind in kinds]
        axes = figure.add_subplot(rows, columns, number)
        image = axes.imshow(grid or [[math.nan]], norm=scale, aspect="auto", cmap="magma_r")
        axes.set_yticks(range(len(kinds)), [_plain(kind) for kind in kinds], fontsize="small")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_title(_plain(setting.label), fontsize="medium")
        axes.set_xlabel("block")
    figure.colorbar(image, ax=figure.axes, label="relative output error", aspect=12 * rows)
    return figure


def _by_block(layers: Sequence[dict[str, Any]]) -> dict[tuple[str, int], float]:
    """The error of each kind of matrix in each block. Of a block's experts, the worst counts."""
    cells: dict[tuple[str, int], float] = {}
    for layer in layers:
        match = re.search(r"\.(?P<block>\d+)\.(?P<matrix>.+)", layer["name"])
        if match and layer["error"]:
            kind = re.sub(r"\.\d+\.", ".", match["matrix"])  # without an expert's number
            cell = kind, int(match["block"])
            cells[cell] = max(cells.get(cell, 0), layer["error"])
    return cells


def plot_benchmarks(results: dict[str, Any]) -> Figure:
    """Time against batch for each matrix, the share of bandwidth, and decoding speed."""
    by_shape: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in results["kernels"]:
        outputs, inputs = row["shape"]
        by_shape[f"{outputs} × {inputs}"][row["name"]].append(row)
    columns = len(by_shape) + bool(results["decoding"])
    figure = Figure(figsize=(max(4.2 * columns, 6), 6.5 if by_shape else 3), layout="constrained")
    figure.suptitle(results["hardware"])
    grid = figure.add_gridspec(2, columns)
    for column, (shape, kernels) in enumerate(by_shape.items()):
        times = figure.add_subplot(grid[0, column], title=shape)
        shares = figure.add_subplot(grid[1, column])
        _draw_kernels(times, shares, kernels)
    if results["decoding"]:
        _draw_decoding(figure.add_subplot(grid[:, -1]), results["decoding"])
    return figure


def _draw_kernels(times: Axes, shares: Axes, kernels: dict[str, list[Any]]) -> None:
    """`kernels` holds each kernel's rows for one matrix: one for each batch size."""
    for name, rows in kernels.items():
        first = rows[0]
        batches = [row["batch"] for row in rows]
        milliseconds = [1000 * row["seconds"] for row in rows]
        style = "o-" if first["speedups"] else "x--"  # only our own kernels have speed-ups
        [line] = times.loglog(batches, milliseconds, style, label=name)
        share = 100 * first["bytes_per_second"] / first["bandwidth"]
        shares.bar_label(shares.barh(name, share, color=line.get_color()), fmt="%.0f")
    times.set(xlabel="batch", ylabel="milliseconds")
    times.legend(fontsize="small")
    shares.set(xlabel=f"% of memory bandwidth at batch {first['batch']}")
    shares.margins(x=0.12)


def _draw_decoding(axes: Axes, rows: list[Any]) -> None:
    bars = axes.barh([row["name"] for row in rows], [row["tokens_per_second"] for row in rows])
    axes.bar_label(bars, fmt="%.0f")
    axes.set(title="Decoding", xlabel="tokens per second")
    axes.margins(x=0.12)


def _plain(text: str) -> str:
    """Text that matplotlib takes neither for a formula nor for a hidden label."""
    return text.replace("$", r"\$").lstrip("_")[:90]
