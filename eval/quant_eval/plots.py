"""Figures, made without pyplot so that they need no screen and touch no global state."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from quant_eval import runs

_MARKERS = "os^Dv"


def plot_benchmarks(results: dict[str, Any]) -> Figure:
    """Time against batch for each matrix, the share of bandwidth, and decoding speed."""
    by_shape: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in results["kernels"]:
        by_shape["{} × {}".format(*row["shape"])][row["name"]].append(row)
    columns = len(by_shape) + bool(results["decoding"])
    figure = Figure(figsize=(max(4.2 * columns, 6), 6.5 if by_shape else 3), layout="constrained")
    figure.suptitle(results["hardware"])
    grid = figure.add_gridspec(2, columns)
    for column, (shape, contenders) in enumerate(by_shape.items()):
        times, shares = (figure.add_subplot(grid[row, column]) for row in (0, 1))
        for name, rows in contenders.items():
            points = [row["batch"] for row in rows], [1000 * row["seconds"] for row in rows]
            [line] = times.loglog(*points, "o-" if rows[0]["speedups"] else "x--", label=name)
            share = 100 * rows[0]["bytes_per_second"] / rows[0]["bandwidth"]
            shares.bar_label(shares.barh(name, share, color=line.get_color()), fmt="%.0f")
        times.set(title=shape, xlabel="batch", ylabel="milliseconds")
        times.legend(fontsize="small")
        shares.set(xlabel=f"% of memory bandwidth at batch {rows[0]['batch']}")
        shares.margins(x=0.12)
    if rows := results["decoding"]:
        axes = figure.add_subplot(grid[:, -1])
        bars = axes.barh([row["name"] for row in rows], [row["tokens_per_second"] for row in rows])
        axes.bar_label(bars, fmt="%.0f")
        axes.set(title="Decoding", xlabel="tokens a second")
        axes.margins(x=0.12)
    return figure


def plot_quality(settings: Sequence[runs.Setting], dataset: str) -> Figure:
    """Perplexity and KL against size, with 95% intervals and the Pareto front."""
    figure = Figure(figsize=(10, 4 + 0.11 * len(settings)), layout="constrained")
    best = runs.front(settings, dataset)
    for axes, key in zip(figure.subplots(1, 2), ("perplexity", "kl"), strict=True):
        for number, setting in enumerate(settings):
            value, spread = setting.figure(dataset, key)
            if value and value > 0:
                bars = [[min(spread or 0, 0.9 * value)], [spread or 0]]
                style = {"marker": _MARKERS[number // 10 % len(_MARKERS)], "color": f"C{number}"}
                axes.errorbar(
                    setting.bits, value, bars, capsize=3, label=_plain(setting.label), **style
                )
        if key == "perplexity" and best:
            heights = [each.figure(dataset, key)[0] or 0 for each in best]
            axes.plot([each.bits for each in best], heights, "k:", label="Pareto front", zorder=0)
            if floor := best[0].figure(dataset, "float_perplexity")[0]:
                axes.axhline(floor, color="grey", linewidth=1, label="float")
        if axes.has_data():
            axes.set_yscale("log")
            low, high = axes.get_ylim()
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("{x:g}" if high < 12 * low else "")
        name = "KL from the float model" if key == "kl" else "perplexity"
        axes.set(xlabel="bits a weight", ylabel=f"{name}, {_plain(dataset)}")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=2,
        fontsize="small",
    )
    return figure


def plot_layer_errors(settings: Sequence[runs.Setting]) -> Figure:
    """For each setting, its first run's error by block and kind of matrix, on one scale."""
    maps = [_by_block(setting.runs[0]["layers"]) for setting in settings]
    values = [error for cells in maps for error in cells.values()] or [1.0]
    scale, columns = LogNorm(min(values), 1.001 * max(values)), min(2, len(settings))
    rows = -(-len(settings) // columns)
    figure = Figure(figsize=(10, 0.4 + 2 * rows), layout="constrained")
    for number, (setting, cells) in enumerate(zip(settings, maps, strict=True)):
        kinds, blocks = (
            list(dict.fromkeys(kind for kind, _ in cells)),
            max([0, *(b for _, b in cells)]) + 1,
        )
        grid = [[cells.get((kind, block), math.nan) for block in range(blocks)] for kind in kinds]
        axes = figure.add_subplot(rows, columns, number + 1)
        image = axes.imshow(grid or [[math.nan]], norm=scale, aspect="auto", cmap="magma_r")
        axes.set_yticks(range(len(kinds)), [_plain(kind) for kind in kinds], fontsize="small")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_title(_plain(setting.label), fontsize="medium")
        axes.set_xlabel("block")
    figure.colorbar(image, ax=figure.axes, label="relative output error", aspect=12 * rows)
    return figure


def _by_block(layers: Sequence[dict[str, Any]]) -> dict[tuple[str, int], float]:
    """Of a block's experts, the worst counts."""
    cells: dict[tuple[str, int], float] = {}
    for layer in layers:
        if (match := re.search(r"\.(\d+)\.(.+)", layer["name"])) and layer["error"]:
            key = re.sub(r"\.\d+\.", ".", match[2]), int(match[1])
            cells[key] = max(cells.get(key, 0), layer["error"])
    return cells


def _plain(text: str) -> str:
    """Text that matplotlib takes neither for a formula nor for a hidden label."""
    return text.replace("$", r"\$").lstrip("_")[:90]
